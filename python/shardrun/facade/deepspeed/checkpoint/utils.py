from shardrun.integrations.ds_utils import clone_tensors_for_torch_save
from shardrun.integrations.refusals import missing_from

__getattr__ = missing_from(__name__)
