"""Which native engine holds which module's parameters."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import nn

from . import _native
from ._native import InputError
from .assigned_gradients import AssignedGradients

if TYPE_CHECKING:
    from .sources import Source
    from .stepping import Stepping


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


def is_sharded_type(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


class Shards:
    """Lives as long as its module, whose parameters are of no use without it."""

    def __init__(
        self,
        model: nn.Module,
        config: _native.Config,
        device: torch.device,
        groups: list[_native.ParameterGroup],
        with_gradients: list[torch.Tensor],
    ) -> None:
        self.device, self.stage = device, config.stage
        self._buffers = _native.Buffers()
        self.native = _native.Engine(self._tensors_of(model, with_gradients), config, groups)
        self.state = _native.ParameterShards(self.native)
        self.is_open = True
        self.stepping: Callable[[], Stepping | None] = lambda: None
        # The slots that some tensor of the program's stands for, by the parameter's id and the slot's name.
        self.sources: weakref.WeakValueDictionary[tuple[int, str], Source] = weakref.WeakValueDictionary()
        self.assigned = AssignedGradients()
        # It grows whenever the shards are cut anew.
        self.generation = 0
        # The parameters of the optimizer that `initialize` got.
        self.optimized: set[torch.Tensor] = set()
        # All ranks are in an optimizer's own step.
        self.updating = False
        # The engine's step() has counted a part of the gradient, and has yet to update.
        self.accumulating = False
        # The gradient comes from a pass with create_graph.
        self.created_graph = False
        self.names: dict[torch.Tensor, str] = {}
        for other in {owners.get(id(parameter)) for parameter in model.parameters()}:
            if other is not None:
                other._forget()
        self._take(model)
        live[model] = self

    def _tensors_of(self, model: nn.Module, with_gradients: list[torch.Tensor]) -> _native.ModelTensors:
        self._buffers.tensors = _persistent_buffers(model)
        parameters = [
            _native.NamedTensor(plain_name(name), parameter)
            for name, parameter in model.named_parameters(remove_duplicate=False)
        ]
        return _native.ModelTensors(parameters, self._buffers, with_gradients)

    def _take(self, model: nn.Module) -> None:
        self._disown()
        self.names = {
            tensor: plain_name(name) for name, tensor in model.named_parameters() if is_sharded_type(tensor)
        }
        self.shapes = {parameter: parameter.shape for parameter in self.names}
        # Those that have a master and room for a gradient.
        self.with_state = {parameter for parameter in self.names if not self.state.frozen(parameter)}
        owners.update({id(parameter): self for parameter in self.names})

    def _disown(self) -> None:
        for parameter in self.names:
            owners.pop(id(parameter), None)

    def _forget(self) -> None:
        self.is_open = False
        self._disown()
        for model in [model for model, shards in live.items() if shards is self]:
            del live[model]

    def rebuild(
        self, model: nn.Module, groups: list[_native.ParameterGroup], with_gradients: list[torch.Tensor]
    ) -> None:
        before = self._cut()
        self.native.rebuild(self._tensors_of(model, with_gradients), groups)
        self._take(model)
        self.generation += self._cut() != before
        for parameter in self.assigned.keys() - self.names.keys():
            del self.assigned[parameter]

    def _cut(self) -> list[tuple[int, torch.Size, bool]]:
        """What decides each rank's pieces."""
        return [(id(p), shape, p in self.with_state) for p, shape in self.shapes.items()]

    def with_buffers(self, model: nn.Module) -> _native.Engine:
        """For a call that reads or writes the buffers, which a module may replace at any time."""
        self._buffers.tensors = _persistent_buffers(model)
        return self.native

    def close(self, keep_weights: bool) -> None:
        self.native.close(keep_weights)
        if self.is_open:
            self._forget()


live: weakref.WeakKeyDictionary[nn.Module, Shards] = weakref.WeakKeyDictionary()
# By the id of each parameter.
owners: weakref.WeakValueDictionary[int, Shards] = weakref.WeakValueDictionary()


def find_engine(parameter: torch.Tensor) -> _native.Engine | None:
    shards = owners.get(id(parameter))
    return shards.native if shards else None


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
