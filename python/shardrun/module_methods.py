"""Makes torch.nn's methods right for a module whose weights are in an engine.

Each wraps one of PyTorch's, and changes nothing for any other module.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from . import shards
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
    owned = (name for name, parameter in module.named_parameters() if shards.find_engine(parameter))
    if assign and (name := next(owned, None)):
        raise Error(f"load_state_dict(assign=True) would take {name} from its engine; leave assign out")
    return original(module, state_dict, strict, assign)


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


def _group_for_average(original: Method, lists: list[list[torch.Tensor]], **kwargs: Any) -> Any:
    """An AveragedModel that was made before the engine is in fp32, and would refuse 16-bit weights."""
    averages, weights = lists
    if shards.live:
        weights = [weight.to(average.dtype) for average, weight in zip(averages, weights, strict=True)]
    return original([averages, weights], **kwargs)


@functools.cache
def guard_modules() -> None:
    wrap(nn.Module, "load_state_dict", _load_state_dict)
    wrap(nn.RNNBase, "flatten_parameters", _flatten_parameters)
    wrap(nn.RNNBase, "check_input", _check_input)
    if hasattr(torch.optim.swa_utils, "_group_tensors_by_device_and_dtype"):
        wrap(torch.optim.swa_utils, "_group_tensors_by_device_and_dtype", _group_for_average)
