from shardrun.integrations.ds_zero import unwrap_model_for_generation
from shardrun.integrations.refusals import missing_from

from . import config, offload_config, partition_parameters, stage3, stage_1_and_2, utils
from .partition_parameters import (
    GatheredParameters,
    Init,
    ZeroParamStatus,
    register_external_parameter,
    unregister_external_parameter,
)

MiCS_Init = Init
__getattr__ = missing_from(__name__)
