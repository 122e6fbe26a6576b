"""Compares a LoRA fine-tune on chats with TRL's SFTTrainer and PEFT, in speed and in memory.

    scripts/env python scripts/bench/compare_trl.py

Both train the same adapter of SmolLM2-135M-Instruct on the assistant's turns, for one epoch of the same
generated chats, in equally many steps. The first step is not timed, and padding does not count. Memory is
the sum of the resident peaks of a job's processes. A search first changes one of TRL's settings at a time, on
fewer chats, and keeps each change that is faster.
"""

import json
import math
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from harness import Json, new_parser, rank_environment, read_rows, table, train_command, write_rows

CHATS_IN_A_STEP = 8
# The search takes smaller steps, so that the untimed one is a smaller part of a short run.
SEARCH_CHATS_IN_A_STEP = 4
SEARCH_STEPS = 4
# About as many tokens as two chats have, so that a packed step is as large as any other.
BIN_TOKENS = 512
LEAST_SPEEDUP = 2.5
MOST_MEMORY = 0.6
WORDS = (
    "the a of to and in is that it for on with as at by from river garden engine letter market winter bridge "
    "window doctor paper music answer carry follow measure change open build learn small early bright quiet"
)


class Setting(NamedTuple):
    """TRL's."""

    dtype: str = "bfloat16"
    autocast: bool = False
    batch: int = 1
    grouped: bool = False
    packing: bool = False
    pad_to: int | None = None
    checkpointing: bool = False
    processes: int = 1


class Work(NamedTuple):
    model: str
    lora: Json
    cores: int
    rows: Path
    chats_in_a_step: int


class Result(NamedTuple):
    tokens_per_second: float
    tokens_per_step: float
    peak_bytes: int


def changes(cores: int) -> list[Json]:
    return [
        {"dtype": "float32"},
        {"dtype": "float32", "autocast": True},
        {"batch": 2, "grouped": True},
        {"batch": 4, "grouped": True},
        {"batch": 1, "grouped": False, "packing": True},
        {"pad_to": 32},
        {"checkpointing": True},
        *([{"processes": cores}] if cores > 1 else []),
    ]


def write_chats(path: Path, count: int) -> Path:
    """One to three exchanges, whose lengths are log-normal. No chat is cut."""
    generator = random.Random(0)

    def turn(role: str, median: int) -> Json:
        words = min(math.ceil(generator.lognormvariate(math.log(median), 0.8)), 5 * median)
        return {"role": role, "content": " ".join(generator.choices(WORDS.split(), k=words)) + "."}

    chats: list[Json] = []
    while len(chats) < count:
        exchanges = range(generator.choice((1, 1, 2, 3)))
        messages = [one for _ in exchanges for one in (turn("user", 20), turn("assistant", 50))]
        if sum(len(one["content"].split()) + 8 for one in messages) < BIN_TOKENS - 32:
            chats.append({"messages": messages})
    return write_rows(path, chats)


def resident_peaks(process: int) -> int:
    """Of a process and its descendants, in bytes."""
    total = 0
    with suppress(OSError, IndexError):
        folder = Path(f"/proc/{process}")
        total += 1024 * int(re.findall(r"VmHWM:\s+(\d+)", (folder / "status").read_text())[0])
        for children in folder.glob("task/*/children"):
            total += sum(resident_peaks(int(child)) for child in children.read_text().split())
    return total


def run(command: list[str], folder: Path, environments: list[dict[str, str]]) -> int:
    """Runs the command once with each environment, all at once, and returns their peak memory."""
    log = folder / "console.txt"
    with log.open("w") as console:
        processes = [
            subprocess.Popen(command, env=os.environ | one, stdout=console, stderr=console)
            for one in environments
        ]
    peak = 0
    try:
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            peak = max(peak, sum(resident_peaks(process.pid) for process in processes))
            time.sleep(0.25)
    finally:
        for process in processes:
            process.kill()
    if any(codes):
        sys.exit(f"{log.read_text()}\n{command[0]} failed")
    return peak


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def run_trl(setting: Setting, work: Work) -> Result:
    folder = Path(tempfile.mkdtemp(dir=work.rows.parent))
    samples = work.chats_in_a_step // (2 if setting.packing else 1)
    arguments = {
        "bf16": setting.autocast,
        "per_device_train_batch_size": setting.batch,
        "gradient_accumulation_steps": max(samples // setting.batch // setting.processes, 1),
        "train_sampling_strategy": "group_by_length" if setting.grouped else "random",
        "packing": setting.packing,
        "max_length": BIN_TOKENS,
        "pad_to_multiple_of": setting.pad_to,
        "gradient_checkpointing": setting.checkpointing,
    }
    environments = [{"OMP_NUM_THREADS": str(work.cores)}]
    if setting.processes > 1:
        arguments |= {"ddp_backend": "gloo", "ddp_find_unused_parameters": False}
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        ranks = range(setting.processes)
        environments = [rank_environment(Path(sys.executable), rank, len(ranks)) | meeting for rank in ranks]
    job = {
        "model": work.model,
        "rows": str(work.rows),
        "dtype": setting.dtype,
        "lora": work.lora,
        "arguments": arguments,
    }
    (folder / "job.json").write_text(json.dumps(job))
    script = Path(__file__).with_name("trl_script.py")
    peak = run([sys.executable, str(script), str(folder / "job.json")], folder, environments)
    steps = json.loads((folder / "steps.json").read_text())
    tokens, seconds = (steps[-1][key] - steps[0][key] for key in ("tokens", "time"))
    return Result(tokens / seconds, steps[-1]["tokens"] / len(steps), peak)


def run_shardrun(work: Work, ranks: int) -> Result:
    folder = Path(tempfile.mkdtemp(dir=work.rows.parent))
    keys: dict[str, Any] = {
        "model_name_or_path": work.model,
        "train_file": work.rows,
        "output_dir": folder / "out",
        "device": "cpu",
        "nproc_per_node": ranks,
        "max_length": BIN_TOKENS,
        "per_device_train_batch_size": 1,
        "global_batch_size": max(work.chats_in_a_step // 2, ranks),
        "num_train_epochs": 1,
        "save_strategy": "no",
        "lora_r": work.lora["r"],
        "lora_alpha": work.lora["lora_alpha"],
        "lora_dropout": work.lora["lora_dropout"],
    }
    targets = ["--lora_target_modules", work.lora["target_modules"]] if work.lora["target_modules"] else []
    command = train_command(keys, "--assistant_only_loss", "--packing", "--use_peft", "--bf16", *targets)
    peak = run(command, folder, [{"OMP_NUM_THREADS": str(work.cores // ranks)}])
    steps = read_rows(folder / "out/metrics.jsonl")
    tokens, seconds = (sum(step[key] for step in steps[1:]) for key in ("tokens", "step_seconds"))
    return Result(tokens / seconds, sum(step["tokens"] for step in steps) / len(steps), peak)


def described(setting: Setting) -> str:
    flags = [name for name in ("autocast", "grouped", "packing", "checkpointing") if getattr(setting, name)]
    flags += [f"padded to {setting.pad_to}"] if setting.pad_to else []
    flags += [f"{setting.processes} processes"] if setting.processes > 1 else []
    return ", ".join([f"TRL: {setting.dtype}", f"batch {setting.batch}", *flags])


def show(results: dict[str, Result]) -> None:
    rows = [
        (name, f"{one.tokens_per_second:.0f}", f"{one.tokens_per_step:.0f}", f"{one.peak_bytes / 1e6:.0f}")
        for name, one in results.items()
    ]
    print(
        table(("Trainer", "Real tokens a second", "Tokens a step", "Memory, MB"), rows),
        end="\n\n",
        flush=True,
    )


def search(start: Setting, work: Work) -> Setting:
    best = start
    results = {best: run_trl(best, work)}
    for change in changes(work.cores):
        if (tried := best._replace(**change)) not in results:
            results[tried] = run_trl(tried, work)
        best = max(results, key=lambda one: results[one].tokens_per_second)
    show({described(setting): result for setting, result in results.items()})
    return best


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--no-search", action="store_true", help="take TRL's setting as it is given")
    parser.add_argument("--setting", type=json.loads, default={}, help='for TRL, as in {"batch": 2}')
    parser.add_argument("--only", choices=["trl", "shardrun"], help="run one side, and do not compare")
    parser.add_argument("--all-linear", action="store_true", help="adapt every linear layer")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one with its template"
    )
    parser.add_argument("--cores", type=int, default=min(len(os.sched_getaffinity(0)), 2))
    options = parser.parse_args()
    targets = "all-linear" if options.all_linear else None
    lora = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "target_modules": targets}
    ours: dict[str, Result] = {}
    theirs: dict[str, Result] = {}
    with tempfile.TemporaryDirectory() as name:
        rows = write_chats(Path(name) / "chats.jsonl", options.steps * CHATS_IN_A_STEP)
        work = Work(options.model, lora, options.cores, rows, CHATS_IN_A_STEP)
        if options.only != "trl":
            for ranks in sorted({1, options.cores}):
                ours[f"shardrun, nproc_per_node {ranks}"] = run_shardrun(work, ranks)
        if options.only != "shardrun":
            setting = Setting(**options.setting)
            if not options.no_search:
                few = write_chats(Path(name) / "few.jsonl", SEARCH_STEPS * SEARCH_CHATS_IN_A_STEP)
                setting = search(setting, work._replace(rows=few, chats_in_a_step=SEARCH_CHATS_IN_A_STEP))
            theirs[described(setting)] = run_trl(setting, work)
    show(theirs | ours)
    if options.only:
        return 0
    (trl,) = theirs.values()
    passed = False
    for name, result in ours.items():
        speed, memory = result.tokens_per_second / trl.tokens_per_second, result.peak_bytes / trl.peak_bytes
        print(f"{name}: {speed:.2f} times TRL's speed, in {memory:.2f} of its memory")
        passed |= speed >= LEAST_SPEEDUP and memory <= MOST_MEMORY
    print(f"at least {LEAST_SPEEDUP} times the speed, in at most {MOST_MEMORY}: {'yes' if passed else 'NO'}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
