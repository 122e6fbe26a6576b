from shardrun.integrations.ds_utils import RepeatingLoader
from shardrun.integrations.refusals import missing_from
from shardrun.loader import Loader as DeepSpeedDataLoader

__getattr__ = missing_from(__name__)
