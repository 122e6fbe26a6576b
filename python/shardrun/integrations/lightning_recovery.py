"""Has Lightning's Trainer save, stop and continue as the job wants, with checkpoints of its own form.

Lightning saves from inside its hooks, and a run that resumes from there misses some of what came next, such
as a validation or a scheduler's step. So a fit is called settled where a batch or an epoch is wholly over.
The job's checkpoints are made there, and one that the script has just saved gets the loop's state from there.
"""

import contextlib
import copy
import importlib
import itertools
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..module_methods import Method, wrap
from ..optimizers import saved_groups
from ..world import note
from . import lightning_checkpoints
from .data_position import Batching, DataPosition, batches_done, follows_from_its_sampler
from .progress import Kind, Progress, exit_if_stopping, wanted_kind

# Keys of Lightning's checkpoint.
_POSITION = "shardrun_position"
_GROUPS = "shardrun_groups"
_LIMITS = ("max_epochs", "min_epochs", "max_steps", "precision", "gradient_clip_val")


def _writable_folder(trainer: Any) -> Path | None:
    for name in (trainer.default_root_dir, os.environ.get("SHARDRUN_LOG_DIR")):
        if name and "://" not in str(name):
            folder = Path(name).resolve()
            if os.access(next(path for path in (folder, *folder.parents) if path.exists()), os.W_OK):
                return folder
    return None


def describe_groups(trainer: Any) -> dict[str, Any]:
    """What a checkpoint needs for `Fit.restore_groups`."""
    names = {parameter: name for name, parameter in trainer.lightning_module.named_parameters()}
    frozen = [name for parameter, name in names.items() if not parameter.requires_grad]
    groups = [
        [[names.get(parameter, "") for parameter in group["params"]] for group in optimizer.param_groups]
        for optimizer in trainer.optimizers
    ]
    return {_GROUPS: {"frozen": frozen, "groups": groups}}


def _settings(trainer: Any) -> dict[str, Any]:
    values = dict(getattr(trainer.datamodule, "hparams", {})) | dict(trainer.lightning_module.hparams)
    # A script may work its batch out from the number of ranks, and name a folder by the time.
    numbers = {
        str(name): value
        for name, value in values.items()
        if isinstance(value, int | float)
        and not any(word in str(name) for word in ("batch", "accum", "rank"))
    }
    return numbers | {name: getattr(trainer, name) for name in _LIMITS}


class Fit:
    """One call of fit(), from the strategy's setup on."""

    # The one under way.
    active: "Fit | None" = None

    def __init__(self, trainer: Any, folder: Path) -> None:
        self.trainer, self.loop, self._folder = trainer, trainer.fit_loop, folder
        saves_frozen = not trainer.strategy.exclude_frozen_parameters
        self.progress = Progress(folder, trainer.lightning_module, _settings(trainer), saves_frozen)
        self.data = DataPosition()
        self.checkpoint: str | None = None
        self._recovered = False
        # The position in the checkpoint, until the first epoch has begun.
        self._saved: dict[str, Any] | None = None
        self._groups: dict[str, Any] | None = None
        self.given_accumulation = trainer.accumulate_grad_batches
        self._kind: Kind = "script"
        self._is_settled = False
        # The script's checkpoint of the present weights, until the fit has settled.
        self._unsettled: Path | None = None
        # The states of the loaders that have one, from before Lightning read a batch ahead.
        self._states_before_batch: list[Any] | None = None

    @classmethod
    def begin(cls, trainer: Any, given: Any, weights_only: bool) -> "Fit | None":
        """Together, before the optimizers are made. Chooses the checkpoint to begin from."""
        cls.active = None
        folder = trainer.strategy.broadcast(_writable_folder(trainer))
        # The tuner runs the loop and then undoes that.
        tunes = any(type(c).__name__ in ("LearningRateFinder", "BatchSizeFinder") for c in trainer.callbacks)
        if folder is not None and not tunes:
            cls.active = cls(trainer, folder)
            cls.active._choose(given, weights_only)
        return cls.active

    def _choose(self, given: Any, weights_only: bool) -> None:
        trainer = self.trainer
        self.checkpoint, self._recovered = self.progress.choose(given or None)
        if self.checkpoint is None or not os.path.isdir(self.checkpoint):
            return
        path = Path(self.checkpoint)
        state = lightning_checkpoints.read_settled(path, weights_only)
        state = state or lightning_checkpoints.read_state(path, weights_only)
        self._saved, self._groups = state.get(_POSITION), state.get(_GROUPS)
        if self._saved is None:
            return
        before = Batching(**self._saved["batching"])
        if before.ranks == trainer.world_size:
            if self._recovered or before.given_accumulation == self.given_accumulation:
                trainer.accumulate_grad_batches = before.accumulation
        else:
            # A scheduler may count the steps, so the accumulation must be known before it is made.
            self.loop.setup_data()
            now = self._batching()
            if self._recovered or now.has_settings_of(before):
                now.keep_global_batch(before)
                trainer.accumulate_grad_batches = now.accumulation
        # A logger has made a new version's folder, in which the best checkpoints would be forgotten.
        for callback in trainer.checkpoint_callbacks if self._recovered else ():
            if folder := state.get("callbacks", {}).get(callback.state_key, {}).get("dirpath"):
                callback.dirpath = folder

    def restore_groups(self, optimizers: list[Any]) -> None:
        """Gives the optimizers the groups that a callback had added, and unfreezes what it had."""
        if self._groups is None:
            return
        named = dict(self.trainer.lightning_module.named_parameters())
        has_grown = False
        for optimizer, groups in zip(optimizers, self._groups["groups"], strict=False):
            for names in groups[len(optimizer.param_groups) :]:
                optimizer.add_param_group({"params": [named[name] for name in names if name in named]})
                has_grown = True
        if has_grown or self._recovered:
            frozen = set(self._groups["frozen"])
            for name, parameter in named.items():
                parameter.requires_grad_(name not in frozen)

    def _loaders(self) -> list[Any]:
        combined = self.loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    def _batching(self) -> Batching:
        loader, ranks = next(iter(self._loaders()), None), self.trainer.world_size
        size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None) or 1
        return Batching(ranks, size * ranks, self.trainer.accumulate_grad_batches, self.given_accumulation)

    def _length(self) -> int | None:
        return self.loop.max_batches if isinstance(self.loop.max_batches, int) else None

    def _position(self) -> dict[str, Any]:
        """Together."""
        trainer, epochs = self.trainer, self.loop.epoch_progress.total
        in_epoch = epochs.started > epochs.processed
        batches = self.loop.epoch_loop.batch_progress.current.processed if in_epoch else 0
        metrics = trainer.callback_metrics
        # Lightning saves only rank 0's.
        states: list[Any] = [None] * trainer.world_size
        own = self._states_before_batch if batches else None
        torch.distributed.all_gather_object(states, own or self._loader_states())
        return self.data.describe(self._batching(), batches, self._length()) | {
            "loaders": states,
            "settled": self._is_settled,
            "stopped": bool(trainer.should_stop),
            "loaded_at": self.loop._last_train_dl_reload_epoch,
            "metrics": {name: value.cpu() for name, value in metrics.items() if torch.is_tensor(value)},
        }

    def _loader_states(self) -> list[Any]:
        """A state has no sampler's random numbers, so it is used only where nothing else will do."""
        if all(map(follows_from_its_sampler, self._loaders())):
            return []
        return list(self.loop._combined_loader._state_dicts())

    def before_batch(self, fetcher: Any) -> None:
        self.data.before_batch()
        reads_ahead = bool(getattr(fetcher, "batches", None))
        self._states_before_batch = copy.deepcopy(self._loader_states()) if reads_ahead else None

    def _is_between_steps(self) -> bool:
        loop = self.loop.epoch_loop
        if not self.trainer.lightning_module.automatic_optimization:
            return not self.trainer.strategy.has_gradient
        return bool(loop._accumulated_batches_reached() or loop._num_ready_batches_reached())

    @contextlib.contextmanager
    def saving(self, folder: Path, checkpoint: dict[str, Any]) -> Iterator[None]:
        """The strategy writes `checkpoint` inside this block."""
        checkpoint[_POSITION] = self._position()
        with self.progress.saving(folder, is_atomic=True):
            yield
            # A checkpoint has no gradient, so one from the middle of a step would lose samples.
            if self._is_between_steps():
                self.progress.commit(folder, self._kind)
                self._unsettled = None if self._is_settled else folder

    def before_update(self) -> None:
        self._unsettled = None

    def settle(self) -> None:
        """Together, after a batch or an epoch. Saves or stops if that is wanted."""
        trainer, kind = self.trainer, wanted_kind()
        if (kind is None and self._unsettled is None) or not self._is_between_steps():
            return
        folder, self._unsettled = self._unsettled, None
        self._is_settled = True
        try:
            if folder is not None and trainer.strategy.broadcast(folder.is_dir()):
                state = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
                state = trainer.strategy.stored_form(state)
                state["optimizer_states"] = [{"param_groups": saved_groups(o)} for o in trainer.optimizers]
                state |= describe_groups(trainer) | {_POSITION: self._position()}
                if trainer.is_global_zero:
                    lightning_checkpoints.write_settled(folder, state)
                trainer.strategy.barrier()
            elif kind is not None:
                self._kind = kind
                trainer.save_checkpoint(self._own_path(), weights_only=False)
        finally:
            self._is_settled, self._kind = False, "script"
        exit_if_stopping()

    def _own_path(self) -> Path:
        folder = getattr(self.trainer.checkpoint_callback, "dirpath", None)
        if not folder or "://" in str(folder):
            folder = self._folder / "checkpoints"
        return Path(folder, f"{self.progress.name}-step={self.trainer.global_step}.ckpt")

    def before_loop(self) -> None:
        """The checkpoint is loaded, and Lightning is about to decide whether there is anything left to do."""
        if self._saved:
            # Lightning would load them before a sampler knows its epoch, and so continue in another order.
            self.loop._combined_loader_states_to_load = []
        if self._saved and self._recovered:
            self.trainer.should_stop = self._saved["stopped"]
            self.trainer.callback_metrics.update(self._saved["metrics"])

    def on_train_start(self) -> None:
        self.data.follow(self._loaders())
        if self._saved and not self.data.has_data_of(self._saved):
            self._saved = None
        if self._saved is None:
            return
        if self._saved["settled"]:
            # Nothing is half done, so Lightning has nothing to make up for.
            self.loop._restarting = self.loop.epoch_loop.restarting = False
            self.loop.epoch_loop.reset_restart_stage()
            self.loop.epoch_loop.val_loop.reset_restart_stage()
            self.loop._last_train_dl_reload_epoch = self._saved["loaded_at"]
        self.data.restore_random_state(self._saved)

    def begin_epoch(self, fetcher: Any) -> None:
        """Lightning would begin a resumed epoch at the loader's first batch, and count on from the last."""
        saved, self._saved = self._saved, None
        if saved is None:
            return
        progress = self.loop.epoch_loop.batch_progress
        combined, loaders = self.loop._combined_loader, self._loaders()
        same_ranks = len(saved["loaders"]) == self.trainer.world_size
        states = saved["loaders"][self.trainer.global_rank] if same_ranks else []
        if any(saved["loaders"]) and not same_ranks:
            note(
                "the loaders' states are from another number of ranks, so the data may come in another order"
            )
        if saved["batches"] == 0 or not (saved["settled"] or progress.current.ready):
            if states:
                # This is the last epoch's iterator, which a loader must have left to begin the next.
                combined._load_state_dicts(states)
                iter(combined)
                self.data.restore_random_state(saved)
            iter(fetcher)
            fetcher.fetched += progress.current.ready
            return
        batches = batches_done(saved, self._batching(), self._length())
        progress.current.reset()
        progress.current.increment_by(batches)
        if len(states) == len(loaders):
            combined._load_state_dicts(states)
            self._continue_loaders(fetcher, saved)
        elif hasattr(fetcher, "iterator_wrapper"):
            note("training_step takes the iterator, so this epoch begins again at the loader's first batch")
        else:
            self.data.warn_of_other_order(saved, {"DistributedSampler", "DistributedSamplerWrapper"})
            # A loader with a state must count the batches that are passed over.
            can_skip = len(loaders) == 1 and not any(saved["loaders"])
            self.data.seek(saved, batches, fetcher.__iter__, can_skip)
        fetcher.fetched = batches + len(getattr(fetcher, "batches", ()))
        fetcher.done = fetcher.done or (fetcher.length is not None and batches >= fetcher.length)

    def _continue_loaders(self, fetcher: Any, saved: dict[str, Any]) -> None:
        """As iter(fetcher), but a batch that is read ahead gets the random numbers that it had before."""
        if not hasattr(fetcher, "batches"):
            iter(fetcher)
        else:
            fetcher.iterator = iter(fetcher.combined_loader)
            fetcher.reset()
            if fetcher.length is None:
                for moment in ("first", "latest"):
                    self.data.restore_random_state(saved, moment)
                fetcher.batches = list(itertools.islice(fetcher.iterator, fetcher.prefetch_batches))
                fetcher.done = not fetcher.batches
        self.data.restore_random_state(saved)

    def end(self) -> None:
        Fit.active = None
        self.trainer.accumulate_grad_batches = self.given_accumulation


def _fit_of(trainer: Any) -> Fit | None:
    return Fit.active if Fit.active and Fit.active.trainer is trainer else None


def _run(original: Method, trainer: Any, model: Any, ckpt_path: Any = None, **kwargs: Any) -> Any:
    """A strategy learns of these too late, or not at all."""
    if not hasattr(trainer.strategy, "load_arguments"):
        return original(trainer, model, ckpt_path, **kwargs)
    trainer.strategy.load_arguments = ckpt_path, kwargs.get("weights_only") is not False
    try:
        result = original(trainer, model, ckpt_path, **kwargs)
        if fit := _fit_of(trainer):
            fit.progress.finish()
        return result
    finally:
        if fit := _fit_of(trainer):
            fit.end()


def _resume_start(original: Method, connector: Any, checkpoint_path: Any = None, **kwargs: Any) -> None:
    fit = _fit_of(connector.trainer)
    original(connector, fit.checkpoint if fit else checkpoint_path, **kwargs)


def _register_signal_handlers(original: Method, connector: Any) -> None:
    """Lightning's handler of SIGTERM saves nothing, and starts a collective wherever it lands."""
    before = signal.getsignal(signal.SIGTERM)
    original(connector)
    if _fit_of(connector.trainer) and before is not None:
        connector._register_signal(signal.SIGTERM, before)


def _run_loop(original: Method, loop: Any) -> None:
    if fit := _fit_of(loop.trainer):
        fit.before_loop()
    original(loop)


def _after_epoch(original: Method, loop: Any) -> None:
    original(loop)
    if fit := _fit_of(loop.trainer):
        fit.settle()


def _begin_epoch(original: Method, loop: Any, data_fetcher: Any) -> None:
    original(loop, data_fetcher)
    if fit := _fit_of(loop.trainer):
        fit.begin_epoch(data_fetcher)


def _advance(original: Method, loop: Any, data_fetcher: Any) -> None:
    if fit := _fit_of(loop.trainer):
        fit.before_batch(data_fetcher)
    original(loop, data_fetcher)


def _after_batch(original: Method, loop: Any, data_fetcher: Any) -> None:
    original(loop, data_fetcher)
    if (fit := _fit_of(loop.trainer)) and not loop.done:
        fit.settle()


def _iterate(original: Method, fetcher: Any) -> Any:
    if (fit := Fit.active) and fetcher is fit.loop._data_fetcher:
        fit.data.follow(fit._loaders())
        fit.data.before_epoch()
    return original(fetcher)


def install(package: str) -> None:
    """Lightning has no hook at any of these points. None changes a Trainer with another strategy."""
    guards: list[tuple[str, str, str, Method]] = [
        ("trainer.trainer", "Trainer", "_run", _run),
        ("trainer.connectors.checkpoint_connector", "_CheckpointConnector", "resume_start", _resume_start),
        (
            "trainer.connectors.signal_connector",
            "_SignalConnector",
            "register_signal_handlers",
            _register_signal_handlers,
        ),
        ("loops.fit_loop", "_FitLoop", "run", _run_loop),
        ("loops.fit_loop", "_FitLoop", "on_advance_end", _after_epoch),
        ("loops.training_epoch_loop", "_TrainingEpochLoop", "on_run_start", _begin_epoch),
        ("loops.training_epoch_loop", "_TrainingEpochLoop", "advance", _advance),
        ("loops.training_epoch_loop", "_TrainingEpochLoop", "on_advance_end", _after_batch),
        ("loops.fetchers", "_DataFetcher", "__iter__", _iterate),
    ]
    for module, owner, name, guard in guards:
        wrap(getattr(importlib.import_module(f"{package}.{module}"), owner), name, guard)
