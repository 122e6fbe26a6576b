"""The counterparts of deepspeed.utils. Every rank makes each call; results are fp32 copies on the CPU."""

import torch

from .shards import engine_of


def safe_get_full_fp32_param(param: torch.Tensor) -> torch.Tensor | None:
    return engine_of(param).read(param, "master")


def safe_get_full_grad(param: torch.Tensor) -> torch.Tensor | None:
    """Between backward() and step(): the mean over the ranks, unscaled and before clipping."""
    return engine_of(param).read(param, "gradient")


def safe_get_full_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor | None:
    return engine_of(param).read(param, optim_state_key)


def safe_set_full_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    engine_of(param).write(param, value, "master")


def safe_set_full_optimizer_state(param: torch.Tensor, value: torch.Tensor, optim_state_key: str) -> None:
    engine_of(param).write(param, value, optim_state_key)
