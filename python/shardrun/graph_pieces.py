"""Compiles a graph with many stage 3 parameters as a chain of smaller ones.

A compiled graph needs all its weights at once, and gives all their gradients at once. Each piece is an
autograd node of its own, so the engine can evict weights and reduce gradients between them.
"""

import copy
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._dynamo import utils as dynamo_utils
from torch._dynamo.backends.distributed import propagate_dynamo_source, propagate_metadata
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensor
from torch.fx.passes.split_module import split_module

from . import shards
from ._native import is_paged

Compiler = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]

# A piece ends once it has this part of the model's weights. Smaller pieces would fuse less, take longer to
# compile, and cut up the blocks that a program compiles one by one.
_PIECES_IN_A_MODEL = 32

# Calls without a result that split_module can place in any piece. Any other may set a mode for later nodes.
_SAFE_EFFECTS = {
    operator.setitem,
    torch._C._log_api_usage_once,
    torch._C._set_grad_enabled,
    torch._check,
    torch.amp._enter_autocast,
    torch.amp._exit_autocast,
    torch.ops.aten._assert_scalar.default,
}


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def _may_set_a_mode(node: fx.Node) -> bool:
    if node.op != "call_function" or isinstance(node.target, torch._ops.HigherOrderOperator):
        return False
    return _example(node) is None and node.target not in _SAFE_EFFECTS and node.target is not operator.getitem


def _can_cut(live: set[fx.Node]) -> bool:
    """Whether the values of these nodes can pass from one piece to the next."""
    values = [_example(node) for node in live if node.op != "get_attr" and node.target not in _SAFE_EFFECTS]
    if not all(isinstance(value, torch.Tensor | torch.SymInt) for value in values):
        return False
    # A piece that writes to one input would not know that another shares its memory.
    written = [
        shards.place_of(value)[0]
        for value in values
        if isinstance(value, FakeTensor)
        and value.layout == torch.strided
        and (value.is_inference() or value._version > 0)
    ]
    return len(set(written)) == len(written)


def _model_numel(parameter: torch.Tensor) -> int:
    storage = shards.place_of(parameter)[0]
    models = (held.names for held in shards.live.values())
    owner = next((names for names in models if any(shards.place_of(p)[0] == storage for p in names)), ())
    return sum(member.numel() for member in owner)


def _assign_pieces(graph: fx.Graph, weights: dict[fx.Node, torch.Tensor]) -> dict[fx.Node, int]:
    """A piece begins at a node that brings a new weight."""
    enough = _model_numel(next(iter(weights.values()))) / _PIECES_IN_A_MODEL
    pieces: dict[fx.Node, int] = {}
    piece = 0
    used: set[fx.Node] = set()
    # The nodes so far that have users still to come.
    live: set[fx.Node] = set()
    for node in graph.nodes:
        own = weights.keys() & node.all_input_nodes
        full = sum(weights[weight].numel() for weight in used) > enough
        if full and own - used and node.op != "output" and _can_cut(live):
            piece += 1
            used = set()
        used |= own
        pieces[node] = piece
        live.add(node)
        live -= {done for done in (node, *node.all_input_nodes) if done.users.keys() <= pieces.keys()}
    return pieces


class _CompiledPiece(torch.nn.Module):
    def __init__(self, compiled: Callable[..., Any], single_result: bool) -> None:
        super().__init__()
        self.compiled, self.single_result = compiled, single_result

    def forward(self, *args: Any) -> Any:
        results = self.compiled(*args)
        return results[0] if self.single_result else results


class _PieceCompiler(fx.Interpreter):
    """Runs a split graph on fake tensors, and replaces each piece by its compiled form on the way."""

    def __init__(self, split: fx.GraphModule, compiler: Compiler) -> None:
        super().__init__(split)
        self._compiler = compiler

    def call_module(self, target: Any, args: Any, _kwargs: Any) -> Any:
        piece = self.fetch_attr(target)
        # A compiler wants a tuple of results.
        output = piece.graph.output_node()
        single_result = isinstance(output.args[0], fx.Node)
        if not isinstance(output.args[0], tuple):
            output.args = (output.args if single_result else (),)
        piece.recompile()

        # A backward graph is compiled later, from what its forward graph has left in the context.
        context = copy.copy(TracingContext.get())
        # The first call then gives fake results, with the strides that the real ones will have.
        context.fakify_first_call = True
        mode = context.fake_mode
        inputs = [
            dynamo_utils.to_fake_tensor(value, mode)
            if isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor)
            else value
            for value in args
        ]
        with tracing(context):
            compiled = _CompiledPiece(self._compiler(piece, inputs), single_result)
            context.fakify_first_call = False
            self.module.add_module(target, compiled)
            with mode:
                return compiled(*inputs)


def compile_in_pieces(compiler: Compiler, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Takes what Dynamo gives to a backend, with a stage 3 parameter among the inputs."""
    placeholders = module.graph.find_nodes(op="placeholder")
    weights = {
        node: value
        for node, value in zip(placeholders, inputs, strict=False)
        if isinstance(value, torch.Tensor) and is_paged(value)
    }
    if TracingContext.try_get() is None or any(map(_may_set_a_mode, module.graph.nodes)):
        return compiler(module, inputs)
    pieces = _assign_pieces(module.graph, weights)
    if max(pieces.values()) == 0:
        return compiler(module, inputs)

    split = split_module(module, module, pieces.__getitem__, keep_original_order=True)
    propagate_dynamo_source(module, split)
    propagate_metadata(module, split)
    with dynamo_utils._disable_saved_tensors_hooks_during_tracing():
        _PieceCompiler(split, compiler).run(*inputs)
    split.recompile()
    compiled: Callable[..., Any] = split
    return compiled
