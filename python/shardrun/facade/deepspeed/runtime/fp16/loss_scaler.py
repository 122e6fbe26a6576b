"""DeepSpeed's optimizer files name these classes, and Lightning opens those files with torch.load."""

from shardrun.integrations.refusals import missing_from


class LossScaler:
    cur_scale: float


class DynamicLossScaler(LossScaler):
    cur_iter: int


__getattr__ = missing_from(__name__)
