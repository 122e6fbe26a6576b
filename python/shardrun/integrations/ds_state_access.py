"""The safe_* functions, which read and write an engine's fp32 state. Every rank makes each call."""

from collections.abc import Callable

import torch

from .. import utils, world
from .._native import InputError
from ..shards import owners
from .ds_zero import own_part, partition_numel


def _own_part(whole: torch.Tensor | None) -> torch.Tensor | None:
    return None if whole is None else own_part(whole)


def _read(getter: Callable[..., torch.Tensor | None], param: torch.Tensor, *key: str) -> torch.Tensor | None:
    values = getter(param, *key) if id(param) in owners else None
    return None if values is None else values.to(param.device)


def safe_get_full_fp32_param(param: torch.Tensor) -> torch.Tensor | None:
    return _read(utils.safe_get_full_fp32_param, param)


def safe_get_full_grad(param: torch.Tensor) -> torch.Tensor | None:
    return _read(utils.safe_get_full_grad, param) if id(param) in owners else param.grad


def safe_get_full_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor | None:
    return _read(utils.safe_get_full_optimizer_state, param, optim_state_key)


def safe_set_full_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    param.grad = value


def safe_update_full_grad_vectorized(
    param_list: list[torch.Tensor], update_func: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
) -> None:
    for parameter in param_list:
        if (gradient := safe_get_full_grad(parameter)) is not None:
            safe_set_full_grad(parameter, update_func(gradient, parameter))


def _joined(param: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
    """Together. Undoes own_part()."""
    if part.numel() != partition_numel(param):
        raise InputError(f"the value has {part.numel()} elements, but a rank has {partition_numel(param)}")
    parts = [part.new_empty(part.numel(), device=param.device) for _ in range(world.init_distributed().size)]
    torch.distributed.all_gather(parts, part.detach().flatten().to(param.device))
    return torch.cat(parts)[: param.numel()].view(param.shape)


def safe_get_local_fp32_param(param: torch.Tensor) -> torch.Tensor | None:
    return _own_part(safe_get_full_fp32_param(param))


def safe_get_local_grad(param: torch.Tensor) -> torch.Tensor | None:
    return _own_part(safe_get_full_grad(param))


def safe_get_local_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor | None:
    return _own_part(safe_get_full_optimizer_state(param, optim_state_key))


def safe_set_local_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    utils.safe_set_full_fp32_param(param, _joined(param, value))


def safe_set_local_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    safe_set_full_grad(param, _joined(param, value))


def safe_set_local_optimizer_state(param: torch.Tensor, value: torch.Tensor, optim_state_key: str) -> None:
    utils.safe_set_full_optimizer_state(param, _joined(param, value), optim_state_key)
