"""Packs builds against several releases of pip's PyTorch into one wheel. scripts/package runs it."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import project
from bundle import Bundle
from project import ROOT

PLATFORM = "manylinux_2_28_x86_64"
PYTHON_WORKER = Path("python/shardrun/libshardrun-worker.so")
ENTRY_POINTS = """[console_scripts]
shardrun = _shardrun.commands:launcher
shardrun-worker = _shardrun.commands:worker
"""


def add_binaries(bundle: Bundle, builds: list[Path], pythons: list[str]) -> None:
    for path in ("bin/shardrun", "lib/shardrun/cuda.so", "lib/shardrun/parquet.so"):
        bundle.add(builds[0] / path, path)
    for build in builds:
        release = build.name.removeprefix("torch-")
        bundle.add(build / "bin/shardrun-worker", f"bin/shardrun-worker-{release}")
        bundle.add(build / PYTHON_WORKER, f"python/{release}/{PYTHON_WORKER.name}")
        for python in pythons:
            (module,) = build.glob(f"python/shardrun/_native.cpython-{python}-*.so")
            bundle.add(module, f"python/{release}/{module.name}")
    shutil.copy(bundle.environment / "ssl/cacert.pem", bundle.root)


def fill(folder: Path, environment: Path, builds: list[Path], pythons: list[str]) -> None:
    stem = f"shardrun-{project.version()}"
    unwanted = shutil.ignore_patterns("__pycache__", "environments")
    shutil.copytree(ROOT / "python/wheel/_shardrun", folder / "_shardrun", ignore=unwanted)
    shutil.copytree(ROOT / "python/shardrun", folder / "shardrun", ignore=unwanted)
    shutil.copy(ROOT / "python/wheel/_native.py", folder / "shardrun")
    shutil.copytree(ROOT / "configs", folder / f"{stem}.data/data/share/shardrun/configs", ignore=unwanted)
    bundle = Bundle(folder / "_shardrun", environment)
    add_binaries(bundle, builds, pythons)

    info = folder / f"{stem}.dist-info"
    bundle.write_licenses(info / "licenses", project.COMPILED_IN)
    shutil.copy(ROOT / "LICENSE", info / "licenses")
    (info / "METADATA").write_text(project.metadata())
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    tags = "".join(f"Tag: cp{python}-none-{PLATFORM}\n" for python in pythons)
    (info / "WHEEL").write_text(f"Wheel-Version: 1.0\nGenerator: shardrun\nRoot-Is-Purelib: false\n{tags}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--environment", type=Path, required=True, help="the one that they were built in")
    parser.add_argument("--python", nargs="+", required=True, help="the versions that have a module")
    parser.add_argument("--build", type=Path, nargs="+", required=True)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        content = Path(work, "content")
        pythons = [version.replace(".", "") for version in options.python]
        fill(content, options.environment.resolve(), options.build, pythons)
        subprocess.check_output([sys.executable, "-m", "wheel", "pack", content, "-d", work])
        for earlier in options.output.glob("shardrun-*.whl"):
            earlier.unlink()
        (wheel,) = Path(work).glob("*.whl")
        print(shutil.move(wheel, options.output))


if __name__ == "__main__":
    main()
