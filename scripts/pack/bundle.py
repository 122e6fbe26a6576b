"""Copies programs and libraries out of a build, with what they load from the build's environment."""

import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path

# Every host has it, and a process must have only one.
HOST_LIBRARIES = {"libgcc_s.so.1"}


def patchelf(*arguments: str | Path) -> str:
    return subprocess.check_output(["patchelf", *arguments], text=True)


class Bundle:
    """A folder that can be moved to any host, whose `lib` holds the libraries.

    They get names of their own, since the loader would give a PyTorch or another Python package that asks for
    the usual name our copy, or us theirs.
    """

    def __init__(self, root: Path, environment: Path) -> None:
        self.root = root
        self.environment = environment
        self.names: dict[Path, str] = {}

    def add(self, source: Path, path: str) -> None:
        """`source` is in a build folder, whose own libraries come along."""
        build = next(folder for folder in source.parents if (folder / "build.ninja").exists())
        self._copy(source, self.root / path, [build / "lib", self.environment / "lib"])

    def write_licenses(self, folder: Path, also: set[str]) -> None:
        """Those of the packages that the libraries are from, and of the packages named."""
        bundled = {
            str(path.relative_to(self.environment)) for path in self.names if self.environment in path.parents
        }
        lines = []
        for record in sorted((self.environment / "conda-meta").glob("*.json")):
            package = json.loads(record.read_text())
            if package["name"] in also or bundled.intersection(package["files"]):
                lines.append(f"{package['name']} {package['version']}: {package['license']}\n")
                texts = Path(package["extracted_package_dir"], "info", "licenses")
                if texts.is_dir():
                    shutil.copytree(texts, folder / package["name"], dirs_exist_ok=True)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "THIRD-PARTY").write_text("".join(lines))

    def _library(self, source: Path, folders: list[Path]) -> str:
        if source not in self.names:
            stem, _, version = source.name.partition(".so")
            name = f"{stem}-{hashlib.sha256(source.read_bytes()).hexdigest()[:8]}.so{version}"
            self.names[source] = name
            self._copy(source, self.root / "lib" / name, folders, "--set-soname", name)
        return self.names[source]

    def _copy(self, source: Path, target: Path, folders: list[Path], *changes: str) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        strip = self.environment / "bin" / "x86_64-conda-linux-gnu-strip"
        subprocess.run([strip, "--strip-unneeded", source, "-o", target], check=True)
        target.chmod(0o755)
        renames = []
        needed = patchelf("--print-needed", target).split()
        for name in needed:
            found = next((folder / name for folder in folders if (folder / name).exists()), None)
            if found and name not in HOST_LIBRARIES:
                renames += ["--replace-needed", name, self._library(found.resolve(), folders)]
        if renames or changes:
            patchelf(*renames, *changes, target)
        if "libc10.so" in needed:
            # PyTorch uses the host's C++ library, and two cannot share streams or locales. So that one comes
            # first, and ours gives only the functions that it is too old to have.
            patchelf("--add-needed", "libstdc++.so.6", target)
        # Unlike RUNPATH, RPATH comes before the user's LD_LIBRARY_PATH.
        libraries = os.path.relpath(self.root / "lib", target.parent)
        patchelf("--force-rpath", "--set-rpath", f"$ORIGIN/{libraries}", target)
