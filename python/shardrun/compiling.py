"""Lets torch.compile work on an engine's parameters.

A backend that runs PyTorch's operators needs nothing, since those gather by themselves. Inductor's kernels
take pointers, so the parameters of its graphs are pinned for each run. The tensors that stand for weights in
a trace are marked, so that mixed types are converted there as they are without the compiler.
"""

import functools
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx, nn

from ._native import begin_kernel_turn, end_kernel_turn, is_managed, is_paged, trace_as
from .engine import Engine
from .module_methods import Method, wrap
from .pointer_scopes import Scope


def _unwrap(module: nn.Module | None) -> Any:
    while module is not None and "_orig_mod" in module._modules:
        module = module._modules["_orig_mod"]
    return module


@contextmanager
def without_wrappers(model: nn.Module) -> Iterator[nn.Module]:
    """Gives the model as it was before torch.compile wrapped it or its parts, with the names of that time."""
    children = [(module._modules, dict(module._modules)) for module in model.modules()]
    for current, original in children:
        current.update({name: _unwrap(child) for name, child in original.items()})
    try:
        yield _unwrap(model)
    finally:
        for current, original in children:
            current.update(original)


def _make_fake(
    original: Method, converter: Any, fake_mode: Any, t: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    fake = original(converter, fake_mode, t, *args, **kwargs)
    trace_as(t, fake)
    if is_managed(t):
        fake._has_sharded_gradient = True
    return fake


def _make_functional(original: Method, tensor: torch.Tensor) -> Any:
    functional = original(tensor)
    trace_as(tensor, functional)
    return functional


def _trace_gradient(variable: Any, original: Method, translator: Any) -> Any:
    """A trace would take a sharded gradient for None, so the graph ends where one is read."""
    fake = variable.as_proxy().node.meta.get("example_value")
    if getattr(fake, "_has_sharded_gradient", False):
        torch._dynamo.exc.unimplemented(
            gb_type="Gradient of a sharded parameter",
            context="",
            explanation="shardrun keeps p.grad in shards, which a compiled graph cannot read.",
            hints=["Read the gradient outside the compiled function, or leave out fullgraph=True."],
        )
    return original(variable, translator)


def _run_inductor_graph(original: Method, graph: Any, inputs: Sequence[Any]) -> Any:
    # The graph empties its list to free the inputs early, so nothing here may keep the others.
    parameters = {
        index: value
        for index, value in enumerate(inputs)
        if isinstance(value, torch.Tensor) and is_managed(value)
    }
    if not parameters:
        return original(graph, inputs)
    # Other threads wait as for one operator, so that none updates the weights meanwhile.
    begin_kernel_turn()
    try:
        with Scope(may_write=False) as scope:
            for index, parameter in parameters.items():
                scope.pin(parameter, may_write=index in graph.mutated_input_idxs)
            return original(graph, inputs)
    finally:
        end_kernel_turn()


def _compile_graph(
    original: Method, backend: Any, module: fx.GraphModule, inputs: list[Any], **options: Any
) -> Any:
    # The other backends either run operator by operator, or are the user's own and expect the whole graph.
    if backend.compiler_name not in ("inductor", "aot_eager", "aot_eager_decomp_partition"):
        return original(backend, module, inputs, **options)
    compiler = functools.partial(original, backend, **options)
    if not any(isinstance(value, torch.Tensor) and is_paged(value) for value in inputs):
        return compiler(module, inputs)
    try:
        from .graph_pieces import compile_in_pieces

        return compile_in_pieces(compiler, module, inputs)
    except torch._dynamo.exc.TorchDynamoException:
        # These steer Dynamo, for example to trace again.
        raise
    except Exception as error:
        whole = compiler(module, inputs)
        logging.getLogger("shardrun").warning(
            "shardrun: a compiled graph could not be cut into pieces (%r), so it needs memory for all its "
            "weights and gradients at once; compile the model's blocks one by one",
            error,
        )
        return whole


@functools.cache
def support_compiling() -> None:
    # These take seconds to import, which a program that makes no engine need not spend.
    from torch._dynamo import trace_rules
    from torch._dynamo.variables import TensorVariable
    from torch._inductor.output_code import CompiledFxGraph
    from torch._subclasses.fake_tensor import FakeTensorConverter
    from torch._subclasses.functional_tensor import FunctionalTensor

    wrap(FakeTensorConverter, "from_real_tensor", _make_fake)
    wrap(FunctionalTensor, "to_functional", _make_functional)
    # Dynamo asks a method of this name first, if there is one. A None leaves the attribute to Dynamo.
    inherited = getattr(TensorVariable, "method_attr_grad", lambda *_: None)
    TensorVariable.method_attr_grad = functools.partialmethod(_trace_gradient, inherited)
    wrap(CompiledFxGraph, "__call__", _run_inductor_graph)
    wrap(torch._TorchCompileInductorWrapper, "__call__", _compile_graph)
    wrap(torch._TorchCompileWrapper, "__call__", _compile_graph)
    # After a graph break Dynamo compiles every function that runs, unless it is told not to.
    for name in list(sys.modules):
        if name.startswith(f"{__package__}.") and name != Engine.__module__:
            trace_rules.add(name)
    for name in ("backward", "step", "zero_grad"):
        setattr(Engine, name, torch.compiler.disable(getattr(Engine, name)))
