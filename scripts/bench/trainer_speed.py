"""Times one Trainer script at stage 3, on shardrun and on DeepSpeed, with only the launcher changed.

    scripts/build programs python && scripts/env python scripts/bench/trainer_speed.py --banking77 train.csv

docs/measurements.md has the method. Exits 1 if a launch fails or the losses stand apart; a ratio that is
short is only printed so.
"""

import argparse
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import CACHE, Json, install_deepspeed, new_parser, table, write_rows
from speed import model_folder, positive, set_up
from speed_launch import TUNED_ALLOCATOR
from speed_workloads import WORKLOADS, add_workload_options, choose_workloads, rows_of

RANKS = 2
ENGINES = ("shardrun", "deepspeed")
LEAST_SPEEDUP = 2
MOST_MEMORY = 0.6
RANK_FLAGS = ("--standalone", f"--nproc_per_node={RANKS}")
# Runs a script. DeepSpeed would first spend minutes compiling collectives that only its inference uses.
# Its process now and then aborts while Python shuts down, so that part is skipped.
ON_DEEPSPEED = """
import deepspeed, os, runpy, sys
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
os._exit(0)
"""


def parse_options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add_workload_options(parser)
    add("--rounds", type=positive, default=5, help="launches of each engine; default: %(default)s")
    add("--steps", type=positive, default=5, help="timed steps of a launch; default: %(default)s")
    add("--untuned", action="store_true", help="keep the usual sizes of buckets, and glibc's defaults")
    options = parser.parse_args()
    choose_workloads(parser, options)
    return options


def launcher_of(engine: str) -> list[str]:
    if engine == "shardrun":
        return ["shardrun", "run", *RANK_FLAGS, "--engine=shardrun"]
    python = str(install_deepspeed(CACHE / "deepspeed"))
    return [
        python,
        "-m",
        "torch.distributed.run",
        *RANK_FLAGS,
        "--no_python",
        python,
        "-c",
        ON_DEEPSPEED,
    ]


def prepare(name: str, options: argparse.Namespace, scratch: Path) -> Json:
    """Writes a workload's rows, and returns what the script needs to know."""
    workload, steps = WORKLOADS[name], options.steps + 1
    rows = rows_of(workload, steps * RANKS * workload.rows, options.banking77)
    data = write_rows(scratch / f"{name}.jsonl", rows)
    return {
        "model": str(model_folder(CACHE, workload)),
        "data": str(data),
        "rows": workload.rows,
        "steps": steps,
        "untuned": options.untuned,
    }


def launch(engine: str, launcher: list[str], settings: Json) -> Json:
    environment = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment |= {} if settings["untuned"] else TUNED_ALLOCATOR
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job.json")
        job.write_text(json.dumps(settings))
        script = Path(__file__).with_name("trainer_script.py")
        done = subprocess.run(
            [*launcher, script, job],
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if done.returncode != 0:
            sys.exit(f"{done.stdout[-6000:]}\nthe launch on {engine} failed")
        ranks = [json.loads(Path(folder, f"rank-{rank}.json").read_text()) for rank in range(RANKS)]
    if ("/facade/" in ranks[0]["engine"]) != (engine == "shardrun"):
        sys.exit(f"the launch on {engine} imported {ranks[0]['engine']}")
    steps = [later - earlier for earlier, later in itertools.pairwise(ranks[0]["ends"])]
    return {
        "step_ms": 1e3 * statistics.median(steps),
        "peak_mb": max(rank["peak_bytes"] for rank in ranks) / 1e6,
        "losses": ranks[0]["losses"],
    }


def median(launches: list[Json], figure: str) -> float:
    return float(statistics.median(one[figure] for one in launches))


def compare(title: str, ours: list[Json], theirs: list[Json]) -> tuple[list[str], float, float]:
    """Returns the table's row, how many times faster shardrun is, and its share of the memory."""
    losses = zip(ours[0]["losses"], theirs[0]["losses"], strict=True)
    if not all(math.isclose(own, peer, rel_tol=0.1) for own, peer in losses):
        sys.exit(f"the losses of {title} differ: {ours[0]['losses']} and {theirs[0]['losses']}")
    speedup = median(theirs, "step_ms") / median(ours, "step_ms")
    pairs = [peer["step_ms"] / own["step_ms"] for own, peer in itertools.product(ours, theirs)]
    memory = median(ours, "peak_mb") / median(theirs, "peak_mb")

    def both(figure: str) -> str:
        return f"{median(ours, figure):,.0f} / {median(theirs, figure):,.0f}"

    faster = f"{speedup:.2f}x ({min(pairs):.2f}-{max(pairs):.2f})"
    return [title, both("step_ms"), faster, both("peak_mb"), f"{memory:.2f}"], speedup, memory


def measure(settings: Json, launchers: dict[str, list[str]], rounds: int) -> list[list[Json]]:
    """Returns each engine's launches, which it makes in alternating order."""
    launches: dict[str, list[Json]] = {engine: [] for engine in ENGINES}
    for index in range(rounds):
        for engine in ENGINES[:: -1 if index % 2 else 1]:
            launches[engine].append(launch(engine, launchers[engine], settings))
            print(f"{engine}: {launches[engine][-1]}", file=sys.stderr)
    return list(launches.values())


def main() -> None:
    options = parse_options()
    launchers = {engine: launcher_of(engine) for engine in ENGINES}
    set_up(CACHE, "cpu", (WORKLOADS[name] for name in options.workloads))
    results = []
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            ours, theirs = measure(prepare(name, options, Path(scratch)), launchers, options.rounds)
        results.append(compare(WORKLOADS[name].title, ours, theirs))
    rows, speedups, memories = zip(*results, strict=True)
    print(
        table(["Workload", "Step, ms: shardrun / DeepSpeed", "Faster by", "Peak, MB", "Memory"], list(rows))
    )
    speedup, memory = statistics.geometric_mean(speedups), statistics.geometric_mean(memories)
    print(f"\nGeometric means: {speedup:.2f}x as fast, in {memory:.2f} of the memory.")
    if speedup < LEAST_SPEEDUP or memory > MOST_MEMORY:
        print(f"That is short of {LEAST_SPEEDUP}x in {MOST_MEMORY}.")


if __name__ == "__main__":
    main()
