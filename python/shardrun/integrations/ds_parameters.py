"""deepspeed.zero's view of a parameter: the ds_* attributes, and the safe_* functions."""

import enum
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from .. import _native, utils, world, zero
from .._native import InputError
from ..shards import owners
from . import ds_comm


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def is_zero_param(parameter: Any) -> bool:
    """Whether zero.Init or an engine at stage 3 has it."""
    if not isinstance(parameter, nn.Parameter):
        return False
    shards = owners.get(id(parameter))
    return shards.stage == 3 if shards else _native.is_init_sharded(parameter)


def _status(parameter: nn.Parameter) -> ZeroParamStatus:
    in_init = _native.is_init_sharded(parameter) and not _native.is_init_held(parameter)
    absent = in_init or _native.is_paged(parameter)
    return ZeroParamStatus.NOT_AVAILABLE if absent else ZeroParamStatus.AVAILABLE


def _partition_numel(parameter: torch.Tensor) -> int:
    return int(-(-parameter.numel() // world.init_distributed().size))


def _own_part(whole: torch.Tensor | None) -> torch.Tensor | None:
    """DeepSpeed cuts each parameter into equal parts, and pads the last."""
    if whole is None:
        return None
    size = _partition_numel(whole)
    part = whole.detach().flatten()[world.init_distributed().rank * size :][:size]
    return torch.cat([part, part.new_zeros(size - len(part))])


_ATTRIBUTES: dict[str, Callable[[nn.Parameter], Any]] = {
    "ds_id": id,
    "ds_status": _status,
    "ds_shape": lambda parameter: parameter.shape,
    "ds_numel": lambda parameter: parameter.numel(),
    "ds_tensor": _own_part,
    "ds_persist": lambda parameter: False,
    "ds_active_sub_modules": lambda parameter: set(),
    "ds_process_group": lambda parameter: ds_comm.get_world_group(),
    "partition_numel": lambda parameter: functools.partial(_partition_numel, parameter),
}


class _Attribute:
    """Scripts tell a stage 3 parameter by hasattr(). Unlike a property, this lets them set their own."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, parameter: nn.Parameter | None, _owner: type | None = None) -> Any:
        if parameter is None:
            return self
        if not is_zero_param(parameter):
            raise AttributeError(f"only a parameter at stage 3 has {self._name}")
        return _ATTRIBUTES[self._name](parameter)


def add_attributes() -> None:
    for name in _ATTRIBUTES:
        setattr(nn.Parameter, name, _Attribute(name))


class Init:
    """A block or a decorator, as shardrun.zero.Init. With `module`, it has nothing to do until initialize."""

    def __init__(self, module: nn.Module | None = None, *args: Any, **options: Any) -> None:
        if args:
            raise InputError("zero.Init takes its arguments by name, apart from the module")
        self._options = options
        self._blocks: list[ExitStack] = []

    def __enter__(self) -> "Init":
        if self._options.get("enabled", True):
            ds_comm.init_distributed()
        with ExitStack() as block:
            block.enter_context(zero.Init(**self._options))
            self._blocks.append(block.pop_all())
        return self

    def __exit__(self, *error: Any) -> None:
        self._blocks.pop().__exit__(*error)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def inside(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return inside


class GatheredParameters:
    """As shardrun.zero.GatheredParameters, but one object can be entered again and again."""

    def __init__(
        self, params: Any, modifier_rank: int | None = None, fwd_module: Any = None, enabled: bool = True
    ) -> None:
        given = [] if params is None or not enabled else params
        self.params = [given] if isinstance(given, torch.Tensor) else list(given)
        self._modifier_rank = modifier_rank
        self._blocks: list[Any] = []

    def __enter__(self) -> None:
        block = zero.GatheredParameters(self.params, self._modifier_rank)
        block.__enter__()
        self._blocks.append(block)

    def __exit__(self, *error: Any) -> None:
        self._blocks.pop().__exit__(*error)


@contextmanager
def unwrap_model_for_generation(model: nn.Module) -> Iterator[nn.Module]:
    with GatheredParameters(model.parameters()):
        yield model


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
    """Together. Undoes _own_part()."""
    if part.numel() != _partition_numel(param):
        raise InputError(f"the value has {part.numel()} elements, but a rank has {_partition_numel(param)}")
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
