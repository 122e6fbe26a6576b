from shardrun.integrations.ds_memory import (
    estimate_zero3_model_states_mem_needs_all_cold,
    estimate_zero3_model_states_mem_needs_all_live,
)
from shardrun.integrations.ds_zero import unwrap_model_for_generation
from shardrun.integrations.refusals import missing_from, refused

DeepSpeedZeroOptimizer_Stage3 = refused(f"{__name__}.DeepSpeedZeroOptimizer_Stage3")
__getattr__ = missing_from(__name__)
