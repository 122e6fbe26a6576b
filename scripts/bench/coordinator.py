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
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from harness import ROOT, new_parser, status_of

# It is on this host, but is not the address for which TLS is left out.
TLS_HOST = "127.0.0.2"


@contextmanager
def started(command: list[Any], **options: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def cpu_seconds(pid: int) -> float:
    return float(sum(psutil.Process(pid).cpu_times()[:2]))


def connections(pid: int, address: str) -> int:
    port = int(address.rpartition(":")[2])
    sockets = psutil.Process(pid).net_connections("tcp")
    return sum(one.laddr.port == port and one.status == psutil.CONN_ESTABLISHED for one in sockets)


@contextmanager
def coordinator(folder: Path, workers: int, flags: list[str]) -> Iterator[int]:
    """Yields its pid once the agent has started every rank's process. They end with it."""
    sleeper = folder / "sleeper"
    sleeper.write_text("#!/bin/sh\nexec sleep 3600\n")
    sleeper.chmod(0o700)
    command = ["shardrun", "train", ROOT / "configs/quickstart.json", "--output_dir", folder / "out"]
    command += ["--device", "cpu", "--nproc_per_node", str(workers), "--max_restarts", "0", *flags]
    with started(
        command, env=os.environ | {"SHARDRUN_WORKER": str(sleeper)}, stdout=subprocess.DEVNULL
    ) as job:
        while len(status_of(folder / "out").get("workers", [])) < workers:
            if job.poll() is not None:
                raise SystemExit(f"the coordinator exited with {job.returncode}")
            time.sleep(0.3)
        yield job.pid


def hold(pid: int, output: Path, seconds: float, queries: int) -> dict[str, float]:
    cpu, began = cpu_seconds(pid), time.monotonic()
    time.sleep(seconds)
    cores = (cpu_seconds(pid) - cpu) / (time.monotonic() - began)
    waits = []
    for _ in range(queries):
        began = time.monotonic()
        status = status_of(output)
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


def measure(options: argparse.Namespace, folder: Path) -> dict[str, float]:
    simulator = Path(shutil.which("shardrun") or "").parents[1] / "tests/bin/simulated-workers"
    flags = ["--heartbeat_timeout", str(options.heartbeat_timeout)]
    with coordinator(
        folder, options.workers, flags + ([] if options.plain else ["--api_address", TLS_HOST])
    ) as pid:
        address, token = (folder / "out/.shardrun/contact").read_text().split()
        environment = os.environ | {"SHARDRUN_COORDINATOR": address, "SHARDRUN_TOKEN": token}
        cpu = cpu_seconds(pid)
        with started([simulator, options.workers], env=environment, stdout=subprocess.PIPE) as ranks:
            if ranks.stdout is None or not (seconds := ranks.stdout.readline()):
                raise SystemExit("the ranks did not finish their rendezvous")
            rendezvous = {
                "rendezvous_seconds": float(seconds),
                "rendezvous_coordinator_cpu_seconds": cpu_seconds(pid) - cpu,
                "rendezvous_ranks_cpu_seconds": cpu_seconds(ranks.pid),
            }
            while status_of(folder / "out")["step"] < 2 and ranks.poll() is None:
                time.sleep(0.3)
            return rendezvous | hold(pid, folder / "out", options.seconds, options.queries)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--workers", type=int, default=1024)
    parser.add_argument("--seconds", type=float, default=15, help="how long the heartbeats are measured")
    parser.add_argument("--queries", type=int, default=20, help="how often `shardrun status` is timed")
    parser.add_argument("--heartbeat_timeout", type=float, default=10)
    parser.add_argument("--plain", action="store_true", help="without TLS")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        figures = measure(options, Path(scratch))
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}, indent=2))


if __name__ == "__main__":
    main()
