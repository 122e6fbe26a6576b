"""Notices what a program changes in its model and its optimizers' groups, and plans the engine to match."""

import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from . import _native
from ._native import InputError
from .optimizers import AdoptedOptimizer, parameters_of
from .shards import Shards, is_sharded_type, live

# Parameters that need a gradient but are in no optimizer get one if they have no more elements than this.
# A frozen backbone that was merely left out of the optimizer would otherwise take eight times its memory.
_MOST_SPARE_NUMEL = 1 << 24

# It grows whenever any module or optimizer gains a part, which is a cheap sign that a model may have changed.
_additions = 0
# The modules of the engines' models, by id.
_watched: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

Named = dict[str, nn.Parameter]


def note_addition() -> None:
    global _additions
    _additions += 1
    # resize_token_embeddings gives a weight another shape, and then registers its module again.
    for shards in live.values():
        shards.state.release_reshaped()


def _note_registration(module: nn.Module, *_registered: Any) -> None:
    """Other modules do not count. A model may build one in every pass, as by slicing a ModuleList."""
    if id(module) in _watched:
        note_addition()


@functools.cache
def watch_modules() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_note_registration)
    nn.modules.module.register_module_module_registration_hook(_note_registration)


class ModelChanges:
    """Compares the model with what its engine was made for. `others` are the optimizers beside `main`."""

    def __init__(self, model: nn.Module, main: AdoptedOptimizer | None) -> None:
        self._model, self._main = model, main
        # The program has given these a gradient, so they need room for one.
        self.asked_for: set[torch.Tensor] = set()
        self._former: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._frozen: list[torch.Tensor] = []
        # The main optimizer still has these, but the model does not.
        self._left: list[torch.Tensor] = []
        self._signature: Any = None
        self._hint: Any = None
        self._modules: list[nn.Module] = []
        self._parts: Any = None

    def check_groups(self) -> None:
        """A checkpoint could name no other tensor. One that has left the model gets no more gradients."""
        known = set(self._model.parameters())
        for index, group in enumerate(self._main.optimizer.param_groups if self._main else ()):
            for tensor in group["params"]:
                if tensor not in known and id(tensor) not in self._former:
                    raise InputError(
                        f"the optimizer's group {index} has a tensor of shape {list(tensor.shape)} that is "
                        "no parameter of the model; make it one, or build the optimizer after the model's "
                        "last change"
                    )

    def check_gradients(self) -> None:
        for parameter in self._left:
            if parameter.grad is not None:
                raise InputError(
                    f"a parameter of shape {list(parameter.shape)} has left the model, but is in the "
                    "optimizer and has a gradient; keep it in the model while it trains"
                )

    def plan(
        self, named: Named, others: list[Optimizer]
    ) -> tuple[list[_native.ParameterGroup], list[torch.Tensor]]:
        """The groups, and the parameters outside them whose gradients are kept."""
        if self._main is None:
            return [], []
        known = set(named.values())
        self._main.follow_model(list(named.values()))
        self.check_groups()
        optimized = set(parameters_of(self._main.optimizer))
        elsewhere = {parameter for optimizer in others for parameter in parameters_of(optimizer)}
        outside = [p for p in named.values() if p.requires_grad and p not in optimized]
        all_fit = sum(p.numel() for p in outside if p not in elsewhere) <= _MOST_SPARE_NUMEL
        kept: list[torch.Tensor] = [p for p in outside if all_fit or p in elsewhere]
        return self._main.groups(known), kept + [p for p in named.values() if p in self.asked_for]

    def note_engine(self, shards: Shards, named: Named, others: list[Optimizer]) -> None:
        """It has been made or rebuilt after their plan."""
        self._signature = self._describe(named, others)
        self._former.update({id(parameter): parameter for parameter in named.values()})
        self._frozen = [p for p in shards.names if p not in shards.with_state and not p.requires_grad]
        optimized = parameters_of(self._main.optimizer) if self._main else []
        shards.optimized = shards.names.keys() & set(optimized)
        self._left = [parameter for parameter in optimized if parameter not in shards.names]

    def fits_engine(self, named: Named, others: list[Optimizer]) -> bool:
        return not self._has_unfrozen() and self._describe(named, others) == self._signature

    def watch(self, others: list[Optimizer]) -> None:
        """From now on, only later changes arouse suspicion."""
        self._modules = list(self._model.modules())
        _watched.update({id(module): module for module in self._modules})
        self._hint, self._parts = self._quick_hint(), self._list_parts(others)

    def suspects(self, others: list[Optimizer], thorough: bool) -> bool:
        """Whether the engine may no longer fit. A thorough look misses nothing but a new shape."""
        hinted = self._has_unfrozen() or self._quick_hint() != self._hint
        return hinted or (thorough and self._list_parts(others) != self._parts)

    def must_convert(self, shards: Shards, dtype: torch.dtype) -> bool:
        """Whether a new parameter has to change its device or its type."""
        new = (p for p in self._model.parameters() if p not in shards.names and is_sharded_type(p))
        return self._quick_hint() != self._hint and any(
            p.device != shards.device or p.dtype not in (dtype, torch.complex64) for p in new
        )

    def _has_unfrozen(self) -> bool:
        return any(parameter.requires_grad for parameter in self._frozen)

    def _describe(self, named: Named, others: list[Optimizer]) -> Any:
        optimizers = ([self._main.optimizer] if self._main else []) + others
        return (
            [(name, id(p), p.shape) for name, p in named.items()],
            [[id(p) for p in group["params"]] for o in optimizers for group in o.param_groups],
            self._main and self._main.has_momentum(),
            len(self.asked_for),
        )

    def _quick_hint(self) -> Any:
        main = self._main
        return _additions, main and [len(group["params"]) for group in main.optimizer.param_groups]

    def _list_parts(self, others: list[Optimizer]) -> Any:
        """It changes with the model or the groups, and is far quicker than named_parameters()."""
        parts = [
            id(part) for m in self._modules for kind in (m._parameters, m._modules) for part in kind.values()
        ]
        return parts, self._describe({}, others)
