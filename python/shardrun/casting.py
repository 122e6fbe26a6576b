"""Brings a model's inputs and buffers to the compute type."""

import copy
import dataclasses
from collections import UserDict
from typing import Any

import torch


def cast(value: Any, dtype: torch.dtype, enclosing: tuple[int, ...] = ()) -> Any:
    """Looks inside containers and dataclasses. One that holds nothing to cast is returned itself."""
    if dtype == torch.float32:
        return value
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if id(value) in enclosing:
        return value
    changes = {
        key: new
        for key, old in _members(value).items()
        if (new := cast(old, dtype, (*enclosing, id(value)))) is not old
    }
    return _with_changes(value, changes) if changes else value


def _members(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict | UserDict):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}


def _with_changes(value: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        members = [changes.get(index, member) for index, member in enumerate(value)]
        return getattr(value, "_make", type(value))(members)
    result = copy.copy(value)
    for key, member in changes.items():
        if isinstance(value, dict | UserDict | list):
            result[key] = member
        else:
            # A dataclass may be frozen.
            object.__setattr__(result, key, member)
    return result


def _buffer_type(name: str, buffer: torch.Tensor, dtype: torch.dtype) -> torch.dtype:
    """The compute type, except for rotary frequencies and for positions, which rounding would ruin."""
    if not buffer.is_floating_point() or buffer.dtype == dtype or "freq" in name.rpartition(".")[2]:
        return buffer.dtype
    rounds_positions = buffer.equal(buffer.round()) and not buffer.equal(buffer.to(dtype).to(buffer.dtype))
    return buffer.dtype if rounds_positions else dtype


def place_buffers(model: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    for name, buffer in model.named_buffers():
        buffer.data = buffer.to(device, _buffer_type(name, buffer, dtype))
    for parameter in model.parameters():
        if not parameter.is_floating_point():
            parameter.data = parameter.to(device)
