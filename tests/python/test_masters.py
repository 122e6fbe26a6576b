"""In 16 bits, nothing that a program does to a weight rounds its fp32 master."""

import copy

import pytest
import shardrun
import torch
from python.training import assert_same, config, every_stage, mlp, start, train


def copy_in(model, tensors):
    for parameter, values in zip(model.parameters(), tensors, strict=True):
        parameter.data.copy_(values)


def copies(model):
    return [parameter.detach().clone() for parameter in model.parameters()]


def by_clones(model):
    kept = copies(model)
    copy_in(model, [0.9 * values for values in kept])
    copy_in(model, kept)


def by_fp32_copies_around_two_averages(model):
    kept = [values.float() for values in copies(model)]
    for factor in (0.5, 1.00001):
        copy_in(model, [factor * values for values in kept])
    copy_in(model, kept)


def by_state_dict(model):
    kept = copy.deepcopy(model.state_dict())
    model.load_state_dict(mlp().state_dict())
    model.load_state_dict(kept)


def by_foreach(model):
    kept = copies(model)
    with torch.no_grad():
        torch._foreach_add_(list(model.parameters()), 0.1)
        torch._foreach_copy_(list(model.parameters()), kept)


def by_assignment(model):
    kept = copies(model)
    with torch.no_grad():
        for parameter, values in zip(model.parameters(), kept, strict=True):
            parameter.add_(1)
            parameter.data = values


def in_gathers(model):
    kept = copies(model)
    for tensors in ([values + 1 for values in kept], kept):
        with shardrun.zero.GatheredParameters(model.parameters(), modifier_rank=1):
            copy_in(model, tensors)


def by_float(model):
    model.float()


ROUND_TRIPS = {
    f.__name__: f
    for f in (
        by_clones,
        by_fp32_copies_around_two_averages,
        by_state_dict,
        by_foreach,
        by_assignment,
        in_gathers,
        by_float,
    )
}


@every_stage
@pytest.mark.parametrize("trip", ROUND_TRIPS)
def test_a_copy_that_comes_back_leaves_the_masters(world, stage, trip):
    model = mlp()
    model[0].requires_grad_(False)
    engine = train(start(model, stage, "bf16" if stage else "fp16"))
    before = engine.full_state_dict()
    ROUND_TRIPS[trip](model)
    shardrun.barrier()
    assert_same(engine.full_state_dict(), before)


def edit(model, other):
    with torch.no_grad():
        model[0].weight.mul_(0.9999)
        model[0].bias.lerp_(other[0].bias, 1e-4)
        model[2].weight[3:, 1].add_(1e-5)
        model[2].bias.copy_(other[2].bias)
        model[4].weight.clamp_(-0.1, 0.1)
        with shardrun.zero.GatheredParameters(model[6].weight):
            model[6].weight.copy_(other[6].weight).div_(1.0001)


@every_stage
@pytest.mark.parametrize("frozen", [False, True])
def test_edits_compute_on_the_masters(world, stage, frozen):
    model, other = mlp(), mlp()
    plain = copy.deepcopy(model)
    model[:6].requires_grad_(not frozen)
    engine = start(model, stage, "bf16")
    for either in (model, plain):
        edit(either, other)
    assert_same(engine.full_state_dict(), plain.state_dict())
    assert_same(dict(model.state_dict()), dict(plain.bfloat16().state_dict()))


@every_stage
def test_a_frozen_weight_stays_as_it_was_loaded(world, stage, tmp_path):
    model = mlp()
    loaded = model[0].weight.detach().clone()
    model[0].requires_grad_(False)
    train(start(model, stage, "bf16")).save_checkpoint(tmp_path)
    # An engine without an optimizer freezes everything, and the next starts from its values.
    other = mlp()
    shardrun.initialize(model=other, config=config(3 - stage, "bf16"))[0].load_checkpoint(tmp_path)
    assert_same(start(other, stage, "bf16").full_state_dict()["0.weight"], loaded)
