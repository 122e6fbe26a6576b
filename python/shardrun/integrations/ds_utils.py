"""DeepSpeed's small helpers: logging, activation checkpointing, loaders and copies."""

import logging
import operator
import resource
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import nn
from torch.utils._pytree import tree_map_only

from .._native import InputError
from .ds_accelerator import get_accelerator

logger = logging.getLogger("DeepSpeed")
logger.setLevel(logging.WARNING)
logger.propagate = False
logger.addHandler(logging.StreamHandler(sys.stdout))

_checkpointing_is_configured = False


def _rank() -> int:
    return int(dist.get_rank()) if dist.is_initialized() else 0


def log_dist(message: str, ranks: Iterable[int] | None = None, level: int = logging.INFO) -> None:
    if not dist.is_initialized() or {-1, _rank()} & set(ranks or ()):
        logger.log(level, "[Rank %d] %s", _rank(), message)


def see_memory_usage(message: str, force: bool = False) -> None:
    if force and _rank() == 0:
        device, gib = get_accelerator(), 2**30
        print(
            f"{message}\nGPU: {device.memory_allocated() / gib:.2f} GiB, at most "
            f"{device.max_memory_allocated() / gib:.2f} GiB. Host: at most "
            f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / gib:.2f} GiB"
        )


def no_effect(*_args: Any, **_kwargs: Any) -> None:
    """For hints that the engine does not need, since it follows operators rather than modules."""


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Only finds and marks the modules. Ranks may use different parts of any module."""
    kinds = list(leaf_module_classes)
    found = [module for module in model.modules() if type(module) in kinds or type(module).__name__ in kinds]
    if raise_if_not_found and not found:
        raise InputError(f"the model has no module of the classes {kinds}")
    for module in found:
        module._z3_leaf = True
    return found


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if z3_leaf_module(module)]


def z3_leaf_module(model: nn.Module) -> bool:
    return bool(getattr(model, "_z3_leaf", False))


def unset_z3_leaf_modules(model: nn.Module, leaf_module_classes: Iterable[type | str]) -> list[nn.Module]:
    found = set_z3_leaf_modules(model, leaf_module_classes)
    for module in found:
        module._z3_leaf = False
    return found


@contextmanager
def OnDevice(dtype: torch.dtype, device: Any = "meta", enabled: bool = True) -> Iterator[None]:
    """New tensors are on this device, and of this type if they are floating-point ones."""
    former = torch.get_default_dtype()
    torch.set_default_dtype(dtype if enabled else former)
    try:
        with torch.device(device) if enabled else nullcontext():
            yield
    finally:
        torch.set_default_dtype(former)


def recursive_getattr(model: Any, module_name: str) -> Any:
    return operator.attrgetter(module_name)(model)


def recursive_setattr(model: Any, module_name: str, module: Any) -> None:
    parent, _, name = module_name.rpartition(".")
    setattr(recursive_getattr(model, parent) if parent else model, name, module)


class BuiltIn:
    """For an op that DeepSpeed compiles on first use, and whose work the engine does."""

    NAME = ""

    def is_compatible(self, verbose: bool = False) -> bool:
        return True

    def load(self, verbose: bool = False) -> None:
        pass


def configure_checkpointing(*_args: Any, **_kwargs: Any) -> None:
    """Its settings say where DeepSpeed keeps a block's inputs. Here they stay where they are."""
    global _checkpointing_is_configured
    _checkpointing_is_configured = True


def checkpointing_is_configured() -> bool:
    return _checkpointing_is_configured


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """As in DeepSpeed, a sequence of one output gives that output."""
    outputs = torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)
    if isinstance(outputs, list | tuple):
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
    return outputs


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Copies, since torch.save writes the whole of the buffer that a view is in."""
    if isinstance(item, torch.Tensor):
        return item.detach().to(device, copy=True)
    if isinstance(item, Mapping):
        kind: Any = type(item)
        return kind({key: clone_tensors_for_torch_save(value, device) for key, value in item.items()})
    if isinstance(item, list | tuple):
        return type(item)(clone_tensors_for_torch_save(value, device) for value in item)
    return item


def move_to_device(item: Any, device: torch.device | str) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), item)


class RepeatingLoader:
    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader, self.data_iter = loader, iter(loader)

    def __iter__(self) -> "RepeatingLoader":
        return self

    def __next__(self) -> Any:
        try:
            return next(self.data_iter)
        except StopIteration:
            self.data_iter = iter(self.loader)
            return next(self.data_iter)
