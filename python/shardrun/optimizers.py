"""Reads a torch.optim optimizer, which stays the user's handle on the settings while the engine updates."""

import inspect
import json
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from ._native import Config, OptimizerConfig, ParameterGroup, torch_optimizers

Group = dict[str, Any]

# The engine's fused update lacks each of these, unless it is false or zero. So it does any argument of a
# torch.optim class that is none of its hyperparameters, apart from those that choose among implementations.
_NOT_FUSED = {"amsgrad", "maximize", "differentiable", "lr_decay", "initial_accumulator_value"}
_HARMLESS = {"params", "foreach", "fused", "capturable"}
# The settings that a scheduler moves, or keeps in a group.
_SCHEDULED = {"lr", "initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"}


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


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


def fused_as(kind: str) -> Callable[[Any], Any]:
    """Marks a step() that has the formula of this type of a configuration's optimizer block."""

    def mark(step: Any) -> Any:
        step.fused_as = kind
        return step

    return mark


def _recognize(
    optimizer: Optimizer, configured: OptimizerConfig | None
) -> tuple[OptimizerConfig, set[str]] | None:
    """The engine's optimizer with the same formula, and the arguments of the torch.optim class."""
    if isinstance(optimizer, ConfiguredOptimizer) and configured:
        return configured, set()
    # A scheduler's wrapper around the step changes nothing, but any other may.
    if "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        return None
    if kind := getattr(type(optimizer).step, "fused_as", None):
        block = Config(json.dumps({"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": kind}}), None)
        return (block.optimizer, set()) if block.optimizer else None
    for name, settings in torch_optimizers().items():
        known = getattr(torch.optim, name)
        same_step = inspect.unwrap(type(optimizer).step) is inspect.unwrap(known.step)
        if isinstance(optimizer, known) and same_step:
            return settings, set(inspect.signature(known).parameters)
    return None


class AdoptedOptimizer:
    """With `takes_all`, any parameter of the model joins the first group once it needs a gradient."""

    def __init__(self, optimizer: Optimizer, config: Config, takes_all: bool) -> None:
        self.optimizer = optimizer
        self._takes_all, self._scheduled = takes_all, config.has_scheduler
        recognized = _recognize(optimizer, config.optimizer)
        self.is_known = self._fused = recognized is not None
        # For any other optimizer the engine keeps no moments, and needs only the rate.
        self._base, arguments = recognized or (torch_optimizers()["SGD"], set())
        self._types = {
            key: type(value)
            for key, value in _as_group(self._base).items()
            if recognized and key in optimizer.defaults
        }
        self._not_fused = sorted((arguments | _NOT_FUSED) - self._types.keys() - _HARMLESS)
        # By group: what the configuration's schedule starts from, since it leaves its results in the groups.
        self._unscheduled: list[Group] = []
        self.settings()

    def is_fused(self) -> bool:
        """Whether the engine makes the update. Once a group has needed the optimizer's own, that stays."""
        groups = self.optimizer.param_groups
        self._fused = self._fused and not any(group.get(key) for group in groups for key in self._not_fused)
        return self._fused

    def has_momentum(self) -> bool:
        return self.is_known and any(group.get("momentum") for group in self.optimizer.param_groups)

    def follow_model(self, parameters: list[torch.nn.Parameter]) -> None:
        if self._takes_all:
            present = set(parameters_of(self.optimizer))
            self.optimizer.param_groups[0]["params"] += [
                p for p in parameters if p.requires_grad and p not in present
            ]

    def settings(self) -> list[OptimizerConfig]:
        """Each group's, as they are now."""
        groups = self.optimizer.param_groups
        del self._unscheduled[len(groups) :]
        for group in groups[len(self._unscheduled) :]:
            self._unscheduled.append(
                {key: group[key] for key in ("lr", "betas") if key in group and self._scheduled}
            )
        return [self._read(group | fixed) for group, fixed in zip(groups, self._unscheduled, strict=True)]

    def groups(self, known: set[torch.nn.Parameter]) -> list[ParameterGroup]:
        pairs = zip(self.optimizer.param_groups, self.settings(), strict=True)
        return [
            ParameterGroup([p for p in group["params"] if p in known], settings) for group, settings in pairs
        ]

    def show(self, scheduled: list[OptimizerConfig]) -> None:
        for group, fixed, settings in zip(
            self.optimizer.param_groups, self._unscheduled, scheduled, strict=False
        ):
            if "lr" in fixed:
                group["lr"] = settings.hyperparameters()["lr"]
            if "betas" in fixed:
                group["betas"] = (settings.beta1, settings.beta2, *fixed["betas"][2:])

    def _read(self, group: Group) -> OptimizerConfig:
        settings = OptimizerConfig(self._base)
        if "betas" in group:
            settings.beta1, settings.beta2 = (float(beta) for beta in group["betas"][:2])
        settings.set("lr", float(group.get("lr") or 0))
        for key, convert in self._types.items():
            if key != "betas":
                settings.set(key, convert(group[key]))
        return settings


def saved_groups(optimizer: Optimizer) -> list[Group]:
    groups = optimizer.param_groups
    return [{key: group[key] for key in group if key not in ("params", "param_names")} for group in groups]


def restore_groups(optimizer: Optimizer, saved: list[Group], schedule: bool, others: bool) -> None:
    """Restores the settings that a scheduler moves, the others, or both."""
    for group, settings in zip(optimizer.param_groups, saved, strict=True):
        group.update(
            {key: value for key, value in settings.items() if (schedule if key in _SCHEDULED else others)}
        )
