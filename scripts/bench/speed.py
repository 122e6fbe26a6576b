"""Times shardrun at stage 3 against DeepSpeed, FSDP2 and DDP, and prints Markdown tables.

    scripts/build programs python && scripts/env python scripts/bench/speed.py --banking77 train.csv

docs/measurements.md has the method. Exits 1 if a launch fails or its losses stand apart; a ratio that is
short is only printed so.
"""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from harness import CACHE, Json, install_deepspeed, new_parser, write_rows
from speed_launch import OURS, PEERS, Job, launch
from speed_report import best, field_of, problems, report
from speed_workloads import WORKLOADS, Workload, add_workload_options, choose_workloads, rows_of

# Where PyTorch's matmuls are this many times slower in bf16 than in fp32, a peer's bf16 is timed briefly.
EMULATED = 2
PRECISIONS = ("bf16", "fp32")

Contender = tuple[str, str]


def contender(text: str) -> Contender:
    trainer, _, precision = text.partition(":")
    if trainer not in OURS + PEERS or precision not in ("", *PRECISIONS):
        raise argparse.ArgumentTypeError(
            f"{text} is not one of {', '.join(OURS + PEERS)}, with :bf16 or :fp32"
        )
    return trainer, precision


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add_workload_options(parser)
    add(
        "--contenders",
        nargs="*",
        type=contender,
        default=[(trainer, "") for trainer in OURS + PEERS],
        metavar="NAME[:PRECISION]",
        help=f"of {', '.join(OURS + PEERS)}; default: all",
    )
    add("--rounds", type=positive, default=3, help="launches of each contender; default: %(default)s")
    add("--steps", type=positive, default=5, help="timed steps of a launch; default: %(default)s")
    add("--finalists", action="store_true", help="after one round, keep only shardrun and the fastest peer")
    add("--ranks", type=positive, default=2, help="default: %(default)s")
    gpu = Path("/proc/driver/nvidia/version").exists() and os.environ.get("SHARDRUN_FLAVOR") != "cpu"
    add("--device", choices=("cpu", "cuda"), default="cuda" if gpu else "cpu", help="default: %(default)s")
    add("--peak-tflops", type=float, default=0, help="a data sheet's peak, in place of the measured one")
    add("--tiny", action="store_true", help="tiny models, to try the script")
    add("--json", type=Path, metavar="FILE", help="write every launch's figures here")
    add(
        "--include", type=Path, metavar="FILE", help="an earlier --json, for the contenders that are left out"
    )
    add("--cache", type=Path, default=CACHE, help="for DeepSpeed and the weights; default: %(default)s")
    options = parser.parse_args()
    choose_workloads(parser, options)
    if options.include and not options.include.is_file():
        parser.error(f"{options.include} is not a file")
    return options


def model_folder(cache: Path, workload: Workload) -> Path:
    digest = hashlib.sha256(json.dumps(workload.config()).encode()).hexdigest()[:10]
    return cache.absolute() / "bench" / f"{workload.model_type}-{digest}"


def set_up(cache: Path, device: str, workloads: Iterable[Workload]) -> Json:
    """Writes the models that the cache lacks, and returns the machine's limits."""
    configs = {model_folder(cache, workload): workload.config() for workload in workloads}
    missing = {str(folder): keys for folder, keys in configs.items() if not (folder / "parameters").exists()}
    setup = Path(__file__).with_name("speed_setup.py")
    machine: Json = json.loads(subprocess.check_output([sys.executable, setup, device, json.dumps(missing)]))
    return machine


def prepare(options: argparse.Namespace, scratch: Path) -> tuple[dict[str, Job], Json]:
    """Each workload's job, and the results before any launch."""
    workloads = {
        name: WORKLOADS[name].tiny() if options.tiny else WORKLOADS[name] for name in options.workloads
    }
    folders = {name: model_folder(options.cache, workload) for name, workload in workloads.items()}
    machine = set_up(options.cache, options.device, workloads.values())
    jobs, facts = {}, {}
    for name, workload in workloads.items():
        steps, size = options.steps + 1, workload.rows
        count = steps * options.ranks * size
        rows = rows_of(workload, count, options.banking77)
        data = write_rows(scratch / f"{name}.jsonl", rows)
        jobs[name] = Job(workload, folders[name], data, options.device, options.ranks, steps)
        # No launch should be the one that has to fetch the weights from the disk.
        with (folders[name] / "model.safetensors").open("rb") as file:
            hashlib.file_digest(file, "sha256")
        timed = range(options.ranks * size, count, size)
        facts[name] = {
            "title": workload.title,
            "required": workload.required,
            "ragged": not workload.length,
            "parameters": int((folders[name] / "parameters").read_text()),
            "flops": statistics.mean(workload.needed_flops(rows[start : start + size]) for start in timed),
        }
    results = {"machine": machine, "ranks": options.ranks, "peak_flops": 1e12 * options.peak_tflops}
    return jobs, results | {"workloads": facts, "launches": []}


def with_precisions(chosen: list[Contender], emulated: bool) -> list[Contender]:
    """Where bf16 is emulated, a peer's best mode is fp32."""
    contenders = [(name, precision or "bf16") for name, precision in chosen]
    faster = [(name, "fp32") for name, precision in chosen if emulated and name in PEERS and not precision]
    return list(dict.fromkeys(sorted(faster + contenders, key=lambda entrant: entrant[0] in PEERS)))


def finalists(launches: list[Json], workload: str) -> set[Contender | None]:
    field = field_of(launches, workload)
    return {
        best(field, names, mode, "step_seconds") for names in (PEERS, ["shardrun"]) for mode in PRECISIONS
    }


def race(options: argparse.Namespace, jobs: dict[str, Job], results: Json, scratch: Path) -> None:
    flops = results["machine"]["flops"]
    emulated = flops["fp32"] > EMULATED * flops["bf16"]
    contenders = with_precisions(options.contenders, emulated)
    deepspeed = any(trainer.startswith("deepspeed") for trainer, _ in contenders)
    venv = install_deepspeed(options.cache.absolute() / "deepspeed") if deepspeed else Path()
    for turn in range(options.rounds):
        for name, job in jobs.items():
            kept = finalists(results["launches"], name) if options.finalists and turn > 0 else set(contenders)
            # Every other round runs backwards, so that a drifting machine favours nobody.
            for trainer, precision in contenders[:: -1 if turn % 2 else 1]:
                brief = emulated and trainer in PEERS and precision == "bf16"
                if (brief and turn > 0) or (trainer, precision) not in kept:
                    continue
                python = venv if trainer.startswith("deepspeed") else job.python
                own = replace(job, trainer=trainer, precision=precision, python=python)
                run = launch(replace(own, brief=True, steps=2) if brief else own, scratch)
                who = {"workload": name, "trainer": trainer, "precision": precision, "round": turn + 1}
                results["launches"].append(who | run)
                outcome = "failed" if "error" in run else f"{1000 * run['step_seconds']:,.0f} ms"
                print(f"round {turn + 1}, {name}, {trainer} in {precision}: {outcome}", file=sys.stderr)
                save(results, options.json)


def include(results: Json, path: Path) -> None:
    earlier = json.loads(path.read_text())
    present = {(run["workload"], run["trainer"], run["precision"]) for run in results["launches"]}
    for run in earlier["launches"]:
        name = run["workload"]
        if name in results["workloads"] and (name, run["trainer"], run["precision"]) not in present:
            results["launches"].append(run)


def save(results: Json, path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(results, indent=1) + "\n")


def main() -> int:
    options = parse_options()
    with tempfile.TemporaryDirectory() as scratch:
        jobs, results = prepare(options, Path(scratch))
        race(options, jobs, results, Path(scratch))
    if options.include:
        include(results, options.include)
    save(results, options.json)
    print(report(results))
    found = problems(results)
    print(*found, sep="\n", end="\n" if found else "", file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
