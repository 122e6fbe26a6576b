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
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
CACHE = Path(os.environ.get("SHARDRUN_CACHE", USER_CACHE / "shardrun"))
QUICKSTART = ROOT / "configs/quickstart.json"
DEEPSPEED = "deepspeed==0.19.6"
PATIENCE_SECONDS = 300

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


def train_command(keys: Json, *words: str | Path) -> list[str]:
    return ["shardrun", "train", *map(str, words), *(f"--{key}={value}" for key, value in keys.items())]


class Training(subprocess.Popen[bytes]):
    """`shardrun train` in the background. Leaving its `with` block kills it, and its workers end with it."""

    def __init__(self, output: Path, keys: Json, *words: str | Path, **environment: str) -> None:
        self.output = output
        self.console = output.with_suffix(".txt")
        command = train_command(keys | {"output_dir": output}, *words)
        with self.console.open("a") as console:
            super().__init__(command, env=os.environ | environment, stdout=console, stderr=console)

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.wait()

    def wait_until(self, condition: Callable[[], object], interval: float) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{self.console.read_text()}\nthe job ended or stands still")
            time.sleep(interval)

    def finish(self, code: int = 0) -> list[Json]:
        """Waits for that exit code, and returns the metrics."""
        if self.wait(10 * PATIENCE_SECONDS) != code:
            sys.exit(f"{self.console.read_text()}\nexit code {self.returncode}, not {code}")
        return self.metrics()

    def metrics(self) -> list[Json]:
        with suppress(FileNotFoundError):
            return read_rows(self.output / "metrics.jsonl")
        return []

    def status(self) -> Json:
        """What `shardrun status` says. A job that does not answer has no workers."""
        answer = subprocess.run(["shardrun", "status", self.output, "--json"], capture_output=True)
        return {"workers": [], **json.loads(answer.stdout or "{}")}


def finetune(output: Path, keys: Json, *flags: str) -> Json:
    """Runs a job on this console, from a file beside its output folder, and returns its results."""
    job = output.with_suffix(".json")
    job.write_text(json.dumps(keys | {"output_dir": output}, indent=2, default=str) + "\n")
    subprocess.run(["shardrun", "train", job, *flags], check=True)
    return dict(json.loads((output / "all_results.json").read_text()))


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


def install_deepspeed(venv: Path) -> Path:
    python = venv / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", "--system-site-packages", venv], check=True)
    install = [str(python), "-m", "pip", "install", "--quiet", "--no-build-isolation", DEEPSPEED]
    subprocess.run(install, check=True, env=os.environ | {"DS_BUILD_OPS": "0"})
    return python


def rank_environment(python: Path, rank: int, ranks: int, device: str = "cpu") -> dict[str, str]:
    """What a launcher would add to the environment of a Python script's rank."""
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)),
        "DS_ACCELERATOR": device,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "HF_HUB_OFFLINE": "1",
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
    }
