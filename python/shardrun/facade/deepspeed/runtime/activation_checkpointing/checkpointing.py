from shardrun.integrations import ds_utils
from shardrun.integrations.refusals import missing_from, refused

checkpoint = non_reentrant_checkpoint = ds_utils.checkpoint
configure = ds_utils.configure_checkpointing
is_configured = ds_utils.checkpointing_is_configured
reset = ds_utils.no_effect
get_cuda_rng_tracker = refused(f"{__name__}.get_cuda_rng_tracker")
model_parallel_cuda_manual_seed = refused(f"{__name__}.model_parallel_cuda_manual_seed")
__getattr__ = missing_from(__name__)
