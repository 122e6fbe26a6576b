"""Times one Trainer script at stage 3, on shardrun and on DeepSpeed, with only the launcher changed.

    scripts/build programs python && scripts/env python scripts/bench/trainer_speed.py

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

from harness import CACHE, ROOT, Json, install_deepspeed, new_parser, table
from speed import positive
from speed_launch import TUNED_ALLOCATOR

RANKS = 2
ENGINES = ("shardrun", "deepspeed")
LEAST_SPEEDUP = 2
MOST_MEMORY = 0.6
RANK_FLAGS = ("--standalone", f"--nproc_per_node={RANKS}")
# Runs a script. DeepSpeed would first spend minutes compiling collectives that only its inference uses.
WITHOUT_COMPILING = """
import deepspeed, runpy, sys
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def parse_options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a causal language model; default: %(default)s")
    add("--rows", type=positive, default=2, help="of each rank in a step; default: %(default)s")
    add("--length", type=positive, default=128, help="tokens in a row; default: %(default)s")
    add("--rounds", type=positive, default=3, help="launches of each engine; default: %(default)s")
    add("--steps", type=positive, default=5, help="timed steps of a launch; default: %(default)s")
    add("--engines", nargs="+", choices=ENGINES, default=ENGINES, help="default: both")
    add("--untuned", action="store_true", help="keep the usual sizes of buckets, and glibc's defaults")
    return parser.parse_args()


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
        WITHOUT_COMPILING,
    ]


def launch(engine: str, launcher: list[str], options: argparse.Namespace) -> Json:
    environment = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment |= {} if options.untuned else TUNED_ALLOCATOR
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job.json")
        text = ROOT / "configs/quickstart/text.txt"
        job.write_text(json.dumps(vars(options) | {"steps": options.steps + 1, "text": str(text)}))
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

    def median_step(clock: list[float]) -> float:
        return statistics.median(later - earlier for earlier, later in itertools.pairwise(clock))

    return {
        "step_ms": 1e3 * median_step(ranks[0]["ends"]),
        "cpu_ms": 1e3 * statistics.mean(median_step(rank["used"]) for rank in ranks),
        "peak_mb": max(rank["peak_bytes"] for rank in ranks) / 1e6,
        "losses": ranks[0]["losses"],
    }


def median(launches: list[Json], figure: str) -> float:
    return float(statistics.median(one[figure] for one in launches))


def compare(ours: list[Json], theirs: list[Json]) -> None:
    speedup = median(theirs, "step_ms") / median(ours, "step_ms")
    pairs = [peer["step_ms"] / own["step_ms"] for own, peer in itertools.product(ours, theirs)]
    memory = median(ours, "peak_mb") / median(theirs, "peak_mb")
    print(f"\nFaster by {speedup:.2f}x ({min(pairs):.2f}-{max(pairs):.2f})", end="")
    print("" if speedup >= LEAST_SPEEDUP else f", short of {LEAST_SPEEDUP}x")
    print(f"Memory {memory:.2f} of DeepSpeed's" + ("" if memory <= MOST_MEMORY else f", over {MOST_MEMORY}"))
    losses = zip(ours[0]["losses"], theirs[0]["losses"], strict=True)
    if not all(math.isclose(own, peer, rel_tol=0.1) for own, peer in losses):
        sys.exit(f"the losses differ: {ours[0]['losses']} and {theirs[0]['losses']}")


def main() -> None:
    options = parse_options()
    launchers = {engine: launcher_of(engine) for engine in options.engines}
    launches: dict[str, list[Json]] = {engine: [] for engine in launchers}
    for index in range(options.rounds):
        for engine in list(launchers)[:: -1 if index % 2 else 1]:
            launches[engine].append(launch(engine, launchers[engine], options))
            print(f"{engine}: {launches[engine][-1]}", file=sys.stderr)
    rows = [
        [engine, *(f"{median(own, figure):,.0f}" for figure in ("step_ms", "cpu_ms", "peak_mb"))]
        for engine, own in launches.items()
    ]
    print(table(["Engine", "Step, ms", "A rank's CPU, ms", "Peak, MB"], rows))
    if len(launches) == len(ENGINES):
        compare(launches["shardrun"], launches["deepspeed"])


if __name__ == "__main__":
    main()
