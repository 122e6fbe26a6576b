"""The counterparts of deepspeed.zero."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from . import _native, deferred

open_gathers: list[_native.GatheredParameters] = []


@contextmanager
def Init(*, enabled: bool = True, **_placement: Any) -> Iterator[None]:
    """A model built in here takes no memory until `initialize` computes its tensors, one at a time.

    DeepSpeed's other arguments say where the shards go, which here follows from the engine's configuration.
    """
    with deferred.recording() if enabled else nullcontext():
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
