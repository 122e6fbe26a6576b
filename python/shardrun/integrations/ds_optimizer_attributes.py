"""Gives an engine's optimizer the attributes that scripts read from DeepSpeed's wrapper around it."""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from .. import _native

if TYPE_CHECKING:
    from .ds_engine import DeepSpeedEngine


class _NoHooks:
    """TRL removes DeepSpeed's hooks from the modules while it generates. The engine has none there."""

    def __init__(self) -> None:
        self.forward_hooks: list[Any] = []
        self.backward_hooks: list[Any] = []
        self.module = self

    def named_parameters(self, recurse: bool = True) -> Iterator[Any]:
        return iter(())

    ds_external_parameters = named_parameters

    def _register_deepspeed_module(self, _module: Any) -> None:
        pass


class _Inner:
    """`optimizer.optimizer`. It has no such attribute itself, so a loop that unwraps comes to an end."""

    def __init__(self, optimizer: Any) -> None:
        self._outer = optimizer

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._outer)

    def __getattr__(self, name: str) -> Any:
        if name in ("optimizer", "_outer"):
            raise AttributeError(name)
        return getattr(self._outer, name)


def dress(optimizer: Any, engine: DeepSpeedEngine) -> None:
    if engine.zero_optimization_stage() == 3:
        optimizer.parameter_offload = _NoHooks()
    if not hasattr(optimizer, "optimizer"):
        optimizer.optimizer = _Inner(optimizer)
    optimizer.dynamic_loss_scale = engine.fp16_enabled() and engine.dynamic_loss_scale()
    optimizer._global_grad_norm = 0.0
    show_step(optimizer, engine._native.loss_scale(), None)


def show_step(optimizer: Any, scale: float, result: _native.StepResult | None) -> None:
    optimizer.overflow = result is not None and result.skipped
    # An overflow is routine in fp16, where DeepSpeed goes on showing the last update's norm.
    if result is not None and not (result.skipped and optimizer.dynamic_loss_scale):
        optimizer._global_grad_norm = result.grad_norm
    optimizer.cur_scale = optimizer.loss_scale = scale
    optimizer.loss_scaler = SimpleNamespace(cur_scale=scale, loss_scale=scale)
