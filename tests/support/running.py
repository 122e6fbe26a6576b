"""Jobs that a test watches and disturbs while they run."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from support.jobs import DEADLINE, Job, command, wait_for

ENDLESS = 10**6


def fake_worker(**variables):
    """The environment in which shardrun runs tests/launcher/fake_worker.cpp, which starts in a moment."""
    program = Path(shutil.which("shardrun")).parents[1] / "tests/bin/fake-worker"
    return {"SHARDRUN_WORKER": str(program)} | {name: str(value) for name, value in variables.items()}


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def signal_each(pids, number):
    """The first signal may end the job before the last is sent."""
    os.kill(pids[0], number)
    for pid in pids[1:]:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def failure(job):
    return json.loads((job.output / "failure.json").read_text())


class RunningJob:
    def __init__(self, job, process):
        self.job = job
        self.process = process

    @property
    def console(self):
        return (self.job.folder / "console.txt").read_text()

    def until(self, condition, what):
        """Returns the first status that meets the condition."""

        def check():
            assert self.process.poll() is None, f"the job ended before {what}:\n{self.console}"
            answer = subprocess.run(command("status", self.job.output, "--json"), capture_output=True)
            status = json.loads(answer.stdout) if answer.returncode == 0 else None
            return (
                status
                if status and status["coordinator_pid"] == self.process.pid and condition(status)
                else None
            )

        return wait_for(check, what)

    def until_step(self, step, restarts=0):
        return self.until(
            lambda status: (
                status["state"] == "running" and status["step"] >= step and status["restarts"] == restarts
            ),
            f"step {step}",
        )

    def worker_pids(self):
        workers = self.job.keys["nproc_per_node"]
        status = self.until(lambda status: len(status["workers"]) == workers, "its workers had started")
        return [worker["pid"] for worker in status["workers"]]

    def ends_with(self, code):
        assert self.process.wait(DEADLINE) == code, self.console


@contextmanager
def running(job: Job, *flags, **options):
    process = job.start(*flags, **options)
    try:
        yield RunningJob(job, process)
    finally:
        if process.poll() is None:
            os.kill(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def endless_fake_job(folder, env=None, **keys):
    """Two fake workers that have finished a step, and go on until they are stopped."""
    job = Job(folder, **{"max_steps": ENDLESS, "save_steps": ENDLESS} | keys)
    with running(job, env=fake_worker(FAKE_STEP_SECONDS=0.05) | (env or {})) as run:
        run.until_step(1)
        yield run
