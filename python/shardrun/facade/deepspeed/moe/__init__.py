from shardrun.integrations.refusals import missing_from

from . import layer, utils

__getattr__ = missing_from(__name__)
