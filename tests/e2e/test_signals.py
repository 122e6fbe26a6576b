"""Stopping on a signal. The workers are fakes; test_recovery.py has the real ones."""

import os
import signal
from contextlib import suppress

import pytest
from support.jobs import Job, wait_for
from support.running import endless_fake_job, fake_worker, is_alive, running, signal_each


@pytest.mark.parametrize("whom", ["coordinator", "worker", "all"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_gives_a_checkpoint_at_the_last_step_and_exit_75(tmp_path, number, whom):
    with endless_fake_job(tmp_path, env={"SHARDRUN_INJECT": "slow:phase=saving,seconds=0.2"}) as run:
        workers = run.worker_pids()
        pids = {"coordinator": [run.process.pid], "worker": workers[1:], "all": [*workers, run.process.pid]}[
            whom
        ]
        for _ in range(1 if number == signal.SIGINT else 2):
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
            wait_for(lambda: "stopping" in run.console, "the signal to be heard")
        run.ends_with(75)
    status = run.job.status()
    assert (status["state"], status["faults"]) == ("stopped", [])
    assert status["checkpoint_step"] == run.job.metrics("step")[-1]


@pytest.mark.parametrize("name", ["SIGQUIT", "SIGHUP", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGPWR"])
def test_no_ordinary_signal_ends_a_job_without_its_save(tmp_path, name):
    job = Job(tmp_path, max_steps=10**6)
    options = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)}
    with running(job, env=fake_worker(FAKE_STEP_SECONDS=0.05), **options) as run:
        run.until_step(1)
        signal_each([*run.worker_pids(), run.process.pid], signal.Signals[name])
        run.ends_with(75)
    assert (job.status()["faults"], job.status()["checkpoint_step"]) == ([], job.metrics("step")[-1])


def test_a_closed_terminal_stops_the_job_unless_it_runs_under_nohup(tmp_path):
    job = Job(tmp_path, max_steps=10**6)
    for action in (signal.SIG_IGN, signal.SIG_DFL):
        options = {"preexec_fn": lambda action=action: signal.signal(signal.SIGHUP, action)}
        with running(job, env=fake_worker(FAKE_STEP_SECONDS=0.05), **options) as run:
            step = run.until_step(1)["step"]
            for pid in [run.worker_pids()[0], run.process.pid]:
                os.kill(pid, signal.SIGHUP)
            if action == signal.SIG_IGN:
                assert not run.until_step(step + 5)["stopping"]
            else:
                run.ends_with(75)


def test_a_second_ctrl_c_quits_a_save_that_hangs(tmp_path):
    with endless_fake_job(tmp_path, env={"SHARDRUN_INJECT": "hang:phase=saving"}) as run:
        workers = run.worker_pids()
        os.killpg(run.process.pid, signal.SIGINT)
        run.until(lambda status: status["workers"][0]["phase"] == "saving", "the save began")
        # Interrupts that come at one moment count as one, so this presses until it is heard.
        wait_for(lambda: run.process.send_signal(signal.SIGINT) or run.process.poll(), "the job to quit")
        run.ends_with(130)
    wait_for(lambda: not any(map(is_alive, workers)), "the workers to go")


@pytest.mark.parametrize("whom", ["coordinator", "worker"])
def test_a_stop_before_training_does_not_wait_for_it(tmp_path, whom):
    with running(Job(tmp_path), env=fake_worker(SHARDRUN_INJECT="hang:phase=loading")) as run:
        workers = run.worker_pids()
        os.kill(run.process.pid if whom == "coordinator" else workers[0], signal.SIGTERM)
        run.ends_with(75)
    assert run.job.status()["state"] == "stopped"
