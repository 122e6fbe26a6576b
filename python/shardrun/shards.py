"""Which native engine holds which module's parameters."""

import weakref

import torch
from torch import nn

from . import _native
from ._native import InputError


def _storage_id(tensor: torch.Tensor) -> int:
    """The same for a parameter and its views, for life."""
    return int(torch._C._storage_address(tensor))


def plain_name(name: str) -> str:
    """Without the wrappers that torch.compile puts round modules, so that files do not depend on them."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def names_with_wrappers(model: nn.Module) -> dict[str, str]:
    """Undoes plain_name() for the model's parameters and buffers."""
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {plain_name(name): name for name, _ in named}


def _persistent_buffers(model: nn.Module) -> list[_native.NamedTensor]:
    return [
        _native.NamedTensor(plain_name(f"{prefix}.{name}" if prefix else name), buffer)
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if name not in module._non_persistent_buffers_set
    ]


class Shards:
    """Lives as long as its module, whose parameters are of no use without it."""

    def __init__(
        self, model: nn.Module, config: _native.Config, groups: list[_native.ParameterGroup]
    ) -> None:
        self._buffers = _native.Buffers()
        self._buffers.tensors = _persistent_buffers(model)
        parameters = [
            _native.NamedTensor(plain_name(name), parameter)
            for name, parameter in model.named_parameters(remove_duplicate=False)
        ]
        self.native = _native.Engine(parameters, self._buffers, config, groups)
        self.names = {tensor: name for name, tensor in model.named_parameters() if tensor.is_floating_point()}
        for other, shards in list(live.items()):
            if not self.names.keys().isdisjoint(shards.names):
                del live[other]
        live[model] = self

    def with_buffers(self, model: nn.Module) -> _native.Engine:
        """For a call that reads or writes the buffers, which a module may replace at any time."""
        self._buffers.tensors = _persistent_buffers(model)
        return self.native

    def close(self, keep_weights: bool) -> None:
        self.native.close(keep_weights)
        for model in [model for model, shards in live.items() if shards is self]:
            del live[model]


live: weakref.WeakKeyDictionary[nn.Module, Shards] = weakref.WeakKeyDictionary()


def find_engine(parameter: torch.Tensor) -> _native.Engine | None:
    return next((shards.native for shards in live.values() if parameter in shards.names), None)


def engine_of(parameter: torch.Tensor) -> _native.Engine:
    if engine := find_engine(parameter):
        return engine
    raise InputError(f"this tensor of shape {list(parameter.shape)} is no parameter of an initialised model")


def name_of(tensor: torch.Tensor) -> str:
    """Of the parameter that the tensor is, or is a view of."""
    named = (item for shards in live.values() for item in shards.names.items())
    return next((name for parameter, name in named if _storage_id(parameter) == _storage_id(tensor)), "?")


def place_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Equal for tensors that start at the same byte."""
    return _storage_id(tensor), tensor.storage_offset() * tensor.element_size()
