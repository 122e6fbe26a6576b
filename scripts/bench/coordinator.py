"""Measures the coordinator of a large job: the rendezvous, the cost of heartbeats, and the wait for `status`.

scripts/build shardrun simulated-workers && scripts/env python scripts/bench/coordinator.py

The coordinator and its agent are the real ones. The processes that the agent starts only sleep, and one
other process joins in their place, with the worker's own client and a connection for each rank.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from harness import QUICKSTART, Training, new_parser

# It is on this host, but is not the address for which TLS is left out.
TLS_HOST = "127.0.0.2"


def cpu_seconds(pid: int) -> float:
    return float(sum(psutil.Process(pid).cpu_times()[:2]))


def connections(pid: int, address: str) -> int:
    port = int(address.rpartition(":")[2])
    sockets = psutil.Process(pid).net_connections("tcp")
    return sum(one.laddr.port == port and one.status == psutil.CONN_ESTABLISHED for one in sockets)


def start_job(folder: Path, options: argparse.Namespace) -> Training:
    sleeper = folder / "sleeper"
    sleeper.write_text("#!/bin/sh\nexec sleep 3600\n")
    sleeper.chmod(0o700)
    keys = {"device": "cpu", "nproc_per_node": options.workers, "max_restarts": 0}
    keys["heartbeat_timeout"] = options.heartbeat_timeout
    if not options.plain:
        keys["api_address"] = TLS_HOST
    return Training(folder / "out", keys, QUICKSTART, SHARDRUN_WORKER=str(sleeper))


def hold(job: Training, seconds: float, queries: int) -> dict[str, float]:
    pid = job.pid
    cpu, began = cpu_seconds(pid), time.monotonic()
    time.sleep(seconds)
    cores = (cpu_seconds(pid) - cpu) / (time.monotonic() - began)
    waits = []
    for _ in range(queries):
        began = time.monotonic()
        status = job.status()
        waits.append(1000 * (time.monotonic() - began))
        if status["state"] != "running":
            raise SystemExit(f"the job is {status['state']}")
        time.sleep(0.1)
    return {
        "heartbeat_cores": cores,
        "status_median_ms": statistics.median(waits),
        "status_most_ms": max(waits),
        "ranks_heard": sum(worker["phase"] == "backward" for worker in status["workers"]),
        "connections": connections(pid, status["address"]),
        "resident_mb": psutil.Process(pid).memory_info().rss / 1e6,
    }


def measure(job: Training, options: argparse.Namespace) -> dict[str, float]:
    simulator = Path(shutil.which("shardrun") or "").parents[1] / "tests/bin/simulated-workers"
    job.wait_until(lambda: len(job.status()["workers"]) >= options.workers, 0.3)
    address, token = (job.output / ".shardrun/contact").read_text().split()
    environment = os.environ | {"SHARDRUN_COORDINATOR": address, "SHARDRUN_TOKEN": token}
    cpu = cpu_seconds(job.pid)
    with subprocess.Popen(
        [simulator, str(options.workers)], env=environment, stdout=subprocess.PIPE
    ) as ranks:
        try:
            if ranks.stdout is None or not (seconds := ranks.stdout.readline()):
                raise SystemExit("the ranks did not finish their rendezvous")
            rendezvous = {
                "rendezvous_seconds": float(seconds),
                "rendezvous_coordinator_cpu_seconds": cpu_seconds(job.pid) - cpu,
                "rendezvous_ranks_cpu_seconds": cpu_seconds(ranks.pid),
            }
            job.wait_until(lambda: job.status()["step"] >= 2 or ranks.poll() is not None, 0.3)
            return rendezvous | hold(job, options.seconds, options.queries)
        finally:
            ranks.kill()


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--workers", type=int, default=1024)
    parser.add_argument("--seconds", type=float, default=15, help="how long the heartbeats are measured")
    parser.add_argument("--queries", type=int, default=20, help="how often `shardrun status` is timed")
    parser.add_argument("--heartbeat_timeout", type=float, default=10)
    parser.add_argument("--plain", action="store_true", help="without TLS")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, start_job(Path(scratch), options) as job:
        figures = measure(job, options)
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}, indent=2))


if __name__ == "__main__":
    main()
