"""Measures the time from `kill -9` of a worker to the next finished step.

scripts/env python scripts/bench/recovery.py
"""

import statistics
import tempfile
import time
from pathlib import Path

from harness import new_parser
from killable_job import KillableJob, kill_worker


def seconds_to_recover(job: KillableJob, restarts: int) -> float:
    status = job.status_when(restarts, state="running")
    steps = len(job.metrics())
    job.wait_until(lambda: len(job.metrics()) > steps + 20, 0.02)

    log = job.output / "logs/rank-0.log"
    beginnings = log.read_text().count("training begins")
    metrics = job.output / "metrics.jsonl"
    killed_at = time.monotonic()
    kill_worker(status, restarts % job.workers)
    # Files are watched, since `status` would compete with the job for the processor.
    job.wait_until(lambda: log.read_text().count("training begins") > beginnings, 0.005)
    resumed_at = int(log.read_text().rpartition("training begins with ")[2].split()[0])
    began = log.stat().st_mtime_ns
    job.wait_until(lambda: metrics.stat().st_mtime_ns >= began and len(job.metrics()) > resumed_at, 0.005)
    return time.monotonic() - killed_at


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--stage", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        job = KillableJob(Path(scratch) / "out", options.workers, options.stage, save_steps=10)
        try:
            job.start()
            seconds = [seconds_to_recover(job, restarts) for restarts in range(options.kills)]
        finally:
            job.kill_coordinator()
    print(
        f"kill -9 to the next finished step, {options.kills} kills: "
        f"median {statistics.median(seconds):.2f} s, least {min(seconds):.2f} s, most {max(seconds):.2f} s"
    )


if __name__ == "__main__":
    main()
