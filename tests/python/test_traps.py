"""What naive demand paging gets wrong: lost writes, raw access, swapped storages, and autocast's cache."""

import copy
import io
import pickle

import pytest
import shardrun
import torch
from python.architectures import build
from python.training import (
    TYPES,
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
from safetensors.torch import load, save
from shardrun.zero import GatheredParameters
from torch import nn


def resident_numel(model):
    # This goes round the guard on untyped_storage.
    return sum(torch._C.TensorBase.untyped_storage(p).nbytes() // p.itemsize for p in model.parameters())


def test_the_tests_budget_forces_eviction(world):
    model, seen = mlp(8), []
    for layer in model:
        layer.register_forward_hook(lambda *_: seen.append(resident_numel(model)))
    train(start(model, 3))
    assert max(seen) <= 800 < sum(parameter.numel() for parameter in model.parameters()) / 2


WRITES = {
    "zero_": lambda model: model[0].weight.zero_(),
    "part of a view": lambda model: model[2].weight.T[3].fill_(0.25),
    "through data": lambda model: model[2].weight.data.mul_(0.5),
    "out": lambda model: torch.full((16,), 0.5, dtype=model[4].bias.dtype, out=model[4].bias),
    "foreach": lambda model: torch._foreach_mul_(list(model.parameters()), 0.5),
    "init": lambda model: nn.init.eye_(model[6].weight),
    "set_": lambda model: model[0].weight.set_(torch.eye(16, dtype=model[0].weight.dtype)),
    "assigned data": lambda model: setattr(
        model[0].weight, "data", torch.eye(16, dtype=model[0].weight.dtype)
    ),
    "another type and back": lambda model: model[2].double().to(model[0].weight.dtype),
    "load_state_dict": lambda model: model.load_state_dict(mlp().state_dict()),
}


@every_stage
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_kept_and_the_weight_goes_on_training(world, stage, precision, write):
    # Weights that bf16 holds exactly, so that a write means the same in both types.
    model = mlp().bfloat16().float()
    reference = Unsharded(model, precision)
    engine = start(model, stage, precision)
    for target in (model, reference.masters):
        torch.manual_seed(1)
        with torch.no_grad():
            WRITES[write](target)
    reference.initial = copy.deepcopy(reference.masters.state_dict())
    reference.train().assert_matches(train(engine))


@every_stage
def test_a_write_leaves_the_other_elements_their_full_precision(world, stage):
    model = mlp()
    expected = copy.deepcopy(model.state_dict())
    engine = start(model, stage, "bf16")
    model[0].weight.data[3] = expected["0.weight"][3] = 0.25
    assert_same(engine.full_state_dict(), dict(expected))


@every_stage
def test_an_embedding_with_max_norm_changes_other_rows_on_each_rank(world, stage):
    model = nn.Sequential(nn.Embedding(40, 16, max_norm=1.0), mlp())
    check(model, lambda model, _at: square(model(torch.randint(40, (6,)))), stage)


@every_stage
def test_clamping_the_weights_after_each_step(world, stage):
    def loss(model, at):
        if at.sharded or at.rank == 0:
            for parameter in model.parameters():
                parameter.data.clamp_(-0.2, 0.2)
        return mlp_loss(model, at)

    check(mlp(), loss, stage)


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = {
    "torch.save of the state": lambda model: saved_and_loaded(model.state_dict()),
    "torch.save of the model": lambda model: saved_and_loaded(model).state_dict(),
    "torch.save of views": lambda model: saved_and_loaded(
        {n: p.data[:] for n, p in model.named_parameters()}
    ),
    "pickle": lambda model: pickle.loads(pickle.dumps(dict(model.named_parameters()))),
    "deepcopy": lambda model: copy.deepcopy(model).state_dict(),
    "deepcopy of views": lambda model: copy.deepcopy({n: p.detach() for n, p in model.named_parameters()}),
    "state_dict": lambda model: model.state_dict(),
    "safetensors": lambda model: load(save(model.state_dict())),
    "numpy": lambda model: {n: torch.from_numpy(p.detach().numpy()) for n, p in model.named_parameters()},
    "tolist": lambda model: {n: torch.tensor(p.tolist()) for n, p in model.named_parameters()},
}


@pytest.mark.parametrize("how", COPIES)
def test_one_rank_alone_takes_a_true_copy_that_lasts(world, how):
    model = mlp()
    engine = train(start(model, 3))
    expected = engine.full_state_dict()
    taken = COPIES[how](model) if engine.global_rank == 1 else expected
    train(engine)
    assert_same(dict(taken), expected)


def test_print_shows_the_values(world):
    model = mlp()
    expected = [repr(parameter) + f"{parameter.sum():.3f}" for parameter in model.parameters()]
    engine = start(model, 3)
    if engine.global_rank == 0:
        assert [repr(parameter) + f"{parameter.sum():.3f}" for parameter in model.parameters()] == expected


def test_save_pretrained_writes_the_whole_model(world, tmp_path):
    model, loss = build("gpt2")
    engine = train(start(model, 3), loss, [0])
    model.save_pretrained(tmp_path)
    shardrun.barrier()
    assert_same(dict(type(model).from_pretrained(tmp_path).state_dict()), engine.full_state_dict())


def test_shared_memory_is_refused_by_name(world):
    model = mlp()
    start(model, 3)
    with pytest.raises(shardrun.Error, match="parameter 2.weight is sharded.*GatheredParameters"):
        model[2].weight.share_memory_()


@pytest.mark.parametrize("world", [2])
def test_a_compiled_module_trains_at_stage_2(world):
    model = mlp()
    reference = Unsharded(model).train()
    model.compile(backend="aot_eager")
    reference.assert_matches(train(start(model, 2)))


@every_stage
@every_precision
def test_gathered_parameters_allow_raw_access_and_keep_one_ranks_changes(world, stage, precision):
    model = mlp().bfloat16().float()
    expected = dict(copy.deepcopy(model.state_dict()))
    engine = start(model, stage, precision)
    with GatheredParameters(model.parameters(), modifier_rank=1):
        assert_same(
            load(save(dict(model.named_parameters())))["6.weight"], expected["6.weight"].to(TYPES[precision])
        )
        model[2].bias.detach().view(torch.uint8).numpy()[:] = 0
        model[4].weight.data.fill_(engine.global_rank)
    expected["2.bias"].zero_()
    expected["4.weight"].fill_(1)
    assert_same(engine.full_state_dict(), expected)
    assert_same(model[4].weight.float().sum().item(), 256.0)


def test_an_exception_inside_a_gather_leaves_the_engine_usable(world):
    model = mlp()
    reference = Unsharded(model).train()
    engine = start(model, 3)
    with pytest.raises(KeyError), GatheredParameters(model[0].weight, modifier_rank=0):
        raise KeyError
    reference.assert_matches(train(engine))


@every_stage
def test_a_load_that_would_replace_parameters_is_refused(world, stage):
    model = mlp()
    start(model, stage)
    with pytest.raises(shardrun.Error, match="assign=True.*0.weight"):
        model.load_state_dict(mlp().state_dict(), assign=True)


@every_stage
def test_autocast_trains_as_it_does_unsharded(world, stage):
    def loss(model, at):
        with torch.autocast("cpu", torch.bfloat16):
            return mlp_loss(model, at)

    check(mlp(), loss, stage, steps=1)


def test_autocast_caches_no_copy_of_a_weight(world):
    model = mlp()
    engine = shardrun.initialize(model=model, config=config(3))[0]
    with torch.autocast("cpu", torch.bfloat16):
        before = engine(torch.ones(16))
        model[6].weight.data.zero_()
        model[6].bias.data.zero_()
        # A cached copy would still have the old values.
        assert before.any() and not engine(torch.ones(16)).any()


def test_parameters_lie_at_multiples_of_256_bytes_in_their_unit(world):
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 7), nn.Linear(7, 1))
    start(model, 3, "bf16", zero={"reduce_bucket_size": 10_000})
    model(torch.ones(3))
    addresses = [torch._C.TensorBase.data_ptr(parameter) for parameter in model.parameters()]
    assert len(set(addresses)) == 6 and len({address % 256 for address in addresses}) == 1
