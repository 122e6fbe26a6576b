"""A tiny job, with shuffling and dropout on, for the scripts that kill its processes."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from harness import ROOT, Json, read_rows, status_of, train_command

QUICKSTART = ROOT / "configs/quickstart.json"
ENDLESS = 10**6
PATIENCE_SECONDS = 300


class KillableJob:
    """The quick start, shrunk. Its learning rate changes at every step, but not with the run's length."""

    def __init__(self, output: Path, workers: int, stage: int, save_steps: int) -> None:
        self.output = output
        self.workers = workers
        self.console = output.with_suffix(".txt")
        self.keys = {
            "output_dir": output,
            "device": "cpu",
            "nproc_per_node": workers,
            "zero_stage": stage,
            "config_overrides": "n_embd=32,resid_pdrop=0.1,embd_pdrop=0.1,attn_pdrop=0.1",
            "per_device_train_batch_size": 2,
            "max_train_samples": 50,
            "max_eval_samples": 8,
            "lr_scheduler_type": "constant_with_warmup",
            "warmup_steps": 1000,
            "save_steps": save_steps,
            "save_total_limit": 1,
            "max_restarts": 1000,
        }
        self.process: subprocess.Popen[bytes] | None = None

    def start(self, steps: int = ENDLESS) -> subprocess.Popen[bytes]:
        command = train_command(self.keys | {"max_steps": steps}, str(QUICKSTART))
        with self.console.open("a") as console:
            self.process = subprocess.Popen(command, stdout=console, stderr=console)
        return self.process

    def expect_exit(self, code: int) -> None:
        assert self.process
        if self.process.wait(10 * PATIENCE_SECONDS) != code:
            raise SystemExit(f"{self.console.read_text()}\nexit code {self.process.returncode}, not {code}")

    def kill_coordinator(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def wait_until(self, condition: Callable[[], object], interval: float) -> None:
        assert self.process
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{self.console.read_text()}\nthe job ended or stands still")
            time.sleep(interval)

    def status_when(self, restarts: int, state: str | None = None) -> Json:
        """Waits until that generation's workers exist, and the job is in that state."""
        status: Json = {}

        def reached() -> bool:
            status.update({"workers": []} | status_of(self.output))
            whole = [worker["alive"] for worker in status["workers"]] == [True] * self.workers
            return whole and status["restarts"] == restarts and state in (None, status["state"])

        self.wait_until(reached, 0.02)
        return status

    def metrics(self) -> list[Json]:
        with suppress(FileNotFoundError):
            return read_rows(self.output / "metrics.jsonl")
        return []


def kill_worker(status: Json, rank: int) -> None:
    os.kill(status["workers"][rank]["pid"], signal.SIGKILL)
