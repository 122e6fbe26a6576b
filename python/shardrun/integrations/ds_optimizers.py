"""The optimizers of deepspeed.ops. An engine fuses their updates; without one they run in plain PyTorch."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from .._native import InputError
from ..optimizers import Group, fused_as
from ..shards import find_engine

Betas = tuple[float, float]


def _check_correction(optimizer: Optimizer, *_arguments: Any) -> None:
    for group in optimizer.param_groups:
        if not group["bias_correction"] and (group["amsgrad"] or not all(map(find_engine, group["params"]))):
            raise InputError("bias_correction=False works only in an engine, and without amsgrad")


class _Adam(torch.optim.Adam):
    def __init__(self, params: Iterable[Any], bias_correction: bool, **settings: Any) -> None:
        super().__init__(params, **settings)
        self.defaults["bias_correction"] = bias_correction
        for group in self.param_groups:
            group.setdefault("bias_correction", bias_correction)
        self.adam_w_mode = settings["decoupled_weight_decay"]
        self.register_step_pre_hook(_check_correction)


class DeepSpeedCPUAdam(_Adam):
    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(
            model_params,
            bias_correction,
            lr=lr,
            betas=(float(betas[0]), float(betas[1])),
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            decoupled_weight_decay=adamw_mode,
        )


class FusedAdam(_Adam):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(
            params,
            bias_correction,
            lr=lr,
            betas=(float(betas[0]), float(betas[1])),
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            decoupled_weight_decay=adam_w_mode,
        )


class DeepSpeedCPUAdagrad(torch.optim.Adagrad):
    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, lr=lr, eps=eps, weight_decay=weight_decay)


def _step(optimizer: Any, closure: Callable[[], Any] | None) -> Any:
    with torch.enable_grad():
        loss = closure() if closure else None
    with torch.no_grad():
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    optimizer.update(parameter, parameter.grad, optimizer.state[parameter], group)
    return loss


class FusedLion(Optimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @fused_as("Lion")
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return _step(self, closure)

    @staticmethod
    def update(weight: torch.Tensor, gradient: torch.Tensor, state: dict[str, Any], group: Group) -> None:
        if not state:
            state["exp_avg"] = torch.zeros_like(weight)
        direction = state["exp_avg"].lerp(gradient, 1 - group["betas"][0]).sign()
        weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(group["lr"] * direction)
        state["exp_avg"].lerp_(gradient, 1 - group["betas"][1])


class DeepSpeedCPULion(FusedLion):
    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        weight_decay: float = 0,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, lr, betas, weight_decay)


class FusedLamb(Optimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        if amsgrad or max_grad_norm:
            raise InputError("FusedLamb has no amsgrad or max_grad_norm; gradient_clipping sets the limit")
        defaults = {
            "lr": lr,
            "betas": betas,
            "weight_decay": weight_decay,
            "bias_correction": bias_correction,
        }
        limits = {
            "eps": eps,
            "eps_inside_sqrt": eps_inside_sqrt,
            "min_coeff": min_coeff,
            "max_coeff": max_coeff,
        }
        super().__init__(params, defaults | limits)

    @fused_as("Lamb")
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return _step(self, closure)

    @staticmethod
    def update(weight: torch.Tensor, gradient: torch.Tensor, state: dict[str, Any], group: Group) -> None:
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        state["step"] += 1
        (beta1, beta2), eps, step = group["betas"], group["eps"], float(state["step"])
        first = state["exp_avg"].lerp_(gradient, 1 - beta1)
        second = state["exp_avg_sq"].lerp_(gradient * gradient, 1 - beta2)
        root = (second + eps).sqrt() if group["eps_inside_sqrt"] else second.sqrt() + eps
        direction = first / root + group["weight_decay"] * weight
        size, length = float(weight.norm()), float(direction.norm())
        trust = min(max(size / length, group["min_coeff"]), group["max_coeff"]) if size and length else 1
        correction = (1 - beta2**step) ** 0.5 / (1 - beta1**step) if group["bias_correction"] else 1
        weight.sub_(group["lr"] * trust * correction * direction)
