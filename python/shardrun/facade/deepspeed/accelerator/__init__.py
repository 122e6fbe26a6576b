from shardrun.integrations.ds_accelerator import DeepSpeedAccelerator, get_accelerator
from shardrun.integrations.refusals import missing_from

from . import real_accelerator

__getattr__ = missing_from(__name__)
