"""Measures workers' peak resident memory, as the kernel reports it, on the CPU.

scripts/env python scripts/bench/memory.py sharding   stage 3 on four ranks, against 16P/N
scripts/env python scripts/bench/memory.py plan       `shardrun plan` against the measured peak
scripts/env python scripts/bench/memory.py nvme       NVMe offload under a cap
scripts/env python scripts/bench/memory.py faults     page faults in a steady step
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import Json, new_parser, train, write_job, write_rows

EMPTY: Json = {"model_type": "gpt2", "n_embd": 8, "n_head": 1, "n_layer": 1, "vocab_size": 1000}
GPT2_MEDIUM: Json = {"model_type": "gpt2", "n_embd": 1024, "n_head": 16, "n_layer": 24}
DISTILGPT2: Json = {"model_type": "gpt2", "n_layer": 6}
PLANNED: dict[str, tuple[Json, Json, int]] = {
    "DistilGPT-2, causal LM, bf16, 2 x 128": (DISTILGPT2, {"bf16": True}, 2),
    "DistilBERT, classification, bf16, 8 x 128": (
        {"model_type": "distilbert"},
        {"task": "classification", "bf16": True},
        8,
    ),
    "BERT-small, classification, fp32, 4 x 128": (
        {
            "model_type": "bert",
            "hidden_size": 512,
            "num_attention_heads": 8,
            "num_hidden_layers": 4,
            "intermediate_size": 2048,
        },
        {"task": "classification"},
        4,
    ),
}


def short_job(folder: Path, model: Json, rows: int, length: int, **keys: Any) -> Path:
    """A job of two steps from scratch, on random rows of one length."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    rng = random.Random(0)
    samples: list[Json] = [{"input_ids": rng.choices(range(1, 1000), k=length)} for _ in range(256)]
    if keys.get("task") == "classification":
        samples = [sample | {"label": index % 2} for index, sample in enumerate(samples)]
    write_rows(folder / "train.jsonl", samples)
    return write_job(
        folder, model, per_device_train_batch_size=rows, **{"zero_stage": 3, "max_steps": 2} | keys
    )


def plan(job: Path) -> Json:
    report: Json = json.loads(subprocess.check_output(["shardrun", "plan", job, "--json"]))
    return report


def sharding(scratch: Path) -> bool:
    empty = train(short_job(scratch / "empty", EMPTY, 1, 64, nproc_per_node=4)).peak_bytes
    source = short_job(scratch / "source", GPT2_MEDIUM, 1, 2, max_steps=1, bf16=True, optim="sgd")
    train(source)
    parameters: int = plan(source)["parameters"]
    share = 16 * parameters / 4
    print(
        f"{parameters / 1e6:.0f}M parameters, 16P/N = {share / 1e6:.0f} MB; empty job: {empty / 1e6:.0f} MB"
    )
    ratios = []
    for precision in ("bf16", "fp32"):
        keys = {"model_name_or_path": str(source.parent / "out"), "bf16": precision == "bf16"}
        job = short_job(scratch / "job", GPT2_MEDIUM, 1, 64, nproc_per_node=4, save_strategy="steps", **keys)
        peak = train(job).peak_bytes
        ratios.append((peak - empty) / share)
        print(
            f"{precision}: load, train, save and export peak at {peak / 1e6:.0f} MB: {ratios[-1]:.3f} x 16P/N"
        )
    return max(ratios) <= 1.3


def planned(scratch: Path) -> bool:
    ratios = []
    for name, (model, keys, rows) in PLANNED.items():
        for stage in range(4):
            job = short_job(scratch / "job", model, rows, 128, zero_stage=stage, **keys)
            predicted, peak = plan(job)["job"]["total"]["host"], train(job).peak_bytes
            ratios.append(predicted / peak)
            print(f"{name}, stage {stage}: {predicted / 1e6:.0f} / {peak / 1e6:.0f} MB = {ratios[-1]:.3f}")
    return all(abs(ratio - 1) <= 0.1 for ratio in ratios)


def nvme(scratch: Path) -> bool:
    keys = {"offload_optimizer": "nvme", "offload_param": "nvme", "nvme_path": str(scratch), "bf16": True}
    job = short_job(scratch / "job", GPT2_MEDIUM, 1, 64, save_strategy="steps", **keys)
    state: int = 16 * plan(job)["parameters"]
    cap = state // 4 // 2
    peak = train(job, cap).peak_bytes
    print(f"{state / 1e6:.0f} MB of state; two workers capped at {cap / 1e6:.0f} MB each")
    print(f"the larger peaks at {peak / 1e6:.0f} MB: the state is {state / (2 * peak):.1f} x their memory")
    return peak <= cap


def faults(scratch: Path) -> bool:
    model = {"model_type": "gpt2", "n_embd": 256, "n_head": 4, "n_layer": 4, "vocab_size": 8000}
    short, long = (train(short_job(scratch / "job", model, 2, 64, max_steps=n, bf16=True)) for n in (20, 320))
    per_step = (long.page_faults - short.page_faults) / 300
    print(f"{short.page_faults} faults in 20 steps, {long.page_faults} in 320: {per_step:.2f} a step")
    return True


def main() -> None:
    measurements = {"sharding": sharding, "plan": planned, "nvme": nvme, "faults": faults}
    parser = new_parser(__doc__)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument(
        "--scratch", help="a folder on a disk with 15 GB free (default: the temporary folder)"
    )
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        sys.exit(0 if measurements[options.measurement](Path(scratch)) else 1)


if __name__ == "__main__":
    main()
