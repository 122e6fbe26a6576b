"""Opens the checkpoints that make.py wrote."""

import tarfile
from pathlib import Path
from unittest import mock

import torch
from shardrun import inert_pickle
from shardrun.integrations import ds_engine


def initialize_as_deepspeed(**arguments):
    """Without its line about the engine, since the tests' ranks must be silent."""
    with mock.patch("shardrun.world.note"):
        return ds_engine.initialize(**arguments)


def unpack(folder):
    for path in Path(__file__).parent.glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(folder, filter="data")
    return folder


def expected(folder):
    """What DeepSpeed held when it saved, and at the end of the run."""
    states = torch.load(folder / "expected.pt")
    for state in states.values():
        for key in ("masters", "exp_avg_sq"):
            state[key] = {name: torch.tensor(values) for name, values in state[key].items()}
    return states["saved"], states["final"]


def edit(path, additions):
    torch.save(inert_pickle.load(path.read_bytes(), inert_pickle.StrictUnpickler) | additions, path)
