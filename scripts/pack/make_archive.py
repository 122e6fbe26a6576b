"""Packs all that scripts/test-gpu needs on a host that has only pip's PyTorch. scripts/package runs it."""

import argparse
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import project
from bundle import Bundle
from project import ROOT

NAME = "shardrun-gpu-check"
MOST_MIB = 55
SOURCES = ("LICENSE", "configs", "docs/gpu.md", "pyproject.toml", "python/wheel", "scripts", "tests")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--environment", type=Path, required=True, help="the one that it was built in")
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("binaries", nargs="+", help="their paths in the build")
    options = parser.parse_args()
    archive = options.output / f"{NAME}.tar.gz"
    with tempfile.TemporaryDirectory() as work:
        bundle = Bundle(Path(work), options.environment.resolve())
        unwanted = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / "python/shardrun", bundle.root / "python/shardrun", ignore=unwanted)
        for path in options.binaries:
            bundle.add(options.build / path, path)
        # A program seeks the CUDA module in the `lib` beside its own folder.
        (bundle.root / "tests/lib").symlink_to("../lib")
        bundle.write_licenses(bundle.root / "licenses", project.COMPILED_IN)
        (bundle.root / "torch-release").write_text(options.build.name.removeprefix("torch-") + "\n")
        bundle.root.chmod(0o755)
        with tarfile.open(archive, "w:gz", compresslevel=6) as packed:
            packed.add(bundle.root, f"{NAME}/prebuilt")
            for name in project.source_files(*SOURCES):
                packed.add(ROOT / name, f"{NAME}/{name}")
    if (size := archive.stat().st_size / 2**20) > MOST_MIB:
        sys.exit(f"shardrun: {archive} has {size:.1f} MiB, but may have only {MOST_MIB}")
    print(archive)


if __name__ == "__main__":
    main()
