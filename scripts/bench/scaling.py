"""Measures a step's time and a rank's peak memory at ten times the layers, and on 1 to 8 ranks.

    scripts/build programs && scripts/env python scripts/bench/scaling.py

The model is a GPT-2 from scratch, in bf16 at stage 3, and each rank takes one row of 128 tokens.
"""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from harness import Json, new_parser, table, write_rows
from speed_launch import Job, launch
from speed_workloads import Workload, random_rows

MODEL = Workload("GPT-2", "gpt2", words=8192, rows=1, length=128, width=512, layers=8)
SHALLOW = 4
RANKS = (1, 2, 4, 8)


def measure(workload: Workload, ranks: int, options: argparse.Namespace) -> Json:
    with tempfile.TemporaryDirectory() as scratch:
        folder, steps = Path(scratch), options.steps + 1
        (folder / "config.json").write_text(json.dumps(workload.config()))
        data = write_rows(folder / "rows.jsonl", random_rows(workload, steps * ranks * workload.rows))
        run = launch(Job(workload, folder, data, options.device, ranks, steps), folder)
    if "error" in run:
        sys.exit(f"{workload.layers} layers on {ranks} ranks failed with {run['error']}")
    return run


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=RANKS, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=7, help="timed steps; default: %(default)s")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="default: %(default)s")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to try the script")
    options = parser.parse_args()
    if min(options.steps, *options.ranks) < 1:
        parser.error("--steps and --ranks take positive numbers")
    model = replace(MODEL.tiny(), layers=MODEL.layers) if options.tiny else MODEL
    empty = measure(MODEL.tiny(), 2, options)["peak_bytes"]
    print(f"Cores: {len(os.sched_getaffinity(0))}. A rank of a tiny model peaks at {empty / 1e6:,.0f} MB.")
    for series in ([(SHALLOW, 2), (10 * SHALLOW, 2)], [(model.layers, ranks) for ranks in options.ranks]):
        runs = [measure(replace(model, layers=layers), ranks, options) for layers, ranks in series]
        rows = [
            [
                *sizes,
                *(f"{1000 * run[key]:,.0f}" for key in ("step_seconds", "cpu_seconds")),
                *(f"{(run['peak_bytes'] - base) / 1e6:,.0f}" for base in (0, empty)),
            ]
            for sizes, run in zip(series, runs, strict=True)
        ]
        header = ["Layers", "Ranks", "Step, ms", "CPU of a rank, ms", "Peak, MB", "Above the tiny model, MB"]
        print(f"\n{table(header, rows)}", flush=True)


if __name__ == "__main__":
    main()
