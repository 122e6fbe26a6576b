"""Gives a subprocess simulated GPUs; docs/internals/testing.md says what they check."""

import os
from pathlib import Path

import pytest
from support.jobs import ROOT, command

FAULT_STATUS = 70


def build_folder():
    return Path(command()[0]).resolve().parents[1]


def _ahead_of(variable, path):
    return os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))


def environment(gpus=2, capability=90, **settings):
    """The variables to add. Each of `settings` becomes SHARDRUN_SIMULATED_<NAME>.

    Skips the test in a build without the simulated GPU.
    """
    libraries = build_folder() / "tests/lib"
    library = libraries / "simulated/libsimulated_gpu.so"
    if not library.exists():
        pytest.skip("the simulated GPU needs a build against a LibTorch without CUDA, and without sanitizers")
    settings |= {"gpus": gpus, "capability": capability}
    return {f"SHARDRUN_SIMULATED_{name.upper()}": str(value) for name, value in settings.items()} | {
        "LD_PRELOAD": str(library),
        "LD_LIBRARY_PATH": _ahead_of("LD_LIBRARY_PATH", library.parent),
        "PYTHONPATH": _ahead_of("PYTHONPATH", ROOT / "tests/simulated/site"),
        "SHARDRUN_CUDA_MODULE": str(libraries / "cuda_on_host.so"),
        "FAKE_DRIVER": str(gpus),
    }
