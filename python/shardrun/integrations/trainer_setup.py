"""Lets one Trainer evaluate and train in any order, and with the script's own optimizer.

Every Trainer runs this, so it imports no engine.
"""

import copy
import functools
import importlib
import sys
import weakref
from collections import defaultdict
from typing import Any

_LENGTHS = ("warmup_num_steps", "total_num_steps")
# By the Trainer's DeepSpeed configuration: its optimizer and scheduler blocks, as they first were.
_originals: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
# By each optimizer that a script has given a Trainer: its attributes before an engine took it.
_given: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def _restore(settings: Any) -> None:
    """An evaluation drops both blocks, and training puts numbers in place of the schedule's "auto"."""
    config = settings.config
    blocks = {name: copy.deepcopy(config[name]) for name in ("optimizer", "scheduler") if config.get(name)}
    for name, block in _originals.setdefault(settings, blocks).items():
        params = config.setdefault(name, copy.deepcopy(block)).get("params") or {}
        params.update({key: "auto" for key in _LENGTHS if (block.get("params") or {}).get(key) == "auto"})


def _own_optimizer(trainer: Any) -> Any:
    """The one that the script has given, if any, which the Trainer would silently drop under DeepSpeed.

    An optimizer serves one engine, so a later call gets a copy without state. That shares the groups, which
    a scheduler moves.
    """
    optimizer = trainer.optimizer
    if isinstance(optimizer, sys.modules["accelerate.optimizer"].AcceleratedOptimizer):
        optimizer = optimizer.optimizer if optimizer.optimizer in _given else None
    if not isinstance(optimizer, sys.modules["torch"].optim.Optimizer):
        return None
    if optimizer in _given:
        first, optimizer = optimizer, object.__new__(type(optimizer))
        vars(optimizer).update(_given[first], state=defaultdict(dict))
    # A scheduler has put a step there that is bound to this very object.
    _given[optimizer] = {key: value for key, value in vars(optimizer).items() if key not in ("step", "state")}
    return optimizer


def start_afresh_each_time() -> None:
    module: Any = sys.modules["transformers.trainer"]
    original = module.deepspeed_init

    @functools.wraps(original)
    def deepspeed_init(trainer: Any, num_training_steps: int, inference: bool = False) -> Any:
        settings = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
        _restore(settings)
        if settings.is_zero3():
            # Accelerate writes false for anyone who has not asked, and save_model would then leave no model.
            settings.config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
        if inference:
            # With no steps to train, the Trainer would find fault with a length that the file gives.
            settings.config.pop("scheduler", None)
            return original(trainer, num_training_steps, inference)
        if getattr(trainer.model_wrapped, "module", None) is trainer.model:
            # The Trainer prepares a new engine only for a model that it has not wrapped yet.
            trainer.model_wrapped = trainer.model
        own, own_scheduler = _own_optimizer(trainer), trainer.lr_scheduler
        optimizer, scheduler = original(trainer, num_training_steps, inference)
        if own is None:
            return optimizer, scheduler
        if "optimizer" in settings.config:
            importlib.import_module("shardrun.world").note(
                "the configuration's optimizer block takes the place of the Trainer's optimizer and scheduler"
            )
            return optimizer, scheduler
        if scheduler is None:
            return own, own_scheduler
        scheduler.optimizer = own
        return own, scheduler

    module.deepspeed_init = deepspeed_init
