"""The ranks of a job ask the hub once for each node, and all use one commit."""

import collections
import os
import socket
import subprocess
import threading

import pytest
from hub.mock_hub import MockHub
from support import models
from support.jobs import DEADLINE, Job, command


@pytest.fixture
def hub(tmp_path):
    models.pretrained(tmp_path / "published", "gpt2", "causal_lm")
    hub = MockHub({path.name: path.read_bytes() for path in (tmp_path / "published").iterdir()})
    yield hub
    hub.close()


def requests(hub):
    return collections.Counter((request.method, request.path) for request in hub.hub.seen)


def test_three_ranks_ask_no_more_than_one(hub, tmp_path):
    def count(name, ranks, cache):
        hub.hub.seen.clear()
        job = Job(tmp_path / name, model_name_or_path="owner/model", nproc_per_node=ranks, max_steps=1)
        job.train(env=hub.variables(tmp_path / cache))
        return requests(hub)

    assert count("alone", 1, "first") == count("cold", 3, "second")
    assert count("warm", 3, "second").total() == 1


def test_a_wait_is_no_hang_and_the_console_says_what_happens(hub, tmp_path):
    def console(name):
        job = Job(
            tmp_path / name, model_name_or_path="owner/model", max_steps=1, step_timeout=8, max_restarts=0
        )
        return job.train(env=hub.variables(tmp_path / "cache")).console

    hub.failures = [(429, {"RateLimit": '"resolvers";r=0;t=9'})]
    assert "its rate limit is reached; trying again in 10 s" in console("limited")
    hub.failures = [400] * 9
    assert "using commit c0c0c0c of owner/model from the cache" in console("down")


def test_nodes_with_caches_of_their_own_use_one_commit(hub, tmp_path):
    answer, first = hub.hub.answer, hub.commit
    one_at_a_time = threading.Lock()

    def move_on_after_one_answer(request):
        with one_at_a_time:
            moved = len(hub.hub.seen) > 1 and first not in request.path
            hub.header_changes = {"X-Repo-Commit": "d1" * 20} if moved else {}
            answer(request)

    hub.hub.answer = move_on_after_one_answer
    job = Job(tmp_path, model_name_or_path="owner/model", nproc_per_node=1, max_steps=1)
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={free.getsockname()[1]}"]
    environment = os.environ | {"XDG_CONFIG_HOME": str(tmp_path / "config")}
    nodes = [
        subprocess.Popen(
            command("train", job.file, *place, f"--node_rank={rank}"),
            env=environment | hub.variables(tmp_path / f"cache{rank}"),
        )
        for rank in range(2)
    ]
    try:
        assert [node.wait(DEADLINE) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    assert [path.parent.name for path in tmp_path.glob("cache?/*/snapshots/*/model.safetensors")] == [
        first
    ] * 2
