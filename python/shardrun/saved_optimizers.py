"""What a checkpoint holds of the optimizers, besides the slots that the engine saves."""

from typing import Any

from torch.optim import Optimizer

from ._native import InputError
from .optimizers import restore_groups, saved_groups
from .stepping import Stepping


def _others(stepping: Stepping) -> dict[str, Optimizer]:
    """Under names that a restarted program gives them too: the class, and the first parameter."""
    return {
        f"{type(optimizer).__name__} of {stepping.shards.names[parameters[0]]}": optimizer
        for optimizer in stepping.states
        if stepping.main
        and optimizer is not stepping.main.optimizer
        and (parameters := stepping.sharded(optimizer))
    }


def has_own_updates(stepping: Stepping) -> bool:
    return stepping.main is not None and (not stepping.main.is_fused() or len(stepping.states) > 1)


def describe(stepping: Stepping) -> dict[str, Any]:
    if stepping.main is None:
        return {}
    main = stepping.main.optimizer
    own = {"class": type(main).__name__, "state": stepping.states[main].outline()}
    others = {
        name: {"groups": saved_groups(optimizer), "state": stepping.states[optimizer].outline()}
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
    # An optimizer of the program's own may keep state in its groups.
    if saved.get("groups") and (rates or (state and own)):
        restore_groups(main, saved["groups"], rates, state)
    if not state:
        return
    if own and not stepping.main.is_fused():
        stepping.states[main].restore(own["state"])
    else:
        stepping.states[main].restore({})
        stepping.states[main].show(stepping.sharded(main))
    for name, optimizer in _others(stepping).items():
        other = saved.get("other_optimizers", {}).get(name, {})
        stepping.states[optimizer].restore(other.get("state", {}))
        if len(other.get("groups", ())) == len(optimizer.param_groups):
            restore_groups(optimizer, other["groups"], rates, others=True)
