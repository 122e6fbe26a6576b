"""What the tests' ranks share. pytest's own process must not get the facade, so tests import it inside."""

import os
import sys
from pathlib import Path

import shardrun
import torch
from shardrun.integrations import hooks

FACADE = str(Path(shardrun.__file__).with_name("facade"))


def start_afresh():
    """Does what `shardrun run` does to a Python, and forgets what Accelerate has been told."""
    if FACADE not in sys.path:
        sys.path.insert(0, FACADE)
        hooks.install()
    from accelerate.state import AcceleratorState, GradientState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)


def assert_moved_alike(actual, expected, initial, tolerance=2e-3):
    """The error of all weights together, as a share of the distance that they moved."""
    assert actual.keys() >= initial.keys()
    error, moved = (
        torch.cat([(other[name].float() - expected[name]).flatten() for name in initial]).norm()
        for other in (actual, initial)
    )
    assert moved > 0 and error <= tolerance * moved, f"off by {error:.3g} of {moved:.3g}"
