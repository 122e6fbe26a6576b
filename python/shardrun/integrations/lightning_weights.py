"""Shows Lightning's hooks a checkpoint's `state_dict`, and keeps what they make of it.

The engine saves the weights in shards. So the hooks get the module's own tensors, which cost no memory, and
Lightning's part of a checkpoint has only the entries that they have changed or moved.
"""

from collections.abc import Mapping
from typing import Any

import torch

from ..engine import Engine

# The names that the hooks left in the state_dict.
_NAMES = "shardrun_state_dict_names"


def _is_same(value: Any, shown: Any) -> bool:
    if value is shown or not (torch.is_tensor(value) and torch.is_tensor(shown)):
        return value is shown
    return value.dtype == shown.dtype and bool(torch.equal(value.to(shown.device), shown))


def changes(state: Mapping[str, Any], shown: Mapping[str, Any]) -> dict[str, Any]:
    """A mere copy is no change, and in 16 bits it would cost the master its precision."""
    return {name: value for name, value in state.items() if not _is_same(value, shown.get(name))}


def without_sharded(checkpoint: dict[str, Any], shown: Mapping[str, Any]) -> dict[str, Any]:
    state = checkpoint.get("state_dict", {})
    return checkpoint | {"state_dict": changes(state, shown), _NAMES: list(state)}


def with_sharded(checkpoint: dict[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `without_sharded`."""
    state = dict(weights) | checkpoint.get("state_dict", {})
    names = checkpoint.pop(_NAMES, state)
    return checkpoint | {"state_dict": {name: state[name] for name in names if name in state}}


def with_masters(checkpoint: dict[str, Any], shown: Mapping[str, Any], engine: Engine) -> dict[str, Any]:
    """Together. On rank 0, whole fp32 weights take the place of the module's tensors in each dict."""
    names = {id(value): name for name, value in shown.items() if torch.is_tensor(value)}
    holders = {
        key: part
        for key, part in checkpoint.items()
        if isinstance(part, dict) and not names.keys().isdisjoint(map(id, part.values()))
    }
    # A hook may act on rank 0 alone.
    is_needed = [bool(holders)]
    torch.distributed.broadcast_object_list(is_needed)
    masters = engine.full_state_dict(only_on=0) if is_needed[0] else {}
    if engine.global_rank != 0:
        return checkpoint | {key: {} for key in holders}
    return checkpoint | {
        key: {name: masters.get(names.get(id(value), ""), value) for name, value in part.items()}
        for key, part in holders.items()
    }
