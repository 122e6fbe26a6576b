"""Each of the engine's waits for a GPU is needed: without it, one of the runs below fails.

The simulated GPU ignores the waits that come from one line of the source, so nothing is compiled again.
"""

import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
from simulated import ranks
from support import simulated
from support.jobs import DEADLINE, ROOT, Job, shardrun, write_config

pytestmark = pytest.mark.xdist_group("simulated")

ENGINE = (
    "runtime/comm/*",
    "runtime/zero/**/*.*",
    "library/*.cpp",
    "worker/rank/rank.*",
    "worker/train/verify.cpp",
)
EVENTS = "runtime/comm/stream_event"
# A checkpoint writer's wait() is for a thread, not for the device.
WAIT = re.compile(
    r"(?<!writer)->wait\(\)|\.block\(|"
    r"\.block_current_stream\(\)|\.block_host\(\)|wait_at\(WaitSite::|wait_for\(works"
)


def lines_of_engine():
    for path in sorted(path for pattern in ENGINE for path in ROOT.glob(pattern)):
        name = str(path.relative_to(ROOT))
        if not name.startswith(EVENTS):
            yield from ((f"{name}:{number}", line) for number, line in enumerate(path.open(), 1))


SITES = [
    site
    for site, line in lines_of_engine()
    if WAIT.search(line) and "c10d::" not in line and not site.startswith("runtime/comm/gloo.cpp")
]


def program(name, world, **arguments):
    def run(_folder, settings):
        ranks.check(name, world, settings, **arguments)

    return run


def nccl_test(_folder, settings):
    command = [simulated.build_folder() / "tests/bin/nccl_test", "--gtest_filter=*Stream*/1"]
    environment = os.environ | simulated.environment(**settings)
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == 0 and "SKIPPED" not in done.stdout, done.stdout + done.stderr


def verify_with_rows(folder, settings):
    """The embedding is large enough for its rows to move alone."""
    model = write_config(folder / "model", "bert", vocab_size=4096, hidden_size=16)
    zero = {"zero_optimization": {"stage": 3, "reduce_bucket_size": 1200, "param_persistence_threshold": 0}}
    keys = {"task": "classification", "device": "cuda", "max_restarts": 0, "max_steps": 1}
    job = Job(folder, model_name_or_path=model, deepspeed=zero, **keys)
    console = shardrun("verify", job.file, env=simulated.environment(**settings))
    assert re.search(r"step 1: loss 1\.\d+,", console), console


def train_with_muon(folder, settings):
    Job(folder, optim="muon", device="cuda", max_restarts=0, max_steps=1).train(
        env=simulated.environment(**settings)
    )


RUNS = {
    "offload": program("train", 1, stage=3, tier="cpu"),
    "close, alone": program("close_in_a_pass", 1),
    "close": program("close_in_a_pass", 2),
    "stage 2": program("train", 1, stage=2),
    "two passes": program("backward_twice", 2, stage=1),
    "other stream": program("train_on_side_stream", 2, stage=2),
    "write": program("write_parameters", 2),
    "own collective": program("own_collective", 2),
    "shards": program("touch_shards", 2, stage=2),
    "complex": program("complex_weight_in_bf16", 2),
    "nccl_test": nccl_test,
    "verify": verify_with_rows,
    "muon": train_with_muon,
}


def attempt(name, **settings):
    """Returns the simulated GPU's log."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        RUNS[name](Path(folder), settings | {"log": log})
        return log.read_text()


@functools.cache
def sites_met_by(name):
    return set(
        re.findall(r"^wait .*?((?:runtime|library|worker)/[\w/]+\.\w+:\d+)$", attempt(name), re.MULTILINE)
    )


@pytest.mark.parametrize("site", SITES)
def test_a_run_fails_without(site):
    tried = []
    for name in RUNS:
        if site not in sites_met_by(name):
            continue
        tried.append(name)
        try:
            attempt(name, drop=site)
        except AssertionError as failure:
            verdict = re.search(r"simulated GPU: .*", str(failure))
            print(f"{site}, in '{name}': {verdict[0] if verdict else 'a wrong result'}")
            return
    pytest.fail(f"no run needs this wait; those that reach it are {tried}. Add one, or delete the wait")


def test_every_wait_is_among_those():
    assert set().union(*map(sites_met_by, RUNS)) == set(SITES)
    other_ways = re.compile(r"c10::Event|[sS]ynchronize\w*\(")
    assert [site for site, line in lines_of_engine() if other_ways.search(line)] == []
