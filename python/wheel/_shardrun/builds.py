"""Chooses the build for the PyTorch that is installed, without importing it."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

from .releases import CONDA_ADVICE, is_condas, is_supported, release_of, supported_range, version_of

ROOT = Path(__file__).parent
REBUILD = "build it for yours with `pip install --force-reinstall --no-deps --no-cache-dir git+URL`"


class NoBuildError(ImportError):
    """Its message is one line, which says what to do."""


@dataclass(frozen=True)
class Build:
    worker: Path
    modules: Path
    torch_libraries: Path


def find_build() -> Build:
    built = sorted(folder.name for folder in (ROOT / "python").iterdir())
    newest = max(built, key=lambda release: release.split(".")[:2])
    install = f"run `pip install 'torch=={newest}.*'`"
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise NoBuildError(f"PyTorch is not installed; {install}")
    package = Path(spec.origin).parent
    version = version_of(package)
    if is_condas(package):
        raise NoBuildError(CONDA_ADVICE)
    release = release_of(version)
    if release not in built:
        mismatch = f"this shardrun is built for PyTorch {', '.join(built)}, but {version} is installed"
        if is_supported(version):
            raise NoBuildError(f"{mismatch}; {REBUILD}, or {install}")
        raise NoBuildError(f"{mismatch}, and only {supported_range()} can be built for; {install}")
    return Build(ROOT / "bin" / f"shardrun-worker-{release}", ROOT / "python" / release, package / "lib")
