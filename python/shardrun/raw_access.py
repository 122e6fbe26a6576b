"""Guards the ways to a tensor's memory that lead through no operator, and so past the engine.

Each wraps a method of PyTorch's, and changes nothing for a tensor that no engine has.
"""

import functools
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import nn

from . import shards
from ._native import Error, is_paged
from .module_methods import Method, wrap


def _refuse(tensor: torch.Tensor, _original: Method | None = None, *_args: Any, **_kwargs: Any) -> NoReturn:
    raise Error(
        f"the parameter {shards.name_of(tensor)} is sharded at stage 3, so it has no memory to point to; "
        "use a clone() or shardrun.zero.GatheredParameters, and for torch.compile a lower stage"
    )


@dataclass(frozen=True)
class _Address:
    """Answers what code asks of an address short of following it: equality and alignment."""

    place: tuple[int, int]
    tensor: torch.Tensor = field(compare=False, repr=False)

    def __mod__(self, alignment: int) -> int:
        return self.place[1] % alignment

    def __index__(self) -> int:
        _refuse(self.tensor)


def _address(tensor: torch.Tensor, _original: Method) -> _Address:
    return _Address(shards.place_of(tensor), tensor)


def _copy(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)


def _pickle(tensor: torch.Tensor, original: Method, protocol: int) -> Any:
    return original(_copy(tensor, "cpu"), protocol)


def _deepcopy(tensor: torch.Tensor, _original: Method, _memo: Any) -> torch.Tensor:
    return _copy(tensor, tensor.device)


def _guard_tensor(name: str, when_paged: Method) -> None:
    original = getattr(torch.Tensor, name)

    @functools.wraps(original)
    def guarded(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_paged(tensor):
            return when_paged(tensor, original, *args, **kwargs)
        return original(tensor, *args, **kwargs)

    setattr(torch.Tensor, name, guarded)


def _state_dict(original: Method, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    state = original(module, *args, **kwargs)
    # A call with a destination is a child's, on the way.
    if args or kwargs.get("destination") is not None or kwargs.get("keep_vars"):
        return state
    copies: dict[Any, torch.Tensor] = {}
    for name, value in state.items():
        if isinstance(value, torch.Tensor) and is_paged(value):
            key = (shards.place_of(value), value.shape, value.stride())
            if key not in copies:
                copies[key] = _copy(value, "cpu")
            state[name] = copies[key].detach()
    return state


@functools.cache
def guard_paged_tensors() -> None:
    _guard_tensor("__reduce_ex__", _pickle)
    _guard_tensor("__deepcopy__", _deepcopy)
    _guard_tensor("data_ptr", _address)
    _guard_tensor("untyped_storage", _refuse)
    _guard_tensor("__dlpack__", _refuse)
    wrap(nn.Module, "state_dict", _state_dict)
