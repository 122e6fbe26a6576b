"""deepspeed.initialize, and the engine with DeepSpeed's attributes and its layout of checkpoints."""

from __future__ import annotations

import os
import shutil
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from .. import _native, initialization
from .._native import InputError
from ..engine import Engine, write_weights
from ..saving import Loaded
from ..world import barrier
from . import ds_backward, ds_comm, ds_config, ds_schedules, zero_to_fp32
from .ds_optimizer_attributes import dress, show_step
from .ds_utils import log_dist, no_effect
from .refusals import refusal, refuse

_engines: weakref.WeakSet[DeepSpeedEngine] = weakref.WeakSet()


class DeepSpeedEngine(Engine):
    def __init__(
        self,
        args: Any = None,
        model: nn.Module | None = None,
        optimizer: Any = None,
        model_parameters: Any = None,
        training_data: Any = None,
        lr_scheduler: Any = None,
        mpu: Any = None,
        dist_init_required: bool | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        config: Any = None,
    ) -> None:
        if mpu is not None:
            refuse("initialize(mpu=...)")
        ds_comm.init_distributed()
        source = config if config is not None else getattr(args, "deepspeed_config", None)
        if source is None:
            raise InputError(
                "initialize needs a configuration: config, config_params or args.deepspeed_config"
            )
        given = ds_config.read(source)
        model = model.module if isinstance(model, DeepSpeedEngine) else model
        optimizer = ds_config.optimizer_factory(given) if optimizer is None else optimizer
        is_stream = isinstance(training_data, IterableDataset)
        stepping, scheduler, loader = initialization.shard(
            model,
            ds_config.for_engine(given, keeps_optimizer=optimizer is None),
            optimizer,
            model_parameters,
            None if is_stream else training_data,
            None,
            collate_fn,
        )
        super().__init__(stepping, scheduler, loader)
        self.config = given
        self.mpu = None
        self.collate_fn = collate_fn
        self.training_dataloader = self.deepspeed_io(training_data) if is_stream else loader
        self.basic_optimizer = self.client_optimizer = self.optimizer
        self.dp_world_size, self.mp_world_size = self.world_size, 1
        self.tput_timer = SimpleNamespace(update_epoch_count=no_effect)
        self._autocasts = ds_config.autocasts(given)
        self._divides = True
        self._steps_offset = 0
        if self.optimizer is not None:
            dress(self.optimizer, self)
            # As in DeepSpeed, the script's scheduler wins over the configuration's.
            chosen: Any = ds_config.scheduler_factory(given) if lr_scheduler is None else lr_scheduler
            is_made = chosen is None or (hasattr(chosen, "step") and not isinstance(chosen, type))
            self.lr_scheduler = chosen if is_made else chosen(self.optimizer)
            self._note_divisor()
            ds_backward.divide_plain_passes()
        if hasattr(args, "local_rank"):
            args.local_rank = self.local_rank
        os.environ.setdefault("LOCAL_RANK", str(self.local_rank))
        # TRL keeps an engine that it made for evaluation, and calls it after the model has had another.
        for earlier in _engines:
            if earlier.module is self.module:
                earlier.__dict__ = self.__dict__
        _engines.add(self)
        log_dist(f"DeepSpeed info: version={ds_comm.VERSION}, stage={self._config.stage}, {self.dtype}", [0])

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError as error:
            raise AttributeError(f"{error}, and {refusal(f'DeepSpeedEngine.{name}')}") from None

    @property
    def data_parallel_group(self) -> Any:
        return ds_comm.get_world_group()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._shards.is_open:
            return self.module(*args, **kwargs)
        with torch.autocast(self.device.type, torch.bfloat16) if self._autocasts else nullcontext():
            outputs = super().forward(*args, **kwargs)
        if self._divides and self._accumulation_steps > 1 and not torch.compiler.is_compiling():
            ds_backward.mark(outputs, self._shards)
        return outputs

    def _note_divisor(self) -> None:
        ds_backward.divisors[self._shards] = self._accumulation_steps if self._divides else 1

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """Returns the loss, divided as its gradient is. Later plain passes are divided in the same way."""
        self._divides = scale_wrt_gas
        self._note_divisor()
        super().backward(loss, retain_graph, scale_wrt_gas)
        # Accelerate calls step() only at a boundary, and zero_grad() must not drop what has been added.
        self._shards.accumulating |= self._boundary is False
        return loss / self._accumulation_steps if scale_wrt_gas else loss

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """A plain backward() applies the fp16 scale by itself."""
        return loss

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        # Here a plain pass has been divided, so it is as good as the engine's own.
        self._stepping.had_plain_pass = False
        super().step(lr_kwargs)

    def _update(self, update: Callable[[bool], _native.StepResult | None]) -> None:
        def and_show(clears: bool) -> _native.StepResult | None:
            result = update(clears)
            show_step(self.optimizer, self._native.loss_scale(), result)
            return result

        super()._update(and_show)

    def destroy(self, keep_weights: bool = True) -> None:
        """At stage 3 the model stays sharded, as in DeepSpeed, until it goes or has another engine."""
        if not keep_weights or self._config.stage < 3:
            super().destroy(keep_weights)

    def get_global_grad_norm(self) -> float | None:
        return self.optimizer._global_grad_norm if self.optimizer and self._last_step else None

    def set_train_batch_size(self, train_batch_size: int) -> None:
        super().set_train_batch_size(train_batch_size)
        self._note_divisor()

    @property
    def global_steps(self) -> int:
        return super().global_steps + self._steps_offset

    @global_steps.setter
    def global_steps(self, steps: int) -> None:
        self._steps_offset = steps - self._native.steps()

    @property
    def global_samples(self) -> int:
        return (self._native.steps() + self._steps_offset) * self.train_batch_size()

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[[Any], Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> DataLoader:
        if data_sampler is None and not isinstance(dataset, IterableDataset):
            data_sampler = DistributedSampler(dataset, shuffle=route == "train")
        return DataLoader(
            dataset,
            batch_size or self.train_micro_batch_size_per_gpu(),
            sampler=data_sampler,
            num_workers=num_local_io_workers or 0,
            collate_fn=collate_fn or self.collate_fn,
            pin_memory=pin_memory and self.device.type == "cuda",
            drop_last=self._config.drop_last,
        )

    def _setting(self, path: str, default: Any = None) -> Any:
        return ds_config.setting(self.config, path, default)

    def get_batch_info(self) -> tuple[int, int, int]:
        return self.train_batch_size(), self.train_micro_batch_size_per_gpu(), self._accumulation_steps

    def get_data_parallel_rank(self) -> int:
        return self.global_rank

    def get_mom(self) -> list[Any]:
        groups = self.optimizer.param_groups if self.optimizer else []
        return [group.get("betas", group.get("momentum", 0.0)) for group in groups]

    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]:
        return self.dtype, torch.float32

    def gradient_clipping(self) -> float:
        return float(self._setting("gradient_clipping", 1.0))

    def loss_scale(self) -> float:  # type: ignore[override]
        """The configuration's, or 0 for a dynamic one. The optimizer's `cur_scale` is the present one."""
        return float(self._setting("fp16.loss_scale", 0))

    def dynamic_loss_scale(self) -> bool:
        return self.loss_scale() == 0

    def steps_per_print(self) -> Any:
        return self._setting("steps_per_print")

    def wall_clock_breakdown(self) -> bool:
        return False

    def optimizer_name(self) -> Any:
        name = self._setting("optimizer.type")
        return name and name.lower()

    def optimizer_params(self) -> Any:
        return self._setting("optimizer.params")

    def scheduler_name(self) -> Any:
        return self._setting("scheduler.type")

    def scheduler_params(self) -> Any:
        return self._setting("scheduler.params")

    def zero_optimization(self) -> bool:
        return self._config.stage > 0

    def zero_optimization_partition_gradients(self) -> bool:
        return self._config.stage >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self._config.stage == 3

    def zero_offload_optimizer(self) -> SimpleNamespace | None:
        return self._offload("offload_optimizer")

    def zero_offload_param(self) -> SimpleNamespace | None:
        return self._offload("offload_param")

    def _offload(self, name: str) -> SimpleNamespace | None:
        block = self._setting(f"zero_optimization.{name}")
        return SimpleNamespace(**{"device": "none"} | block) if block else None

    def zero_cpu_offload(self) -> bool:
        return bool(self._setting("zero_optimization.offload_optimizer.device") == "cpu")

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        """True unless the user has forbidden it. `accelerate_setup` makes Accelerate's own default 0."""
        return self._setting(f"zero_optimization.{ds_config.GATHERS_ON_SAVE}") is not False

    def empty_partition_cache(self) -> None:
        self._native.end_forward()

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        state = self.module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        for name in self._frozen_names() if exclude_frozen_parameters else ():
            state.pop(prefix + name, None)
        return state  # type: ignore[no-any-return]

    def _frozen_names(self) -> list[str]:
        return [
            name for name, p in self.module.named_parameters(remove_duplicate=False) if not p.requires_grad
        ]

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """Together. Rank 0 gets the weights on the CPU, in the compute type, and tied ones share memory."""
        state = None
        if self.global_rank == 0:
            copies: dict[int, torch.Tensor] = {}
            state = self.module_state_dict(
                keep_vars=True, exclude_frozen_parameters=exclude_frozen_parameters
            )
            for name, tensor in state.items():
                if isinstance(tensor, torch.Tensor):
                    if id(tensor) not in copies:
                        copies[id(tensor)] = tensor.detach().to("cpu", copy=True)
                    state[name] = copies[id(tensor)]
        barrier()
        return state

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict

    def save_16bit_model(
        self,
        save_dir: str | Path,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        if (state := self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)) is not None:
            write_weights(state, Path(save_dir, save_filename))
        barrier()
        return True

    save_fp16_model = save_16bit_model

    def save_checkpoint(  # type: ignore[override]
        self,
        save_dir: str | Path,
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Together. Writes save_dir/TAG, by default global_stepN, in place of what the tag had before."""
        tag = f"global_step{self._native.steps() + self._steps_offset}" if tag is None else tag
        saved = super().save_checkpoint(save_dir, tag, client_state, save_latest, exclude_frozen_parameters)
        if self.global_rank == 0:
            for pattern in ("checkpoint-*/manifest.json", "superseded-*/manifest.json"):
                for manifest in list(saved.parent.glob(pattern)):
                    if manifest.parent.name != saved.name:
                        shutil.rmtree(manifest.parent)
            zero_to_fp32.add_script(Path(save_dir))
        barrier()
        return True

    def load_checkpoint(  # type: ignore[override]
        self,
        load_dir: str | Path,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Any = None,
        weights_only: bool = True,
    ) -> Loaded:
        if custom_load_fn is not None:
            refuse("load_checkpoint(custom_load_fn=...)")
        loaded = super().load_checkpoint(
            load_dir,
            tag,
            load_module_strict,
            load_optimizer_states,
            load_lr_scheduler_states,
            load_module_only,
            weights_only,
        )
        schedule, updates = self.lr_scheduler, self._native.steps() - self.skipped_steps
        # Under shardrun.initialize a scheduler block has no state but the count of updates.
        is_unmoved = isinstance(schedule, ds_schedules.Schedule) and schedule.last_batch_iteration < 0
        if is_unmoved and load_lr_scheduler_states:
            schedule.step(updates - 1)
        if self.optimizer is not None:
            show_step(self.optimizer, self._native.loss_scale(), None)
        return loaded


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
) -> tuple[DeepSpeedEngine, Any, DataLoader | None, Any]:
    if mesh_param:
        refuse("initialize(mesh_param=...)")
    ds_comm.init_distributed(distributed_port=distributed_port)
    engine = DeepSpeedEngine(
        args,
        model,
        optimizer,
        model_parameters,
        training_data,
        lr_scheduler,
        mpu,
        dist_init_required,
        collate_fn,
        config_params if config is None else config,
    )
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler
