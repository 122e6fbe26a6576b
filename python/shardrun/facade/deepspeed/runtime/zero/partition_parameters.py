from shardrun.integrations.ds_utils import no_effect
from shardrun.integrations.ds_zero import GatheredParameters, Init, ZeroParamStatus, is_zero_param
from shardrun.integrations.refusals import missing_from

register_external_parameter = unregister_external_parameter = no_effect
# transformers replaces it for a while. Here zero.Init leaves the types of new tensors alone.
zero_wrapper_for_fp_tensor_constructor = no_effect
__getattr__ = missing_from(__name__)
