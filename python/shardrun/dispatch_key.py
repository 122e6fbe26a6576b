"""Makes the parts of PyTorch that read dispatch keys by themselves pass over the interceptor's."""

import functools
from typing import Any

import torch

from . import _native
from .module_methods import Method, wrap

_KEY = torch._C.DispatchKey(_native.INTERCEPTOR_KEY)


def _construct_like(original: Method, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """These constructors take the device from the first key, which on a parameter is the interceptor's."""
    if torch._C._dispatch_keys(tensor).has(_KEY):
        tensor = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return original(tensor, *args, **kwargs)


@functools.cache
def hide_dispatch_key() -> None:
    wrap(torch.Tensor, "new", _construct_like)
    wrap(torch.Tensor, "new_tensor", _construct_like)
    # These, such as torch.cond and flex_attention, are dispatched in Python. The operators that they run
    # still reach the interceptor.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
    for operator in torch._ops._higher_order_ops.values():
        operator.fallthrough(_KEY)
