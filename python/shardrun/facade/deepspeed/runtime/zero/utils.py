from shardrun.integrations.ds_zero import is_zero_param
from shardrun.integrations.refusals import missing_from

__getattr__ = missing_from(__name__)
