from shardrun.integrations.refusals import missing_from

from . import flops_profiler

__getattr__ = missing_from(__name__)
