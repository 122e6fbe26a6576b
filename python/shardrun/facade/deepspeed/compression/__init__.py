from shardrun.integrations.refusals import missing_from

from . import helper

__getattr__ = missing_from(__name__)
