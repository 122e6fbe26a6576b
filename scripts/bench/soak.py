"""Kills a job's workers at random moments, and checks that it ends with the bits of an unbroken run.

    scripts/env python scripts/bench/soak.py --kills 100 --seed 0

The seed fixes the victims, the kinds of moment and the delays; the rest is up to the scheduler.
"""

import argparse
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

from harness import new_parser
from killable_job import KillableJob, kill_worker

MOMENTS = ["start-up", "step", "save", "recovery"]
SAVES_IN_PROGRESS = ".shardrun-partial-*"


def wait_for_a_save_to_begin(job: KillableJob) -> None:
    old = set(job.output.glob(SAVES_IN_PROGRESS))
    job.wait_until(lambda: set(job.output.glob(SAVES_IN_PROGRESS)) - old, 0.001)


def kill_repeatedly(job: KillableJob, kills: int, rng: random.Random) -> Counter[str]:
    """Returns how many kills were aimed at each kind of moment."""
    began = time.monotonic()
    job.start()
    job.status_when(restarts=0, state="running")
    start_up_seconds = time.monotonic() - began

    moments = [MOMENTS[index % len(MOMENTS)] for index in range(kills)]
    rng.shuffle(moments)
    restarts = 0
    for moment in moments:
        if moment == "start-up":
            # The same command again, after the loss of the coordinator too.
            job.status_when(restarts)
            job.kill_coordinator()
            job.start()
            restarts = 0
        status = job.status_when(restarts, state="running" if moment in ("step", "save") else None)
        if moment == "save":
            wait_for_a_save_to_begin(job)
        time.sleep(rng.random() * {"step": 0.5, "save": 0.003}.get(moment, start_up_seconds))
        kill_worker(status, rng.randrange(job.workers))
        restarts += 1
    job.status_when(restarts, state="running")
    return Counter(moments)


def outcome(job: KillableJob) -> dict[str, object]:
    """All that must not depend on the kills."""
    return {
        "metrics.jsonl": [line | {"step_seconds": None, "tokens_per_second": None} for line in job.metrics()],
        "model.safetensors": (job.output / "model.safetensors").read_bytes(),
        "the folder's list of files": sorted(path.name for path in job.output.iterdir()),
    }


def soak(folder: Path, options: argparse.Namespace) -> None:
    broken, unbroken = (
        KillableJob(folder / name, options.workers, options.stage, save_steps=7)
        for name in ("broken", "unbroken")
    )
    try:
        moments = kill_repeatedly(broken, options.kills, random.Random(options.seed))
        assert broken.process
        broken.process.send_signal(signal.SIGTERM)
        broken.expect_exit(75)
        steps = len(broken.metrics()) + 10
        for job in (broken, unbroken):
            job.start(steps)
            job.expect_exit(0)
    finally:
        broken.kill_coordinator()
        unbroken.kill_coordinator()

    if [line["step"] for line in broken.metrics()] != list(range(1, steps + 1)):
        raise SystemExit("metrics.jsonl does not have each step once")
    expected = outcome(unbroken)
    for name, found in outcome(broken).items():
        if found != expected[name]:
            raise SystemExit(f"{name} differs from the unbroken run's; use --folder to keep both")
    counts = ", ".join(f"{moments[moment]} aimed at {moment}" for moment in MOMENTS)
    print(f"{options.kills} kills ({counts}) over {steps} steps: the same bits as an unbroken run")


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--stage", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="an empty folder in which to keep both runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        soak(options.folder or Path(scratch), options)


if __name__ == "__main__":
    main()
