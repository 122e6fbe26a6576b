"""Inductor, whose kernels take the parameters' pointers in C++."""

import pytest
import torch
from python.test_compiling import check_compiled, residual
from python.test_pointers import resident_numel, two_ranks
from python.training import assert_same, mlp, start
from shardrun.compiling import support_compiling

# Without vector instructions, its kernels include few headers and compile in seconds.
QUICK_INDUCTOR = {"compile_threads": 1, "cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}


@two_ranks
def test_inductor_keeps_to_the_budget(world):
    from torch._inductor.output_code import CompiledFxGraph

    # Otherwise the engine's own wrapper could be put on in the block below, and be removed at its end.
    support_compiling()
    model, seen, run = residual(5), [], CompiledFxGraph.__call__

    def observed(graph, inputs):
        kernels = graph.current_callable
        graph.current_callable = lambda inputs: (seen.append(resident_numel(model)), kernels(inputs))[1]
        try:
            return run(graph, inputs)
        finally:
            graph.current_callable = kernels

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CompiledFxGraph, "__call__", observed)
        check_compiled(model, "engine", 3, "bf16", backend="inductor", options=QUICK_INDUCTOR)
    assert 0 < max(seen) <= 800 + 304 < sum(parameter.numel() for parameter in model.parameters())


@two_ranks
@pytest.mark.parametrize("stage", [2, 3])
def test_inductors_write_to_a_weight_is_kept(world, stage):
    torch.compiler.reset()
    model = mlp().bfloat16().float()
    expected = model[2].weight.detach().clamp(-0.125, 0.125)
    engine = start(model, stage, "bf16")
    with torch.no_grad():
        clamp = torch.compile(lambda weight: weight.clamp_(-0.125, 0.125), options=QUICK_INDUCTOR)
        clamp(model[2].weight)
    assert_same(engine.full_state_dict()["2.weight"], expected)
