"""Makes `p.grad` and `zero_grad` reach the gradient that is in an engine's shards.

Each wraps something of PyTorch's, and changes nothing for a parameter that no engine has.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils import _foreach_utils

from ._native import Error
from .module_methods import Method, wrap
from .sharded_tensor import ShardedTensor
from .shards import Shards, live, owners
from .sources import GRADIENT, keep_values

_OWN = torch._C.TensorBase.__dict__["grad"]
# Set while PyTorch's zero_grad sees to the parameters that no engine has.
_hidden = False


def _own_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """Autograd leaves one here for the parameter's hooks, and for a parameter that has yet to be sharded."""
    with torch._C.DisableTorchFunction():
        gradient: torch.Tensor | None = _OWN.__get__(parameter)
    return gradient


class _WithoutGraph(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, _anchor: torch.Tensor, gradient: Callable[[], torch.Tensor]) -> torch.Tensor:
        return gradient()

    @staticmethod
    def backward(_context: Any, *_gradients: Any) -> NoReturn:
        raise Error(
            "p.grad is summed over the ranks, and so has no graph; differentiate the result of "
            "torch.autograd.grad(create_graph=True) instead"
        )


def _get(parameter: torch.Tensor) -> torch.Tensor | None:
    shards = None if _hidden else owners.get(id(parameter))
    # The compiler looks at each parameter's gradient, but has no use for it.
    if shards is None or torch._guards.CompileContext.try_get() is not None:
        return _OWN.__get__(parameter)
    if (own := _own_gradient(parameter)) is not None or not shards.state.has_gradient(parameter):
        return own
    shards.assigned.follow(shards, parameter)
    gradient = functools.partial(ShardedTensor.of_slot, shards, parameter, GRADIENT)
    if shards.created_graph:
        return _WithoutGraph.apply(torch.empty(0, requires_grad=True), gradient)
    return gradient()


def _set(parameter: torch.Tensor, values: torch.Tensor | None = None) -> None:
    shards = None if _hidden else owners.get(id(parameter))
    if shards is None or _own_gradient(parameter) is not None:
        with torch._C.DisableTorchFunction():
            _OWN.__set__(parameter, values)
        return
    if values is None:
        release(shards, [parameter])
        shards.state.drop_gradients([parameter])
        return
    if not isinstance(values, torch.Tensor):
        raise TypeError(f"a gradient must be a tensor or None, not {type(values).__name__}")
    if values.shape != parameter.shape or values.is_complex() != parameter.is_complex():
        raise Error(
            f"the parameter {shards.names[parameter]} is {parameter.dtype} {list(parameter.shape)}, and so "
            f"cannot have a gradient of {values.dtype} {list(values.shape)}"
        )
    if isinstance(values, ShardedTensor):
        if values.source is shards.sources.get((id(parameter), GRADIENT)) and values.covers_source():
            return
        values = values.gathered()
    if stepping := shards.stepping():
        stepping.make_room_for_gradient(parameter)
        stepping.just_stepped = False
    release(shards, [parameter])
    shards.state.assign(parameter, GRADIENT, values.to_dense())
    shards.assigned.note(parameter, values)


def release(shards: Shards, parameters: Iterable[torch.Tensor]) -> None:
    """Call it before these gradients are dropped."""
    held = [source for source in shards.sources.values() if source.slot == GRADIENT]
    if held or shards.assigned:
        chosen = set(parameters)
        for parameter in chosen:
            shards.assigned.pop(parameter, None)
        keep_values(source for source in held if source.parameter in chosen)


def clear(shards: Shards, parameters: Iterable[torch.Tensor], set_to_none: bool = True) -> None:
    """As zero_grad, except that a gradient which the engine's step() has counted stays until the update."""
    chosen = shards.names.keys() & set(parameters)
    if not chosen or (shards.accumulating and shards.optimized <= chosen):
        return
    in_order = [parameter for parameter in shards.names if parameter in chosen]
    if not set_to_none:
        shards.state.drop_gradients([p for p in in_order if p not in shards.with_state])
        with torch.no_grad():
            if gradients := [gradient for p in in_order if (gradient := p.grad) is not None]:
                torch._foreach_zero_(gradients)
        return
    release(shards, in_order)
    if shards.with_state <= chosen and shards.with_state and not shards.accumulating:
        shards.created_graph = False
        if stepping := shards.stepping():
            stepping.had_plain_pass = False
        shards.native.zero_grad()
    else:
        shards.state.drop_gradients(in_order)


def zero_grad(
    original: Callable[[bool], None], parameters: Iterable[torch.Tensor], set_to_none: bool
) -> None:
    global _hidden
    parameters = list(parameters)
    for shards in list(live.values()):
        clear(shards, parameters, set_to_none)
    _hidden = True
    try:
        original(set_to_none)
    finally:
        _hidden = False


def _zero_module(original: Method, module: nn.Module, set_to_none: bool = True) -> None:
    zero_grad(functools.partial(original, module), module.parameters(), set_to_none)


def _total_norm(original: Method, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """All ranks clip, so this one may wait for those that have more passes to make."""
    for shards in dict.fromkeys(t.source.shards for t in tensors if isinstance(t, ShardedTensor)):
        shards.state.wait_for_passes()
    return original(tensors, *args, **kwargs)


@functools.cache
def expose_gradients() -> None:
    nn.Parameter.grad = property(_get, _set, _set)
    wrap(nn.Module, "zero_grad", _zero_module)
    # clip_grad_norm_ looks this up in each call, however it was imported itself.
    wrap(torch.nn.utils.clip_grad, "_get_total_norm", _total_norm)
    # The ranks then agree once on the clipping of all gradients, rather than on each.
    _foreach_utils._foreach_supported_types.append(ShardedTensor)
