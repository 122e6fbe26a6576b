"""Makes a program's own `loss.backward()` a pass of the engines that it reaches."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from . import _native
from .module_methods import Method, wrap
from .shards import live, owners

# The loss scale of the pass under way.
_scale = 1.0


def nodes_below(outputs: Sequence[torch.Tensor]) -> set[Any]:
    pending = [torch.autograd.graph.get_gradient_edge(t).node for t in outputs if t.requires_grad]
    nodes = set(pending)
    while pending:
        children = {child for child, _ in pending.pop().next_functions if child is not None} - nodes
        nodes |= children
        pending += children
    return nodes


def _outside_leaves(nodes: set[Any]) -> list[Any]:
    return [node for node in nodes if hasattr(node, "variable") and id(node.variable) not in owners]


def _suits_scaling(nodes: set[Any]) -> bool:
    """Not with a parameter outside the engines, whose optimizer would apply a gradient that overflowed."""
    if any(isinstance(node.variable, nn.Parameter) for node in _outside_leaves(nodes)):
        return False
    # Reentrant checkpointing hides parameters behind a custom function.
    return any(
        isinstance(node, torch.autograd.function.BackwardCFunction)
        or id(getattr(node, "variable", 0)) in owners
        for node in nodes
    )


@contextmanager
def _unscaling(leaves: list[Any], scale: float) -> Iterator[None]:
    with ExitStack() as hooks:
        for node in leaves:
            hooks.enter_context(
                node.register_prehook(lambda gs: tuple(g if g is None else g / scale for g in gs))
            )
        yield


def _backward(original: Method, tensors: Any, *args: Any, **kwargs: Any) -> None:
    outputs = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
    scalable = all(isinstance(t, torch.Tensor) and t.is_floating_point() for t in outputs)
    if torch._C._current_graph_task_id() != -1:
        # This is a recomputed block's, inside another pass.
        leaves = _outside_leaves(nodes_below(outputs)) if _scale != 1 and scalable else []
        with _unscaling([node for node in leaves if isinstance(node.variable, nn.Parameter)], _scale):
            return original(tensors, *args, **kwargs)  # type: ignore[no-any-return]
    engines = [stepping for shards in live.values() if (stepping := shards.stepping()) and stepping.main]
    if not engines:
        return original(tensors, *args, **kwargs)  # type: ignore[no-any-return]

    for stepping in engines:
        stepping.before_backward()
    has_fp16 = any(stepping.config.dtype == torch.float16 for stepping in engines)
    nodes = nodes_below(outputs) if has_fp16 and scalable else set()

    def run(scale: float) -> None:
        global _scale
        if scale == 1:
            return original(tensors, *args, **kwargs)  # type: ignore[no-any-return]
        with torch.enable_grad():
            scaled = [output.float() * scale for output in outputs]
        _scale = scale
        try:
            with _unscaling(_outside_leaves(nodes), scale):
                original(scaled, *args, **kwargs)
        finally:
            _scale = 1.0

    _native.plain_backward(_suits_scaling(nodes), run)
    loss = outputs[0] if scalable and len(outputs) == 1 and outputs[0].numel() == 1 else None
    create_graph = bool(kwargs.get("create_graph", args[2] if len(args) > 2 else False))
    for stepping in engines:
        if stepping.shards.native.count_plain_backward(loss):
            stepping.shards.created_graph |= create_graph
            stepping.note_pass(plain=True)
        stepping.follow_changes()


@functools.cache
def follow_backward() -> None:
    # Tensor.backward looks this up in each call.
    wrap(torch.autograd, "backward", _backward)
