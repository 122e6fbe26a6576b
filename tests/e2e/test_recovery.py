"""Faults and signals in real training."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.jobs import DEADLINE, ROOT, Job, shardrun, wait_for
from support.running import ENDLESS, failure, is_alive, running, signal_each


def test_a_short_soak_ends_with_the_bits_of_an_unbroken_run():
    soak = [sys.executable, ROOT / "scripts/bench/recovery.py", "soak", "--kills=4"]
    assert "the same bits" in subprocess.check_output(soak, text=True, timeout=2 * DEADLINE)


def test_crashes_in_and_after_training_do_not_change_the_result(tmp_path):
    keys = {"max_steps": 14, "save_steps": 4, "zero_stage": 3}
    unbroken = Job(tmp_path / "unbroken", **keys).train()
    faults = "segfault:rank=1,step=11,phase=backward,generation=0;kill:rank=0,phase=exporting,generation=1"
    # Only the first generation may take overwrite_output_dir to mean starting afresh.
    broken = Job(tmp_path / "broken", overwrite_output_dir=True, **keys).train(
        env={"SHARDRUN_INJECT": faults}
    )

    assert [(fault["rank"], fault["step"]) for fault in broken.status()["faults"]] == [(1, 11), (0, 14)]
    assert shardrun("logs", broken.output).count("begins with 0 of") == 1
    assert broken.model_bytes() == unbroken.model_bytes()
    assert broken.metrics("loss") == unbroken.metrics("loss")
    assert broken.results()["train_loss"] == unbroken.results()["train_loss"]


@pytest.mark.parametrize("rank", [0, 1])
def test_an_injected_fault_can_wait_for_the_save_before_it(tmp_path, rank):
    fault = f"kill:rank={rank},step=3,generation=0,after=save"
    job = Job(tmp_path, max_steps=3, save_steps=2).train(env={"SHARDRUN_INJECT": fault})
    assert "after step 2" in job.console


@pytest.mark.parametrize(
    ("action", "phase", "collectives"),
    [("hang", "data", "shm"), ("hang", "backward", "gloo"), ("kill", "forward", "gloo")],
)
def test_the_culprit_is_told_from_those_that_wait_in_a_collective(tmp_path, action, phase, collectives):
    job = Job(tmp_path, nproc_per_node=3, zero_stage=3, collectives=collectives, max_restarts=0)
    job.update(step_timeout=6 if action == "hang" else None)
    job.train(expect=1, env={"SHARDRUN_INJECT": f"{action}:rank=1,step=3,phase={phase}"})
    assert failure(job).items() >= {"rank": 1, "step": 3, "phase": phase, "consequences": [0, 2]}.items()


def test_signals_to_all_give_one_checkpoint_from_which_the_job_continues(tmp_path):
    job = Job(tmp_path, max_steps=ENDLESS, save_steps=ENDLESS, gradient_accumulation_steps=3)
    with running(job) as run:
        run.until_step(2)
        signal_each([run.process.pid, *run.worker_pids()], signal.SIGUSR1)
        run.process.send_signal(signal.SIGTERM)
        run.ends_with(75)
    step = job.metrics("step")[-1]
    assert [path.name for path in job.output.glob("checkpoint-*")] == [f"checkpoint-{step}"]
    assert job.update(max_steps=step + 2).train().metrics("step") == list(range(1, step + 3))


def test_a_straggler_is_found_and_a_killed_coordinator_leaves_nothing(tmp_path):
    job = Job(tmp_path, max_steps=ENDLESS, zero_stage=3, collectives="shm")
    # Killed Python processes leave entries behind, and their ids are used again.
    earlier = set(os.listdir("/dev/shm"))
    with running(job, env={"SHARDRUN_INJECT": "slow:rank=1,phase=forward,seconds=0.5"}) as run:
        assert (
            run.until(lambda status: status["straggler"], "a straggler was found")["straggler"]["rank"] == 1
        )
        assert Path(shardrun("save", job.output).split()[-1]).is_dir()
        workers = run.worker_pids()
        maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in workers)
        run.process.kill()
    wait_for(lambda: not any(map(is_alive, workers)), "the workers to go")
    assert [word for word in maps.split() if word.startswith("/dev/shm/") and os.path.exists(word)] == []
    # OpenMP's runtime names its entry for the process, and does not keep it mapped.
    entries = set(os.listdir("/dev/shm")) - earlier
    assert [name for pid in workers for name in entries if f"_{pid}_" in name] == []
