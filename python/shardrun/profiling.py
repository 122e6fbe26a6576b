"""Keeps PyTorch's profiler from asking a stage 3 parameter for an address that it does not have."""

import functools
from typing import Any

import torch

from .module_methods import Method, wrap
from .shards import live
from .world import note


@functools.cache
def _explain() -> None:
    note("the profiler records no shapes or FLOPs at stage 3; profile at stage 2 for those")


def _prepare_trace(original: Method, profiler: Any) -> None:
    """With each shape it reads the address. That fails, and it then gives operators one another's shapes."""
    if profiler.record_shapes and any(shards.stage == 3 for shards in live.values()):
        profiler.record_shapes = profiler.with_flops = False
        _explain()
    original(profiler)


@functools.cache
def guard_profiler() -> None:
    wrap(torch.autograd.profiler.profile, "_prepare_trace", _prepare_trace)
