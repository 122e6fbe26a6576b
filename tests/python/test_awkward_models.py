"""Ranks that take different paths, and models that hooks around modules cannot follow."""

import pytest
import shardrun
import torch
import torch.distributed as dist
from python.training import (
    Pass,
    Unsharded,
    assert_same,
    check,
    config,
    every_precision,
    every_stage,
    mlp,
    mlp_loss,
    square,
    start,
    train,
)
from torch import nn
from torch.utils.checkpoint import checkpoint


class Routed(nn.Module):
    """Runs the blocks that it is told to."""

    def __init__(self, blocks=5):
        super().__init__()
        self.first, self.last = mlp(1), mlp(1)
        self.blocks = nn.ModuleList(mlp(2) for _ in range(blocks))

    def forward(self, inputs, route):
        hidden = self.first(inputs)
        for index in route:
            hidden = hidden + self.blocks[index](hidden)
        return self.last(hidden)


def routed(route):
    return lambda model, at: square(model(at.randn(4, 16), route(at)))


@every_stage
@every_precision
def test_a_different_expert_on_each_rank(world, stage, precision):
    check(
        Routed(),
        routed(lambda at: [(at.rank + at.step + 2 * at.index) % 5]),
        stage,
        precision,
        accumulation=2,
    )


@every_stage
@every_precision
def test_a_different_depth_on_each_rank(world, stage, precision):
    check(Routed(), routed(lambda at: range((2 * at.rank + at.step) % 6)), stage, precision)


@every_stage
def test_ranks_run_blocks_in_opposite_orders_and_twice(world, stage):
    routes = [[0, 1, 2, 3], [3, 2, 1, 0], [1, 1, 0, 1]]
    check(Routed(), routed(lambda at: routes[(at.rank + at.step) % 3]), stage, steps=4)


@every_stage
def test_a_parameter_that_nobody_uses_does_not_even_decay(world, stage):
    model = Routed()
    unused = model.blocks[4][0].weight.detach().clone()
    adamw = lambda model: torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-2, weight_decay=0.1)  # noqa: E731
    engine = check(model, routed(lambda at: [at.step]), stage, optimizer=adamw)
    assert_same(engine.full_state_dict()["blocks.4.0.weight"], unused)


@every_stage
def test_ranks_make_different_numbers_of_passes(world, stage):
    model, passes = mlp(), [3, 0, 1]
    reference = Unsharded(model).train(passes=passes)
    engine = start(model, stage)
    for step in range(3):
        for index in range(passes[engine.global_rank]):
            engine.backward(mlp_loss(engine, Pass(step, engine.global_rank, index)))
        engine.step()
    reference.assert_matches(engine)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(16, 16).requires_grad_(False)
        self.down, self.up = nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False)

    def forward(self, inputs):
        return (self.base(inputs) + self.up(self.down(nn.functional.dropout(inputs, 0.2)))).tanh()


@every_stage
@every_precision
@pytest.mark.parametrize("reentrant", [False, True])
def test_frozen_weights_with_adapters_and_recomputation(world, stage, precision, reentrant):
    class Model(nn.Sequential):
        def forward(self, hidden):
            hidden = hidden.requires_grad_()
            for layer in self:
                hidden = checkpoint(layer, hidden, use_reentrant=reentrant)
            return hidden

    check(Model(*(Adapted() for _ in range(4))), mlp_loss, stage, precision)


@every_stage
@every_precision
def test_a_parent_reads_a_childs_weight(world, stage, precision):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.layers, self.never_called = nn.Embedding(30, 16), mlp(), nn.Linear(16, 16)

        def forward(self, ids):
            hidden = self.layers(self.embedding(ids)) @ self.never_called.weight.T
            return nn.functional.linear(hidden, self.embedding.weight[:20])

    def loss(model, _at):
        penalty = sum(parameter.float().square().sum() for parameter in model.parameters())
        return square(model(torch.randint(30, (4,)))) + 1e-3 * penalty

    check(Model(), loss, stage, precision)


@every_stage
@every_precision
def test_two_forwards_before_one_backward(world, stage, precision):
    check(mlp(), lambda model, at: square(model(at.randn(4, 16)) * model(at.randn(4, 16))), stage, precision)


@every_stage
def test_two_backwards_through_one_graph(world, stage):
    model = mlp()
    reference = Unsharded(model).train(lambda model, at: 3 * mlp_loss(model, at))
    engine = start(model, stage)
    for step in range(3):
        loss = mlp_loss(engine, Pass(step, engine.global_rank))
        engine.backward(loss, retain_graph=True)
        engine.backward(2 * loss)
        engine.step()
    reference.assert_matches(engine)


@every_stage
def test_a_gradient_penalty(world, stage):
    def loss(model, at):
        inputs = at.randn(4, 16).requires_grad_()
        outputs = model(inputs)
        (slope,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
        return square(outputs) + slope.square().sum()

    check(mlp(), loss, stage)


@every_stage
def test_a_custom_autograd_function(world, stage):
    class Matmul(torch.autograd.Function):
        @staticmethod
        def forward(context, inputs, weight):
            context.save_for_backward(inputs)
            context.weight = weight.detach().T
            return inputs @ weight

        @staticmethod
        def backward(context, gradient):
            return gradient @ context.weight, context.saved_tensors[0].T @ gradient

    class Layer(nn.Linear):
        def forward(self, inputs):
            return Matmul.apply(inputs, self.weight) + self.bias

    check(nn.Sequential(*(Layer(16, 16) for _ in range(4))), mlp_loss, stage)


@every_stage
@every_precision
def test_zero_size_and_scalar_parameters(world, stage, precision):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.nothing = nn.Parameter(torch.ones(0, 16))
            self.scale = nn.Parameter(torch.tensor(1.5))
            self.layers = mlp()
            self.unused_nothing = nn.Parameter(torch.ones(0))
            self.shift = nn.Parameter(torch.ones(1))

        def forward(self, inputs):
            return self.layers(torch.cat([inputs, self.nothing])) * self.scale + self.shift

    check(Model(), mlp_loss, stage, precision)


@every_stage
def test_parameters_that_are_tied_transposed_or_cut_from_one_tensor(world, stage):
    model = mlp(5)
    model[8].weight = model[0].weight
    model[2].weight = nn.Parameter(model[2].weight.detach().T)
    model[4].weight, model[6].weight = map(nn.Parameter, torch.randn(2, 16, 16) / 4)
    check(model, mlp_loss, stage)


@every_stage
@pytest.mark.parametrize("collective", ["all_reduce", "async", "objects", "barrier"])
def test_the_users_own_collective_in_the_middle_of_a_forward(world, stage, collective):
    def count_ranks():
        count, objects = torch.ones(()), [None] * world
        if collective == "objects":
            dist.all_gather_object(objects, "rank")
            return objects.count("rank")
        if collective == "barrier":
            dist.barrier()
            return world
        if work := dist.all_reduce(count, async_op=collective == "async"):
            work.wait()
        return count

    def loss(model, at):
        hidden = model(at.randn(4, 16), range(2 * at.rank))
        return square(model(hidden * (count_ranks() if at.sharded else world), [at.rank]))

    check(Routed(), loss, stage)


@every_stage
def test_one_rank_evaluates_while_the_others_wait_or_go_on(world, stage):
    model = mlp()
    reference = Unsharded(model).train(steps=[0])
    engine = train(start(model, stage), steps=[0])
    for mode, wait in [(torch.no_grad, dist.barrier), (torch.inference_mode, lambda: None)]:
        if engine.global_rank == 1:
            with mode():
                torch.testing.assert_close(engine(torch.ones(16)), reference.masters(torch.ones(16)))
        wait()
    reference.train(steps=[1]).assert_matches(train(engine, steps=[1]))


@every_stage
def test_a_student_learns_from_a_sharded_teacher(world, stage):
    teacher = Routed().requires_grad_(False)
    whole = Unsharded(teacher).masters
    sharded = shardrun.initialize(model=teacher, config=config(3))[0]

    def loss(model, at):
        inputs = at.randn(4, 16)
        hidden = model(inputs, [at.rank])
        return square(hidden - (sharded if at.sharded else whole)(hidden, range(at.rank + at.step)))

    check(Routed(), loss, stage)


@every_stage
def test_a_generator_learns_through_a_critic_that_has_an_engine_of_its_own(world, stage):
    generator, critic = mlp(), mlp()
    whole_generator, whole_critic = Unsharded(generator), Unsharded(critic)
    engines = start(generator, stage), start(critic, stage)
    for step in range(2):
        whole_generator.train(lambda model, at: square(whole_critic.masters(model(at.randn(4, 16)))), [step])
        whole_critic.masters.zero_grad()
        whole_critic.train(steps=[step])
        train(engines[0], lambda model, at: square(critic(model(at.randn(4, 16)))), [step])
        critic.zero_grad()
        train(engines[1], steps=[step])
    whole_generator.assert_matches(engines[0])
    whole_critic.assert_matches(engines[1])


def packed(rnn, inputs):
    sequences = nn.utils.rnn.pack_padded_sequence(inputs.view(2, 2, 16), [2, 1])
    return nn.utils.rnn.pad_packed_sequence(rnn(sequences)[0])[0]


def after_an_inner_step(layers, inputs):
    weights = dict(layers.named_parameters())
    slopes = torch.autograd.grad(square(layers(inputs)), list(weights.values()), create_graph=True)
    moved = {name: weights[name] - slope for name, slope in zip(weights, slopes, strict=True)}
    return torch.func.functional_call(layers, moved, inputs)


def saving_on_the_host(layers, inputs):
    with torch.autograd.graph.save_on_cpu():
        return layers(inputs)


FEATURES = {
    "attention": (lambda: nn.MultiheadAttention(16, 2), lambda layer, x: layer(x, x, x)[0]),
    "functional_call": (mlp, after_an_inner_step),
    "packed sequences": (lambda: nn.LSTM(16, 20), packed),
    "saved-tensor hooks": (mlp, saving_on_the_host),
    "vmap": (mlp, lambda layers, x: torch.vmap(layers)(x)),
    "weight_norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)), nn.Module.__call__),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_pytorchs_own_ways_to_use_a_weight(world, feature):
    make, call = FEATURES[feature]

    class Model(nn.Sequential):
        def forward(self, inputs):
            return call(self[1], self[0](inputs))

    check(Model(mlp(), make()), mlp_loss, 3)
