from shardrun.integrations.refusals import missing_from

from . import loss_scaler

__getattr__ = missing_from(__name__)
