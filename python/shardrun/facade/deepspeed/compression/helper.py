from shardrun.integrations.ds_utils import recursive_getattr, recursive_setattr
from shardrun.integrations.refusals import missing_from

__getattr__ = missing_from(__name__)
