from shardrun.integrations.refusals import missing_from

from .cpu_adam import DeepSpeedCPUAdam
from .fused_adam import FusedAdam

__getattr__ = missing_from(__name__)
