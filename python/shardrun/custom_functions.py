"""Makes the forward and the backward of every autograd.Function a scope for pointers.

A C++ extension takes a tensor's pointer without Python's knowledge, and PyTorch has no hook there that could
gather. Nearly all extensions are called from a Function, so its parameters are pinned ahead.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, Function

from . import pointer_scopes
from ._native import is_paged
from .module_methods import Method
from .pointer_scopes import Scope

# A Function with more stands for a part of the model, such as a reversible stack, and not for one kernel.
_MOST_PARAMETERS = 16


def _parameters_for_kernel(function: type[Function], values: Iterable[Any]) -> list[torch.Tensor]:
    # PyTorch's own Functions use only operators and compiled graphs.
    if function.__module__.startswith("torch."):
        return []
    paged = [value for value in values if isinstance(value, torch.Tensor) and is_paged(value)]
    return paged if len(paged) <= _MOST_PARAMETERS else []


def _forward(function: type[Function], *args: Any, **kwargs: Any) -> Any:
    with Scope() as scope:
        for parameter in _parameters_for_kernel(function, args):
            scope.pin(parameter)
        return super(Function.__base__, function).apply(*args, **kwargs)


def _scoped_backward(original: Method) -> Method:
    @functools.wraps(original)
    def backward(context: BackwardCFunction, *args: Any) -> Any:
        with Scope() as scope:
            for parameter in _parameters_for_kernel(context._forward_cls, vars(context).values()):
                scope.pin(parameter)
            return original(context, *args)

    return backward


def _saved_tensors(context: BackwardCFunction) -> tuple[torch.Tensor, ...]:
    """They cannot be pinned sooner, since under activation checkpointing they may be unpacked only once."""
    tensors: tuple[torch.Tensor, ...] = super(BackwardCFunction, context).saved_tensors
    for parameter in _parameters_for_kernel(context._forward_cls, tensors):
        pointer_scopes.pin(parameter)
    return tensors


@functools.cache
def scope_custom_functions() -> None:
    # Function.apply passes each call on to its base class, also where a program has bound it already.
    Function.__base__.apply = classmethod(_forward)
    for name in {"apply", "apply_boxed"} & vars(BackwardCFunction).keys():
        setattr(BackwardCFunction, name, _scoped_backward(getattr(BackwardCFunction, name)))
    BackwardCFunction.saved_tensors = property(_saved_tensors)
