"""The PyTorch Lightning strategy. Importing this module registers its names, DeepSpeed's among them."""

import copy
import functools
import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from . import _native, zero
from ._native import InputError
from .engine import Engine
from .initialization import initialize
from .world import init_distributed, note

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
        self.max_norm: float | None = None

    def backward(self, tensor: torch.Tensor, model: Any, _optimizer: Any, retain_graph: bool = False) -> None:
        trainer = model.trainer
        accumulating = model.automatic_optimization and trainer.fit_loop._should_accumulate()
        trainer.strategy.engine.set_gradient_accumulation_boundary(not accumulating)
        # Lightning has divided the loss already.
        trainer.strategy.engine.backward(tensor, retain_graph, scale_wrt_gas=False)

    def clip_grad_by_norm(self, _optimizer: Optimizer, clip_val: float) -> None:
        self.max_norm = clip_val


class _Strategy:
    """Goes in front of either package's DDPStrategy, and takes the arguments of its DeepSpeedStrategy.

    `config`, a DeepSpeed configuration, takes the place of the arguments about ZeRO.
    """

    strategy_name = "shardrun"
    restore_checkpoint_after_setup = True
    # Lightning asks this to learn whether parameters have lost their shapes. Here they never do.
    zero_stage_3 = False

    _precision_class: Callable[[str], Any]
    _module_class: Any
    # DDPStrategy's.
    _layer_sync: Any
    _lightning_optimizers: list[Any]
    _timeout: timedelta
    accelerator: Any
    checkpoint_io: Any
    cluster_environment: Any
    lightning_module: Any
    lr_scheduler_configs: list[Any]
    optimizers: list[Optimizer]
    root_device: torch.device

    def __init__(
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
            config = os.environ.get("PL_DEEPSPEED_CONFIG_PATH")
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
            return
        if fitting and self._layer_sync:
            self._layer_sync.apply(model)
        if self._ignored and self.engine is None:
            note(f"ignored, as they do not change the result: {', '.join(self._ignored)}")
        config = self._engine_config(trainer)
        optimizer = self._make_optimizer(trainer) if fitting and "optimizer" not in config else None
        if not fitting:
            config.pop("optimizer", None)
        self.engine, optimizer, _, _ = initialize(model=model, optimizer=optimizer, config=config)
        self.optimizers = [optimizer] if optimizer else []
        # The Trainer's progress is only in the checkpoints that the Trainer saves.
        self.engine._native.declare_state(False)
        for wrapper in self._lightning_optimizers:
            # It would inherit the method of the optimizer's class.
            wrapper.zero_grad = self.engine.zero_grad
        # For metrics, whose state is neither a parameter nor a buffer.
        model.to(self.root_device)
        for module in model.modules():
            if isinstance(module, self._module_class):
                module._dtype = self.engine.dtype

    def _make_optimizer(self, trainer: Any) -> Optimizer:
        self._ddp.setup_optimizers(trainer)
        if len(self.optimizers) != 1:
            raise InputError(
                f"configure_optimizers gives {len(self.optimizers)} optimizers, but the engine takes 1"
            )
        if self.lr_scheduler_configs and "scheduler" in self.config:
            raise InputError(
                "configure_optimizers gives a scheduler, and so does the configuration; remove one"
            )
        return self.optimizers[0]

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
        if steps not in ("auto", trainer.accumulate_grad_batches):
            raise InputError(
                f"the configuration's gradient_accumulation_steps is {steps}, but the Trainer's "
                f"accumulate_grad_batches is {trainer.accumulate_grad_batches}; change one"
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

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None) -> Any:
        plugin, engine = self.precision_plugin, self._engine
        result = plugin._wrap_closure(self.lightning_module, optimizer, closure)
        engine.set_gradient_clipping(plugin.max_norm or self._max_norm)
        plugin.max_norm = None
        engine.set_gradient_accumulation_boundary(True)
        engine.step()
        return result

    @property
    def _engine(self) -> Engine:
        if self.engine is None:
            raise InputError("the model has no engine before fit, validate, test or predict")
        return self.engine

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """The engine saves the weights and the optimizer's state."""
        return {}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Writes a folder of shards, or for weights alone one of Lightning's own files."""
        path = Path(self._ddp.broadcast(filepath))
        if "://" in str(filepath) or storage_options is not None:
            raise InputError(
                f"{filepath} must be on a file system that the ranks share, with no storage_options"
            )
        if "optimizer_states" in checkpoint:
            self._engine.save_checkpoint(
                path.parent,
                path.name,
                checkpoint,
                save_latest=False,
                exclude_frozen_parameters=self.exclude_frozen_parameters,
            )
        else:
            checkpoint["state_dict"] = self._engine.full_state_dict(only_on=0)
            self._ddp.save_checkpoint(checkpoint, path)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        module = self.lightning_module
        fitting = module.trainer.state.fn == "fit"
        # Left to itself, Lightning would run the code in a file that comes from a URL.
        weights_only = weights_only is not False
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
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if checkpoint["state_dict"]:
            self.lightning_module.load_state_dict(checkpoint["state_dict"], strict=strict)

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


@functools.cache
def strategy_class(package: str) -> Any:
    """The strategy for "lightning.pytorch" or for "pytorch_lightning", whose classes are unrelated."""
    strategies = importlib.import_module(f"{package}.strategies")
    plugins = importlib.import_module(f"{package}.plugins")
    precision = type("ShardrunPrecision", (_Precision, plugins.Precision), {})
    members = {"_precision_class": precision, "__module__": __name__, "__doc__": _Strategy.__doc__}
    members["_module_class"] = importlib.import_module(package).LightningModule
    strategy = type("ShardrunStrategy", (_Strategy, strategies.DDPStrategy), members)
    # So that the Trainer leaves the precision to us, and callbacks that need whole optimizers refuse.
    strategies.DeepSpeedStrategy.register(strategy)
    for prefix in ("shardrun", "deepspeed"):
        for suffix, arguments in _VARIANTS.items():
            strategies.StrategyRegistry.register(
                prefix + suffix, strategy, "shardrun", override=True, **arguments
            )
    return strategy


def _register() -> Any:
    """With both packages installed, returns the class for the one that the program has imported."""
    packages = ["lightning.pytorch", "pytorch_lightning"]
    packages = [package for package in packages if importlib.util.find_spec(package.partition(".")[0])]
    if not packages:
        raise ModuleNotFoundError("shardrun.lightning needs the package lightning or pytorch_lightning")
    packages.sort(key=lambda package: package not in sys.modules)
    return [strategy_class(package) for package in packages][0]


ShardrunStrategy = _register()
