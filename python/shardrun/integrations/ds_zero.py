"""deepspeed.zero's blocks, and the ds_* attributes by which scripts know a parameter at stage 3."""

import enum
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from .. import _native, init_hooks, world, zero
from .._native import InputError
from ..shards import owners
from . import ds_comm, ds_config

# By id. On a single rank zero.Init has nothing to shard, but its parameters still have the attributes.
_made_in_init: weakref.WeakValueDictionary[int, nn.Parameter] = weakref.WeakValueDictionary()
# By id, the number of open gathers that have each parameter.
_gathered: Counter[int] = Counter()


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def is_zero_param(parameter: Any) -> bool:
    """Whether zero.Init or an engine at stage 3 has it."""
    if not isinstance(parameter, nn.Parameter):
        return False
    if shards := owners.get(id(parameter)):
        return shards.stage == 3
    return id(parameter) in _made_in_init or _native.is_init_sharded(parameter)


def _status(parameter: nn.Parameter) -> ZeroParamStatus:
    """A small parameter may be whole at any time, but scripts assert that it is not, or gather by this."""
    return ZeroParamStatus.AVAILABLE if _gathered[id(parameter)] else ZeroParamStatus.NOT_AVAILABLE


def partition_numel(parameter: torch.Tensor) -> int:
    return int(-(-parameter.numel() // world.init_distributed().size))


def own_part(whole: torch.Tensor) -> torch.Tensor:
    """A copy of this rank's part as DeepSpeed cuts them: all of one size, with the last one padded."""
    size = partition_numel(whole)
    part = whole.detach().flatten()[world.init_distributed().rank * size :][:size]
    return torch.cat([part, part.new_zeros(size - len(part))])


class _ReadOnly(torch.Tensor):
    """A write to ds_tensor would reach only a copy, so it is an error."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        in_place = name.endswith("_") and not name.endswith("__") or name in _WRITING_METHODS
        written = [kwargs.get("out"), args[0] if in_place and args else None]
        if any(isinstance(t, cls) for one in written for t in (one if isinstance(one, list) else [one])):
            raise InputError(
                "ds_tensor is a copy here; write to the parameter inside zero.GatheredParameters"
            )
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs)
            is_alias = isinstance(result, torch.Tensor) and any(
                isinstance(one, cls) and torch._C._is_alias_of(one, result) for one in args
            )
            return result.as_subclass(cls) if is_alias else result


_WRITING_METHODS = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
_ATTRIBUTES: dict[str, Callable[[nn.Parameter], Any]] = {
    "ds_id": id,
    "ds_status": _status,
    "ds_shape": lambda parameter: parameter.shape,
    "ds_numel": lambda parameter: parameter.numel(),
    "ds_tensor": lambda parameter: own_part(parameter).as_subclass(_ReadOnly),
    "ds_persist": lambda parameter: False,
    "ds_active_sub_modules": lambda parameter: set(),
    "ds_process_group": lambda parameter: ds_comm.get_world_group(),
    "partition_numel": lambda parameter: functools.partial(partition_numel, parameter),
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


def _take(parameters: Iterable[nn.Parameter], dtype: torch.dtype | None) -> None:
    for parameter in parameters:
        if id(parameter) in owners or isinstance(parameter, nn.UninitializedParameter):
            continue
        _made_in_init[id(parameter)] = parameter
        if dtype and parameter.dtype != dtype and parameter.is_floating_point() and parameter.itemsize > 1:
            parameter.data = parameter.data.to(dtype)


@contextmanager
def _init_block(options: dict[str, Any], dtype: torch.dtype | None) -> Iterator[None]:
    made: list[nn.Parameter] = []

    def note(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None and init_hooks.in_block():
            _made_in_init[id(parameter)] = parameter
            # Only a change of type needs them later, and then all ranks must still have the same ones.
            made.extend([parameter] if dtype else [])

    ds_comm.init_distributed()
    with zero.Init(**options), nn.modules.module.register_module_parameter_registration_hook(note):
        yield
        _take(made, dtype)


class Init:
    """A block or a decorator. At its end, its parameters take `dtype`, or the configuration's 16-bit type.

    A `module` that is already built stays whole until initialize.
    """

    def __init__(self, module: nn.Module | None = None, *args: Any, **options: Any) -> None:
        if args:
            raise InputError("zero.Init takes its arguments by name, apart from the module")
        # As under DeepSpeed, transformers only warns of weights that a checkpoint lacks.
        self._options = {"allow_missing": "*"} | options
        self._enabled = options.get("enabled", True)
        source = options.get("config_dict_or_path") or options.get("config")
        self.dtype = options.get("dtype") or (ds_config.half_type(ds_config.read(source)) if source else None)
        self._blocks: list[ExitStack] = []
        if module is not None and self._enabled:
            _take(module.parameters(), self.dtype)

    def __enter__(self) -> "Init":
        block = ExitStack()
        if self._enabled:
            block.enter_context(_init_block(self._options, self.dtype))
        self._blocks.append(block)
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
        given = [given] if isinstance(given, torch.Tensor) else given
        self.params = [parameter for parameter in given if isinstance(parameter, torch.Tensor)]
        self._modifier_rank = modifier_rank
        self._blocks: list[Any] = []

    def __enter__(self) -> None:
        block = zero.GatheredParameters(self.params, self._modifier_rank)
        block.__enter__()
        self._blocks.append(block)
        _gathered.update(map(id, self.params))

    def __exit__(self, *error: Any) -> None:
        for key in map(id, self.params):
            _gathered[key] -= 1
            if not _gathered[key]:
                del _gathered[key]
        self._blocks.pop().__exit__(*error)


@contextmanager
def unwrap_model_for_generation(model: nn.Module) -> Iterator[nn.Module]:
    with GatheredParameters(model.parameters()):
        yield model
