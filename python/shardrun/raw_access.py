"""Guards the ways to a tensor's memory that lead through no operator, and so past the engine.

Each wraps a method of PyTorch's, and changes nothing for a tensor that no engine has.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from . import addresses, pointer_scopes, shards
from ._native import Error, is_managed, is_paged, use_pointer
from .custom_functions import scope_custom_functions
from .module_methods import Method, wrap


def _data_ptr(tensor: torch.Tensor, original: Method) -> Any:
    if not is_paged(tensor):
        use_pointer(tensor, pointer_scopes.OUTSIDE, True)
        return original(tensor)
    caller = sys._getframe()
    while caller.f_back is not None and caller.f_globals.get("__package__") == __package__:
        caller = caller.f_back
    return addresses.address_of(tensor, original, (caller.f_code, caller.f_lasti))


def _untyped_storage(tensor: torch.Tensor, original: Method) -> torch.UntypedStorage:
    storage = original(tensor)
    storage._holds_parameter = True
    if is_paged(tensor):
        pointer_scopes.pin_while_referenced(tensor, storage)
    return storage


def _dlpack(tensor: torch.Tensor, original: Method, *args: Any, **kwargs: Any) -> Any:
    """The engine answers resolve_neg() with memory that an array may keep, since numpy() calls it too."""
    return original(tensor.resolve_neg(), *args, **kwargs)


def _refuse_sharing(tensor: torch.Tensor, *_args: Any, **_kwargs: Any) -> NoReturn:
    raise Error(
        f"the parameter {shards.name_of(tensor)} is sharded, so it cannot move to shared memory; share a "
        "clone(), or the values that shardrun.zero.GatheredParameters gives"
    )


def _copy(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)


def _pickle(tensor: torch.Tensor, original: Method, protocol: int) -> Any:
    return original(_copy(tensor, "cpu"), protocol)


def _deepcopy(tensor: torch.Tensor, _original: Method, _memo: Any) -> torch.Tensor:
    return _copy(tensor, tensor.device)


def _guard_tensor(owner: Any, name: str, applies: Callable[[torch.Tensor], bool], guard: Method) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def guarded(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if applies(tensor):
            return guard(tensor, original, *args, **kwargs)
        return original(tensor, *args, **kwargs)

    setattr(owner, name, guarded)


def _guard_storage(name: str, applies: Callable[[torch.Tensor], bool], guard: Method) -> None:
    """The guard gets an empty tensor at the storage's start."""
    original = getattr(torch.UntypedStorage, name)

    @functools.wraps(original)
    def guarded(storage: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        if "_holds_parameter" in vars(storage) and applies(tensor := _start_of(storage)):
            return guard(tensor, lambda _tensor: original(storage, *args, **kwargs))
        return original(storage, *args, **kwargs)

    setattr(torch.UntypedStorage, name, guarded)


def _start_of(storage: torch.UntypedStorage) -> torch.Tensor:
    """It is empty, since set_() checks the size against a storage that may be evicted."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (0,))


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
def guard_pointers() -> None:
    _guard_tensor(torch.Tensor, "data_ptr", is_managed, _data_ptr)
    _guard_tensor(torch.Tensor, "untyped_storage", is_managed, _untyped_storage)
    _guard_tensor(torch.Tensor, "__dlpack__", is_managed, _dlpack)
    _guard_tensor(torch.utils.dlpack, "to_dlpack", is_managed, _dlpack)
    _guard_tensor(torch, "to_dlpack", is_managed, _dlpack)
    _guard_storage("data_ptr", is_managed, _data_ptr)


@functools.cache
def guard_paged_tensors() -> None:
    _guard_tensor(torch.Tensor, "__reduce_ex__", is_paged, _pickle)
    _guard_tensor(torch.Tensor, "__deepcopy__", is_paged, _deepcopy)
    for name in ("share_memory_", "_share_fd_cpu_", "_share_filename_cpu_", "_share_cuda_"):
        _guard_storage(name, is_paged, _refuse_sharing)
    wrap(nn.Module, "state_dict", _state_dict)
    scope_custom_functions()
