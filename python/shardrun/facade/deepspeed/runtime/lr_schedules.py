from shardrun.integrations.ds_schedules import (
    VALID_LR_SCHEDULES,
    LRRangeTest,
    OneCycle,
    WarmupCosineLR,
    WarmupDecayLR,
    WarmupLR,
    add_tuning_arguments,
)
from shardrun.integrations.refusals import missing_from

__getattr__ = missing_from(__name__)
