"""The counterparts of deepspeed.zero."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from . import _native, from_pretrained, init_hooks
from ._native import InputError
from .missing_weights import patterns_of

_PLACEMENT_ARGUMENTS = {
    *("module", "data_parallel_group", "mem_efficient_linear", "remote_device", "pin_memory", "dtype"),
    *("config_dict_or_path", "config", "zero_param_parallel_group", "param_swapper", "tensor_overrides"),
}
_REFUSED_ARGUMENTS = {
    "mpu": "training is data parallel only",
    "sequence_data_parallel_group": "training is data parallel only",
    "zero_quantized_weights": "nothing is quantised",
    "zero_quantized_nontrainable_weights": "nothing is quantised",
}

open_gathers: list[_native.GatheredParameters] = []


@contextmanager
def Init(*, enabled: bool = True, allow_missing: str | Iterable[str] = (), **others: Any) -> Iterator[None]:
    """Shards each parameter as it is made or loaded. Every rank enters, and rank 0's values count.

    `allow_missing` has patterns for the weights that `from_pretrained` need not find. DeepSpeed's other
    arguments say where the shards go and in what type, which here follows from the engine's configuration.
    """
    if unknown := others.keys() - _PLACEMENT_ARGUMENTS - _REFUSED_ARGUMENTS.keys():
        raise InputError(f"zero.Init has no argument {', '.join(sorted(unknown))}")
    for name, reason in _REFUSED_ARGUMENTS.items():
        if enabled and others.get(name):
            raise InputError(f"zero.Init has {name}={others[name]}, but {reason}; leave it out")
    allowed = patterns_of(allow_missing)
    if not enabled:
        yield
        return
    with init_hooks.sharding(), from_pretrained.watched(allowed):
        yield


@contextmanager
def GatheredParameters(
    params: torch.Tensor | Iterable[torch.Tensor],
    modifier_rank: int | None = None,
    fwd_module: torch.nn.Module | None = None,
    enabled: bool = True,
) -> Iterator[None]:
    """Makes the parameters whole on this rank, and keeps the changes made to them.

    With `modifier_rank`, every rank enters, and only that rank's changes count. `fwd_module` is not needed.
    """
    parameters = [params] if isinstance(params, torch.Tensor) else list(params)
    parameters = [parameter for parameter in parameters if parameter is not None and not parameter.is_meta]
    if not enabled or not parameters:
        yield
        return
    gather = _native.GatheredParameters(parameters, modifier_rank)
    open_gathers.append(gather)
    try:
        yield
    except BaseException:
        gather.abandon()
        raise
    else:
        gather.end()
    finally:
        open_gathers.remove(gather)
