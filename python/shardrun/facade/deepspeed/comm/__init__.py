from typing import Any

import torch.distributed
from shardrun.integrations.ds_comm import (
    get_all_ranks_from_group,
    get_global_rank,
    get_local_rank,
    get_world_group,
    init_distributed,
)
from shardrun.integrations.ds_utils import no_effect
from shardrun.integrations.refusals import missing_from

configure = log_summary = no_effect
allgather_fn = torch.distributed.all_gather_into_tensor
reduce_scatter_fn = torch.distributed.reduce_scatter_tensor
inference_all_reduce = torch.distributed.all_reduce


def __getattr__(name: str) -> Any:
    if name.startswith("__") or not hasattr(torch.distributed, name):
        return missing_from(__name__)(name)
    return getattr(torch.distributed, name)
