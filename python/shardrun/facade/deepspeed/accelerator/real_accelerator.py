from shardrun.integrations.ds_accelerator import get_accelerator
from shardrun.integrations.refusals import missing_from

__getattr__ = missing_from(__name__)
