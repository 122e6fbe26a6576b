"""Launches one contender, and measures it from outside, so that all are timed by the same clock."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from harness import Json, rank_environment, read_rows, train_command
from speed_workloads import LEARNING_RATE, MAX_GRAD_NORM, WEIGHT_DECAY, Workload

OURS = ("shardrun", "module")
PEERS: tuple[str, ...] = ("ddp", "fsdp2", "deepspeed-1", "deepspeed-2", "deepspeed-3")
# With these glibc keeps freed memory, which PyTorch would otherwise fault in again at every step.
TUNED_ALLOCATOR = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(1 << 40))

Command = tuple[list[str], dict[str, str]]


@dataclass(frozen=True)
class Job:
    workload: Workload
    model: Path
    data: Path
    device: str
    ranks: int
    steps: int
    trainer: str = "shardrun"
    precision: str = "bf16"
    # The first step takes two tokens, and only creates the optimizer's state.
    brief: bool = False
    python: Path = Path(sys.executable)


def native_command(job: Job, folder: Path) -> Command:
    keys = {
        "model_name_or_path": job.model,
        "task": job.workload.task,
        "train_file": job.data,
        "train_sampling_strategy": "sequential",
        "per_device_train_batch_size": job.workload.rows,
        "max_steps": job.steps,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "weight_decay": WEIGHT_DECAY,
        "max_grad_norm": MAX_GRAD_NORM,
        "bf16": json.dumps(job.precision == "bf16"),
        "zero_stage": 3,
        "device": job.device,
        "nproc_per_node": job.ranks,
        "max_restarts": 0,
        "save_strategy": "no",
        "output_dir": folder,
    }
    return train_command(keys), {"OMP_NUM_THREADS": "1"}


def python_commands(job: Job, folder: Path) -> list[Command]:
    """The ranks start directly: torchrun would add an import of PyTorch to their start-up."""
    described = vars(job) | {"task": job.workload.task, "rows": job.workload.rows}
    (folder / "job.json").write_text(json.dumps(described | {"bf16": job.precision == "bf16"}, default=str))
    words = [str(job.python), str(Path(__file__).with_name("speed_rank.py")), str(folder / "job.json")]
    environments = (rank_environment(job.python, rank, job.ranks, job.device) for rank in range(job.ranks))
    return [(words, environment | TUNED_ALLOCATOR) for environment in environments]


def family(processes: list[psutil.Popen]) -> list[psutil.Process]:
    members = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            members += [process, *process.children(recursive=True)]
    return members


def cpu_seconds(processes: list[psutil.Popen]) -> float:
    total = 0.0
    for member in family(processes):
        with suppress(psutil.NoSuchProcess):
            total += sum(member.cpu_times()[:4])
    return total


@contextmanager
def gpu_samples(job: Job, path: Path) -> Iterator[None]:
    """Leaves each GPU's memory in use, in MiB, a line at a time."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=50"]
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(job.ranks)))
    with path.open("w") as file, subprocess.Popen([*query, f"--id={gpus}"], stdout=file) as sampler:
        try:
            yield
        finally:
            sampler.terminate()


def watch(job: Job, processes: list[psutil.Popen], metrics: Path) -> tuple[list[float], list[float], int]:
    """The clock and the CPU time at each step's end, and the largest process's peak in bytes."""
    ends: list[float] = []
    used: list[float] = []
    running, peak, size, before = list(processes), 0, 0, time.monotonic()
    while running:
        time.sleep(0.001 if job.device == "cuda" else 0.005)
        for process in list(running):
            pid, status, usage = os.wait4(process.pid, os.WNOHANG)
            if status != 0:
                raise ChildProcessError(f"exit code {os.waitstatus_to_exitcode(status)}")
            if pid:
                running.remove(process)
                peak = max(peak, usage.ru_maxrss * 1024)
        now = time.monotonic()
        if metrics.exists() and metrics.stat().st_size > size:
            text = metrics.read_bytes()
            size, new = len(text), text.count(b"\n") - len(ends)
            ends += [before + (now - before) * (index + 1) / new for index in range(new)]
            used += [cpu_seconds(processes)] * new
        before = now
    return ends, used, peak


def launch(job: Job, scratch: Path) -> Json:
    """A failure is the result's `error`."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch)))
        log = stack.enter_context((scratch / "log").open("w+"))
        commands = (
            [native_command(job, folder)] if job.trainer == "shardrun" else python_commands(job, folder)
        )
        if job.device == "cuda":
            stack.enter_context(gpu_samples(job, scratch / "gpus"))
        start = time.monotonic()
        processes = [
            psutil.Popen(words, env=os.environ | extra, stdout=log, stderr=log) for words, extra in commands
        ]
        try:
            ends, used, peak = watch(job, processes, folder / "metrics.jsonl")
        except ChildProcessError as error:
            return {"error": f"{error}:\n{Path(log.name).read_text()[-3000:]}"}
        finally:
            for member in family(processes):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        steps = read_rows(folder / "metrics.jsonl")
    if job.device == "cuda":
        peak = max(map(int, (scratch / "gpus").read_text().split())) << 20
    seconds = [later - earlier for earlier, later in itertools.pairwise(ends)]
    return {
        "step_seconds": statistics.median(seconds),
        "all_step_seconds": seconds,
        "cpu_seconds": statistics.median(b - a for a, b in itertools.pairwise(used)) / job.ranks,
        "first_step_at": None if job.brief else ends[0] - start,
        "peak_bytes": peak,
        "losses": [step["loss"] for step in steps],
        "grad_norms": [step["grad_norm"] for step in steps],
        "brief": job.brief,
    }
