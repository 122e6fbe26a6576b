"""Kills the workers of a tiny job, with shuffling and dropout on.

    scripts/env python scripts/bench/recovery.py time   the time from `kill -9` to the next finished step
    scripts/env python scripts/bench/recovery.py soak   whether random kills leave the bits of an unbroken run

The soak's seed fixes the victims, the kinds of moment and the delays; the rest is up to the scheduler.
"""

import argparse
import os
import random
import signal
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from harness import QUICKSTART, Json, Training, new_parser

ENDLESS = 10**6
MOMENTS = ["start-up", "step", "save", "recovery"]
SAVES_IN_PROGRESS = ".shardrun-partial-*"


class Victim(Training):
    """The quick start, shrunk. Its learning rate changes at every step, but not with the run's length."""

    def __init__(self, output: Path, options: argparse.Namespace, steps: int = ENDLESS) -> None:
        self.workers = options.workers
        keys = {
            "device": "cpu",
            "nproc_per_node": options.workers,
            "zero_stage": options.stage,
            "config_overrides": "n_embd=32,resid_pdrop=0.1,embd_pdrop=0.1,attn_pdrop=0.1",
            "per_device_train_batch_size": 2,
            "max_train_samples": 50,
            "max_eval_samples": 8,
            "lr_scheduler_type": "constant_with_warmup",
            "warmup_steps": 1000,
            "max_steps": steps,
            "save_steps": 7 if options.part == "soak" else 10,
            "save_total_limit": 1,
            "max_restarts": 1000,
        }
        super().__init__(output, keys, QUICKSTART)

    def worker_pids(self, restarts: int, state: str | None = None) -> list[int]:
        """Waits until that generation's workers exist, and the job is in that state."""
        status: Json = {}

        def reached() -> bool:
            status.update(self.status())
            whole = [worker["alive"] for worker in status["workers"]] == [True] * self.workers
            return whole and status["restarts"] == restarts and state in (None, status["state"])

        self.wait_until(reached, 0.02)
        return [worker["pid"] for worker in status["workers"]]

    def wait_for_a_save_to_begin(self) -> None:
        old = set(self.output.glob(SAVES_IN_PROGRESS))
        self.wait_until(lambda: set(self.output.glob(SAVES_IN_PROGRESS)) - old, 0.001)


def seconds_to_recover(job: Victim, restarts: int) -> float:
    pids = job.worker_pids(restarts, state="running")
    steps = len(job.metrics())
    job.wait_until(lambda: len(job.metrics()) > steps + 20, 0.02)

    log = job.output / "logs/rank-0.log"
    beginnings = log.read_text().count("training begins")
    metrics = job.output / "metrics.jsonl"
    killed_at = time.monotonic()
    os.kill(pids[restarts % job.workers], signal.SIGKILL)
    # Files are watched, since `status` would compete with the job for the processor.
    job.wait_until(lambda: log.read_text().count("training begins") > beginnings, 0.005)
    resumed_at = int(log.read_text().rpartition("training begins with ")[2].split()[0])
    began = log.stat().st_mtime_ns
    job.wait_until(lambda: metrics.stat().st_mtime_ns >= began and len(job.metrics()) > resumed_at, 0.005)
    return time.monotonic() - killed_at


def time_recoveries(folder: Path, options: argparse.Namespace) -> None:
    with Victim(folder / "out", options) as job:
        seconds = [seconds_to_recover(job, restarts) for restarts in range(options.kills or 20)]
    print(
        f"kill -9 to the next finished step, {len(seconds)} kills: "
        f"median {statistics.median(seconds):.2f} s, least {min(seconds):.2f} s, most {max(seconds):.2f} s"
    )


def kill_repeatedly(output: Path, moments: list[str], options: argparse.Namespace) -> int:
    """Kills a worker at each moment, in a random order, and then stops the job. Returns its steps."""
    rng = random.Random(options.seed)
    rng.shuffle(moments)
    with ExitStack() as coordinator:
        began = time.monotonic()
        job, restarts = coordinator.enter_context(Victim(output, options)), 0
        job.worker_pids(restarts, state="running")
        start_up_seconds = time.monotonic() - began
        for moment in moments:
            if moment == "start-up":
                # The same command again, after the loss of the coordinator too.
                job.worker_pids(restarts)
                coordinator.close()
                job, restarts = coordinator.enter_context(Victim(output, options)), 0
            pids = job.worker_pids(restarts, state="running" if moment in ("step", "save") else None)
            if moment == "save":
                job.wait_for_a_save_to_begin()
            time.sleep(rng.random() * {"step": 0.5, "save": 0.003}.get(moment, start_up_seconds))
            os.kill(rng.choice(pids), signal.SIGKILL)
            restarts += 1
        job.worker_pids(restarts, state="running")
        job.terminate()
        return len(job.finish(75))


def outcome(output: Path, options: argparse.Namespace, steps: int) -> dict[str, object]:
    """Runs the job to its end, and returns all that must not depend on the kills."""
    with Victim(output, options, steps) as job:
        metrics = job.finish()
    if [line["step"] for line in metrics] != list(range(1, steps + 1)):
        raise SystemExit("metrics.jsonl does not have each step once")
    return {
        "metrics.jsonl": [line | {"step_seconds": None, "tokens_per_second": None} for line in metrics],
        "model.safetensors": (output / "model.safetensors").read_bytes(),
        "the folder's list of files": sorted(path.name for path in output.iterdir()),
    }


def soak(folder: Path, options: argparse.Namespace) -> None:
    moments = [MOMENTS[index % len(MOMENTS)] for index in range(options.kills or 100)]
    steps = kill_repeatedly(folder / "broken", moments, options) + 10
    found, expected = (outcome(folder / name, options, steps) for name in ("broken", "unbroken"))
    for name in expected:
        if found[name] != expected[name]:
            raise SystemExit(f"{name} differs from the unbroken run's; use --folder to keep both")
    counts = ", ".join(f"{moments.count(moment)} aimed at {moment}" for moment in MOMENTS)
    print(f"{len(moments)} kills ({counts}) over {steps} steps: the same bits as an unbroken run")


def main() -> None:
    parts = {"time": time_recoveries, "soak": soak}
    parser = new_parser(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--kills", type=int, help="default: 20 for time, and 100 for soak")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--stage", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="an empty folder in which to keep the runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[options.part](options.folder or Path(scratch), options)


if __name__ == "__main__":
    main()
