from shardrun.integrations.ds_memory import (
    estimate_zero2_model_states_mem_needs_all_cold,
    estimate_zero2_model_states_mem_needs_all_live,
)
from shardrun.integrations.refusals import missing_from, refused

DeepSpeedZeroOptimizer = refused(f"{__name__}.DeepSpeedZeroOptimizer")
__getattr__ = missing_from(__name__)
