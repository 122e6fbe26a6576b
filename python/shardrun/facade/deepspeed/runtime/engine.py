from shardrun.integrations.ds_engine import DeepSpeedEngine
from shardrun.integrations.refusals import missing_from

__getattr__ = missing_from(__name__)
