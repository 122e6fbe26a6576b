"""The object that a training loop talks to."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from . import _native, checkpoints, pointer_scopes
from ._native import Error, InputError
from .loader import Loader
from .saving import Loaded, Saving
from .shards import names_with_wrappers, plain_name
from .stepping import Stepping
from .world import barrier, init_distributed


def write_weights(state: dict[str, Any], path: Path) -> None:
    """As safetensors if the name ends so."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    state = {plain_name(name): value for name, value in state.items()}
    if path.suffix == ".safetensors":
        from safetensors.torch import save_file

        # That format refuses two names for one tensor.
        seen: set[int] = set()
        for name, tensor in state.items():
            state[name] = tensor.clone() if id(tensor) in seen else tensor
            seen.add(id(tensor))
        save_file(state, partial, {"format": "pt"})
    else:
        torch.save(state, partial)
    partial.replace(path)


class Engine(nn.Module):
    """Made by `initialize`. An attribute that it lacks is the model's.

    Every rank calls a method that says "together"; ranks may differ in all else.
    """

    def __init__(self, stepping: Stepping, lr_scheduler: Any, loader: Loader | None) -> None:
        super().__init__()
        self.module = stepping.model
        self.training = self.module.training
        self.optimizer = stepping.main.optimizer if stepping.main else None
        world = init_distributed()
        self.device = world.device
        self.global_rank = world.rank
        self.local_rank = world.local_rank
        self.world_size = world.size

        self._stepping = stepping
        self._shards = stepping.shards
        self._native = stepping.shards.native
        self._config = stepping.config
        self._accumulation_steps = self._config.accumulation_steps
        self._boundary: bool | None = None
        self._in_step = False
        self._applied = False
        self._loader = loader
        self._saving = Saving(stepping, lr_scheduler, loader)
        self._last_step: _native.StepResult | None = None
        stepping.take_over(self._update)
        if stepping.main:
            stepping.main.show(self._native.scheduled_groups())

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def __reduce__(self) -> NoReturn:
        raise Error("an engine cannot be pickled or copied; use save_checkpoint, or its module")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the model. Its inputs keep their types until they meet a weight."""
        self._saving.has_run = True
        # What follows cannot be traced. It saves memory and time, or happens at the backward pass too.
        if torch.compiler.is_compiling():
            return self.module(*args, **kwargs)
        pointer_scopes.end_at_engine_call()
        if torch.is_grad_enabled():
            self._stepping.follow_changes()
        outputs = self.module(*args, **kwargs)
        pointer_scopes.end_at_engine_call()
        if not torch.is_grad_enabled():
            self._native.end_forward()
        return outputs

    def compile(
        self, backend: Any = "inductor", compile_kwargs: dict[str, Any] | None = None, **options: Any
    ) -> None:
        """Compiles the model in place. Options are torch.compile's, by name or in DeepSpeed's dict."""
        self.module.compile(**{"backend": backend} | (compile_kwargs or {}) | options)

    def backward(self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> None:
        """Adds the gradient of `loss`, divided by the accumulation steps unless `scale_wrt_gas` is false."""
        self._stepping.before_backward()
        self._native.backward(loss, scale_wrt_gas, retain_graph)
        self._stepping.note_pass(plain=False)
        self._stepping.follow_changes()

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Ends a micro-step. At an accumulation boundary, together: updates, and moves the scheduler.

        It then saves if the job's user, a signal or the clock wants that. A stop raises SystemExit(75).
        """
        if self.optimizer is None:
            raise InputError("there is no optimizer; pass one to initialize, or add one to the configuration")
        if self._stepping.had_plain_pass and self._accumulation_steps > 1:
            raise InputError(
                "the gradient comes from a plain backward(), which does not divide by the accumulation "
                "steps; call engine.backward(loss), or else optimizer.step() in place of engine.step()"
            )
        self._saving.micro_steps += 1
        self._applied = self._stepping.just_stepped = False
        if self._loader is not None:
            self._loader.note_step()
        if not self._native.at_boundary():
            self._native.update(_native.UpdateOptions(None, []))
            self._shards.accumulating = True
            self._stepping.just_stepped = True
            return
        self._in_step = True
        try:
            self.optimizer.step()
        finally:
            self._in_step = False
        self._stepping.just_stepped = True
        if (
            self.lr_scheduler is not None
            and self.was_step_applied()
            and (lr_kwargs or not self._on_plateau())
        ):
            self.lr_scheduler.step(**lr_kwargs or {})
        self._saving.end_step()

    def _on_plateau(self) -> bool:
        """That scheduler needs a metric, so its owner moves it."""
        return isinstance(self.lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)

    def should_save(self) -> bool:
        """Whether a checkpoint is wanted. After a step, all ranks get the same answer.

        A program that asks may save by itself. If it does not, the next step does.
        """
        return self._native.should_save()

    def should_stop(self) -> bool:
        """Whether the job is to save and stop. A program that asks may leave its loop by itself."""
        return self._native.should_stop()

    def register_client_state(self, source: Callable[[], dict[str, Any]]) -> None:
        """Gives the checkpoints that step() saves their client_state. Every rank calls `source`."""
        self._saving.source = source
        self._native.declare_state(True)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradient, unless step() has counted part of it towards an update."""
        self.module.zero_grad(set_to_none)

    def _update(self, update: Callable[[bool], _native.StepResult | None]) -> None:
        """The optimizer's step() comes here."""
        stepping = self._stepping
        # Some loops call both the engine's step and the optimizer's.
        if stepping.just_stepped or stepping.main is None:
            stepping.just_stepped = False
            return
        self._native.set_boundary(True)
        try:
            # A loop with no call of the engine's keeps its gradient until zero_grad(), as in PyTorch.
            self._last_step = update(self._in_step or stepping.had_engine_pass)
        finally:
            self._native.set_boundary(self._boundary)
        self._applied = self._last_step is not None and not self._last_step.skipped
        stepping.main.show(self._native.scheduled_groups())
        if self._in_step:
            return
        if self._loader is not None:
            self._loader.note_step()
        # This loop calls the optimizer's step, and then perhaps its scheduler's. That it does so after each
        # update shows from the second on.
        moves, steps = getattr(self.lr_scheduler, "last_epoch", None), self._native.steps()
        if moves is None or steps > 1:
            self._saving.end_step(
                not self._on_plateau() and moves in (steps - 1, steps - 1 - self.skipped_steps)
            )

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next step() updates."""
        return self._native.at_boundary()

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Holds in place of the count of micro-steps, until it is set to None."""
        self._boundary = is_boundary
        self._native.set_boundary(is_boundary)

    def set_gradient_clipping(self, max_norm: float) -> None:
        """0 turns clipping off."""
        self._native.set_max_grad_norm(max_norm)

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Changes the accumulation steps."""
        per_pass = self._config.micro_batch * self.world_size
        if train_batch_size <= 0 or train_batch_size % per_pass:
            raise InputError(
                f"train_batch_size is {train_batch_size}, which is no multiple of the micro-batch x the "
                f"ranks, {per_pass}"
            )
        self._accumulation_steps = train_batch_size // per_pass
        self._native.set_accumulation_steps(self._accumulation_steps)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """For loops written for DistributedDataParallel. The stage decides when gradients are reduced."""
        yield

    @property
    def global_steps(self) -> int:
        """Updates so far, with the skipped ones.

        Under `shardrun run`, a program that reads it on every rank before its first batch is taken to count
        by it, and after a restart or a stop it is recovered here.
        """
        self._saving.recover()
        return self._native.steps()

    @property
    def micro_steps(self) -> int:
        return self._saving.micro_steps

    @micro_steps.setter
    def micro_steps(self, count: int) -> None:
        self._saving.micro_steps = count

    @property
    def lr_scheduler(self) -> Any:
        return self._saving.scheduler

    @lr_scheduler.setter
    def lr_scheduler(self, scheduler: Any) -> None:
        self._saving.scheduler = scheduler

    @property
    def skipped_steps(self) -> int:
        return self._native.skipped_steps()

    @property
    def loss_scale(self) -> float:
        return self._native.loss_scale()

    @property
    def dtype(self) -> torch.dtype:
        """The compute type."""
        return self._config.dtype

    def was_step_applied(self) -> bool:
        """Whether the last step() changed the weights."""
        return self._applied

    def get_global_grad_norm(self) -> float | None:
        """Of the last update, before clipping."""
        return self._last_step.grad_norm if self._last_step else None

    def get_lr(self) -> list[float]:
        """Each group's rate for the next update."""
        return [float(group["lr"]) for group in self.optimizer.param_groups] if self.optimizer else []

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._config.micro_batch

    def gradient_accumulation_steps(self) -> int:
        return self._accumulation_steps

    def train_batch_size(self) -> int:
        return self._config.micro_batch * self._accumulation_steps * self.world_size

    def zero_optimization_stage(self) -> int:
        return self._config.stage

    def fp16_enabled(self) -> bool:
        return bool(self.dtype == torch.float16)

    def bfloat16_enabled(self) -> bool:
        return bool(self.dtype == torch.bfloat16)

    def full_state_dict(self, only_on: int | None = None) -> dict[str, Any]:
        """Together. The model's state_dict() on the CPU, with fp32 parameters.

        With `only_on`, the other ranks get an empty one.
        """
        self._stepping.follow_changes(thorough=True)
        tensors = self._shards.with_buffers(self.module).full_state_dict(only_on)
        own_names = names_with_wrappers(self.module)
        state = {own_names.get(named.name, named.name): named.tensor for named in tensors}
        return state | checkpoints.model_extra_state(self.module) if state else {}

    def save_16bit_model(self, save_dir: str | Path, save_filename: str = "pytorch_model.bin") -> bool:
        """Together. Rank 0 writes one file in the compute type: safetensors if the name ends so."""
        state = self.full_state_dict(only_on=0)
        if self.global_rank == 0:
            for name, tensor in self.module.state_dict(keep_vars=True).items():
                if isinstance(tensor, torch.Tensor) and name in state:
                    state[name] = state[name].to(tensor.dtype, copy=True)
            write_weights(state, Path(save_dir, save_filename))
        barrier()
        return True

    def save_checkpoint(
        self,
        save_dir: str | Path,
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> Path:
        """Together. Writes save_dir/checkpoint-STEP, or with a tag the one checkpoint of save_dir/TAG.

        `exclude_frozen_parameters` leaves out those that have never trained, here and in automatic saves.
        """
        self._saving.without_frozen = exclude_frozen_parameters
        self._saving.note_client_state(client_state or {})
        folder, keep = (Path(save_dir), 0) if tag is None else (Path(save_dir, str(tag)), 1)
        saved = self._native.save_checkpoint(folder, self._saving.options(keep, Path(save_dir)))
        if self.global_rank == 0 and tag is not None:
            # Lightning loads the tag's folder itself, where DeepSpeed may have named an older checkpoint.
            checkpoints.set_latest(folder, None)
        if self.global_rank == 0 and save_latest:
            checkpoints.set_latest(Path(save_dir), tag)
        barrier()
        return saved

    def load_checkpoint(
        self,
        load_dir: str | Path,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        weights_only: bool = True,
    ) -> Loaded:
        """Together. Returns the checkpoint's path and its client state, or two Nones if there is none.

        With `weights_only=False`, the client state is unpickled, which can run any code.
        """
        return self._saving.load(
            checkpoints.locate(Path(load_dir), tag, Saving.has_trained),
            automatic_folder=load_dir if load_optimizer_states else "",
            training=not load_module_only,
            strict=load_module_strict,
            optimizer=load_optimizer_states,
            scheduler=load_lr_scheduler_states,
            weights_only=weights_only,
            accumulation_steps=self._accumulation_steps,
        )

    def destroy(self, keep_weights: bool = True) -> None:
        """Together. Frees the shards. At stage 3 the model stays usable only with `keep_weights`."""
        self._shards.close(keep_weights)
        self._stepping.give_back()
