"""Under zero.Init, a model gets the very values that rank 0 gives it in plain PyTorch."""

import contextlib
import copy
import io
import os
import threading
from unittest import mock

import pytest
import shardrun
import torch
import torch.distributed as dist
from python.training import Unsharded, assert_same, every_stage, mlp, mlp_loss, start, train
from shardrun import _native, zero
from shardrun._native import is_init_sharded
from torch import nn

two_ranks = pytest.mark.parametrize("world", [2])


def plain_weights(make):
    torch.manual_seed(0)
    return {name: tensor.float() for name, tensor in make().state_dict().items()}


def tie(model):
    model[2].weight = model[0].weight
    return model


def initialise(model):
    nn.init.orthogonal_(model[0].weight)
    model[0].weight.data[3, :5] = -0.0
    model[2].weight.data.t()[1].mul_(model[0].weight.norm())
    model.state_dict()["4.bias"].add_(1)
    with torch.no_grad():
        torch._foreach_mul_([model[4].weight, model[6].weight], 3)
        torch.add(model[0].bias, model[2].bias, out=model[6].bias)
    return model


def replace(model):
    model[0].weight.data = model[0].weight.data.t() * 2
    model[2].weight = nn.Parameter(torch.cat([model[2].weight, torch.randn(3, 16)]))
    model[4].bias.data = model[4].bias.data[:7]
    return model


def load(model, assign=False):
    model.load_state_dict(
        {name: torch.randn(tensor.shape) for name, tensor in model.state_dict().items()}, assign=assign
    )
    return model


def reload(model):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    saved = copy.deepcopy(model.state_dict())
    load(model).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    model[0].bias.data += saved["2.bias"]
    return model


def write_through_numpy(model):
    array = model[0].weight.detach().numpy()
    model[0].weight.data.normal_()
    array[2] += 1
    return model


def step(model):
    model(torch.randn(2, 16)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return model


def parametrize(model):
    nn.utils.parametrizations.orthogonal(model[0])
    return model


def write_on_a_thread(model):
    thread = threading.Thread(target=initialise, args=[model.double()])
    thread.start()
    thread.join()
    return model


def split(model):
    fused = torch.randn(32, 16)
    model[0].weight, model[2].weight = map(nn.Parameter, fused.chunk(2))
    model[4].weight.data = fused.t().contiguous()[:, :16]
    return model.double()


EDITS = {
    "nothing": lambda model: model,
    "tie": tie,
    "initialise": initialise,
    "replace": replace,
    "load": load,
    "assign": lambda model: load(model, assign=True),
    "reload": reload,
    "numpy": write_through_numpy,
    "copy": lambda model: initialise(copy.deepcopy(tie(model))),
    "convert": lambda model: initialise(model.double()).bfloat16(),
    "step": step,
    "split": split,
    "thread": write_on_a_thread,
    "parametrize": parametrize,
}


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_gives_rank_zeros_values_and_leaves_the_model_sharded(world, edit, inside):
    torch.manual_seed(dist.get_rank())
    with zero.Init():
        model = EDITS[edit](mlp()) if inside else mlp()
    model = model if inside else EDITS[edit](model)
    expected = plain_weights(lambda: EDITS[edit](mlp()))
    for name, parameter in model.named_parameters():
        assert type(parameter) is nn.Parameter and parameter.is_cpu and is_init_sharded(parameter), name
        assert_same(parameter.float(), expected[name])
    rounded = any(parameter.dtype == torch.float64 for parameter in model.parameters())
    with mock.patch("shardrun.initialization.note") as note:
        assert_same(start(model, 3).full_state_dict(), expected)
    assert ("float64 parameter are rounded" in str(note.call_args)) == rounded


@every_stage
def test_initialize_works_inside_the_block(world, stage):
    reference = Unsharded(mlp()).train()
    torch.manual_seed(0)
    with zero.Init():
        engine = start(mlp(), stage)
        teacher = mlp()
    reference.assert_matches(train(engine, mlp_loss))
    expected = copy.deepcopy(dict(teacher.state_dict()))
    assert_same(start(teacher, stage).full_state_dict(), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64, torch.float8_e4m3fn])
def test_every_bit_of_a_large_tensor_is_kept(world, dtype):
    def draw(seed):
        # Several chunks, of which the first is the same on all ranks and the last is not a whole one.
        bits = torch.randint(256, (8 * 700_001,), generator=torch.Generator().manual_seed(seed))
        bits[: 2**22] = 7
        return bits.byte()[: bits.numel() - dtype.itemsize]

    with zero.Init():
        model = nn.ParameterList([nn.Parameter(draw(dist.get_rank()).view(dtype), requires_grad=False)])
    assert is_init_sharded(model[0]) and model[0].view(torch.uint8).equal(draw(0))


@pytest.mark.parametrize("modifier", [0, 1])
def test_one_rank_loads_inside_a_gather(world, modifier):
    source = mlp()
    with zero.Init():
        model = mlp()
    for index in range(0, 8, 2):
        layer, saved = model[index], source[index]
        with zero.GatheredParameters([*layer.parameters(), layer.weight], modifier_rank=modifier):
            if dist.get_rank() != modifier:
                layer.weight.data.zero_()
            elif index == 0:
                layer.weight.data, layer.bias.data = saved.weight.data.clone(), saved.bias.data.clone()
            elif index == 2:
                layer.weight.detach().numpy()[:] = saved.weight.detach().numpy()
                layer.bias.data.copy_(saved.bias)
            else:
                layer.load_state_dict(saved.state_dict())
    assert_same(model(torch.ones(16)), source(torch.ones(16)))
    with contextlib.suppress(KeyError), zero.GatheredParameters(model[4].weight, modifier_rank=modifier):
        model[4].weight.data.zero_()
        raise KeyError
    assert_same(start(model, 3).full_state_dict(), dict(source.state_dict()))


@pytest.mark.parametrize("odd_rank", [0, 1])
def test_ranks_may_do_different_things(world, odd_rank):
    def make(odd):
        if odd:
            nn.Linear(16, 16)
        model = mlp()
        if odd:
            copy.deepcopy(model[2]).weight.data.zero_()
            model[6].weight.data.add_(model[0].weight.sum())
        model[0].weight.data.mul_(2)
        return model

    with zero.Init():
        model = make(dist.get_rank() == odd_rank)
        dist.barrier()
    assert_same(start(model, 3).full_state_dict(), plain_weights(lambda: make(odd_rank == 0)))


def test_a_rank_keeps_its_shard_of_a_model_that_only_another_still_has(world):
    with zero.Init():
        first = mlp()
        expected = first[0].weight.detach() * 2
        if dist.get_rank() != 1:
            del first
        start(mlp(), 3)
    if dist.get_rank() == 1:
        assert_same(first[0].weight.data.mul_(2).clone(), expected)
    shardrun.barrier()


@two_ranks
def test_nothing_is_left_once_an_engine_has_the_model(world):
    with zero.Init():
        model = mlp().to("meta").to_empty(device="cpu").append(nn.LazyLinear(2))
        model(torch.ones(16))
    assert all(map(is_init_sharded, model.parameters()))
    assert not any(map(is_init_sharded, mlp().parameters()))
    start(model, 3)
    assert not _native.init_is_active() and "data" not in vars(nn.Parameter)


@two_ranks
def test_another_thread_or_process_builds_ordinary_modules(world):
    made = []
    with zero.Init():
        thread = threading.Thread(target=lambda: made.append(mlp()))
        thread.start()
        thread.join()
        if (child := os.fork()) == 0:
            os._exit(is_init_sharded(nn.Linear(2, 2).weight))
    assert os.waitpid(child, 0)[1] == 0 and not is_init_sharded(made[0][0].weight)
