from shardrun.integrations.ds_parameters import unwrap_model_for_generation
from shardrun.integrations.refusals import missing_from

from . import partition_parameters
from .partition_parameters import (
    GatheredParameters,
    Init,
    ZeroParamStatus,
    register_external_parameter,
    unregister_external_parameter,
)

MiCS_Init = Init
__getattr__ = missing_from(__name__)
