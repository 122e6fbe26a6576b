"""DeepSpeed's names over shardrun's engine. This is not DeepSpeed; shardrun.integrations has the code."""

import sys

from shardrun import add_config_arguments
from shardrun.integrations import ds_comm, ds_parameters
from shardrun.integrations.ds_engine import DeepSpeedEngine, initialize
from shardrun.integrations.refusals import MissingModules, missing_from, refused

from . import accelerator, checkpoint, comm, launcher, ops, pipe, runtime, utils
from .accelerator import get_accelerator
from .comm import init_distributed
from .pipe import PipelineModule
from .runtime import zero
from .runtime.activation_checkpointing import checkpointing
from .runtime.base_optimizer import DeepSpeedOptimizer
from .runtime.dataloader import DeepSpeedDataLoader
from .utils import log_dist, logger

__version__ = version = ds_comm.VERSION
__version_major__, __version_minor__, __version_patch__ = map(int, version.split("."))
__git_hash__ = __git_branch__ = "unknown"
dist = comm

DeepSpeedHybridEngine = refused("deepspeed.DeepSpeedHybridEngine")
InferenceEngine = refused("deepspeed.InferenceEngine")
PipelineEngine = refused("deepspeed.PipelineEngine")
init_inference = refused("deepspeed.init_inference")
tp_model_init = refused("deepspeed.tp_model_init")
__getattr__ = missing_from(__name__)

sys.modules["deepspeed.zero"] = zero
sys.modules["deepspeed.checkpointing"] = checkpointing
sys.meta_path.append(MissingModules)
ds_parameters.add_attributes()
