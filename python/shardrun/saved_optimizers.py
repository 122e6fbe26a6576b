"""What a checkpoint holds of the optimizers, besides the slots that the engine saves."""

import re
from typing import Any

import torch
from torch.optim import Optimizer

from ._native import InputError
from .optimizers import restore_groups, saved_groups
from .sharded_tensor import map_tensors
from .stepping import Stepping


def _others(stepping: Stepping) -> dict[str, Optimizer]:
    """Under names that a restarted program gives them too: the class, and the first parameter."""
    return {
        f"{state.label} of {stepping.shards.names[parameters[0]]}": optimizer
        for optimizer, state in stepping.states.items()
        if stepping.main
        and optimizer is not stepping.main.optimizer
        and (parameters := stepping.sharded(optimizer))
    }


def _without_number(name: str) -> str:
    return re.sub(r"_\d+ of ", " of ", name, count=1)


def _on_device(saved: Any, device: torch.device) -> Any:
    """A checkpoint's tensors come on the CPU, where single numbers can stay."""
    return map_tensors(lambda tensor: tensor.to(device) if tensor.numel() > 1 else tensor, saved)


def has_own_updates(stepping: Stepping) -> bool:
    return stepping.main is not None and (not stepping.main.is_fused() or len(stepping.states) > 1)


def describe(stepping: Stepping) -> dict[str, Any]:
    if stepping.main is None:
        return {}
    main = stepping.main.optimizer

    def state_of(optimizer: Optimizer) -> dict[str, Any]:
        state = stepping.states[optimizer]
        return {"state": state.outline(), "general": state.general_state()}

    own = {"class": type(main).__name__, **state_of(main)}
    others = {
        name: {"groups": saved_groups(optimizer), **state_of(optimizer)}
        for name, optimizer in _others(stepping).items()
    }
    return {
        "groups": saved_groups(main),
        "own_optimizer": None if stepping.main.is_fused() else own,
        "other_optimizers": others,
    }


def check(stepping: Stepping, saved: dict[str, Any], state: bool, rates: bool) -> None:
    """Raises if the checkpoint does not fit. The engine compares the moments of its own optimizers."""
    if stepping.main is None:
        return
    main, own = stepping.main.optimizer, saved.get("own_optimizer")
    theirs = own["class"] if own else None
    if state and theirs != type(main).__name__ and (own or not stepping.main.is_known):
        raise InputError(
            f"the checkpoint's optimizer is {theirs or 'one of the fused ones'}, and this one is "
            f"{type(main).__name__}; pass load_optimizer_states=False to start its state afresh"
        )
    present = _others(stepping)
    for name in saved.get("other_optimizers", {}) if state else ():
        if name not in present and _without_number(name) in map(_without_number, present):
            raise InputError(
                f"the checkpoint has several optimizers like {_without_number(name)}, and this program has "
                "fewer; make them all before loading, in the same order, or pass load_optimizer_states=False"
            )
    groups = saved.get("groups")
    if groups and len(groups) != len(main.param_groups) and (rates or (state and own)):
        raise InputError(
            f"the checkpoint's optimizer has {len(groups)} groups, and this one {len(main.param_groups)}; "
            "add the same groups before loading, or pass load_lr_scheduler_states=False to keep this one's "
            "settings"
        )


def restore(stepping: Stepping, saved: dict[str, Any], state: bool, rates: bool) -> None:
    assert stepping.main is not None
    main, own = stepping.main.optimizer, saved.get("own_optimizer")
    device = stepping.shards.device
    # An optimizer of the program's own may keep state in its groups.
    if saved.get("groups") and (rates or (state and own)):
        restore_groups(main, _on_device(saved["groups"], device), rates, state)
    if not state:
        return
    if own and not stepping.main.is_fused():
        stepping.states[main].restore(own["state"], _on_device(own.get("general"), device))
    else:
        stepping.states[main].restore({})
        stepping.states[main].show(stepping.sharded(main))
    for name, optimizer in _others(stepping).items():
        other = saved.get("other_optimizers", {}).get(name, {})
        stepping.states[optimizer].restore(other.get("state", {}), _on_device(other.get("general"), device))
        if len(other.get("groups", ())) == len(optimizer.param_groups):
            restore_groups(optimizer, _on_device(other["groups"], device), rates, others=True)
