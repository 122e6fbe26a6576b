"""Draws the tensors that a model's files lack, one at a time, with the model's own initialisers."""

import functools
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn
from transformers import initialization

from .._native import InputError
from ..meta_tensors import blank, is_unset
from .source import Source

_SMALL_NUMEL = 1 << 16


@contextmanager
def seeded(seed: int, name: str) -> Iterator[None]:
    """So the values depend on nothing else, such as the rank or the order of the tensors."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
        torch.default_generator.manual_seed(int.from_bytes(digest[:8], "little"))
        yield


class InitialValues:
    """It has a model of its own, in which only the tensor that is being drawn is real."""

    def __init__(self, source: Source, seed: int) -> None:
        self._source, self._seed = source, seed
        self._constructed: tuple[torch.Size | None, Any] | None = None

    @functools.cached_property
    def _model(self) -> Any:
        model = self._source.skeleton()
        for tensor in (*model.parameters(), *model.buffers()):
            tensor._is_hf_initialized = True
        return model

    def draw(self, name: str) -> torch.Tensor:
        path, _, leaf = name.rpartition(".")
        owner = self._model.get_submodule(path)
        parameters, buffers = dict(owner._parameters), dict(owner._buffers)
        # An initialiser may compute on the device of another of the module's parameters.
        for other, stand_in in parameters.items():
            if stand_in is not None and stand_in.numel() <= _SMALL_NUMEL:
                owner._parameters[other] = nn.Parameter(torch.zeros_like(stand_in, device="cpu"), False)
        place = owner._parameters if leaf in parameters else owner._buffers
        values = blank(place[leaf])
        place[leaf] = tensor = nn.Parameter(values, False) if leaf in parameters else values
        version = tensor._version
        try:
            with seeded(self._seed, name):
                self._initialise(path)
            drawn = place[leaf]
        finally:
            owner._parameters.update(parameters)
            owner._buffers.update(buffers)
        if is_unset(drawn, version if drawn is tensor else None):
            return self._from_constructor(name, drawn.shape)
        return drawn.detach()

    def _initialise(self, path: str) -> None:
        """A module's initialiser may reach into its children, and the outer ones have the last word."""
        parts = path.split(".") if path else []
        modules = [self._model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts) + 1)]
        with initialization.guard_torch_init_functions():
            if type(modules[-1]).__module__.startswith("torch.") and hasattr(modules[-1], "reset_parameters"):
                modules[-1].reset_parameters()
            for depth in reversed(range(len(modules))):
                models = [
                    one for one in modules[: depth + 1] if isinstance(one, transformers.PreTrainedModel)
                ]
                models[-1]._init_weights(modules[depth])

    def _from_constructor(self, name: str, shape: torch.Size) -> torch.Tensor:
        """Some models leave buffers and norms to their constructors, as all did before transformers 5.

        The model is built again for that, with values only in the small parameters and those of this shape.
        """
        large = shape if shape.numel() > _SMALL_NUMEL else None

        def drop(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter | None:
            if parameter.is_meta or parameter.numel() <= _SMALL_NUMEL or parameter.shape == large:
                return None
            return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)

        if self._constructed is None or self._constructed[0] != large:
            with nn.modules.module.register_module_parameter_registration_hook(drop), seeded(self._seed, ""):
                self._constructed = large, self._source.construct()
        values: torch.Tensor = self._constructed[1].get_parameter_or_buffer(name).detach()
        if is_unset(values, None):
            raise InputError(f"the model's files lack {name}, and the model has no initialiser for it")
        return values
