"""Prints the CUDA kernels' registers, spills and widest memory accesses. It needs nvcc and a build.

python scripts/bench/cuda_code.py [--architecture sm_90]... [kernels/cuda/norms.cu ...]

It exits 1 if a kernel spills or uses local memory, or moves arrays without wide loads and stores.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from harness import ROOT, new_parser, table

# As in kernels/cuda/CMakeLists.txt.
ARCHITECTURES = ("sm_70", "sm_75", "sm_80", "sm_90", "sm_100", "sm_120")
BUILDS = Path(os.environ.get("SHARDRUN_BUILD_DIR", ROOT / "build")).resolve()
GENERATED = BUILDS.glob("*/kernels/optimizers/list")
FLAGS = ("-std=c++20", "--fmad=false", f"-I{ROOT}", *(f"-I{folder}" for folder in GENERATED))
# The bytes that the widest load and store must have, where that is not 16. A pack of four 16-bit numbers
# has 8, and some kernels write only a sum or two.
NARROWER = {
    "add_bands": (16, 8),
    "convert": (8, 8),
    "drift": (16, 4),
    "forward": (16, 8),
    "lamb_norms": (16, 8),
    "sum": (8, 4),
}


@dataclass
class Variant:
    architecture: str
    registers: int
    local_bytes: int
    load_bytes: int
    store_bytes: int


def widest(instruction: str, code: str) -> int:
    accesses = re.findall(rf"\b{instruction}\.global(?:\.nc|\.wb)?(?:\.v(\d))?\.[a-z](\d+)", code)
    return max(int(lanes or 1) * int(bits) // 8 for lanes, bits in accesses)


def nvcc(*arguments: str, folder: str | None = None) -> subprocess.CompletedProcess[str]:
    command = ["nvcc", "-ccbin", os.environ.get("CXX", "g++"), *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return done


def variants(sources: list[Path], architecture: str) -> list[tuple[str, Variant]]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "all.cu").write_text("".join(f'#include "{source.resolve()}"\n' for source in sources))
        done = nvcc(
            *FLAGS, f"-arch={architecture}", "-cubin", "--keep", "-Xptxas=-v", "all.cu", folder=folder
        )
        ptx = Path(folder, "all.ptx").read_text()
    bodies = {entry.partition("(")[0]: entry for entry in ptx.split(".entry ")[1:]}
    found = []
    usage = (
        r"entry function '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers"
    )
    for symbol, stack, spills, registers in re.findall(usage, done.stderr, re.DOTALL):
        # CUB brings an empty kernel of its own, and so does the module.
        if (names := re.findall(r"\d([a-z_]+)_kernel", symbol)) and names[-1] != "probe":
            widths = widest("ld", bodies[symbol]), widest("st", bodies[symbol])
            found.append(
                (names[-1], Variant(architecture, int(registers), int(stack) + int(spills), *widths))
            )
    return found


def span(values: list[int]) -> str:
    return str(values[0]) if min(values) == max(values) else f"{min(values)}-{max(values)}"


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("sources", nargs="*", type=Path, default=sorted(ROOT.glob("kernels/cuda/*.cu")))
    parser.add_argument("--architecture", action="append", help="by default, all that the build takes")
    arguments = parser.parse_args()
    if not shutil.which("nvcc"):
        sys.exit(
            "nvcc is not on PATH; install the CUDA toolkit, or use scripts/env with SHARDRUN_FLAVOR=cuda"
        )
    kernels: dict[str, list[Variant]] = defaultdict(list)
    known = nvcc("--list-gpu-code").stdout.split()
    architectures = arguments.architecture or [one for one in ARCHITECTURES if one in known]
    for architecture in architectures:
        for name, variant in variants(arguments.sources, architecture):
            kernels[name].append(variant)

    headings = [f"Registers, {one}" for one in architectures] + ["Local bytes", "Widest load", "Widest store"]
    rows, failed = [], []
    for name, all_variants in kernels.items():
        registers = [[v.registers for v in all_variants if v.architecture == one] for one in architectures]
        local = [v.local_bytes for v in all_variants]
        loads, stores = [v.load_bytes for v in all_variants], [v.store_bytes for v in all_variants]
        rows.append([f"`{name}`", *map(span, [*registers, local, loads, stores])])
        load, store = NARROWER.get(name, (16, 16))
        if max(local) > 0 or min(loads) < load or min(stores) < store:
            failed.append(name)
    print(table(["Kernel", *headings], rows))
    if failed:
        sys.exit(f"these use local memory or narrow accesses: {', '.join(failed)}")


if __name__ == "__main__":
    main()
