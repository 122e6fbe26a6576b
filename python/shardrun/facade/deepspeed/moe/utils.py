from typing import Any

from shardrun.integrations.refusals import missing_from, refused


def is_moe_param(_parameter: Any) -> bool:
    return False


split_params_into_different_moe_groups_for_optimizer = refused(
    f"{__name__}.split_params_into_different_moe_groups_for_optimizer"
)
__getattr__ = missing_from(__name__)
