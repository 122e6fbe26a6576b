from shardrun.integrations.ds_state_access import (
    safe_get_full_fp32_param,
    safe_get_full_grad,
    safe_get_full_optimizer_state,
    safe_get_local_fp32_param,
    safe_get_local_grad,
    safe_get_local_optimizer_state,
    safe_set_full_grad,
    safe_set_local_fp32_param,
    safe_set_local_grad,
    safe_set_local_optimizer_state,
    safe_update_full_grad_vectorized,
)
from shardrun.integrations.ds_utils import (
    OnDevice,
    RepeatingLoader,
    get_z3_leaf_modules,
    log_dist,
    logger,
    set_z3_leaf_modules,
    unset_z3_leaf_modules,
    z3_leaf_module,
)
from shardrun.integrations.refusals import missing_from
from shardrun.utils import safe_set_full_fp32_param, safe_set_full_optimizer_state

from . import logging, zero_to_fp32


class fragment_address:
    """DeepSpeed's optimizer files name this class, and Lightning opens those files with torch.load."""

    numel: int
    start: int


__getattr__ = missing_from(__name__)
