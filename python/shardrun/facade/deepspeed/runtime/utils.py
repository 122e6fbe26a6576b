from shardrun.integrations.ds_utils import move_to_device, see_memory_usage
from shardrun.integrations.refusals import missing_from
from torch.nn.utils import clip_grad_norm_

__getattr__ = missing_from(__name__)
