"""Lets one Trainer evaluate and train in any order. Every Trainer runs this, so it imports no engine."""

import copy
import functools
import sys
import weakref
from typing import Any

_LENGTHS = ("warmup_num_steps", "total_num_steps")
# By the Trainer's DeepSpeed configuration: its optimizer and scheduler blocks, as they first were.
_originals: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def _restore(settings: Any) -> None:
    """An evaluation drops both blocks, and training puts numbers in place of the schedule's "auto"."""
    config = settings.config
    blocks = {name: copy.deepcopy(config[name]) for name in ("optimizer", "scheduler") if config.get(name)}
    for name, block in _originals.setdefault(settings, blocks).items():
        params = config.setdefault(name, copy.deepcopy(block)).get("params") or {}
        params.update({key: "auto" for key in _LENGTHS if (block.get("params") or {}).get(key) == "auto"})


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
        elif getattr(trainer.model_wrapped, "module", None) is trainer.model:
            # The Trainer prepares a new engine only for a model that it has not wrapped yet.
            trainer.model_wrapped = trainer.model
        return original(trainer, num_training_steps, inference)

    module.deepspeed_init = deepspeed_init
