"""The strategy for Lightning's Trainer, which under the facade takes the place of its DeepSpeedStrategy."""

import copy
import functools
import importlib
import inspect
import json
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from .. import _native, zero
from .._native import InputError
from ..engine import Engine
from ..initialization import initialize
from ..module_methods import Method, wrap
from ..optimizers import ConfiguredScheduler
from ..world import init_distributed, note
from . import lightning_checkpoints, lightning_recovery, lightning_weights
from .lightning_recovery import Fit

_TYPES = {"32": torch.float32, "16": torch.float16, "bf16": torch.bfloat16}
_CPU = {"offload_optimizer": True, "offload_parameters": True}
_NVME = {"offload_optimizer_device": "nvme", "offload_params_device": "nvme"}
_VARIANTS: dict[str, dict[str, Any]] = {
    "": {},
    "_stage_1": {"stage": 1},
    "_stage_2": {"stage": 2},
    "_stage_2_offload": {"stage": 2, "offload_optimizer": True},
    "_stage_3": {"stage": 3},
    "_stage_3_offload": {"stage": 3, **_CPU},
    "_stage_3_offload_nvme": {"stage": 3, **_CPU, **_NVME},
}
_ZERO_ARGUMENTS = {"sub_group_size", "allgather_bucket_size", "reduce_bucket_size"}
_FP16_ARGUMENTS = {"loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis", "min_loss_scale"}
# Arguments of DeepSpeedStrategy that tune what the engine sizes by itself.
_IGNORED_ARGUMENTS = {
    *("remote_device", "params_buffer_count", "params_buffer_size", "max_in_cpu", "optimizer_buffer_count"),
    *("block_size", "queue_depth", "single_submit", "overlap_events", "thread_count", "pin_memory"),
    *("contiguous_gradients", "overlap_comm", "allgather_partitions", "reduce_scatter", "logging_level"),
    *("zero_allow_untested_optimizer", "logging_batch_size_per_gpu", "partition_activations"),
    *("cpu_checkpointing", "contiguous_memory_optimization", "synchronize_checkpoint_boundary"),
}
_DDP_ARGUMENTS = {
    "accelerator",
    "parallel_devices",
    "cluster_environment",
    "process_group_backend",
    "timeout",
    "precision_plugin",
}


def _offload(device: str, nvme_path: str) -> dict[str, str]:
    return {"device": device, "nvme_path": nvme_path} if device == "nvme" else {"device": device}


class _Precision:
    """Lightning's hooks for backward and clipping, which are the engine's business."""

    def __init__(self, precision: str) -> None:
        if (dtype := _TYPES.get(precision.partition("-")[0])) is None:
            raise InputError(f"precision is {precision}, but the engine computes in 32, 16 or bf16")
        self.precision = precision
        self.dtype = dtype
        # Set while the engine's own update can clip, which saves a pass over the gradient.
        self.clipping_engine: Engine | None = None

    def backward(self, tensor: torch.Tensor, model: Any, _optimizer: Any, retain_graph: bool = False) -> None:
        trainer = model.trainer
        accumulating = model.automatic_optimization and trainer.fit_loop._should_accumulate()
        trainer.strategy.engine.set_gradient_accumulation_boundary(not accumulating)
        trainer.strategy.has_gradient = True
        # Lightning has divided the loss already.
        trainer.strategy.engine.backward(tensor, retain_graph, scale_wrt_gas=False)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        if self.clipping_engine is None:
            super().clip_grad_by_norm(optimizer, clip_val)  # type: ignore[misc]
        else:
            self.clipping_engine.set_gradient_clipping(clip_val)


class _Strategy:
    """Goes in front of either package's DDPStrategy, and takes the arguments of its DeepSpeedStrategy.

    `config`, a DeepSpeed configuration, takes the place of the arguments about ZeRO.
    """

    strategy_name = "shardrun"
    restore_checkpoint_after_setup = True
    # Lightning asks this to learn whether parameters have lost their shapes. Here they never do.
    zero_stage_3 = False

    DEEPSPEED_ENV_VAR = "PL_DEEPSPEED_CONFIG_PATH"

    _package: str
    _precision_class: Callable[[str], Any]
    # The names of DeepSpeedStrategy's arguments, in their order.
    _argument_names: list[str]
    _initialize: Callable[..., Any] = staticmethod(initialize)
    # DDPStrategy's.
    _layer_sync: Any
    _lightning_optimizers: list[Any]
    _timeout: timedelta
    accelerator: Any
    checkpoint_io: Any
    cluster_environment: Any
    lightning_module: Any
    lr_scheduler_configs: list[Any]
    model: Any
    optimizers: list[Optimizer]
    root_device: torch.device

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _extend_trainer(self._package)
        self._configure(**dict(zip(self._argument_names, args, strict=False)), **kwargs)

    def _configure(
        self,
        *,
        stage: int = 2,
        zero_optimization: bool = True,
        offload_optimizer: bool = False,
        offload_parameters: bool = False,
        offload_optimizer_device: str = "cpu",
        offload_params_device: str = "cpu",
        nvme_path: str = "/local_nvme",
        config: str | Path | Mapping[str, Any] | None = None,
        load_full_weights: bool = False,
        exclude_frozen_parameters: bool = False,
        **others: Any,
    ) -> None:
        if unknown := others.keys() - _ZERO_ARGUMENTS - _FP16_ARGUMENTS - _IGNORED_ARGUMENTS - _DDP_ARGUMENTS:
            raise InputError(f"the strategy has no argument {', '.join(sorted(unknown))}")
        super().__init__(**{key: others[key] for key in others.keys() & _DDP_ARGUMENTS})
        if config is None:
            config = os.environ.get(self.DEEPSPEED_ENV_VAR)
        if config is None:
            block = {key: others[key] for key in others.keys() & _ZERO_ARGUMENTS}
            block["stage"] = stage if zero_optimization else 0
            if offload_optimizer:
                block["offload_optimizer"] = _offload(offload_optimizer_device, nvme_path)
            if offload_parameters:
                block["offload_param"] = _offload(offload_params_device, nvme_path)
            config = {"zero_optimization": block}
        self.config = dict(config) if isinstance(config, Mapping) else json.loads(Path(config).read_bytes())
        self.load_full_weights = load_full_weights
        self.exclude_frozen_parameters = exclude_frozen_parameters
        self.engine: Engine | None = None
        self._fp16 = {key: others[key] for key in others.keys() & _FP16_ARGUMENTS}
        self._ignored = sorted(others.keys() & _IGNORED_ARGUMENTS)
        self._max_norm = 0.0
        # The module's tensors in the checkpoint that is being saved or loaded.
        self._shown: dict[str, Any] = {}
        # Whether a backward pass has come since the last optimizer's step.
        self.has_gradient = False
        # The ckpt_path and weights_only of the Trainer's call under way.
        self.load_arguments: tuple[Any, bool] = None, True

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        for prefix in ("shardrun", "deepspeed"):
            for suffix, arguments in _VARIANTS.items():
                strategy_registry.register(prefix + suffix, cls, "shardrun", override=True, **arguments)

    @property
    def precision_plugin(self) -> Any:
        return self._precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Any) -> None:
        self._precision_plugin = plugin and self._precision_class(plugin.precision)

    def setup_distributed(self) -> None:
        if _native.job_store() is not None:
            # Otherwise Lightning would open a store of its own, which anybody can reach.
            init_distributed(
                self._ddp._get_process_group_backend(), timeout=self._timeout, device=self.root_device
            )
        self._ddp.setup_distributed()
        init_distributed(timeout=self._timeout, device=self.root_device)

    @property
    def _ddp(self) -> Any:
        return super()

    def tensor_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[None]:
        # Trainer.init_module() comes here before the other ranks have been started.
        sharded = self.config.get("zero_optimization", {}).get("stage") == 3
        return zero.Init(enabled=sharded and torch.distributed.is_initialized())

    def model_to_device(self) -> None:
        """The engine moves it."""

    def setup(self, trainer: Any) -> None:
        self.accelerator.setup(trainer)
        model = self.lightning_module
        fitting = trainer.state.fn == "fit"
        if not fitting and self.engine is not None and self.engine.module is model:
            self.model = self.engine
            return
        if fitting and self._layer_sync:
            self._layer_sync.apply(model)
        if self._ignored and self.engine is None:
            note(f"ignored, as they do not change the result: {', '.join(self._ignored)}")
        fit = Fit.begin(trainer, *self.load_arguments) if fitting else None
        config = self._engine_config(trainer)
        self.optimizers, self.lr_scheduler_configs = [], []
        if fitting and "optimizer" not in config:
            self._make_optimizers(trainer)
        if fit:
            fit.restore_groups(self.optimizers)
        if not fitting:
            config.pop("optimizer", None)
        # The engine finds the other optimizers by itself.
        first, others = next(iter(self.optimizers), None), self.optimizers[1:]
        engine, first, _, scheduler = self._initialize(model=model, optimizer=first, config=config)
        self.model = self.engine = engine
        self.optimizers = [first, *others] if first else []
        if scheduler is not None and not isinstance(scheduler, ConfiguredScheduler):
            types = importlib.import_module(f"{self._package}.utilities.types")
            engine.lr_scheduler = None
            self.lr_scheduler_configs = [types.LRSchedulerConfig(scheduler, interval="step")]
        engine.set_gradient_clipping(self._max_norm)
        if fit:
            fit.progress.take_over(engine)
        else:
            # The Trainer's progress is only in the checkpoints that the Trainer saves.
            engine._native.declare_state(False)
        for wrapper in self._lightning_optimizers:
            # It would inherit the method of the optimizer's class.
            wrapper.zero_grad = wrapper.optimizer.zero_grad
        # For metrics, whose state is neither a parameter nor a buffer.
        model.to(self.root_device)
        for module in model.modules():
            if isinstance(module, sys.modules[self._package].LightningModule):
                module._dtype = engine.dtype

    def _make_optimizers(self, trainer: Any) -> None:
        self._ddp.setup_optimizers(trainer)
        if self.lr_scheduler_configs and "scheduler" in self.config:
            raise InputError(
                "configure_optimizers gives a scheduler, and so does the configuration; remove one"
            )

    def _engine_config(self, trainer: Any) -> dict[str, Any]:
        """The Trainer decides on precision and accumulation."""
        config = copy.deepcopy(self.config)
        dtype = self.precision_plugin.dtype
        for name, block_type in (("fp16", torch.float16), ("bf16", torch.bfloat16)):
            block = config.setdefault(name, {})
            if block.get("enabled", "auto") not in ("auto", dtype == block_type):
                raise InputError(
                    f"the configuration's {name}.enabled is {block['enabled']}, but the Trainer's "
                    f"precision is {self.precision_plugin.precision}; change one"
                )
            block["enabled"] = dtype == block_type
        config["fp16"] = self._fp16 | config["fp16"]
        steps = config.get("gradient_accumulation_steps", "auto")
        asked = Fit.active.given_accumulation if Fit.active else trainer.accumulate_grad_batches
        if steps not in ("auto", asked):
            raise InputError(
                f"the configuration's gradient_accumulation_steps is {steps}, but the Trainer's "
                f"accumulate_grad_batches is {asked}; change one"
            )
        limit = config.get("gradient_clipping", "auto")
        if limit != "auto" and trainer.gradient_clip_val not in (None, 0, limit):
            raise InputError(
                f"the configuration's gradient_clipping is {limit}, but the Trainer's "
                f"gradient_clip_val is {trainer.gradient_clip_val}; change one"
            )
        self._max_norm = 0.0 if limit == "auto" else limit
        config.pop("train_batch_size", None)
        return config | {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}

    def on_train_start(self) -> None:
        if Fit.active:
            Fit.active.on_train_start()

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        plugin, engine = self.precision_plugin, self._engine
        main = engine._stepping.main
        # A script that clips in a hook of its own may go on to read the gradient.
        is_plain = type(self.lightning_module).configure_gradient_clipping.__module__.startswith(
            self._package
        )
        is_alone = len(self.optimizers) == 1 and self.lightning_module.automatic_optimization
        plugin.clipping_engine = engine if main and main.is_fused() and is_plain and is_alone else None
        if Fit.active:
            Fit.active.before_update()
        try:
            return self._ddp.optimizer_step(optimizer, closure, self.lightning_module, **kwargs)
        finally:
            self.has_gradient, plugin.clipping_engine = False, None
            engine.set_gradient_clipping(self._max_norm)

    @property
    def deepspeed_engine(self) -> Engine:
        return self._engine

    @property
    def _engine(self) -> Engine:
        if self.engine is None:
            raise InputError("the model has no engine before fit, validate, test or predict")
        return self.engine

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._shown = self.lightning_module.state_dict()
        return copy.copy(self._shown)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """The engine saves it."""
        return {}

    def stored_form(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Together. Of the checkpoint that Lightning has just made."""
        shown, self._shown = self._shown, {}
        if "optimizer_states" in checkpoint:
            checkpoint = lightning_weights.without_sharded(checkpoint, shown)
        return lightning_weights.with_masters(checkpoint, shown, self._engine)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Writes a folder of shards, or for weights alone one of Lightning's own files."""
        path = Path(self._ddp.broadcast(filepath))
        if "://" in str(filepath) or storage_options is not None:
            raise InputError(
                f"{filepath} must be on a file system that the ranks share, with no storage_options"
            )
        checkpoint = self.stored_form(checkpoint)
        if "optimizer_states" in checkpoint:
            checkpoint = lightning_checkpoints.make_loadable(checkpoint)
            checkpoint |= lightning_recovery.describe_groups(self.lightning_module.trainer)
            if self._ddp.is_global_zero and path.is_dir():
                lightning_checkpoints.remove_settled(path)
            with Fit.active.saving(path, checkpoint) if Fit.active else nullcontext():
                self._engine.save_checkpoint(
                    path.parent,
                    path.name,
                    checkpoint,
                    save_latest=False,
                    exclude_frozen_parameters=self.exclude_frozen_parameters,
                )
        else:
            self._ddp.save_checkpoint(checkpoint, path)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        module = self.lightning_module
        fitting = module.trainer.state.fn == "fit"
        # Left to itself, Lightning would run the code in a file that comes from a URL.
        weights_only = weights_only is not False and self.load_arguments[1]
        self._shown = {}
        if not Path(checkpoint_path).is_dir():
            if fitting and not self.load_full_weights:
                raise InputError(
                    f"{checkpoint_path} is no folder of shards, so the optimizer's state cannot come from "
                    "it; give the strategy load_full_weights=True to go on with its weights alone"
                )
            return dict(self._ddp.load_checkpoint(checkpoint_path, weights_only))
        _, checkpoint = self._engine.load_checkpoint(
            checkpoint_path,
            load_module_strict=module.strict_loading,
            load_module_only=not fitting,
            weights_only=weights_only,
        )
        if not checkpoint:
            raise InputError(f"{checkpoint_path} holds no checkpoint of Lightning's")
        if fitting:
            checkpoint = lightning_checkpoints.read_settled(Path(checkpoint_path), weights_only) or checkpoint
        self._shown = module.state_dict()
        # DeepSpeed's checkpoints have no such list.
        checkpoint = lightning_weights.with_sharded({"optimizer_states": []} | checkpoint, self._shown)
        return lightning_checkpoints.with_hyper_parameters(checkpoint, weights_only, module)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """From a folder, the engine has loaded all but what the hooks have changed."""
        shown, self._shown = self._shown, {}
        if state := lightning_weights.changes(checkpoint["state_dict"], shown):
            self.lightning_module.load_state_dict(state, strict=strict and not shown)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """From a folder it is loaded already. From a file, the schedulers need their groups' settings."""
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            for group, saved in zip(optimizer.param_groups, state.get("param_groups", ()), strict=False):
                group.update(saved | {"params": group["params"]})

    def teardown(self) -> None:
        """The model stays sharded and usable, for a later test or checkpoint."""
        self.cluster_environment.teardown()
        self.checkpoint_io.teardown()
        self.accelerator.teardown()


def _unrefused(
    strategies: Any, original: Method, callback: Any, trainer: Any, *args: Any, **kwargs: Any
) -> Any:
    """Calls a callback's hook that would refuse any DeepSpeedStrategy."""
    stock = strategies.DeepSpeedStrategy
    if isinstance(trainer.strategy, _Strategy):
        strategies.DeepSpeedStrategy = type(None)
    try:
        return original(callback, trainer, *args, **kwargs)
    finally:
        strategies.DeepSpeedStrategy = stock


@functools.cache
def _extend_trainer(package: str) -> None:
    """Only a program that makes this strategy pays for these wrappers."""
    lightning_recovery.install(package)
    callbacks = importlib.import_module(f"{package}.callbacks")
    guard = functools.partial(_unrefused, importlib.import_module(f"{package}.strategies"))
    wrap(callbacks.BaseFinetuning, "setup", guard)
    wrap(callbacks.GradientAccumulationScheduler, "on_train_start", guard)


@functools.cache
def make_strategy(package: str) -> Any:
    """Needs no more of the package than its module strategies.deepspeed, since the rest may be importing."""
    module = sys.modules[f"{package}.strategies.deepspeed"]
    members = {
        "__module__": __name__,
        "__doc__": _Strategy.__doc__,
        "_package": package,
        "_precision_class": type("ShardrunPrecision", (_Precision, module.Precision), {}),
        "_argument_names": list(inspect.signature(module.DeepSpeedStrategy).parameters),
    }
    strategy = type("ShardrunStrategy", (_Strategy, module.DDPStrategy), members)
    # So that the Trainer leaves the precision to us, and callbacks that need whole optimizers refuse.
    module.DeepSpeedStrategy.register(strategy)
    return strategy


def _initialize_by_facade(**arguments: Any) -> Any:
    return importlib.import_module("deepspeed").initialize(**arguments)


def replace_deepspeed_strategy() -> None:
    """Called before any other module has taken the class from the one that defines it."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        module: Any = sys.modules.get(f"{package}.strategies.deepspeed")
        if hasattr(module, "DeepSpeedStrategy"):
            module.DeepSpeedStrategy = make_strategy(package)
            module.DeepSpeedStrategy._initialize = staticmethod(_initialize_by_facade)
