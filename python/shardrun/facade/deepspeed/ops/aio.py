from shardrun.integrations.refusals import missing_from

from .op_builder import AsyncIOBuilder

__getattr__ = missing_from(__name__)
