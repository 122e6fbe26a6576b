"""Has the Trainer save, stop and continue as the job wants, with checkpoints of its own form."""

import dataclasses
import enum
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..engine import Engine
from ..module_methods import Method, wrap
from ..world import note
from .data_position import Batching, DataPosition, batches_done, count_examples
from .progress import Kind, Progress, exit_if_stopping, kind_of, read_json, wanted_kind, write_whole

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


def _settings(trainer: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(trainer.args))
    values = {name: getattr(trainer.args, name) for name in names if not name.startswith(_FREE_ARGUMENTS)}
    plain = {
        name: value for name, value in values.items() if isinstance(value, int | float | str | enum.Enum)
    }
    dataset = trainer.train_dataset
    return plain | {"size of the data set": len(dataset) if hasattr(dataset, "__len__") else None}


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
        self.progress = Progress(args.output_dir, trainer.model, _settings(trainer))
        self.data = DataPosition()
        self.recovered = False
        # The position in the checkpoint, until the first epoch has ended.
        self.saved: dict[str, Any] | None = None
        self.epoch = self.batches = 0
        self.length: int | None = None
        self.kind: Kind = "script"
        self.rotation: Callable[..., None] | None = None
        self._accumulation = args.gradient_accumulation_steps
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
        if checkpoint is None:
            # With nothing to resume from, True gets the Trainer's own error.
            return given is True or None
        saved = read_json(Path(checkpoint, _POSITION))
        if saved and args.ignore_data_skip:
            note("ignore_data_skip is set, so the epoch's samples before the checkpoint are trained on again")
        elif saved:
            before, now = Batching(**saved["batching"]), self.batching()
            # Otherwise the user has asked for another batch, and gets what the Trainer makes of that.
            if self.recovered or now.has_settings_of(before) or now.global_batch == before.global_batch:
                now.keep_global_batch(before)
                args.gradient_accumulation_steps = now.accumulation
                self.saved = saved
        return checkpoint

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
        self.data.warn_of_other_order(self.saved, _STEADY_SAMPLERS)
        if self.length is None:
            return values
        done = self.epoch * steps_in_epoch + math.ceil(self.batches / batching.accumulation)
        extra = self.saved["step"] - done
        if self.trainer.args.max_steps < 0:
            max_steps += extra
        else:
            epochs = math.ceil((max_steps - extra) / steps_in_epoch)
        return epochs, steps_in_epoch, *others, batches_in_epoch, max_steps

    def restore_callbacks(self) -> None:
        """Such as the patience that early stopping has left. The Trainer does that only if it is asked to."""
        states = self.trainer.state.stateful_callbacks
        for callback in self.trainer.callback_handler.callbacks:
            if isinstance(state := states.get(type(callback).__name__), dict):
                vars(callback).update(state.get("attributes", {}))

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
        if not self.has_begun:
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
        if (kind := wanted_kind()) is None or not self._is_between_generations():
            return
        if step != self._saved_step:
            if step == self._weights_step:
                # The script's own checkpoint of this step has only the weights. It stays the script's.
                if kind == "clock":
                    return
                kind = "script"
            with ExitStack() as changes:
                changes.enter_context(_changed(self, "kind", kind))
                changes.enter_context(_changed(trainer.args, "save_only_model", False))
                changes.enter_context(_changed(trainer.args, "push_to_hub", False))
                trainer._save_checkpoint(trainer.model_wrapped, None)
        exit_if_stopping()

    def _is_between_generations(self) -> bool:
        """TRL's online trainers spread one batch of completions over several steps, and do not save it."""
        trainer = self.trainer
        passes = getattr(trainer.args, "steps_per_generation", None) or 1
        passes *= getattr(trainer.args, "num_iterations", 1)
        return bool(self.batches % passes == 0)

    def _folder(self) -> Path:
        return Path(self.trainer.args.output_dir, f"checkpoint-{self.trainer.state.global_step}")

    def save(self, write: Callable[[], None]) -> None:
        trainer, state, folder = self.trainer, self.trainer.state, self._folder()
        best = state.best_model_checkpoint
        self.rotation = None
        with self.progress.saving(folder):
            position = self.data.describe(self.batching(), self.batches, self.length)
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
                position |= {
                    "step": state.global_step,
                    "epoch": self.epoch,
                    "epoch_ended": self._epoch_ended,
                    "stopped": trainer.control.should_training_stop,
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
        accumulation = trainer.args.gradient_accumulation_steps
        changes.enter_context(_changed(trainer.args, "gradient_accumulation_steps", accumulation))
        trainer.callback_handler.callbacks.insert(0, run)
        changes.callback(trainer.callback_handler.remove_callback, _Run)
        result = original(trainer, run.choose(resume_from_checkpoint), trial, *args, **kwargs)
    run.progress.finish()
    return result


def _plan(original: Method, trainer: Any, args: Any, dataloader: Any) -> Any:
    values = original(trainer, args, dataloader)
    return run.plan(dataloader, values) if (run := _run_of(trainer)) else values


def _init_training_state(original: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    position = original(trainer, *args, **kwargs)
    if (run := _run_of(trainer)) is None:
        return position
    if run.recovered:
        run.restore_callbacks()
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
    functions = {"skip_first_batches": _skip_first_batches, "rotate_checkpoints": _rotate_checkpoints}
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
