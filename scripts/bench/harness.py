"""What the benchmarks share: their command lines, jobs, files of rows and tables.

It imports no PyTorch, because a child's peak memory starts from the size of the process that forks it.
"""

import argparse
import csv
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
CACHE = Path(os.environ.get("SHARDRUN_CACHE", USER_CACHE / "shardrun"))

Json = dict[str, Any]


def new_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def write_rows(path: Path, rows: Iterable[Json]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path: Path) -> list[Json]:
    """The whole lines of a JSON Lines file, which a job may still be writing."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def read_csv(path: Path) -> list[Json]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def train_command(keys: Json, *words: str) -> list[str]:
    return ["shardrun", "train", *words, *(f"--{key}={value}" for key, value in keys.items())]


def status_of(output: Path) -> Json:
    """What `shardrun status` says of the job in that folder; empty if it does not answer."""
    answer = subprocess.run(["shardrun", "status", output, "--json"], capture_output=True)
    return dict(json.loads(answer.stdout or "{}"))


def write_job(folder: Path, model: Json, **keys: Any) -> Path:
    """A job on two CPU ranks, which trains that model from scratch on the folder's train.jsonl."""
    (folder / "config.json").write_text(json.dumps(model))
    defaults = {
        "model_name_or_path": folder,
        "task": "causal_lm",
        "train_file": "train.jsonl",
        "output_dir": "out",
        "device": "cpu",
        "nproc_per_node": 2,
        "per_device_train_batch_size": 1,
        "max_restarts": 0,
        "save_strategy": "no",
    }
    (folder / "job.json").write_text(json.dumps(defaults | keys, default=str))
    return folder / "job.json"


class Usage(NamedTuple):
    seconds: float
    # Of the job's largest process.
    peak_bytes: int
    # Of all its processes.
    page_faults: int


def train(job: Path, cap: int | None = None) -> Usage:
    """Runs a job to its end. `cap` limits the data of each process, in bytes."""
    limit = (lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))) if cap else None
    start = time.perf_counter()
    process = subprocess.Popen(["shardrun", "train", job], stdout=subprocess.DEVNULL, preexec_fn=limit)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{job} failed")
    return Usage(time.perf_counter() - start, usage.ru_maxrss * 1024, usage.ru_minflt + usage.ru_majflt)
