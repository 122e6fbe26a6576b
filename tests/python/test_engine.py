"""DeepSpeed's calling convention: optimizers, schedules, accumulation, and what is refused."""

import argparse
import copy
import gc
import json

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
    sgd,
    square,
    start,
    train,
)
from shardrun import utils
from torch import nn, optim
from torch.optim import lr_scheduler

pytestmark = pytest.mark.parametrize("world", [3])


def groups(model):
    weights = [p for p in model.parameters() if p.dim() > 1]
    biases = [p for p in model.parameters() if p.dim() == 1]
    return [{"params": weights, "weight_decay": 0.1}, {"params": biases, "lr": 0.03, "weight_decay": 0}]


OPTIMIZERS = {
    "adam": lambda model: optim.Adam(groups(model), 0.01, (0.8, 0.9), 1e-3),
    "adamw": lambda model: optim.AdamW(groups(model), torch.tensor(0.01), eps=1e-3),
    "adagrad": lambda model: optim.Adagrad(groups(model), 0.01, eps=1e-3),
    "sgd": lambda model: optim.SGD(groups(model), 0.1),
    "nesterov": lambda model: optim.SGD(groups(model), 0.1, momentum=0.8, nesterov=True),
    "dampened": lambda model: optim.SGD(groups(model), 0.1, momentum=0.8, dampening=0.3),
    "part of the model": lambda model: optim.SGD(model[2:].parameters(), 0.1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizers_groups_and_settings_are_adopted(world, name):
    check(mlp(), mlp_loss, 3, optimizer=OPTIMIZERS[name])


@every_stage
@every_precision
def test_accumulation_and_clipping(world, stage, precision):
    model = mlp()
    reference = Unsharded(model, precision, clip=0.05, accumulation=3).train()
    engine = train(start(model, stage, precision, gradient_accumulation_steps=3, gradient_clipping=0.05))
    reference.assert_matches(engine)
    assert reference.norm > 0.05 and engine.get_global_grad_norm() == pytest.approx(reference.norm, rel=1e-2)
    assert (engine.global_steps, engine.micro_steps, engine.train_batch_size()) == (3, 9, 12 * world)
    assert (engine.fp16_enabled(), engine.bfloat16_enabled()) == (precision == "fp16", precision == "bf16")


@every_stage
def test_the_batch_size_can_grow_and_no_sync_loses_no_gradient(world, stage):
    model = mlp()
    reference = Unsharded(model).train(steps=[0])
    engine = train(start(model, stage), steps=[0])
    with pytest.raises(shardrun.InputError, match=f"is {4 * world + 1}, which is no multiple"):
        engine.set_train_batch_size(4 * world + 1)
    engine.set_train_batch_size(12 * world)
    reference.accumulation = 3
    with engine.no_sync():
        train(engine, steps=[1, 2])
    reference.train(steps=[1, 2]).assert_matches(engine)


@pytest.mark.parametrize("as_function", [False, True])
def test_a_torch_scheduler_moves_rates_and_betas(world, as_function):
    def cycle(optimizer):
        return lr_scheduler.OneCycleLR(optimizer, [0.05, 0.02], total_steps=8)

    model = mlp()
    reference = Unsharded(model, optimizer=OPTIMIZERS["adam"], scheduler=cycle, accumulation=2).train(
        steps=range(5)
    )
    optimizer = OPTIMIZERS["adam"](model)
    engine, returned, _, scheduler = shardrun.initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=cycle if as_function else cycle(optimizer),
        config=config(3, gradient_accumulation_steps=2),
    )
    reference.assert_matches(train(engine, steps=range(5)))
    assert returned is optimizer
    assert engine.get_lr() == scheduler.get_last_lr() == reference.scheduler.get_last_lr()


def test_the_configurations_optimizer_and_schedule_apply_to_model_parameters(world, tmp_path):
    model, path = mlp(), tmp_path / f"{dist.get_rank()}.json"
    blocks = {
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-3}},
        "scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 2, "total_num_steps": 4}},
    }
    path.write_text(json.dumps(config(2, **blocks)))
    factors = [0, 0, 1, 0.50005, 0.0001]
    reference = Unsharded(
        model,
        optimizer=lambda model: optim.AdamW(groups(model), 0.01, eps=1e-3),
        scheduler=lambda optimizer: lr_scheduler.LambdaLR(optimizer, factors.__getitem__),
    )
    args = shardrun.add_config_arguments(argparse.ArgumentParser()).parse_args(
        ["--deepspeed_config", str(path)]
    )
    engine, optimizer, _, scheduler = shardrun.initialize(args, model, model_parameters=groups(model))
    for step in range(4):
        assert scheduler.get_last_lr() == pytest.approx([0.01 * factors[step], 0.03 * factors[step]])
        assert optimizer.param_groups[0]["lr"] == engine.get_lr()[0]
        train(engine, steps=[step])
    reference.train(steps=range(4)).assert_matches(engine)


@every_stage
@pytest.mark.parametrize("clearer", ["optimizer", "module"])
def test_a_loop_that_calls_the_optimizer_itself(world, stage, clearer):
    model = mlp()
    reference = Unsharded(model).train()
    engine = start(model, stage)
    for step in range(3):
        engine.backward(100 * mlp_loss(model, Pass(9, 9)))
        getattr(engine, clearer).zero_grad()
        engine.backward(mlp_loss(model, Pass(step, engine.global_rank)))
        engine.optimizer.step()
    reference.assert_matches(engine)


@every_stage
def test_a_plain_backward_counts_unless_it_would_be_of_the_wrong_size(world, stage):
    model = mlp()
    reference = Unsharded(model).train()
    engine = start(model, stage)
    for step in range(3):
        mlp_loss(model, Pass(step, engine.global_rank)).backward()
        engine.optimizer.step()
        engine.optimizer.zero_grad()
    reference.assert_matches(engine)
    engine = start(mlp(), stage, gradient_accumulation_steps=2)
    mlp_loss(engine, Pass(0, 0)).backward()
    with pytest.raises(shardrun.InputError, match="plain backward.*accumulation steps"):
        engine.step()


@every_stage
def test_the_loop_sets_the_boundary_and_zero_grad_spares_counted_passes(world, stage):
    model = mlp()
    reference = Unsharded(model, accumulation=4).train(passes=[2] * world)
    engine = start(model, stage, gradient_accumulation_steps=4)
    for step in range(3):
        for index in range(2):
            engine.zero_grad()
            engine.set_gradient_accumulation_boundary(index == 1)
            engine.backward(mlp_loss(engine, Pass(step, engine.global_rank, index)))
            assert engine.is_gradient_accumulation_boundary() == (index == 1)
            engine.step()
            assert engine.was_step_applied() == (index == 1)
    reference.assert_matches(engine)


@every_stage
def test_an_overflow_on_one_rank_skips_the_step_and_holds_the_scheduler(world, stage):
    model = mlp()
    optimizer = sgd(model)
    engine = shardrun.initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=lr_scheduler.ExponentialLR(optimizer, 0.5),
        config=config(stage, fp16={"enabled": True, "initial_scale_power": 8, "hysteresis": 1}),
    )[0]
    before = engine.full_state_dict()
    train(engine, lambda model, at: mlp_loss(model, at) * (torch.inf if at.rank == 1 else 1), [0])
    assert_same(engine.full_state_dict(), before)
    assert (engine.skipped_steps, engine.loss_scale, engine.get_lr()) == (1, 128, [0.05])


@every_stage
def test_full_gradients_and_optimizer_state_can_be_read_and_set(world, stage):
    model = mlp()
    reference = Unsharded(model).train(steps=[0])
    engine = train(start(model, stage), steps=[0])
    reference.backward(mlp_loss, 1)
    engine.backward(mlp_loss(engine, Pass(1, engine.global_rank)))
    for ours, theirs in zip(model.parameters(), reference.masters.parameters(), strict=True):
        torch.testing.assert_close(utils.safe_get_full_grad(ours), theirs.grad, rtol=1e-4, atol=1e-7)
        torch.testing.assert_close(utils.safe_get_full_fp32_param(ours), theirs)
        momentum = reference.optimizer.state[theirs]["momentum_buffer"]
        torch.testing.assert_close(utils.safe_get_full_optimizer_state(ours, "momentum_buffer"), momentum)
        utils.safe_set_full_optimizer_state(ours, momentum.mul_(2), "momentum_buffer")
    engine.step()
    reference.optimizer.step()
    reference.assert_matches(engine)


@every_stage
@every_precision
def test_training_goes_on_from_a_weight_that_was_set(world, stage, precision):
    model = mlp()
    reference = Unsharded(model, precision).train(steps=[0])
    engine = train(start(model, stage, precision), steps=[0])
    value = torch.eye(16)
    utils.safe_set_full_fp32_param(model[2].weight, value)
    reference.masters[2].weight.data.copy_(value)
    reference.initial["2.weight"] = value
    reference.train(steps=[1, 2]).assert_matches(train(engine, steps=[1, 2]))


@every_stage
def test_all_ranks_start_from_rank_0s_weights(world, stage):
    expected = dict(mlp().state_dict())
    torch.manual_seed(dist.get_rank())
    assert_same(start(mlp(), stage, "bf16").full_state_dict(), expected)


def test_buffers_keep_their_values(world):
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16))
    model.register_buffer("positions", torch.tensor([257.0]))
    model.register_buffer("inv_freq", torch.tensor([0.1]), persistent=False)
    train(start(model, 3, "bf16"))
    assert (model.positions.item(), model.inv_freq.dtype) == (257, torch.float32)
    assert model[1].running_mean.any() and model[1].num_batches_tracked == 3


def test_the_loader_deals_out_each_row_once_and_shuffles_anew(world):
    loader = shardrun.initialize(model=mlp(), config=config(0), training_data=list(range(24)))[2]
    epochs = [[batch.tolist() for batch in loader] for _ in range(2)]
    everyone = [None] * world
    dist.all_gather_object(everyone, sum(epochs[0], []))
    assert sorted(sum(everyone, [])) == list(range(24))
    assert len(epochs[0][0]) == 4 and epochs[0] != epochs[1]


def test_the_model_outlives_its_engine_and_takes_another(world):
    model = mlp()
    reference = Unsharded(model, optimizer=OPTIMIZERS["sgd"]).train(steps=range(4))
    train(start(model, 3, optimizer=OPTIMIZERS["sgd"]), steps=[0, 1])
    gc.collect()
    square(model(torch.ones(16)))
    engine = train(start(model, 3, optimizer=OPTIMIZERS["sgd"]), steps=[2, 3])
    engine.destroy()
    reference.assert_matches({name: copy.copy(p.detach()) for name, p in model.named_parameters()})


def test_the_optimizer_keeps_its_engine_alive_and_serves_no_other(world):
    model = mlp()
    reference = Unsharded(model).train(steps=[0])
    optimizer = start(model, 3).optimizer
    gc.collect()
    mlp_loss(model, Pass(0, dist.get_rank())).backward()
    optimizer.step()
    reference.assert_matches(model.state_dict())
    with pytest.raises(shardrun.InputError, match="belongs to an earlier engine"):
        start(model, 3, optimizer=lambda _model: optimizer)


def test_an_optimizer_of_another_model_is_refused(world):
    model = mlp()
    with pytest.raises(shardrun.InputError, match="no parameter of the model"):
        start(model, 3, optimizer=lambda _model: sgd(mlp()))
    assert model[0].weight.untyped_storage().nbytes() > 0


def test_other_mistakes_are_named(world):
    with pytest.raises(shardrun.InputError, match="needs one configuration"):
        shardrun.initialize(model=mlp())
    with pytest.raises(shardrun.InputError, match="zero_optimisation"):
        shardrun.initialize(model=mlp(), config={"zero_optimisation": {}})
    with pytest.raises(shardrun.InputError, match="no optimizer"):
        shardrun.initialize(model=mlp(), config=config(1))[0].step()
    with pytest.raises(shardrun.InputError, match="on the meta device"), torch.device("meta"):
        start(mlp(), 3)


def test_an_exception_in_the_backward_pass_keeps_its_type(world):
    def fail(_gradient):
        raise KeyError("the user's")

    engine = start(mlp(), 3)
    loss = mlp_loss(engine, Pass(0, 0))
    loss.register_hook(fail)
    with pytest.raises(KeyError, match="the user's"):
        engine.backward(loss)
