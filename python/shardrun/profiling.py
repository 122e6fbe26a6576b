"""Keeps PyTorch's profiler from asking a stage 3 parameter for an address that it does not have."""

import functools
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ._native import show_profiler_stand_ins
from .module_methods import Method, wrap

# The tracer of Python's stacks knows calls of modules and optimizers by these code objects. It then reads the
# addresses of their parameters, and aborts the process if that fails.
_KNOWN_CODE = {
    function: function.__code__ for function in (nn.Module._wrapped_call_impl, Optimizer._optimizer_step_code)
}


def _disguise_calls(on: bool) -> None:
    """With copies of their code, they are traced like any other function."""
    for function, code in _KNOWN_CODE.items():
        function.__code__ = code.replace() if on else code


def _start_trace(original: Method, profiler: Any) -> None:
    if profiler.record_shapes:
        show_profiler_stand_ins(True)
    original(profiler)
    # Not before, since the tracer learns the code objects as it first starts.
    if profiler.with_stack:
        _disguise_calls(True)


def _exit(original: Method, profiler: Any, *error: Any) -> Any:
    try:
        return original(profiler, *error)
    finally:
        # A profiler that is not enabled may end inside one that is.
        if profiler.enabled:
            show_profiler_stand_ins(False)
            _disguise_calls(False)


@functools.cache
def guard_profiler() -> None:
    wrap(torch.autograd.profiler.profile, "_start_trace", _start_trace)
    wrap(torch.autograd.profiler.profile, "__exit__", _exit)
    if torch.autograd.profiler._is_profiler_enabled:
        show_profiler_stand_ins(True)
        _disguise_calls(True)
