"""Turns speed.py's launches into Markdown tables."""

import math
import statistics
from collections.abc import Sequence

from harness import Json, table
from speed_launch import PEERS

STAGE_3_PEERS = ("fsdp2", "deepspeed-3")
# AdamW reads a gradient, and reads and writes a master and two moments, all in fp32.
OPTIMIZER_BYTES = 28
# Each contender has its own dropout masks.
LOSS_TOLERANCE = 0.1
NORM_TOLERANCE = 0.25

# The launches of each contender, by its trainer and precision.
Field = dict[tuple[str, str], list[Json]]


def field_of(launches: list[Json], workload: str) -> Field:
    field: Field = {}
    for launch in launches:
        if launch["workload"] == workload and "error" not in launch:
            field.setdefault((launch["trainer"], launch["precision"]), []).append(launch)
    return field


def median(launches: list[Json], key: str) -> float:
    return float(statistics.median(launch[key] for launch in launches))


def best(field: Field, trainers: Sequence[str], precision: str, key: str) -> tuple[str, str] | None:
    entrants = [(trainer, precision) for trainer in trainers if (trainer, precision) in field]
    measured = [entrant for entrant in entrants if field[entrant][0][key] is not None]
    return min(measured, key=lambda entrant: median(field[entrant], key), default=None)


def ratio(above: list[Json], below: list[Json], key: str) -> tuple[float, str]:
    """Of the medians; the text adds the extremes over all pairs of launches."""
    value = median(above, key) / median(below, key)
    pairs = [a[key] / b[key] for a in above for b in below]
    return value, f"{value:.2f}x" + (f" ({min(pairs):.2f}-{max(pairs):.2f})" if len(pairs) > 1 else "")


def verdict(field: Field, ours: str, peers: Sequence[str], precision: str, key: str, required: float) -> str:
    peer = best(field, peers, precision, key)
    if not peer or (ours, "bf16") not in field:
        return "not measured"
    if key == "peak_bytes":
        value, text = ratio(field[ours, "bf16"], field[peer], key)
        met = value <= required
    else:
        value, text = ratio(field[peer], field[ours, "bf16"], key)
        met = value >= required
    return f"{text} {peer[0]}: {'met' if met else '**short**'}"


def requirements(results: Json) -> str:
    precisions = sorted({run["precision"] for run in results["launches"] if run["trainer"] in PEERS})[::-1]
    rows = []
    for name, workload in results["workloads"].items():
        checks = [("Step, against the fastest peer", "shardrun", PEERS, "step_seconds", workload["required"])]
        if not workload["ragged"]:
            checks += [
                ("Python module's step, at stage 3", "module", STAGE_3_PEERS, "step_seconds", 1.3),
                ("Peak memory, at most", "shardrun", ("fsdp2",), "peak_bytes", 0.8),
                ("Launch to the first step's end", "shardrun", PEERS, "first_step_at", 5),
            ]
        field = field_of(results["launches"], name)
        for title, ours, peers, key, required in checks:
            cells = [verdict(field, ours, peers, precision, key, required) for precision in precisions]
            rows.append([workload["title"], title, f"{required:g}x", *cells])
    return table(["Workload", "Measure", "Required", *(f"Peers in {name}" for name in precisions)], rows)


def contenders(results: Json) -> str:
    rows = []
    for name, workload in results["workloads"].items():
        for (trainer, precision), runs in field_of(results["launches"], name).items():
            times = sorted(1000 * run["step_seconds"] for run in runs)
            spread = f" ({times[0]:,.0f}-{times[-1]:,.0f})" if len(runs) > 1 else ""
            first = "" if runs[0]["brief"] else f"{median(runs, 'first_step_at'):.1f}"
            step = f"{statistics.median(times):,.0f}{spread}"
            cpu, peak = 1000 * median(runs, "cpu_seconds"), median(runs, "peak_bytes") / 1e6
            contender = f"{trainer}, {precision}"
            rows.append([workload["title"], contender, len(runs), step, f"{cpu:,.0f}", f"{peak:,.0f}", first])
    header = ["Workload", "Contender", "Launches", "Step, ms", "CPU, ms", "Peak, MB", "First step ends, s"]
    return table(header, rows)


def limits(results: Json) -> str:
    machine = results["machine"]
    peak = results["peak_flops"] or max(machine["flops"].values())
    rows = []
    for name, workload in results["workloads"].items():
        runs = field_of(results["launches"], name).get(("shardrun", "bf16"))
        if not runs:
            continue
        step = median(runs, "step_seconds")
        matmuls = workload["flops"] / peak
        optimizer = OPTIMIZER_BYTES * workload["parameters"] / results["ranks"] / machine["bytes_per_second"]
        times = (f"{1000 * seconds:,.0f}" for seconds in (matmuls, optimizer, step))
        shares = (f"{seconds / step:.0%}" for seconds in (matmuls + optimizer, matmuls))
        rows.append([workload["title"], f"{workload['flops'] / 1e9:,.0f}", *times, *shares])
    header = ["Workload", "GFLOP", "Matmuls, ms", "Optimizer, ms", "Step, ms", "Limit / step", "MFU"]
    return table(header, rows)


def problems(results: Json) -> list[str]:
    """Failed launches, and those that seem to have trained something else than the workload's first."""
    found = []
    references: dict[str, Json] = {}
    for run in results["launches"]:
        who = f"{run['workload']}, {run['trainer']} in {run['precision']}"
        if "error" in run:
            found.append(f"{who} failed with {run['error']}")
            continue
        first = references.setdefault(run["workload"], run)
        # A brief first step sets the weights apart, but by one small update only.
        start = int(run["brief"] or first["brief"])
        checks = [("losses", slice(start, None), LOSS_TOLERANCE)]
        # Without contiguous_gradients DeepSpeed's stage 2 reports another norm, even beside equal losses.
        if not start and "deepspeed-2" not in (run["trainer"], first["trainer"]):
            checks.append(("grad_norms", slice(1), NORM_TOLERANCE))
        for key, steps, tolerance in checks:
            pairs = zip(run[key][steps], first[key][steps], strict=False)
            if not all(a and b and math.isclose(a, b, rel_tol=tolerance) for a, b in pairs):
                found.append(f"{who} has the {key} {run[key]}, and {first['trainer']} has {first[key]}")
    return found


def report(results: Json) -> str:
    machine = results["machine"]
    rates = ", ".join(f"{rate / 1e9:,.0f} in {kind}" for kind, rate in machine["flops"].items())
    hardware = (
        f"{results['ranks']} ranks on {machine['name']}, PyTorch {machine['torch']}. "
        f"One rank alone reaches {machine['bytes_per_second'] / 1e9:,.0f} GB/s, and these GFLOP/s: {rates}."
    )
    return "\n\n".join([hardware, requirements(results), contenders(results), limits(results)])
