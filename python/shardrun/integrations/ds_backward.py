"""Divides a plain backward() by the accumulation steps, as DeepSpeed does."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .._native import Error
from ..module_methods import Method, wrap
from ..plain_backward import nodes_below
from ..shards import Shards, owners

_MARK = "shardrun.shards"

divisors: weakref.WeakKeyDictionary[Shards, int] = weakref.WeakKeyDictionary()


def mark(outputs: Any, shards: Shards) -> None:
    """Reentrant checkpointing can hide all of a model's parameters from the graph, but not its outputs."""
    for output in tree_leaves(outputs):
        if isinstance(output, torch.Tensor) and output.grad_fn is not None:
            output.grad_fn.metadata[_MARK] = weakref.ref(shards)


def _divisor(outputs: list[torch.Tensor]) -> int:
    reached: set[Shards | None] = set()
    for node in nodes_below(outputs):
        marked: Callable[[], Shards | None] = node.metadata.get(_MARK, lambda: None)
        reached |= {marked(), owners.get(id(getattr(node, "variable", None)))}
    found = {divisors[shards] for shards in reached if shards and shards in divisors}
    if len(found) > 1:
        raise Error(
            f"this backward() reaches engines with {sorted(found)} accumulation steps, and cannot divide by "
            "all of them; give them the same, or call an engine's backward()"
        )
    return found.pop() if found else 1


def _backward(original: Method, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
    outputs = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
    is_outermost = torch._C._current_graph_task_id() == -1
    may_divide = is_outermost and max(divisors.values(), default=1) > 1 and all(map(torch.is_tensor, outputs))
    if may_divide and (divisor := _divisor(outputs)) > 1:
        given = (
            list(grad_tensors) if isinstance(grad_tensors, list | tuple) else [grad_tensors] * len(outputs)
        )
        # PyTorch refuses an output of several elements that has no gradient.
        grad_tensors = [
            gradient / divisor
            if gradient is not None
            else (torch.full_like(output, 1 / divisor) if output.numel() == 1 else None)
            for output, gradient in zip(outputs, given, strict=True)
        ]
    return original(tensors, grad_tensors, *args, **kwargs)


@functools.cache
def divide_plain_passes() -> None:
    wrap(torch.autograd, "backward", _backward)
