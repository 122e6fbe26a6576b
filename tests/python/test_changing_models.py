"""Parameters are unfrozen, added, replaced and regrouped during a run, and no state is lost."""

import copy
import json

import pytest
import shardrun
import torch
from python.training import assert_same, config, every_stage, mlp, square
from python.twins import Plain, Sharded, assert_close, compare, rows
from torch import nn, optim
from transformers import GPT2Config, GPT2LMHeadModel

OPTIMIZERS = {
    "fused": lambda parameters: optim.AdamW(parameters, 0.01, eps=1e-4),
    "own": lambda parameters: optim.RMSprop(parameters, 0.001, eps=1e-3),
}
both_kinds = pytest.mark.parametrize("kind", OPTIMIZERS)
every_loop = pytest.mark.parametrize("loop", ["engine", "plain"])


def partly_frozen():
    model = mlp()
    model[:4].requires_grad_(False)
    return model


@every_stage
@both_kinds
def test_freezing_and_unfreezing(world, stage, kind):
    def program(run):
        for step in range(6):
            run.model[0].requires_grad_(step in (1, 2, 5))
            run.model[6].requires_grad_(step != 2)
            run.backward(step)
            # In the middle of a step, with a gradient that must be kept.
            run.model[2].requires_grad_(step >= 3)
            run.backward(10 + step)
            run.step()

    loop = "plain" if stage % 2 else "engine"
    compare(program, stage, partly_frozen, lambda model: OPTIMIZERS[kind](model.parameters()), loop=loop)


@every_stage
@both_kinds
def test_groups_are_added_and_changed(world, stage, kind):
    def program(run):
        groups = run.optimizer.param_groups
        run.train([0])
        run.model.requires_grad_(True)
        run.optimizer.add_param_group({"params": run.model[:4].parameters(), "lr": 0.002})
        run.train([1])
        groups[1]["params"].append(groups[0]["params"].pop())
        run.train([2])
        left = groups.pop(0)
        run.train([3])
        run.model.zero_grad()
        groups.append(left)
        run.train([4])

    compare(program, stage, partly_frozen, lambda model: OPTIMIZERS[kind](model[4:].parameters()))


def test_a_group_asks_for_what_the_fused_update_lacks(world):
    def program(run):
        run.train(range(2))
        run.model.requires_grad_(True)
        run.optimizer.add_param_group({"params": run.model[:4].parameters(), "amsgrad": True})
        run.train(range(2, 4))

    compare(program, 2, partly_frozen, lambda model: OPTIMIZERS["fused"](model[4:].parameters()))


def test_sgd_gains_a_momentum(world):
    def program(run):
        run.train([0])
        run.optimizer.param_groups[0]["momentum"] = 0.9
        run.train(range(1, 4))

    compare(program, 2, optimizer=lambda model: optim.SGD(model.parameters(), 0.1))


@every_stage
@both_kinds
@every_loop
def test_layers_are_added_and_replaced(world, stage, kind, loop):
    def program(run):
        run.train([0])
        run.model.append(nn.Linear(16, 5))
        run.optimizer.add_param_group({"params": run.model[-1].parameters()})
        run.train([1])
        old, run.model[0] = run.model[0], nn.Linear(16, 16)
        run.optimizer.add_param_group({"params": run.model[0].parameters()})
        run.train([2, 3])
        return old.weight.detach().clone()

    compare(program, stage, optimizer=lambda model: OPTIMIZERS[kind](model.parameters()), loop=loop)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_new_fp32_layer_joins_a_16_bit_model(world, precision):
    def optimizer(model):
        return optim.SGD(model.parameters(), 0.1)

    model, head = mlp(1), nn.Linear(16, 4)
    runs = [
        Plain(copy.deepcopy(model), optimizer),
        Sharded(model, optimizer, 3, "plain", precision=precision),
    ]
    for run in runs:
        run.model.append(copy.deepcopy(head))
        run.optimizer.add_param_group({"params": run.model[-1].parameters()})
        run.train([0])
    wanted, got = (run.weights()["2.weight"] - head.weight for run in runs)
    assert model[-1].weight.dtype != torch.float32 and (got - wanted).norm() < 4e-2 * wanted.norm()


@every_loop
def test_embeddings_are_resized(world, loop):
    def gpt2():
        sizes = {"vocab_size": 40, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16}
        return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()

    def program(run):
        def loss(model, inputs):
            return square(model((inputs.abs() * 100).long() % run.model.config.vocab_size).logits)

        run.train([0], loss)
        run.model.resize_token_embeddings(50, mean_resizing=False)
        run.train([1, 2], loss)

    compare(program, 3, gpt2, lambda model: optim.SGD(model.parameters(), 0.1), loop=loop)


def test_the_configured_optimizer_takes_what_is_unfrozen(world):
    model = partly_frozen()
    plain = Plain(copy.deepcopy(model), lambda model: optim.SGD(model.parameters(), 0.1))
    engine = shardrun.initialize(
        model=model, config=config(3, optimizer={"type": "SGD", "params": {"lr": 0.1}})
    )[0]
    for step in range(2):
        engine.backward(square(engine(rows(step, engine.global_rank))))
        engine.step()
        plain.train([step])
        for either in (model, plain.model):
            either.requires_grad_(True)
    assert_close(engine.full_state_dict(), plain.weights())


@both_kinds
def test_a_checkpoint_loads_before_the_program_unfreezes_again(world, kind, tmp_path):
    def begin():
        return Sharded(partly_frozen(), lambda model: OPTIMIZERS[kind](model.parameters()), 3)

    first, second = begin(), begin()
    first.model.requires_grad_(True)
    first.train(range(2))
    first.engine.save_checkpoint(tmp_path)
    second.engine.load_checkpoint(tmp_path)
    second.model.requires_grad_(True)
    for run in (first, second):
        run.train([2])
    assert_close(second.weights(), first.weights())


def test_a_checkpoint_leaves_out_what_never_trained(world, tmp_path):
    def begin():
        torch.manual_seed(0)
        return Sharded(partly_frozen(), lambda model: OPTIMIZERS["fused"](model.parameters()), 3)

    first, second = begin(), begin()
    first.train([0])
    first.model[4].requires_grad_(False)
    saved = first.engine.save_checkpoint(tmp_path, exclude_frozen_parameters=True)
    names = {tensor["name"] for tensor in json.loads((saved / "manifest.json").read_text())["tensors"]}
    assert names == {"4.weight", "4.bias", "6.weight", "6.bias"}
    second.engine.load_checkpoint(tmp_path)
    assert_same(second.weights(), first.weights())
    with pytest.raises(shardrun.InputError, match=r"lacks the parameter 0\.weight"):
        Sharded(mlp(), lambda model: OPTIMIZERS["fused"](model.parameters()), 3).engine.load_checkpoint(
            tmp_path
        )


@pytest.mark.parametrize("with_optimizer", [False, True])
@pytest.mark.parametrize("with_schedule", [False, True])
@pytest.mark.parametrize("configured", [False, True])
@pytest.mark.parametrize("world", [2])
def test_the_switches_of_a_load_are_independent(world, configured, with_optimizer, with_schedule, tmp_path):
    def begin():
        model = mlp(1)
        optimizer = OPTIMIZERS["fused"](model.parameters())
        block = {"scheduler": {"type": "LRRangeTest", "params": {"lr_range_test_step_size": 1}}}
        return shardrun.initialize(
            model=model,
            optimizer=optimizer,
            lr_scheduler=None if configured else optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
            config=config(2, **block if configured else {}),
        )[0]

    def rates(engine, steps):
        seen = []
        for step in range(steps):
            seen += engine.get_lr()
            engine.backward(square(engine(rows(step, 0))))
            engine.step()
        return seen

    first, second, third = begin(), begin(), begin()
    unbroken = rates(first, 2)
    first.save_checkpoint(tmp_path / "first")
    unbroken += rates(first, 3)
    second.load_checkpoint(tmp_path / "first", None, True, with_optimizer, with_schedule)
    assert second.global_steps == 2
    assert bool(second.optimizer.state) == with_optimizer
    seen = rates(second, 1)
    second.save_checkpoint(tmp_path / "second")
    third.load_checkpoint(tmp_path / "second")
    assert seen + rates(third, 2) == (unbroken[2:] if with_schedule else unbroken[:3])
