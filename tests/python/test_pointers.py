"""Kernels that take raw pointers. NumPy through ctypes stands in for Triton, which calls data_ptr() too."""

import copy
import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import shardrun
import torch
from python.training import (
    Unsharded,
    assert_same,
    check,
    every_stage,
    mlp,
    mlp_loss,
    sgd,
    square,
    start,
    train,
)
from safetensors.torch import _find_shared_tensors, load, save
from shardrun import addresses
from shardrun.zero import GatheredParameters
from torch import nn
from torch.utils.checkpoint import checkpoint

two_ranks = pytest.mark.parametrize("world", [2])


def resident_numel(model):
    return sum(torch._C.TensorBase.untyped_storage(p).nbytes() // p.itemsize for p in model.parameters())


def memory_at(address, like):
    """A tensor over foreign memory, of which the engine knows nothing."""
    assert isinstance(address, int)
    memory = (ctypes.c_char * like.nbytes).from_address(ctypes.c_void_p(address).value)
    return torch.from_numpy(numpy.frombuffer(memory, numpy.uint8)).view(like.dtype).view(like.shape)


def through_storage(tensor):
    storage = tensor.untyped_storage()
    assert storage.nbytes() >= tensor.nbytes
    return memory_at(storage.data_ptr() + tensor.storage_offset() * tensor.itemsize, tensor)


ACCESS = {
    "data_ptr": lambda tensor: memory_at(tensor.data_ptr(), tensor),
    "untyped_storage": through_storage,
    "dlpack": lambda tensor: torch.from_dlpack(tensor.detach()),
    "to_dlpack": lambda tensor: torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor.detach())),
    "numpy": lambda tensor: torch.from_numpy(tensor.detach().view(torch.uint8).numpy()).view(tensor.dtype),
}
# As a C++ extension does, this takes the pointer without Python's knowledge.
IN_FUNCTIONS = ACCESS | {"C++": lambda tensor: memory_at(torch._C.TensorBase.data_ptr(tensor), tensor)}


class Affine(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs, weight, bias, access):
        context.save_for_backward(inputs, weight.view(-1))
        context.access = access
        return nn.functional.linear(inputs, access(weight), access(bias))

    @staticmethod
    def backward(context, gradient):
        inputs, flat = context.saved_tensors
        return gradient @ context.access(flat).view(16, 16), gradient.T @ inputs, gradient.sum(0), None


# Libraries bind this as they are imported, before there is an engine.
affine = Affine.apply


class KernelLinear(nn.Linear):
    def __init__(self, access="data_ptr"):
        super().__init__(16, 16)
        self.access = access

    def forward(self, inputs):
        inputs = inputs.to(self.weight.dtype)
        return affine(inputs, self.weight, self.bias, IN_FUNCTIONS[self.access]).tanh()


def kernels(access="data_ptr"):
    return nn.Sequential(*(KernelLinear(access) for _ in range(6)))


@two_ranks
@pytest.mark.parametrize("access", IN_FUNCTIONS)
@pytest.mark.parametrize(("stage", "precision"), [(2, "bf16"), (3, "fp32"), (3, "bf16")])
def test_kernels_train_within_the_budget(world, access, stage, precision):
    model, seen = kernels(access), []
    engine = check(model, mlp_loss, stage, precision)
    for layer in model:
        layer.register_forward_hook(lambda *_: seen.append(resident_numel(model)))
        layer.weight.register_hook(lambda _: seen.append(resident_numel(model)))
    train(engine)
    assert stage < 3 or max(seen) <= 800


@pytest.mark.parametrize("reentrant", [False, True])
def test_kernels_are_recomputed_while_ranks_take_different_branches(world, reentrant):
    def loss(model, at):
        values = at.randn(4, 16).requires_grad_()
        for layer in list(getattr(model, "module", model))[at.rank :: at.step + 1]:
            values = checkpoint(layer, values, use_reentrant=reentrant)
        return square(values)

    model = kernels()
    model[4].weight = model[1].weight
    model[2].requires_grad_(False)
    check(model, loss, 3)


class LongLivedPointer(nn.Module):
    """Keeps a pointer to a frozen weight while its layers gather and evict theirs."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(20, 16), requires_grad=False)
        self.layers = nn.Sequential(KernelLinear(), mlp(3))

    def forward(self, inputs):
        shift = ACCESS["data_ptr"](self.shift[3])
        return self.layers(inputs) + shift


def test_a_pointer_lasts_for_its_modules_call_and_no_longer(world):
    model = nn.Sequential(*(LongLivedPointer() for _ in range(5)))
    engine = check(model, mlp_loss, 3)
    seen = []
    for block in model:
        block.register_forward_hook(lambda *_: seen.append(resident_numel(model)))
    train(engine)
    assert max(seen) <= 800 + 320


def test_a_pointer_in_a_gradients_hook_lasts_for_that_node(world):
    model, seen = mlp(8), []
    engine = start(model, 3)
    expected = engine.full_state_dict()

    def look(name, weight):
        assert_same(ACCESS["data_ptr"](weight), expected[name])
        seen.append(resident_numel(model))

    for name, weight in model.named_parameters():
        weight.register_hook(lambda _, name=name, weight=weight: look(name, weight))
    train(engine, steps=[0])
    assert len(seen) == 16 and max(seen) <= 800 + 272


@pytest.mark.parametrize("access", ACCESS)
def test_outside_a_module_one_rank_holds_all_pointers_until_the_engines_next_call(world, access):
    model = mlp(8)
    engine = train(start(model, 3))
    expected = engine.full_state_dict()
    if engine.global_rank == 1:
        assert_same({name: ACCESS[access](p) for name, p in model.named_parameters()}, expected)
    engine(torch.ones(16))
    assert resident_numel(model) <= 800


@two_ranks
def test_safetensors_saves_the_parameters_themselves(world):
    model = mlp(8)
    engine = train(start(model, 3))
    assert_same(load(save(dict(model.named_parameters()))), engine.full_state_dict())


@two_ranks
def test_a_storage_is_whole_while_the_program_holds_it(world):
    model = mlp(8)
    expected = [parameter.detach().numpy().tobytes() for parameter in model.parameters()]
    start(model, 3)
    storages = [parameter.untyped_storage() for parameter in model.parameters()]
    assert [bytes(storage) for storage in storages] == expected
    del storages
    assert [parameter.untyped_storage().nbytes() for parameter in model.parameters()] == [*map(len, expected)]
    assert resident_numel(model) <= 800


@two_ranks
def test_a_dlpack_array_outlives_the_update(world):
    model = mlp()
    engine = start(model, 3)
    array, expected = numpy.from_dlpack(model[2].weight.detach()), engine.full_state_dict()["2.weight"]
    train(engine)
    assert_same(torch.tensor(array), expected)


@two_ranks
@every_stage
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("access", ACCESS)
def test_a_write_through_a_pointer_is_kept(world, stage, precision, access):
    model = mlp().bfloat16().float()
    reference = Unsharded(model, precision)
    engine = start(model, stage, precision)
    for target in (model, reference.masters):
        ACCESS[access](target[2].weight)[3:5] = 0.25
    assert model[2].weight[3, 0] == 0.25
    reference.initial = copy.deepcopy(reference.masters.state_dict())
    reference.train().assert_matches(train(engine))


@two_ranks
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("write", ["neg_", "one element", "transpose", "swap rows"])
def test_one_ranks_write_to_a_large_weight_reaches_the_others(world, stage, write):
    def change(values):
        if write == "neg_":
            values.neg_()
        elif write == "one element":
            values[40, 7] = 1
        else:
            values.copy_(values.T.clone() if write == "transpose" else values.flip(0))

    model = nn.Linear(96, 96)
    expected = model.weight.detach().clone()
    engine = start(model, stage)
    change(expected)
    if engine.global_rank == 1:
        change(ACCESS["data_ptr"](model.weight))
    shardrun.barrier()
    assert_same(model.weight.detach().clone(), expected)


class Clamped(nn.Module):
    """Its write is followed by gathers that come back to the same weight on other ranks."""

    def __init__(self):
        super().__init__()
        self.first, self.rest = nn.Linear(16, 16), mlp()

    def forward(self, inputs):
        ACCESS["data_ptr"](self.first.weight).clamp_(-0.1, 0.1)
        return self.first(self.rest(self.first(inputs)))


@pytest.mark.parametrize("stage", [1, 3])
def test_a_write_in_the_forward_pass_is_kept(world, stage):
    check(Clamped(), mlp_loss, stage)


def test_a_write_survives_another_ranks_gather_of_that_weight(world):
    model = mlp()
    engine = start(model, 3)
    if engine.global_rank == 0:
        ACCESS["data_ptr"](model[0].weight).fill_(0.5)
    else:
        model(model(torch.ones(16)))
    torch.distributed.barrier()
    assert_same(engine.full_state_dict()["0.weight"], torch.full((16, 16), 0.5))


@two_ranks
@pytest.mark.parametrize("stage", [2, 3])
def test_reading_through_pointers_leaves_the_masters_alone(world, stage):
    model = mlp()
    expected = dict(copy.deepcopy(model.state_dict()))
    engine = start(model, stage, "bf16")
    for access in ACCESS.values():
        for parameter in model.parameters():
            access(parameter).sum()
    assert_same(engine.full_state_dict(), expected)


@two_ranks
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("access", ["data_ptr", "numpy"])
def test_writes_by_pointers_and_by_operators_combine_on_the_masters(world, stage, access):
    model = mlp()
    expected = model[2].weight.detach().clone()
    engine = start(model, stage, "bf16")
    for weight in (model[2].weight, expected):
        ACCESS[access](weight)[3] = 0.25
        weight.data.mul_(1.001)
    assert_same(engine.full_state_dict()["2.weight"], expected)


@two_ranks
def test_a_write_through_a_pointer_outlasts_the_unfreezing_of_its_weight(world):
    model = mlp()
    reference = Unsharded(model)
    optimizer = sgd(model)
    model[2].requires_grad_(False)
    engine = start(model, 3, optimizer=lambda _: optimizer)
    for target in (model, reference.masters):
        ACCESS["data_ptr"](target[2].weight)[3] = 0.25
        target[2].requires_grad_()
    reference.train().assert_matches(train(engine, lambda _, at: mlp_loss(model, at)))


@two_ranks
def test_pointers_do_not_keep_old_weights_past_a_load_or_a_gather(world, tmp_path):
    model = mlp()
    engine = start(model, 3)
    expected = engine.full_state_dict()
    engine.save_checkpoint(tmp_path)
    train(engine)
    model[0].weight.data_ptr()
    engine.load_checkpoint(tmp_path)
    assert_same(ACCESS["data_ptr"](model[0].weight), expected["0.weight"])
    with GatheredParameters(model[0].weight):
        ACCESS["data_ptr"](model[0].weight).zero_()
    assert not ACCESS["data_ptr"](model[0].weight).any()
    train(engine)
    assert resident_numel(model) == 0
    model[0].weight.data_ptr()
    engine.destroy()
    assert model(torch.ones(16)).isfinite().all()


@two_ranks
@pytest.mark.parametrize("allowance", [0, addresses.PINNED_BYTES_FOR_COMPARING])
def test_addresses_tell_ties_whether_or_not_the_model_may_be_pinned(world, allowance):
    model = mlp(12)
    model[22].weight = model[0].weight
    engine = start(model, 3)
    named = dict(model.named_parameters(remove_duplicate=False)) | {"row": model[2].weight[5]}
    before = model[4].weight.data_ptr()
    train(engine)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(addresses, "PINNED_BYTES_FOR_COMPARING", allowance)
        assert len({p.data_ptr() for p in named.values()}) == len(named) - 1
        assert len({p.untyped_storage().data_ptr() for p in named.values()}) == len(named) - 2
        ties = [names for names in _find_shared_tensors(named) if len(names) > 1]
        assert sorted(map(sorted, ties)) == [["0.weight", "22.weight"], ["2.weight", "row"]]
        assert allowance or resident_numel(model) <= 800 + 2 * 272
    assert named["row"].data_ptr() - model[2].weight.data_ptr() == 5 * 16 * 4
    assert model[4].weight.data_ptr() == before


@two_ranks
def test_another_thread_runs_kernels(world):
    model, inputs = kernels(), torch.randn(4, 16)
    expected = model(inputs)
    engine = start(model, 3)
    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(model, inputs).result(), expected)
    train(engine)
