"""Has the Trainer save, stop and continue as the job wants, with checkpoints of its own form."""

import dataclasses
import enum
import json
import math
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from ..engine import Engine
from ..module_methods import Method, wrap
from ..world import note
from . import trl_recovery
from .data_position import Batching, DataPosition, batches_done, count_examples, length_of
from .progress import (
    Kind,
    Progress,
    exists_for_leader,
    exit_if_stopping,
    kind_of,
    read_json,
    wanted_kind,
    write_whole,
)

_POSITION = "shardrun_position.json"
_STEADY_SAMPLERS = {"SeedableRandomSampler", "RandomSampler", "SequentialSampler"}
# The arguments that begin so may differ between two attempts at one run.
_FREE_ARGUMENTS = (
    *("output_dir", "run_name", "logging_", "log_", "save_", "eval_", "hub_", "push_", "report_", "disable_"),
    *("per_device_", "gradient_accumulation", "generation_batch_size", "steps_per_generation", "local_rank"),
    *("deepspeed", "ddp_", "dataloader_", "resume_", "vllm_", "_"),
)

# The call of train() under way.
_run: "_Run | None" = None


@contextmanager
def _changed(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _is_prepared(optimizer: Any) -> bool:
    return isinstance(optimizer, sys.modules["accelerate.optimizer"].AcceleratedOptimizer)


def _settings(trainer: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(trainer.args))
    values = {name: getattr(trainer.args, name) for name in names if not name.startswith(_FREE_ARGUMENTS)}
    plain = {
        name: value for name, value in values.items() if isinstance(value, int | float | str | enum.Enum)
    }
    config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
    return plain | {
        "size of the data set": length_of(trainer.train_dataset),
        # The checkpoint's settings would take the place of those in a changed block.
        "optimizer block": config.get("optimizer"),
    }


class _Epoch:
    """Stands in for the loader during one epoch. Whenever the Trainer asks for a batch, it can also save."""

    def __init__(self, run: "_Run", loader: Any) -> None:
        self._run, self._loader = run, loader
        self.skipped = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        run = self._run
        run.batches = self.skipped
        if self.skipped:
            # A dispatcher joins several of its loader's batches into one.
            can_skip = not hasattr(self._loader, "_fetch_batches")
            return self._batches(run.data.seek(run.saved, self.skipped, self._loader.__iter__, can_skip))
        run.data.before_epoch()
        return self._batches(iter(self._loader))

    def _batches(self, iterator: Iterator[Any]) -> Iterator[Any]:
        run = self._run
        while True:
            run.serve()
            run.data.before_batch()
            try:
                batch = next(iterator)
            except StopIteration:
                return
            run.batches += 1
            yield batch


class _Run:
    """One call of train(). It is also the first of the Trainer's callbacks."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, args = trainer, trainer.args
        has_adapter = sys.modules["transformers.trainer"]._is_peft_model(trainer.model)
        self.progress = Progress(args.output_dir, trainer.model, _settings(trainer), not has_adapter)
        self.data = DataPosition()
        self.checkpoint: str | None = None
        self.recovered = False
        # The Trainer's arguments that have other values during this call.
        self.arguments: dict[str, Any] = {}
        # The position in the checkpoint, until the first epoch has ended.
        self.saved: dict[str, Any] | None = None
        self.epoch = self.batches = 0
        self.length: int | None = None
        self.kind: Kind = "script"
        self.rotation: Callable[..., None] | None = None
        self._accumulation = args.gradient_accumulation_steps
        self._was_given_optimizer = trainer.optimizer is not None
        self._served_step = self._saved_step = self._weights_step = -1
        self._epoch_ended = False
        self.has_begun = False

    def batching(self) -> Batching:
        trainer, ranks = self.trainer, self.trainer.args.world_size
        per_pass = trainer._train_batch_size * (1 if trainer.accelerator.split_batches else ranks)
        return Batching(ranks, per_pass, trainer.args.gradient_accumulation_steps, self._accumulation)

    def choose(self, given: Any) -> Any:
        args = self.trainer.args
        newest = None
        if given is True and os.path.isdir(args.output_dir):
            newest = sys.modules["transformers.trainer_utils"].get_last_checkpoint(args.output_dir)
        checkpoint, self.recovered = self.progress.choose(newest if given is True else given or None)
        self.checkpoint = checkpoint
        if checkpoint is None:
            # With nothing to resume from, True gets the Trainer's own error.
            return (given is True and newest is None) or None
        if self.recovered:
            # A further evaluation would use up some of early stopping's patience.
            self.arguments["eval_on_start"] = False
        saved = read_json(Path(checkpoint, _POSITION))
        if not saved.get("was_given_optimizer"):
            self._drop_given_optimizer()
        if saved and args.ignore_data_skip:
            note("ignore_data_skip is set, so the epoch's samples before the checkpoint are trained on again")
        elif saved:
            before, now = Batching(**saved["batching"]), self.batching()
            # Otherwise the user has asked for another batch, and gets what the Trainer makes of that.
            if self.recovered or now.has_settings_of(before) or now.global_batch == before.global_batch:
                now.keep_global_batch(before)
                self.arguments["gradient_accumulation_steps"] = now.accumulation
                if now.per_pass != before.per_pass:
                    self.arguments |= trl_recovery.settings_for(args, saved["generation"], now.per_pass)
                self.saved = saved
                if saved["has_gradient"]:
                    note("the checkpoint is from within a step, and lacks that step's first batches")
        return checkpoint

    def _drop_given_optimizer(self) -> None:
        """As the run that saved the checkpoint did, if DeepSpeed trained it."""
        trainer = self.trainer
        if trainer.optimizer is not None and not _is_prepared(trainer.optimizer):
            note(f"{self.checkpoint} is from the Trainer's default optimizer, so the script's is not used")
            trainer.optimizer, self._was_given_optimizer = None, False

    def plan(self, loader: Any, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """Corrects the Trainer's counts of epochs and steps, if earlier steps had another size."""
        epochs, steps_in_epoch, *others, batches_in_epoch, max_steps = values
        self.data.follow([loader])
        self.length = None if epochs == sys.maxsize else batches_in_epoch
        if self.saved and self.saved["examples"] != [count_examples(loader)]:
            self.saved = None
        if self.saved is None:
            return values
        batching = self.batching()
        self.epoch, self.batches = self.saved["epoch"], batches_done(self.saved, batching, self.length)
        # The order of TRL's sampler follows from the size of a generation.
        same_generation = trl_recovery.generation_batch(self.trainer.args) == self.saved["generation"]
        self.data.warn_of_other_order(self.saved, {*_STEADY_SAMPLERS, *["RepeatSampler"] * same_generation})
        if self.length is None:
            return values
        done = self.epoch * steps_in_epoch + math.ceil(self.batches / batching.accumulation)
        extra = self.saved["step"] - done
        if self.trainer.args.max_steps < 0:
            max_steps += extra
        else:
            epochs = math.ceil((max_steps - extra) / steps_in_epoch)
        return epochs, steps_in_epoch, *others, batches_in_epoch, max_steps

    def restore(self) -> None:
        """What the Trainer does not take from a checkpoint by itself."""
        trainer, saved = self.trainer, self.saved
        if self.checkpoint is None:
            return
        trl_recovery.load_references(trainer, Path(self.checkpoint))
        if saved and saved["generation"] and Batching(**saved["batching"]) == self.batching():
            trl_recovery.load_completions(trainer, Path(self.checkpoint))
        # Such as the patience that early stopping has left.
        for callback in trainer.callback_handler.callbacks if self.recovered else ():
            if isinstance(state := trainer.state.stateful_callbacks.get(type(callback).__name__), dict):
                vars(callback).update(state.get("attributes", {}))

    def on_train_begin(self, *_args: Any, **_kwargs: Any) -> None:
        trainer = self.trainer
        # The Trainer gives a metric only to a scheduler that it knows, not to one in Accelerate's wrapper.
        inner = getattr(trainer.lr_scheduler, "scheduler", None)
        if isinstance(inner, torch.optim.lr_scheduler.ReduceLROnPlateau):
            trainer.lr_scheduler = inner
        if self.saved and self.recovered:
            # The Trainer would divide the later steps' losses by the count of all steps.
            unlogged, trainer._total_loss_scalar, trainer._globalstep_last_logged = self.saved["losses"]
            is_own = len(unlogged) == trainer.args.world_size
            trainer._tr_loss.fill_(
                unlogged[trainer.args.process_index] if is_own else statistics.mean(unlogged)
            )

    def on_epoch_begin(self, *_args: Any, **_kwargs: Any) -> None:
        if self.saved and self.batches == 0:
            self.data.restore_random_state(self.saved)

    def on_epoch_end(self, *_args: Any, **_kwargs: Any) -> None:
        # The Trainer's max_steps may end an epoch early, and a later run with more of them goes on there.
        cut_short = self.trainer.control.should_training_stop and self.batches != self.length
        self._epoch_ended = True
        if not cut_short:
            self.epoch, self.batches = self.epoch + 1, 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("on_"):
            return lambda *_args, **_kwargs: None
        raise AttributeError(name)

    def run_epoch(self, original: Method, arguments: dict[str, Any]) -> Any:
        trainer = self.trainer
        self.has_begun = True
        self.progress.take_over(trainer.model_wrapped)
        self.epoch, self._epoch_ended = arguments["epoch"], False
        self._served_step = trainer.state.global_step
        if self.saved and (
            (self.recovered and self.saved["stopped"]) or trainer.state.global_step >= trainer.state.max_steps
        ):
            # Left to itself, the Trainer would make one step more.
            trainer.control.should_training_stop = True
            if self.saved["epoch_ended"]:
                return None
            arguments = arguments | {"num_update_steps_per_epoch": 0}
        result = original(
            trainer, **arguments | {"train_dataloader": _Epoch(self, arguments["train_dataloader"])}
        )
        self.saved = None
        self.serve()
        return result

    def serve(self) -> None:
        """Between two steps, once the Trainer has logged, evaluated and saved: saves or stops if wanted."""
        trainer, step = self.trainer, self.trainer.state.global_step
        if step == self._served_step:
            return
        self._served_step = step
        # Between two generations, a run can continue on any number of ranks.
        if (kind := wanted_kind()) is None or self.batches % trl_recovery.batches_per_generation(
            trainer.args
        ):
            return
        if step != self._saved_step:
            # The folder is the script's or another run's, and the clock would later delete it.
            if kind == "clock" and exists_for_leader(self._folder()):
                return
            if step == self._weights_step:
                # The script's own checkpoint of this step has only the weights. It stays the script's.
                kind = "script"
            with ExitStack() as changes:
                changes.enter_context(_changed(self, "kind", kind))
                changes.enter_context(_changed(trainer.args, "save_only_model", False))
                changes.enter_context(_changed(trainer.args, "push_to_hub", False))
                trainer._save_checkpoint(trainer.model_wrapped, None)
        exit_if_stopping()

    def _folder(self) -> Path:
        return Path(self.trainer.args.output_dir, f"checkpoint-{self.trainer.state.global_step}")

    def save(self, write: Callable[[], None]) -> None:
        trainer, state, folder = self.trainer, self.trainer.state, self._folder()
        best = state.best_model_checkpoint
        self.rotation = None
        with self.progress.saving(folder):
            position = self.data.describe(self.batching(), self.batches, self.length)
            if not trainer.args.save_only_model:
                trl_recovery.save(trainer, folder)
            write()
            # The Trainer takes any folder of its best step for the best checkpoint.
            if (found := state.best_model_checkpoint) != best and (
                self.kind if Path(found) == folder else kind_of(found)
            ) != "script":
                state.best_model_checkpoint = best
                if trainer.args.should_save:
                    state.save_to_json(os.path.join(folder, "trainer_state.json"))
            if trainer.args.save_only_model:
                self._weights_step = state.global_step
            else:
                unlogged = trainer.accelerator.gather(trainer._tr_loss.reshape(1)).tolist()
                position |= {
                    "step": state.global_step,
                    "epoch": self.epoch,
                    "epoch_ended": self._epoch_ended,
                    "stopped": trainer.control.should_training_stop,
                    # The Trainer carries the last batches of a stream over into the next epoch's first step.
                    "has_gradient": trainer.model_wrapped._shards.accumulating,
                    "losses": [unlogged, trainer._total_loss_scalar, trainer._globalstep_last_logged],
                    "was_given_optimizer": self._was_given_optimizer,
                    "generation": trl_recovery.generation_batch(trainer.args),
                }
                if trainer.is_world_process_zero():
                    write_whole(folder / _POSITION, json.dumps(position).encode())
                self.progress.commit(folder, self.kind)
                self._saved_step = state.global_step
        if self.rotation and self.kind != "clock":
            self.rotation(best_model_checkpoint=state.best_model_checkpoint)


def _run_of(trainer: Any) -> _Run | None:
    return _run if _run is not None and _run.trainer is trainer else None


def _train(
    original: Method,
    trainer: Any,
    resume_from_checkpoint: Any = None,
    trial: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not trainer.is_deepspeed_enabled or trial is not None or _run is not None:
        return original(trainer, resume_from_checkpoint, trial, *args, **kwargs)
    run = _Run(trainer)
    with ExitStack() as changes:
        changes.enter_context(_changed(sys.modules[__name__], "_run", run))
        checkpoint = run.choose(resume_from_checkpoint)
        for name, value in run.arguments.items():
            changes.enter_context(_changed(trainer.args, name, value))
        trainer.callback_handler.callbacks.insert(0, run)
        changes.callback(trainer.callback_handler.remove_callback, _Run)
        result = original(trainer, checkpoint, trial, *args, **kwargs)
    run.progress.finish(trainer.state.best_model_checkpoint if trainer.args.load_best_model_at_end else None)
    return result


def _plan(original: Method, trainer: Any, args: Any, dataloader: Any) -> Any:
    values = original(trainer, args, dataloader)
    return run.plan(dataloader, values) if (run := _run_of(trainer)) else values


def _init_training_state(original: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    position = original(trainer, *args, **kwargs)
    if (run := _run_of(trainer)) is None:
        return position
    run.restore()
    return (run.epoch, run.batches) if run.saved else position


def _run_epoch(original: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    run = _run_of(trainer)
    if run is None or args or not isinstance(trainer.model_wrapped, Engine):
        return original(trainer, *args, **kwargs)
    return run.run_epoch(original, kwargs)


def _skip_first_batches(original: Method, dataloader: Any, num_batches: int = 0) -> Any:
    if not isinstance(dataloader, _Epoch):
        return original(dataloader, num_batches)
    dataloader.skipped = num_batches
    return dataloader


def _load_rng_state(original: Method, trainer: Any, checkpoint: Any) -> None:
    if (run := _run_of(trainer)) is None or run.saved is None:
        original(trainer, checkpoint)


def _save_checkpoint(original: Method, trainer: Any, *args: Any, **kwargs: Any) -> None:
    if (run := _run_of(trainer)) and run.has_begun:
        run.save(lambda: original(trainer, *args, **kwargs))
    else:
        original(trainer, *args, **kwargs)


def _rotate_checkpoints(original: Method, *args: Any, **kwargs: Any) -> None:
    """Nothing is pruned until the new checkpoint is whole on every rank."""
    if _run is not None and _run.has_begun:
        _run.rotation = lambda **best: original(*args, **kwargs | best)
    else:
        original(*args, **kwargs)


def _sort_checkpoints(original: Method, *args: Any, **kwargs: Any) -> Any:
    """save_total_limit counts the script's checkpoints and the requested ones apart."""
    checkpoints = original(*args, **kwargs)
    return [path for path in checkpoints if kind_of(path) == _run.kind] if _run else checkpoints


def _sort_at_end(original: Method, *args: Any, **kwargs: Any) -> Any:
    """With a limit of 1 the Trainer deletes all but the best of these, though the script may yet fail."""
    checkpoints = _sort_checkpoints(original, *args, **kwargs)
    if _run is None or _run.trainer.args.save_total_limit != 1 or not kwargs.get("best_model_checkpoint"):
        return checkpoints
    best = os.path.realpath(kwargs["best_model_checkpoint"])
    return [path for path in checkpoints if os.path.realpath(path) == best or not _run.progress.spares(path)]


def install() -> None:
    module = sys.modules["transformers.trainer"]
    guards: dict[str, Method] = {
        "train": _train,
        "set_initial_training_values": _plan,
        "_init_training_state": _init_training_state,
        "_run_epoch": _run_epoch,
        "_load_rng_state": _load_rng_state,
        "_save_checkpoint": _save_checkpoint,
    }
    functions: dict[str, Method] = {
        "skip_first_batches": _skip_first_batches,
        "rotate_checkpoints": _rotate_checkpoints,
        "sort_checkpoints": _sort_at_end,
    }
    # With another version's loop, the Trainer is a program with state of its own like any other.
    if (
        not all(hasattr(module.Trainer, name) for name in guards)
        or not functions.keys() <= vars(module).keys()
    ):
        return
    for name, guard in guards.items():
        wrap(module.Trainer, name, guard)
    for name, function in functions.items():
        wrap(module, name, function)
    wrap(sys.modules["transformers.trainer_utils"], "sort_checkpoints", _sort_checkpoints)
