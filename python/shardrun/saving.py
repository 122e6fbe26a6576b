"""Saves and restores the Python side of an engine: schedulers, the loader, random numbers, client state."""

import os
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import _native, checkpoints, gradients, saved_optimizers
from .integrations import ds_checkpoint, ds_loading
from .loader import Loader
from .stepping import Stepping
from .world import init_distributed

Loaded = tuple[str, dict[str, Any]] | tuple[None, None]


class Saving:
    """Note [Automatic saves] in library/automatic_saves.h says when and where the engine saves by itself."""

    # Of any engine in the process.
    has_trained = False

    def __init__(self, stepping: Stepping, scheduler: Any, loader: Loader | None) -> None:
        self.stepping, self.module, self.shards = stepping, stepping.model, stepping.shards
        self.scheduler, self.loader = scheduler, loader
        self.without_frozen = False
        self.micro_steps = 0
        self.has_run = False
        # The last that the program saved or loaded, unless it has registered a source.
        self.client_state: dict[str, Any] | None = None
        self.source: Callable[[], dict[str, Any]] | None = None
        if loader is not None:
            loader.recover = weakref.WeakMethod(self.recover)
            # The loader keeps the program's position, so checkpoints by the clock are of use to it.
            self.shards.native.recovery_point(False)

    def note_client_state(self, client_state: dict[str, Any]) -> None:
        self.client_state = client_state
        if checkpoints.can_go_stale(client_state):
            self.shards.native.declare_state(False)

    def options(
        self, keep: int = 0, automatic_folder: Path | None = None, scheduler_lags: bool = False
    ) -> _native.SaveOptions:
        """`scheduler_lags` says that the program has yet to move its scheduler past the last update."""
        self.stepping.follow_changes(thorough=True)
        self.stepping.absorb_state()
        self.shards.with_buffers(self.module)
        attachments = {}
        if init_distributed().rank == 0:
            state = {
                "client_state": self.client_state,
                "micro_steps": self.micro_steps,
                "extra_state": checkpoints.model_extra_state(self.module),
                "tensors": checkpoints.describe_tensors(self.module),
                "stage": self.stepping.config.stage,
                **saved_optimizers.describe(self.stepping),
                "lr_scheduler": self.scheduler.state_dict() if self.scheduler is not None else None,
                "scheduler_lags": scheduler_lags,
                "loader": self.loader.state_dict() if self.loader is not None else None,
            }
            attachments = checkpoints.pack(self.module, state)
        return _native.SaveOptions(
            attachments, keep, checkpoints.random_state(), automatic_folder, self.without_frozen
        )

    def end_step(self, scheduler_lags: bool = False) -> None:
        """Together, after an update. Makes the save that is wanted, if any, and for a stop exits."""

        def options() -> _native.SaveOptions:
            if self.source:
                self.client_state = self.source()
            return self.options(scheduler_lags=scheduler_lags)

        Saving.has_trained = True
        if self.shards.native.end_step(options):
            raise SystemExit(_native.STOPPED_EXIT_CODE)

    def recover(self) -> None:
        """The program asks how far training has come."""
        has_started = self.has_run or (self.loader is not None and self.loader.has_started)
        if folder := self.shards.native.recovery_point(not has_started):
            self.load(folder, automatic_folder="")

    def load(
        self,
        path: Path,
        *,
        automatic_folder: str | Path,
        strict: bool = True,
        training: bool = True,
        optimizer: bool = True,
        scheduler: bool = True,
        weights_only: bool = True,
        accumulation_steps: int = 1,
    ) -> Loaded:
        stepping, state = self.stepping, dict[str, Any]()
        training = training and stepping.main is not None
        optimizer, scheduler = optimizer and training, scheduler and training
        # Without a scheduler or the optimizer's state, a group's rate stays the program's.
        rates = scheduler and (optimizer or self.scheduler is not None)

        def inspect(attachments: dict[str, bytes]) -> None:
            state.update(checkpoints.unpack(attachments, weights_only))
            saved_optimizers.check(stepping, state, optimizer, rates)

        is_foreign, foreign = ds_checkpoint.is_deepspeeds(path), list[ds_loading.Loading]()

        def describe() -> _native.ForeignCheckpoint:
            foreign.append(ds_loading.Loading(path, stepping, self.scheduler, options, strict, weights_only))
            state.update(foreign[0].state)
            return foreign[0].native

        stepping.follow_changes(thorough=True)
        stepping.absorb_state()
        if training:
            gradients.release(self.shards, self.shards.names)
        options = _native.LoadOptions()
        options.training_state, options.strict = training, strict and not is_foreign
        options.optimizer_state, options.schedule = optimizer, scheduler
        options.other_optimizers = saved_optimizers.has_own_updates(stepping)
        native = self.shards.with_buffers(self.module)
        loaded = native.load_checkpoint(
            path, options, os.fsencode(automatic_folder), inspect, describe if is_foreign else None
        )
        if loaded is None:
            return None, None
        checkpoint, random_state = loaded
        for loading in foreign:
            loading.load_buffers()
        client_state = state.get("client_state", {})
        checkpoints.restore_extra_state(self.module, state.get("extra_state", {}))
        if random_state:
            checkpoints.restore_random_state(random_state)
        if training:
            self.micro_steps = state.get("micro_steps", native.steps() * accumulation_steps)
            if client_state is not None:
                self.note_client_state(client_state)
            if self.loader is not None and state.get("loader"):
                self.loader.load_state_dict(state["loader"])
            self.shards.accumulating = False
            saved_optimizers.restore(stepping, state, optimizer, rates)
        if scheduler:
            self._restore_schedule(state)
        if stepping.main and training:
            stepping.main.show(native.scheduled_groups())
        if client_state is None:
            client_state = checkpoints.MissingClientState(checkpoint) if training else {}
        return str(checkpoint), client_state

    def _restore_schedule(self, state: dict[str, Any]) -> None:
        if state.get("lr_scheduler") and self.scheduler is not None:
            self.scheduler.load_state_dict(state["lr_scheduler"])
            if state.get("scheduler_lags"):
                # PyTorch would warn that the optimizer has not stepped yet.
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Detected call of")
                    self.scheduler.step()
