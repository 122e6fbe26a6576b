"""Makes torch.nn's methods right for a module whose weights and gradients are in an engine.

Each wraps one of PyTorch's, and changes nothing for any other module.
"""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from . import shards, zero
from ._native import Error

Method = Callable[..., Any]


def wrap(owner: Any, name: str, guard: Method) -> None:
    """Sends the calls of a method to `guard`, with the original before their arguments."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: guard(original, *args, **kwargs)))


def _load_state_dict(
    original: Method,
    module: nn.Module,
    state_dict: Mapping[str, Any],
    strict: bool = True,
    assign: bool = False,
) -> Any:
    named = module.named_parameters(remove_duplicate=False)
    owned = [(name, p, engine) for name, p in named if (engine := shards.find_engine(p))]
    if owned and assign:
        raise Error(
            f"load_state_dict(assign=True) would take {owned[0][0]} from its engine; leave assign out"
        )
    result = original(module, state_dict, strict, assign)
    # That went through the compute type. Inside a gather, one rank may be here alone.
    for name, parameter, engine in owned if not zero.open_gathers else ():
        values = state_dict.get(name)
        if values is not None and values.shape == parameter.shape and parameter.dtype != torch.float32:
            engine.write(parameter, values.detach().float(), "master")
    return result


def _flatten_parameters(original: Method, rnn: nn.RNNBase) -> None:
    """With cuDNN this would move the weights into a storage of its own."""
    if not any(shards.find_engine(parameter) for parameter in rnn.parameters()):
        original(rnn)


def _check_input(
    original: Method, rnn: nn.RNNBase, input: torch.Tensor, batch_sizes: torch.Tensor | None
) -> None:
    """It would refuse an input of another type, which the engine is about to convert."""
    weight = next(rnn.parameters(), None)
    if weight is not None and input.is_floating_point() and shards.find_engine(weight):
        input = torch.empty_like(input, dtype=weight.dtype, device="meta")
    original(rnn, input, batch_sizes)


def _clip(original: Method, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if any(shards.find_engine(parameter) for parameter in parameters):
        warnings.warn(
            "clip_grad_norm_ does nothing here, since the gradients are in the engine; set "
            "gradient_clipping in the configuration",
            stacklevel=5,
        )
    return original(parameters, *args, **kwargs)


def _zero_grad(original: Method, module: nn.Module, set_to_none: bool = True) -> None:
    original(module, set_to_none)
    parameters = set(module.parameters())
    for held in list(shards.live.values()):
        trained = {parameter for parameter in held.names if parameter.requires_grad}
        if trained and trained <= parameters:
            held.native.zero_grad()


@functools.cache
def guard_modules() -> None:
    wrap(nn.Module, "zero_grad", _zero_grad)
    # clip_grad_norm_ looks this up in each call, however it was imported itself.
    wrap(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", _clip)
    wrap(nn.Module, "load_state_dict", _load_state_dict)
    wrap(nn.RNNBase, "flatten_parameters", _flatten_parameters)
    wrap(nn.RNNBase, "check_input", _check_input)
