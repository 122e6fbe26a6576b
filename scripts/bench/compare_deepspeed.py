"""Trains a tiny GPT-2 under shardrun and under DeepSpeed, from the same files, weights and batches.

    scripts/build programs && scripts/env python scripts/bench/compare_deepspeed.py

Prints a table, and exits 1 unless the learning rates and loss scales are equal and fp32 losses agree to 1e-4.
Both run on the CPU. DeepSpeed is installed into a virtual environment of its own.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from harness import CACHE, Json, Training, install_deepspeed, new_parser, rank_environment

REFERENCE = Path(__file__).with_name("deepspeed_reference.py")
RANKS = 2
FP32_STEPS = 30
FP16_STEPS = 60
LOSS_TOLERANCE = 1e-4
# The two evaluate the same formulas in double precision, in another order.
RATE_TOLERANCE = 1e-12


def block(kind: str, **params: Any) -> Json:
    return {"type": kind, "params": params}


def adam(kind: str, **params: Any) -> Json:
    # DeepSpeed's own Adam would have to be compiled first.
    return block(kind, torch_adam=True, **params)


def case(stage: int, optimizer: Json, scheduler: Json, zero: Json | None = None, **rest: Any) -> Json:
    # Without the sequential gather, DeepSpeed's stage 3 on Gloo now and then gives wrong weights.
    sharding = {
        "stage": stage,
        "stage3_allgather_sequential": True,
        "reduce_bucket_size": 5000,
        "allgather_bucket_size": 5000,
    }
    return {
        "train_micro_batch_size_per_gpu": 4,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": sharding | (zero or {}),
        "optimizer": optimizer,
        "scheduler": scheduler,
    } | rest


def fp16_case(stage: int, **scaler: Any) -> Json:
    """Starts too high and doubles often, so that real overflows come all through the run."""
    schedule = block("WarmupDecayLR", warmup_num_steps=8, warmup_max_lr=1e-3, total_num_steps=FP16_STEPS)
    return case(stage, adam("AdamW"), schedule, fp16={"enabled": True, "initial_scale_power": 22} | scaler)


CYCLE = {
    "cycle_min_lr": 5e-4,
    "cycle_max_lr": 5e-3,
    "cycle_first_step_size": 9,
    "cycle_second_step_size": 12,
    "decay_step_size": 3,
    "decay_lr_rate": 0.5,
    "decay_mom_rate": 0.01,
}
CASES = {
    "z1-warmup": case(1, adam("Adam", lr=3e-3), block("WarmupLR", warmup_min_lr=1e-4, warmup_num_steps=10)),
    "z2-decay": case(
        2,
        adam("AdamW", betas=[0.8, 0.95], weight_decay=0.1),
        block(
            "WarmupDecayLR", warmup_max_lr=5e-3, warmup_num_steps=5, warmup_type="linear", total_num_steps=26
        ),
        train_batch_size=24,
        gradient_clipping=0.5,
    ),
    "z3-cosine": case(
        3,
        adam("AdamW", lr=5e-3, eps=1e-6),
        block(
            "WarmupCosineLR", warmup_min_ratio=0.1, warmup_num_steps=6, cos_min_ratio=0.05, total_num_steps=28
        ),
        zero={"stage3_param_persistence_threshold": 0},
        gradient_accumulation_steps=2,
    ),
    "z3-cycle": case(3, adam("Adam", adam_w_mode=False, weight_decay=0.01), block("OneCycle", **CYCLE)),
    "z2-range": case(
        2,
        block("SGD", lr=0.1, momentum=0.9, nesterov=True, weight_decay=1e-3),
        block(
            "LRRangeTest", lr_range_test_min_lr=0.02, lr_range_test_step_size=4, lr_range_test_staircase=True
        ),
        gradient_clipping=0,
    ),
    "z1-stairs": case(
        1,
        block("Adagrad", eps=1e-6, weight_decay=0.01),
        block(
            "OneCycle", **CYCLE, cycle_first_stair_count=3, cycle_second_stair_count=5, cycle_momentum=False
        ),
    ),
    "z1-fp16": fp16_case(1, loss_scale_window=2, hysteresis=1),
    "z2-fp16": fp16_case(2, loss_scale_window=3, hysteresis=2),
    "z3-fp16": fp16_case(3, loss_scale_window=2, hysteresis=3, consecutive_hysteresis=True),
}


def run_reference(python: Path, folder: Path, part: str, ranks: int) -> None:
    """A rank that fails ends the others."""
    with (folder / "log").open("w") as log, ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            env = os.environ | rank_environment(python, rank, ranks)
            processes.append(
                subprocess.Popen([python, REFERENCE, part, folder], env=env, stdout=log, stderr=log)
            )
            stack.callback(processes[-1].kill)
        if any(process.wait() != 0 for process in processes):
            sys.exit(f"{python} failed:\n{(folder / 'log').read_text()[-4000:]}")


def run_shardrun(folder: Path, name: str, config: Json) -> list[Json]:
    (folder / f"{name}.json").write_text(json.dumps(config))
    job = {
        "model_name_or_path": folder / "model",
        "task": "causal_lm",
        "train_file": folder / "rows.jsonl",
        "train_sampling_strategy": "sequential",
        "max_steps": FP16_STEPS if "fp16" in config else FP32_STEPS,
        "nproc_per_node": RANKS,
        "device": "cpu",
        "deepspeed": folder / f"{name}.json",
    }
    with Training(folder / name, job) as training:
        return training.finish()


def worst_difference(ours: list[Json], theirs: Json, key: str) -> float:
    """Relative; infinite for a value that is missing or not a number."""
    pairs = zip((step[key] for step in ours), theirs[key], strict=True)
    differences = [
        0.0 if a == b else abs(a - b) / max(abs(a), abs(b)) if a is not None else float("inf")
        for a, b in pairs
    ]
    return max(d if d == d else float("inf") for d in differences)


def report(name: str, ours: list[Json], theirs: Json) -> bool:
    config = CASES[name]
    rates = worst_difference(ours, theirs, "learning_rate")
    if "fp16" in config:
        overflows = sum(step["skipped"] for step in ours)
        equal = worst_difference(ours, theirs, "loss_scale") == 0
        agrees = equal and overflows > 0
        outcome = (
            f"scales {'equal' if equal else 'DIFFER'} over {len(ours)} steps, {overflows} of them overflows"
        )
    else:
        losses = worst_difference(ours, theirs, "loss")
        agrees = losses <= LOSS_TOLERANCE
        outcome = f"losses within {losses:.1e}, from {ours[0]['loss']:.2f} to {ours[-1]['loss']:.2f}"
    stage = config["zero_optimization"]["stage"]
    kinds = f"{config['optimizer']['type']} | {config['scheduler']['type']}"
    print(f"| {name} | {stage} | {kinds} | {rates:.1e} | {outcome} |")
    return agrees and rates <= RATE_TOLERANCE


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--venv", type=Path, default=CACHE / "deepspeed", help="default: %(default)s")
    python = install_deepspeed(parser.parse_args().venv.absolute())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        run_reference(python, folder, "prepare", 1)
        ours = {name: run_shardrun(folder, name, config) for name, config in CASES.items()}
        skipped = {name: [step["skipped"] for step in steps] for name, steps in ours.items()}
        (folder / "skipped.json").write_text(json.dumps(skipped))
        run_reference(python, folder, "train", RANKS)
        theirs = json.loads((folder / "reference.json").read_text())
    print("| File | Stage | Optimizer | Schedule | Rates within | Result |\n|---|---|---|---|---|---|")
    agreements = [report(name, ours[name], theirs[name]) for name in CASES]
    return 0 if all(agreements) else 1


if __name__ == "__main__":
    sys.exit(main())
