import enum

from shardrun.integrations.refusals import missing_from

ZeroStageEnum = enum.IntEnum("ZeroStageEnum", "disabled optimizer_states gradients weights", start=0)
__getattr__ = missing_from(__name__)
