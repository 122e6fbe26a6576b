"""torch.compile on an engine's parameters, against plain PyTorch that compiles nothing."""

import pytest
import shardrun
import torch
from python.architectures import build
from python.test_pointers import IN_FUNCTIONS, KernelLinear, memory_at, two_ranks
from python.training import Unsharded, assert_same, config, mlp, mlp_loss, square, start, train
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.checkpoint import checkpoint


def blocks(count=3):
    torch.compiler.reset()
    return nn.Sequential(*(mlp(2) for _ in range(count)))


def plain_names(weights):
    return {name.replace("_orig_mod.", ""): value for name, value in weights.items()}


def by_block(model, **options):
    for block in model:
        block.compile(**options)
    return model


def wrapped_blocks(model, **options):
    return nn.Sequential(*(torch.compile(block, **options) for block in model))


def compile_engine(engine, **options):
    engine.compile(**options)
    return engine


def unchanged(target, **_options):
    return target


# What is done to the model before initialize, and to the engine after it.
WAYS = {
    "block.compile": (by_block, unchanged),
    "blocks afterwards": (unchanged, lambda engine, **options: by_block(engine.module, **options)),
    "wrapped blocks": (wrapped_blocks, unchanged),
    "model before": (torch.compile, unchanged),
    "model afterwards": (unchanged, lambda engine, **options: torch.compile(engine.module, **options)),
    "engine": (unchanged, torch.compile),
    "engine.compile": (unchanged, compile_engine),
}


def check_compiled(model, way, stage=3, precision="fp32", loss=mlp_loss, **options):
    """Returns the engine and what to call. After the first step, nothing may be compiled."""
    reference = Unsharded(model, precision).train(loss)
    before, after = WAYS[way]
    options = {"backend": "aot_eager", "fullgraph": True} | options
    engine = start(before(model, **options), stage, precision)
    compiled = after(engine, **options)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    train(engine, lambda _, at: loss(compiled, at), [0])
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    with torch.compiler.set_stance("fail_on_recompile"):
        train(engine, lambda _, at: loss(compiled, at), [1, 2])
    reference.assert_matches(plain_names(engine.full_state_dict()))
    return engine, compiled


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, inputs):
        return inputs + self.linear(self.norm(inputs)).tanh_()


def residual(count=3):
    torch.compiler.reset()
    return nn.Sequential(*(Block() for _ in range(count)))


@two_ranks
@pytest.mark.parametrize(
    ("way", "stage", "backend"),
    [*((way, 3, "aot_eager") for way in WAYS), ("engine", 3, "eager"), ("engine", 2, "aot_eager")],
)
def test_every_way_to_compile_trains_and_evaluates(world, way, stage, backend):
    model = residual()
    engine, compiled = check_compiled(model, way, stage, backend=backend)
    plain, inputs = nn.Sequential(Block(), Block(), Block()), torch.randn(4, 16)
    plain.load_state_dict(plain_names(engine.full_state_dict()))
    with torch.no_grad():
        torch.testing.assert_close(compiled(inputs), plain(inputs))


class Recomputed(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, inputs):
        for block in self.body:
            inputs = checkpoint(block, inputs, use_reentrant=False)
        return inputs


@two_ranks
@pytest.mark.parametrize(
    ("precision", "recompute"),
    [("bf16", "never"), ("fp32", "inside the graph"), ("bf16", "around the graphs")],
)
def test_tied_frozen_and_recomputed_weights(world, precision, recompute):
    model = blocks()
    model[2][2].weight = model[0][0].weight
    model[1].requires_grad_(False)
    if recompute == "around the graphs":
        reference = Unsharded(Recomputed(model), precision).train()
        engine = start(Recomputed(wrapped_blocks(model, backend="aot_eager", fullgraph=True)), 3, precision)
        reference.assert_matches(plain_names(train(engine).full_state_dict()))
    else:
        check_compiled(model if recompute == "never" else Recomputed(model), "engine", 3, precision)


def test_ranks_take_different_branches_with_different_shapes(world):
    def loss(model, at):
        values = at.randn(3 + at.rank + at.step, 16)
        for block in list(model)[at.rank :: at.step + 1]:
            values = block(values)
        return square(values)

    model = residual()
    reference = Unsharded(model).train(loss)
    engine = start(by_block(model, backend="aot_eager", fullgraph=True), 3)
    reference.assert_matches(train(engine, lambda _, at: loss(model, at)))


@two_ranks
def test_a_function_takes_and_closes_over_parameters(world):
    def head(model):
        def apply(values, weight):
            return square(nn.functional.linear(values, weight[:8].tanh(), model[1][0].bias[:8]))

        return apply

    def loss(model, at):
        return (compiled if at.sharded else head(model))(model(at.randn(4, 16)), model[0][0].weight)

    model = blocks(2)
    compiled = torch.compile(head(model), backend="aot_eager", fullgraph=True)
    reference = Unsharded(model).train(loss)
    reference.assert_matches(train(start(model, 3), lambda _, at: loss(model, at)))


@two_ranks
@pytest.mark.parametrize("stage", [2, 3])
def test_graph_breaks_at_kernels_with_raw_pointers(world, stage):
    class Shift(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = nn.Parameter(torch.randn(16), requires_grad=False)

        def forward(self, inputs):
            return inputs + read(self.shift.data_ptr(), self.shift)

    read = torch.compiler.disable(memory_at)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(IN_FUNCTIONS, "data_ptr", lambda tensor: read(tensor.data_ptr(), tensor))
        model = residual(1).extend([KernelLinear(), Shift(), Block()])
        check_compiled(model, "engine", stage, fullgraph=False)


@torch.library.custom_op("tests::scale", mutates_args=())
def scale(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return inputs * memory_at(weight.data_ptr(), weight)


scale.register_fake(lambda inputs, _weight: torch.empty_like(inputs))
scale.register_autograd(
    lambda context, gradient: (
        scale(gradient, context.saved_tensors[1]),
        (gradient * context.saved_tensors[0]).sum(0),
    ),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@two_ranks
def test_a_registered_operator_takes_pointers_inside_a_graph(world):
    class Scaled(Block):
        def forward(self, inputs):
            return scale(self.linear(self.norm(inputs)), self.norm.weight)

    check_compiled(residual(1).extend([Scaled(), Block()]), "engine")


@two_ranks
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_mixed_types_are_converted_as_without_the_compiler(world, backend):
    def products(wide, narrow):
        results = (
            wide @ model[0].weight.T,
            wide @ model[2].weight,
            narrow @ wide,
            wide @ model[2].weight.tanh(),
        )
        return [result + torch.zeros(16, dtype=result.dtype) for result in results]

    torch.compiler.reset()
    model, wide = mlp(2), torch.randn(16, 16)
    model[2].requires_grad_(False)
    start(model, 3, "bf16")
    for narrow in (model(wide), wide.bfloat16().requires_grad_()):
        assert_same(
            torch.compile(products, backend=backend, fullgraph=True)(wide, narrow), products(wide, narrow)
        )


@two_ranks
def test_a_whole_step_is_compiled(world):
    @torch.compile(backend="aot_eager")
    def step(inputs):
        engine.backward(square(engine(inputs)))
        engine.step()

    model = blocks(1)
    reference = Unsharded(model).train(lambda model, at: square(model(torch.ones(4, 16) * at.rank)))
    engine = start(model, 3)
    for _ in range(3):
        step(torch.ones(4, 16) * engine.global_rank)
    reference.assert_matches(engine)


@two_ranks
@pytest.mark.parametrize("stage", [2, 3])
def test_a_plain_loop_that_edits_gradients_is_compiled(world, stage):
    def step(model, optimizer, inputs):
        square(model(inputs)).backward()
        if model[0].linear.bias.grad is not None:
            model[0].linear.bias.grad.mul_(3)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()

    model, inputs = residual(1), torch.randn(4, 16)
    reference = Unsharded(model)
    engine = start(model, stage)
    compiled = torch.compile(step, backend="aot_eager")
    for _ in range(3):
        step(reference.masters, reference.optimizer, inputs)
        compiled(model, engine.optimizer, inputs)
    reference.assert_matches(engine)


@two_ranks
def test_a_compiled_function_reads_the_real_gradient(world):
    def shifted(inputs):
        bias = model[0].bias
        return inputs + bias + (-100 if bias.grad is None else bias.grad * 2)

    torch.compiler.reset()
    model, inputs = mlp(1), torch.ones(16)
    engine, compiled = start(model, 3), torch.compile(shifted, backend="aot_eager")
    for _ in range(3):
        assert_same(compiled(inputs), shifted(inputs))
        engine.backward(square(engine(inputs)))


@two_ranks
def test_the_methods_that_the_engine_wraps_break_no_graph(world):
    def function(inputs):
        return inputs + inputs.new_tensor(2) * model[0].bias.new_tensor(3) + inputs.untyped_storage().size()

    model, inputs = mlp(1), torch.randn(4, 16)
    start(model, 3)
    assert_same(torch.compile(function, backend="eager", fullgraph=True)(inputs), function(inputs))


class Regions(nn.Module):
    """Modes, lists, writes and dynamic sizes reach across the places where the graph is cut."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(6))
        self.register_buffer("scale", torch.ones(16), persistent=False)

    def forward(self, inputs):
        rows = inputs.shape[0]
        with torch.no_grad():
            target = self.layers[1](self.layers[0](inputs))
        halves = self.layers[2](inputs).chunk(2, 1)
        values = self.layers[3](inputs)
        view = values[:, :8]
        with torch.autocast("cpu", torch.bfloat16):
            extra = self.layers[5](self.layers[4](inputs))
        assert extra.dtype == torch.bfloat16
        values.add_(extra)
        return (view * halves[1] + halves[0]).repeat(1, 2).view(rows, 16) * self.scale - target


@two_ranks
def test_a_graph_is_cut_through_modes_and_aliases(world):
    torch.compiler.reset()
    check_compiled(Regions(), "engine", dynamic=True)


@two_ranks
def test_a_transformer_with_activation_checkpointing_is_compiled_whole(world):
    torch.compiler.reset()
    model, loss = build("llama", num_hidden_layers=1, use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    check_compiled(model, "model before", loss=loss, fullgraph=False)


@two_ranks
@pytest.mark.parametrize("stage", [2, 3])
def test_a_higher_order_operator_uses_parameters(world, stage):
    class Choice(Block):
        def forward(self, inputs):
            condition = inputs.sum() > 0
            if torch.compiler.is_compiling():
                return torch.cond(condition, lambda x: self.linear(x), lambda x: self.linear(-x), (inputs,))
            return self.linear(inputs if condition else -inputs)

    check_compiled(residual(1).append(Choice()), "engine", stage)


@two_ranks
@pytest.mark.parametrize("way", ["wrapped blocks", "model before"])
def test_checkpoints_pass_between_compiled_and_plain_models(world, way, tmp_path):
    def build_model():
        return blocks(2).append(nn.BatchNorm1d(16).eval())

    compiled = train(start(WAYS[way][0](build_model(), backend="eager"), 3))
    expected = compiled.full_state_dict()
    assert expected.keys() == compiled.module.state_dict().keys()
    saved = compiled.save_checkpoint(tmp_path / "compiled")
    assert "_orig_mod" not in (saved / "manifest.json").read_text()
    compiled.save_16bit_model(tmp_path, "model.safetensors")
    assert_same(load_file(tmp_path / "model.safetensors"), plain_names(expected))

    plain = start(build_model(), 2)
    plain.load_checkpoint(tmp_path / "compiled")
    assert_same(plain.full_state_dict(), plain_names(expected))
    train(plain).save_checkpoint(tmp_path / "plain")
    compiled.load_checkpoint(tmp_path / "plain")
    assert_same(plain_names(compiled.full_state_dict()), plain.full_state_dict())


@two_ranks
def test_a_compiled_model_takes_pretrained_weights(world, tmp_path):
    expected = dict(blocks(2).state_dict())
    if torch.distributed.get_rank() == 0:
        save_file(expected, tmp_path / "model.safetensors")
    shardrun.barrier()
    with shardrun.zero.Init():
        model = torch.compile(wrapped_blocks(blocks(2), backend="eager"), backend="eager")
    engine = shardrun.initialize(model=model, config=config(3), pretrained=tmp_path)[0]
    assert "_orig_mod.0._orig_mod.0.weight" in engine.full_state_dict()
    assert_same(plain_names(engine.full_state_dict()), expected)
