"""Adds to a checkpoint what TRL's trainers change as they train, but do not save.

That is a reference model that follows the policy, and a batch of completions that serves several steps.
"""

import pickle
from pathlib import Path
from typing import Any

import torch

from ..engine import Engine
from ..world import note

_REFERENCES = "shardrun_references"


def _synced_references(trainer: Any) -> list[Engine]:
    return [
        callback.ref_model
        for callback in trainer.callback_handler.callbacks
        if any(kind.__name__ == "SyncRefModelCallback" for kind in type(callback).__mro__)
        and isinstance(callback.ref_model, Engine)
    ]


def _completions_file(trainer: Any, checkpoint: Path) -> Path:
    return checkpoint / f"shardrun_completions_{trainer.args.process_index}.pt"


def batches_per_generation(args: Any) -> int:
    """1 for a trainer that generates nothing."""
    return int((getattr(args, "steps_per_generation", None) or 1) * getattr(args, "num_iterations", 1))


def generation_batch(args: Any) -> int | None:
    return getattr(args, "generation_batch_size", None)


def settings_for(args: Any, saved_generation_batch: int | None, per_pass: int) -> dict[str, int]:
    """The arguments with which another number of ranks generates as many completions at a time, if any."""
    if not generation_batch(args) or not saved_generation_batch or saved_generation_batch % per_pass:
        return {}
    return {
        "generation_batch_size": saved_generation_batch,
        "steps_per_generation": saved_generation_batch // per_pass,
    }


def save(trainer: Any, checkpoint: Path) -> None:
    """Together."""
    for index, reference in enumerate(_synced_references(trainer)):
        # Otherwise the job would take this for the checkpoint to continue from.
        reference._native.delegate_saves()
        Engine.save_checkpoint(reference, checkpoint / _REFERENCES, index, save_latest=False)
    if generation_batch(trainer.args) and hasattr(trainer, "_buffered_inputs"):
        state = {name: getattr(trainer, name) for name in ("_step", "_buffered_inputs")}
        file = _completions_file(trainer, checkpoint)
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(state, partial := file.with_name(f"_{file.name}.partial"))
        partial.replace(file)


def load_references(trainer: Any, checkpoint: Path) -> None:
    """Together."""
    for index, reference in enumerate(_synced_references(trainer)):
        if (checkpoint / _REFERENCES).is_dir():
            reference._native.delegate_saves()
            reference.load_checkpoint(checkpoint / _REFERENCES, index, load_module_only=True)
        else:
            note(
                f"{checkpoint} has no reference model, so the synced one begins again with its first weights"
            )


def load_completions(trainer: Any, checkpoint: Path) -> None:
    """Together, on the ranks that saved them. Generating is a collective, so all take theirs or none does."""
    try:
        file = _completions_file(trainer, checkpoint)
        device = trainer.args.device
        # Accelerate numbers the CPU as it does a GPU, and torch.load takes no such name.
        state = torch.load(file, map_location="cpu" if device.type == "cpu" else device, weights_only=True)
    except (FileNotFoundError, pickle.UnpicklingError):
        state = None
    found: list[bool | None] = [None] * trainer.args.world_size
    torch.distributed.all_gather_object(found, state is not None)
    if all(found):
        trainer._step, trainer._buffered_inputs = state["_step"], state["_buffered_inputs"]
    elif hasattr(trainer, "_buffered_inputs"):
        note(f"the completions in {checkpoint} cannot be read, so any that were left are generated afresh")
