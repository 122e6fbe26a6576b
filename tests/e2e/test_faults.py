"""Diagnosis, restarts and orphans. The workers are fakes; test_recovery.py has the real ones."""

import os
import signal
import socket
import time

import pytest
from support.jobs import Job, shardrun, wait_for
from support.running import endless_fake_job, failure, fake_worker, is_alive, running


@pytest.mark.parametrize(
    ("action", "kind", "cause"),
    [
        ("throw", "error", "an error injected"),
        ("segfault", "crash", "SIGSEGV"),
        ("abort", "crash", "SIGABRT"),
        ("kill", "killed", "SIGKILL"),
        ("freeze", "frozen", "no heartbeat"),
        ("hang", "hang", "no progress"),
    ],
)
def test_a_fault_is_blamed_on_its_rank_once_and_last(tmp_path, action, kind, cause):
    timeouts = {"freeze": {"heartbeat_timeout": 3}, "hang": {"step_timeout": 3}}.get(action, {})
    job = Job(tmp_path, nproc_per_node=3, max_restarts=0, **timeouts)
    job.train(expect=1, env=fake_worker(SHARDRUN_INJECT=f"{action}:rank=2,step=4,phase=backward"))

    expected = {"rank": 2, "host": socket.gethostname(), "step": 4, "phase": "backward", "kind": kind}
    assert failure(job).items() >= (expected | {"consequences": [0, 1]}).items()
    assert failure(job)["cause"] == job.status()["failure"]["cause"]
    assert job.console.count(failure(job)["cause"]) == 1
    last_line = job.console.splitlines()[-1]
    assert all(words in last_line for words in ("rank 2", "step 4", "backward", cause))
    assert ("an abort injected" in job.console) == (action == "abort")
    assert ("waiting for rank 2" in job.console) == bool(timeouts)


def test_an_error_that_repeats_is_tried_twice_and_stated_once(tmp_path):
    job = Job(tmp_path).train(expect=1, env=fake_worker(SHARDRUN_INJECT="throw:rank=1,step=3"))
    assert job.status()["restarts"] == 1
    assert job.console.count("an error injected") == 1


def test_kills_at_one_step_use_up_the_restarts(tmp_path):
    fault = "kill:rank=0,step=3,after=save"
    job = Job(tmp_path, save_steps=2).train(expect=1, env=fake_worker(SHARDRUN_INJECT=fault))
    assert job.status()["restarts"] == 3
    job.train(env=fake_worker())
    assert not (job.output / "failure.json").exists()


def test_faults_with_checkpoints_between_them_never_use_up_the_restarts(tmp_path):
    faults = ";".join(f"kill:rank=0,step={3 * index + 3},generation={index},after=save" for index in range(3))
    job = Job(tmp_path, max_steps=10, save_steps=2, max_restarts=1)
    job.train(env=fake_worker(SHARDRUN_INJECT=faults))
    assert (job.status()["restarts"], job.metrics("step")) == (3, list(range(1, 11)))


def test_each_step_is_recorded_once_across_restarts(tmp_path):
    faults = "segfault:rank=0,step=6,generation=0;throw:rank=1,step=8,generation=1;kill:step=0,generation=2"
    job = Job(tmp_path, max_steps=10, save_steps=4).train(env=fake_worker(SHARDRUN_INJECT=faults))
    assert job.metrics("step") == list(range(1, 11))
    assert [fault["kind"] for fault in job.status()["faults"]] == ["crash", "error", "killed"]
    assert all(cause in job.console for cause in ("SIGSEGV", "an error injected", "SIGKILL"))


def test_a_worker_that_cannot_load_shows_the_loaders_words(tmp_path):
    worker = tmp_path / "worker"
    worker.write_text("#!/bin/sh\necho 'libtorch.so: cannot open shared object file' >&2\nexit 127\n")
    worker.chmod(0o755)
    job = Job(tmp_path).train(expect=1, env={"SHARDRUN_WORKER": str(worker)})
    assert job.console.count("libtorch.so") == 1
    assert "code 127" in job.console.splitlines()[-1]


def test_slow_steps_are_left_alone_and_the_straggler_is_pointed_out(tmp_path):
    slow = {"SHARDRUN_INJECT": "slow:rank=1,phase=forward,seconds=0.5"}
    with endless_fake_job(tmp_path, env=slow, step_timeout=4) as run:
        status = run.until(lambda status: status["straggler"], "a straggler was found")
        assert (status["straggler"]["rank"], status["faults"]) == (1, [])


def test_a_pause_of_every_process_is_no_fault(tmp_path):
    with endless_fake_job(tmp_path, heartbeat_timeout=3) as run:
        pids = [run.process.pid, *run.worker_pids()]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(4)
        step = len(run.job.metrics())
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
        assert run.until(lambda status: status["step"] > step + 5, "it went on")["faults"] == []


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGSEGV])
def test_a_dead_coordinator_leaves_no_process_and_spares_its_neighbour(tmp_path, death):
    with (
        endless_fake_job(tmp_path / "a", env={"FAKE_CHILD": "1"}) as doomed,
        endless_fake_job(tmp_path / "b") as neighbour,
    ):
        pids = doomed.worker_pids() + [
            int((doomed.job.output / f"child-{rank}").read_text()) for rank in (0, 1)
        ]
        os.kill(pids[0], signal.SIGSTOP)
        doomed.process.send_signal(death)
        doomed.ends_with(-death)
        wait_for(lambda: not any(map(is_alive, pids)), "the workers and their children to go")
        neighbour.until_step(len(neighbour.job.metrics()) + 2)

    job = doomed.job
    status = job.status()
    assert (status["state"], status["step"], status["workers"]) == ("failed", len(job.metrics()), [])
    assert "coordinator was killed" in shardrun("status", job.output)
    with (job.output / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step":99,"lo')
    assert job.update(max_steps=3).train(env=fake_worker()).metrics("step") == [1, 2, 3]


def test_a_dead_workers_children_go_with_it(tmp_path):
    with endless_fake_job(tmp_path, env={"FAKE_CHILD": "1"}) as run:
        children = [int((run.job.output / f"child-{rank}").read_text()) for rank in (0, 1)]
        os.kill(run.worker_pids()[1], signal.SIGKILL)
        run.until_step(1, restarts=1)
        wait_for(lambda: not any(map(is_alive, children)), "the children to go")


def test_two_jobs_never_share_a_folder(tmp_path):
    with endless_fake_job(tmp_path) as first:
        assert "in use by a running job" in first.job.train(expect=2, env=fake_worker()).console
        first.until_step(len(first.job.metrics()) + 2)


def test_jobs_that_start_together_all_finish(tmp_path):
    a, b, c, d = (running(Job(tmp_path / name), env=fake_worker()) for name in "abcd")
    with a as first, b as second, c as third, d as fourth:
        for run in (first, second, third, fourth):
            run.ends_with(0)


def test_a_full_disk_under_the_metrics_is_named(tmp_path):
    job = Job(tmp_path, overwrite_output_dir=True)
    job.output.mkdir()
    (job.output / "metrics.jsonl").symlink_to("/dev/full")
    last_line = job.train(expect=1, env=fake_worker(FAKE_STEP_SECONDS=0.05)).console.splitlines()[-1]
    assert "metrics.jsonl: No space left on device" in last_line
