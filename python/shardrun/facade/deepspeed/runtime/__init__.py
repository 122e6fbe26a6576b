from shardrun.integrations.refusals import missing_from

from . import activation_checkpointing, base_optimizer, dataloader, engine, fp16, lr_schedules, utils, zero

__getattr__ = missing_from(__name__)
