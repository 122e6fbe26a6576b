"""Offers each new tensor of a parameter to zero.Init's shards, which library/init_storage.h describes."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from . import _native
from ._native import is_init_sharded
from .world import init_distributed

_Method = Callable[..., Any]
_DATA: Any = torch.Tensor.data

_open_blocks = 0
# The process and the thread that may wait for the other ranks.
_builder: tuple[int, int] | None = None


def _is_builder() -> bool:
    return _builder == (os.getpid(), threading.get_ident())


def in_block() -> bool:
    return _open_blocks > 0 and _is_builder()


def _label(tensor: torch.Tensor) -> str:
    return f"of shape {list(tensor.shape)}"


def offer(tensor: torch.Tensor, label: str) -> None:
    """Shards the tensor, if every rank offers one with this label and size."""
    if _is_builder():
        _native.offer_to_init(tensor, label)


def _on_registration(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    if parameter is None:
        return
    former = module._parameters.get(name)
    if in_block() or (former is not None and is_init_sharded(former)):
        offer(parameter, f"{type(module).__name__}.{name}")


def _set_data(parameter: nn.Parameter, values: torch.Tensor) -> None:
    """Module.to() and its kin come this way too, and so does a lazy module's first call."""
    if _native.is_init_held(parameter) and _kind(parameter) == _kind(values):
        # GatheredParameters sends the other ranks what is in the storage that it gathered.
        parameter.detach().copy_(values.detach())
        return
    wanted = is_init_sharded(parameter) or (in_block() and isinstance(parameter, nn.UninitializedParameter))
    _DATA.__set__(parameter, values)
    if wanted:
        offer(parameter, _label(values))


def _set(parameter: nn.Parameter, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own set_() looks at the former storage's pointer. Parametrizations call it."""
    if not is_init_sharded(parameter) or (parameter.requires_grad and torch.is_grad_enabled()):
        return torch.Tensor.set_(parameter, *args, **kwargs)
    _set_data(parameter, parameter.new_empty(0).set_(*args, **kwargs))
    return parameter


def _kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _apply(original: _Method, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """to_empty() puts new parameters in place without registering them."""
    was_meta = [name for name, p in module._parameters.items() if p is not None and p.is_meta]
    result = original(module, *args, **kwargs)
    for name in was_meta:
        _on_registration(module, name, module._parameters[name])
    return result


def _copy_parameter(original: _Method, parameter: nn.Parameter, memo: Any) -> Any:
    copy = original(parameter, memo)
    if in_block() or is_init_sharded(parameter):
        offer(copy, _label(copy))
    return copy


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _copy_tensor(original: _Method, tensor: torch.Tensor, memo: Any) -> Any:
    return _clone(tensor) if is_init_sharded(tensor) else original(tensor, memo)


def _pickle(original: _Method, tensor: torch.Tensor, protocol: int) -> Any:
    return original(_clone(tensor) if is_init_sharded(tensor) else tensor, protocol)


def _on_the_whole(original: _Method, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Nothing tells when a raw pointer has had its last use, so the memory stays."""
    if is_init_sharded(tensor) and not _native.is_init_held(tensor):
        _native.keep_whole(tensor)
    return original(tensor, *args, **kwargs)


@functools.cache
def _hook_pytorch() -> None:
    # These import zero, which imports this module.
    from .dispatch_key import hide_dispatch_key
    from .module_methods import wrap

    hide_dispatch_key()
    nn.modules.module.register_module_parameter_registration_hook(_on_registration)
    wrap(nn.Module, "_apply", _apply)
    wrap(nn.Parameter, "__deepcopy__", _copy_parameter)
    wrap(torch.Tensor, "__deepcopy__", _copy_tensor)
    wrap(torch.Tensor, "__reduce_ex__", _pickle)
    for name in ("data_ptr", "untyped_storage", "numpy", "__dlpack__", "apply_"):
        wrap(torch.Tensor, name, _on_the_whole)


@contextmanager
def sharding() -> Iterator[None]:
    """Every rank enters. Parameters are sharded as they are registered, and stay so after the block."""
    global _open_blocks, _builder
    init_distributed()
    _native.begin_init()
    _builder = (os.getpid(), threading.get_ident())
    _open_blocks += 1
    try:
        _hook_pytorch()
        nn.Parameter.data = property(_DATA.__get__, _set_data)
        nn.Parameter.set_ = _set
        yield
    finally:
        _open_blocks -= 1
        _native.end_init()


def unhook_if_done() -> None:
    """Once engines have all the shards, training need not pay for a property in Python."""
    if "data" in vars(nn.Parameter) and not _native.init_is_active():
        del nn.Parameter.data, nn.Parameter.set_
