"""Reads a torch.optim optimizer, which stays the user's handle on the settings while the engine updates."""

import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from ._native import InputError, OptimizerConfig, ParameterGroup, torch_optimizers

Group = dict[str, Any]

# Each changes the mathematics, unless it is false or zero. So does any argument of a torch.optim class that
# is not one of the engine's hyperparameters, apart from those that choose among PyTorch's implementations.
_REFUSED = {"amsgrad", "maximize", "differentiable", "lr_decay", "initial_accumulator_value"}
_HARMLESS = {"params", "foreach", "fused", "capturable"}
# Their moments were in an engine, so their own state does not show that they have stepped.
used: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def _as_group(settings: OptimizerConfig) -> Group:
    group: Group = settings.hyperparameters()
    if "beta1" in group:
        group["betas"] = (group.pop("beta1"), group.pop("beta2"))
    return group


class ConfiguredOptimizer(Optimizer):
    """Shows the configuration's optimizer to schedulers and loggers."""

    def __init__(self, params: Iterable[Any], settings: OptimizerConfig) -> None:
        super().__init__(params, _as_group(settings))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return closure() if closure else None


class ConfiguredScheduler:
    """Shows the configuration's schedule, whose position is the engine's count of updates."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def get_last_lr(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    get_lr = get_last_lr

    def step(self) -> None:
        """The engine has moved the schedule already."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, _state: dict[str, Any]) -> None:
        """The engine's checkpoint has the position."""


def _recognize(optimizer: Optimizer, configured: OptimizerConfig | None) -> tuple[OptimizerConfig, set[str]]:
    """The engine's optimizer with the same formula, and the arguments of the torch.optim class."""
    if isinstance(optimizer, ConfiguredOptimizer) and configured:
        return configured, set()
    classes = torch_optimizers()
    for name, settings in classes.items():
        known = getattr(torch.optim, name)
        same_step = inspect.unwrap(type(optimizer).step) is inspect.unwrap(known.step)
        if isinstance(optimizer, known) and same_step:
            return settings, set(inspect.signature(known).parameters)
    raise InputError(
        f"the optimizer is {type(optimizer).__name__}, whose update the engine does not have; use one of "
        f"torch.optim's {', '.join(classes)}, or the configuration's optimizer block, which has more"
    )


class AdoptedOptimizer:
    def __init__(self, optimizer: Optimizer, configured: OptimizerConfig | None, scheduled: bool) -> None:
        self.optimizer = optimizer
        self._base, arguments = _recognize(optimizer, configured)
        self._types = {
            key: type(value) for key, value in _as_group(self._base).items() if key in optimizer.defaults
        }
        self._refused = sorted((arguments | _REFUSED) - self._types.keys() - _HARMLESS)
        self._sizes = [len(group["params"]) for group in optimizer.param_groups]
        # The configuration's schedule starts from these, and leaves its results in the groups.
        self._unscheduled = [
            {key: group[key] for key in ("lr", "betas") if key in group and scheduled}
            for group in optimizer.param_groups
        ]
        self.settings()
        if optimizer in used:
            raise InputError("the optimizer belongs to an earlier engine; give this one a new optimizer")
        if any(state.get("step", 1) != 0 for state in optimizer.state.values() if state):
            raise InputError(
                "the optimizer has state from earlier steps, which the engine would not take over; "
                "give it a new one, and continue a run with load_checkpoint"
            )

    def settings(self) -> list[OptimizerConfig]:
        """Each group's, as they are now."""
        groups = self.optimizer.param_groups
        if [len(group["params"]) for group in groups] != self._sizes:
            raise InputError(
                "the optimizer's groups have changed since initialize; give it all its parameters before"
            )
        return [self._read(group | fixed) for group, fixed in zip(groups, self._unscheduled, strict=True)]

    def groups(self) -> list[ParameterGroup]:
        pairs = zip(self.optimizer.param_groups, self.settings(), strict=True)
        return [ParameterGroup(group["params"], settings) for group, settings in pairs]

    def show(self, scheduled: list[OptimizerConfig]) -> None:
        for group, fixed, settings in zip(
            self.optimizer.param_groups, self._unscheduled, scheduled, strict=True
        ):
            group.update({key: _as_group(settings)[key] for key in fixed})

    def saved_groups(self) -> list[Group]:
        groups = self.optimizer.param_groups
        return [
            {key: group[key] for key in group if key not in ("params", "param_names")} for group in groups
        ]

    def restore_groups(self, saved: list[Group]) -> None:
        groups = self.optimizer.param_groups
        if len(saved) != len(groups):
            raise InputError(
                f"the checkpoint's optimizer has {len(saved)} groups, and this one {len(groups)}; "
                "pass load_lr_scheduler_states=False to keep this one's settings"
            )
        for group, settings in zip(groups, saved, strict=True):
            group.update(settings)

    def _read(self, group: Group) -> OptimizerConfig:
        for key in self._refused:
            if group.get(key):
                raise InputError(
                    f"the optimizer has {key}={group[key]}, which the engine lacks; leave it out"
                )
        settings = OptimizerConfig(self._base)
        for key, convert in self._types.items():
            if key == "betas":
                for name, beta in zip(("beta1", "beta2"), group[key], strict=True):
                    settings.set(name, float(beta))
            else:
                settings.set(key, convert(group[key]))
        return settings
