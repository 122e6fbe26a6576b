"""DeepSpeed's names over shardrun's engine. This is not DeepSpeed; shardrun.integrations has the code."""

import sys

from shardrun import add_config_arguments
from shardrun.integrations import ds_comm, ds_zero
from shardrun.integrations.ds_engine import DeepSpeedEngine, initialize
from shardrun.integrations.refusals import MissingModules, missing_from, refused

from . import accelerator, checkpoint, comm, compression, launcher, moe, ops, pipe, profiling, runtime, utils
from .accelerator import get_accelerator
from .comm import init_distributed
from .pipe import PipelineEngine, PipelineModule
from .runtime import zero
from .runtime.activation_checkpointing import checkpointing
from .runtime.base_optimizer import DeepSpeedOptimizer
from .runtime.dataloader import DeepSpeedDataLoader
from .runtime.lr_schedules import add_tuning_arguments
from .utils import OnDevice, log_dist, logger

__version__ = version = ds_comm.VERSION
__version_major__, __version_minor__, __version_patch__ = map(int, version.split("."))
__git_hash__ = __git_branch__ = "unknown"
dist = comm

DeepSpeedHybridEngine = refused("deepspeed.DeepSpeedHybridEngine")
InferenceEngine = refused("deepspeed.InferenceEngine")
init_inference = refused("deepspeed.init_inference")
tp_model_init = refused("deepspeed.tp_model_init")
__getattr__ = missing_from(__name__)

# DeepSpeed has these modules in two places.
for _name, _module in {
    "checkpointing": checkpointing,
    "comm.comm": comm,
    "ops.adagrad.cpu_adagrad": ops.adagrad,
    "ops.lamb.fused_lamb": ops.lamb,
    "ops.lion.cpu_lion": ops.lion,
    "ops.lion.fused_lion": ops.lion,
    "runtime.pipe": pipe,
    "runtime.pipe.engine": pipe,
    "runtime.pipe.module": pipe,
    "utils.tensor_fragment": utils,
    "zero": zero,
}.items():
    _parent, _, _last = f"deepspeed.{_name}".rpartition(".")
    sys.modules[f"deepspeed.{_name}"] = _module
    setattr(sys.modules[_parent], _last, _module)

sys.meta_path.append(MissingModules)
ds_zero.add_attributes()
