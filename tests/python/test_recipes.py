"""Training recipes as people publish them, each compared with plain PyTorch."""

import copy

import pytest
import shardrun
import torch
from python.training import assert_same, mlp, sgd
from python.twins import Plain, Sharded, assert_close, compare, mean_square, rows
from torch import nn, optim
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

# Shards are aligned, so it takes three ranks to cut these small weights in two.
pytestmark = pytest.mark.parametrize("world", [3], ids=["3ranks"])
stages = pytest.mark.parametrize("stage", [1, 3], ids="stage{}".format)


def adam(model):
    return optim.AdamW(model.parameters(), 0.01, eps=1e-4)


class Rule(optim.Optimizer):
    """Applies `rule(optimizer, parameter, its state)` to each parameter that has a gradient."""

    def __init__(self, model, rule):
        super().__init__(model.parameters(), {"lr": 0.05})
        self.rule = rule

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                self.rule(self, p, self.state[p])


def heavy_ball(_optimizer, p, state):
    velocity = p.data - state.get("previous", p.data)
    state["previous"] = p.data
    p.data = p.data - 0.05 * p.grad + 0.9 * velocity


def slower_if_unchanged(_optimizer, p, state):
    marked = p.clone()
    marked.view(-1)[0] += 1
    p.sub_(p.grad, alpha=0.01 if torch.equal(p, marked) else 0.05)


def counts_outside_the_entries(optimizer, p, _state):
    optimizer.state.setdefault("k", torch.tensor([0])).add_(1)
    p.sub_(p.grad / optimizer.state["k"].item())


def sums_in_its_group(optimizer, p, _state):
    group = optimizer.param_groups[0]
    if p is group["params"][0]:
        group["sum"] = group.get("sum", 0) + p.grad
        p.sub_(group["sum"], alpha=0.05)


def prodigy_like(optimizer, p, state):
    if not state:
        state.update(s=torch.zeros_like(p.flatten()[::1]), p0=p.flatten()[::1].clone())
    group = optimizer.param_groups[0]
    group["d"] = group.get("d", 0.01) + abs(torch.dot(p.grad.flatten(), state["p0"] - p.flatten()).item())
    state["s"].mul_(0.9).add_(p.grad.flatten())
    p.sub_(p.grad, alpha=group["d"] / (1 + state["s"].abs().sum().item()))


def resume(run, folder, model, optimizer, stage, prepare=lambda run: None):
    """A plain run simply goes on."""
    if not isinstance(run, Sharded):
        return run
    run.engine.save_checkpoint(folder)
    fresh = Sharded(model(), optimizer, stage, run.loop)
    prepare(fresh)
    fresh.engine.load_checkpoint(folder)
    return fresh


RULES = {
    rule.__name__: rule
    for rule in (heavy_ball, slower_if_unchanged, counts_outside_the_entries, sums_in_its_group, prodigy_like)
}


@stages
@pytest.mark.parametrize("rule", RULES)
def test_an_unusual_optimizer_continues(world, stage, rule, tmp_path):
    def optimizer(model):
        return Rule(model, RULES[rule])

    def program(run):
        run.train(range(3))
        run = resume(run, tmp_path, mlp, optimizer, stage)
        run.train(range(3, 5))
        return run.weights()

    start = mlp()
    expected = program(Plain(copy.deepcopy(start), optimizer))
    assert_close(program(Sharded(start, optimizer, stage)), expected)


@stages
def test_an_optimizer_raises_half_way(world, stage):
    def rule(optimizer, p, _state):
        if p is optimizer.param_groups[0]["params"][3]:
            raise ValueError("half way")
        p.sub_(p.grad)

    def program(run):
        run.backward(0)
        with pytest.raises(ValueError, match="half way"):
            run.optimizer.step()
        return run.model(rows(0, 0)).detach()

    compare(program, stage, optimizer=lambda model: Rule(model, rule), loop="plain")


@stages
def test_two_further_optimizers_of_one_kind_continue(world, stage, tmp_path):
    def prepare(run):
        run.tasks = [adam(run.model), adam(run.model)]

    def train(run, steps):
        for step in steps:
            run.backward(step)
            run.tasks[step % 2].step()
            run.model.zero_grad()

    def program(run):
        prepare(run)
        train(run, range(4))
        run = resume(run, tmp_path, mlp, sgd, stage, prepare)
        train(run, range(4, 6))
        return run.weights()

    start = mlp()
    expected = program(Plain(copy.deepcopy(start), sgd))
    assert_close(program(Sharded(start, sgd, stage, "plain")), expected)


def test_a_program_with_fewer_optimizers_of_one_kind_is_refused(world, tmp_path):
    def prepare(run, count=1):
        run.tasks = [adam(run.model) for _ in range(count)]

    run = Sharded(mlp(), sgd, 3)
    prepare(run, 2)
    with pytest.raises(shardrun.InputError, match="several optimizers like AdamW"):
        resume(run, tmp_path, mlp, sgd, 3, prepare)


def test_each_phase_has_a_new_optimizer(world, tmp_path):
    def renew(run):
        run.optimizer = adam(run.model)

    def program(run):
        for phase in range(3):
            renew(run)
            run.train([2 * phase, 2 * phase + 1])
        if isinstance(run, Sharded):
            slots = run.engine._shards.state.slots(run.model[0].weight)
            assert sum(slot.endswith("exp_avg") for slot in slots) == 1, slots
        run = resume(run, tmp_path, mlp, sgd, 3, renew)
        run.train([6])
        return run.weights()

    start = mlp()
    expected = program(Plain(copy.deepcopy(start), sgd))
    assert_close(program(Sharded(start, sgd, 3, "plain")), expected)


@stages
def test_a_layer_leaves_and_comes_back(world, stage):
    def program(run):
        run.train([0, 1])
        layer, run.model[6] = run.model[6], nn.Identity()
        run.weights()
        run.model[6] = layer
        run.train([2, 3])

    compare(program, stage, optimizer=adam)


def test_a_layer_that_has_left_cannot_train(world):
    run = Sharded(mlp(), sgd, 3)
    layer, run.model[6] = run.model[6], nn.Identity()
    before = run.weights()
    run.backward(0, lambda model, inputs: layer(model(inputs)).square().mean())
    with pytest.raises(shardrun.InputError, match="has left the model"):
        run.step()
    assert_same(run.weights(), before)


@stages
def test_a_gradients_data_is_replaced(world, stage):
    def program(run):
        run.backward(0)
        for p in run.model.parameters():
            same, old = p.grad, p.grad.data
            p.grad.data = old.sign()
            p.grad.add_(old + 0.5 * same)
        run.step()

    compare(program, stage)


@stages
def test_gradients_are_set_to_views_of_one_vector(world, stage):
    def program(run):
        run.backward(0)
        parameters = list(run.model.parameters())
        flat = torch.cat([p.grad.flatten() for p in parameters])
        for p, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
            p.grad = part.view_as(p)
        flat.mul_(3)
        run.step()

    compare(program, stage)


@stages
@pytest.mark.parametrize("restore", ["data", "copy"])
def test_a_small_perturbation_is_undone_in_bf16(world, stage, restore):
    """As in SAM and FGM. It is too small to show in 16 bits."""
    model = mlp()
    for p in model.parameters():
        nn.init.constant_(p, 1.001)
    run = Sharded(model, sgd, stage, precision="bf16")
    before = run.weights()
    for step in range(3):
        kept = [p.data.clone() for p in model.parameters()]
        for p in model.parameters():
            p.data.add_(1e-4)
        run.backward(step)
        for p, values in zip(model.parameters(), kept, strict=True):
            if restore == "data":
                p.data = values
            else:
                p.data.copy_(values)
        assert_same(run.weights(), before)


def test_a_further_optimizers_update_survives_a_copy_in_bf16(world):
    model = mlp()
    for p in model.parameters():
        nn.init.constant_(p, 1.001)
    run = Sharded(model, sgd, 3, "plain", precision="bf16")
    further = optim.SGD(model.parameters(), 1e-4)
    for _ in range(3):
        run.backward(0, lambda model, _inputs: sum(p.float().sum() for p in model.parameters()))
        further.step()
        further.zero_grad()
        for p in model.parameters():
            p.data.copy_(p.data.clamp(-2, 2))
    assert_close(run.weights()["0.bias"] - 1, torch.full((16,), 0.0007))


class Sam(optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.base = optim.SGD(self.param_groups, 0.05, 0.9)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def ascend(self):
        parameters = self.param_groups[0]["params"]
        norm = torch.stack([p.grad.norm() for p in parameters]).norm()
        for p in parameters:
            self.state[p]["old"] = p.data.clone()
            p.add_(p.grad * (0.05 / norm))
        self.zero_grad()

    @torch.no_grad()
    def descend(self):
        for p in self.param_groups[0]["params"]:
            p.data = self.state[p]["old"]
        self.base.step()
        self.zero_grad()


@stages
def test_sharpness_aware_minimization(world, stage):
    def program(run):
        for step in range(3):
            run.backward(step)
            run.optimizer.ascend()
            run.backward(step)
            run.optimizer.descend()

    compare(program, stage, optimizer=Sam, loop="plain")


@stages
@pytest.mark.parametrize("change", ["prune", "orthogonal", "spectral_norm", "weight_norm"])
def test_a_weight_is_reparametrized_during_the_run(world, stage, change):
    def program(run):
        layer = run.model[2]
        run.train([0])
        if change == "prune":
            prune.l1_unstructured(layer, "weight", 0.5)
        else:
            getattr(parametrizations, change)(layer)
        if change == "weight_norm":
            run.optimizer.add_param_group({"params": layer.parametrizations.parameters()})
        for step in (1, 2):
            # The power iteration moves once in each call.
            run.model.eval()
            run.train([step])
        if change == "prune":
            prune.remove(layer, "weight")
        else:
            parametrize.remove_parametrizations(layer, "weight")
        run.train([3])

    compare(program, stage)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.attention = nn.Linear(16, 16), nn.MultiheadAttention(16, 2)

    def forward(self, inputs):
        hidden = self.first(inputs)
        return self.attention(hidden, hidden, hidden)[0]


@stages
@pytest.mark.parametrize("loop", ["engine", "plain"])
def test_lora_on_multihead_attention(world, stage, loop):
    peft = pytest.importorskip("peft")

    def model():
        settings = peft.LoraConfig(r=2, target_modules=["attention"], init_lora_weights=False)
        return peft.get_peft_model(Attention(), settings)

    def program(run):
        if isinstance(run, Sharded):
            return run.train(range(3))
        # Each forward pass changes a weight that the last one saved, so each needs its own backward pass.
        for step in range(3):
            for rank in range(world):
                (mean_square(run.model, rows(step, rank)) / world).backward()
            run.step()

    compare(program, stage, model, loop=loop)


@stages
def test_lora_on_multihead_attention_keeps_the_frozen_weights_in_bf16(world, stage):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=2, target_modules=["attention"], init_lora_weights=False)
    run = Sharded(peft.get_peft_model(Attention(), settings), sgd, stage, precision="bf16")
    before = run.weights()
    for step in range(2):
        with torch.no_grad():
            run.engine(rows(step, 0))
        run.train([step])
    after = run.weights()
    for name in before:
        if "lora_" in name:
            assert not after[name].equal(before[name]), name
        else:
            # PEFT adds the adapter and takes it away again in each pass, which rounds.
            torch.testing.assert_close(after[name], before[name], rtol=0, atol=0.01)


@stages
def test_adapters_are_merged_and_added(world, stage):
    peft = pytest.importorskip("peft")
    settings = {"r": 2, "target_modules": ["0", "2"], "init_lora_weights": False}

    def program(run):
        run.train([0])
        run.model.merge_adapter()
        merged = run.model(rows(0, 0)).detach()
        run.model.unmerge_adapter()
        run.train([1])
        run.model.add_adapter("second", peft.LoraConfig(**settings))
        run.model.set_adapter("second")
        run.optimizer.add_param_group({"params": [p for p in run.model.parameters() if p.requires_grad]})
        run.train([2, 3])
        return merged

    compare(program, stage, lambda: peft.get_peft_model(mlp(), peft.LoraConfig(**settings)))


@stages
@pytest.mark.parametrize("early", [False, True])
def test_an_averaged_model_in_bf16(world, stage, early):
    def average(model):
        return optim.swa_utils.AveragedModel(model, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.5))

    model = mlp()
    averaged = average(model) if early else None
    run = Sharded(model, sgd, stage, precision="bf16")
    averaged = averaged or average(model)
    history = []
    for step in range(2):
        run.train([step])
        averaged.update_parameters(model)
        history.append(run.weights()["0.weight"])
    torch.testing.assert_close(averaged.module[0].weight.float(), sum(history) / 2, rtol=0.01, atol=1e-3)


class OddShapes(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(2)
        self.gain, self.none = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.empty(0, 16))

    def forward(self, inputs):
        hidden = checkpoint(self.body, inputs.requires_grad_(), use_reentrant=True)
        return hidden * self.gain + self.none.sum()


@stages
@pytest.mark.parametrize("name", ["AdamW", "NAdam", "ASGD"])
def test_empty_and_scalar_parameters_continue(world, stage, name, tmp_path):
    def optimizer(model):
        return getattr(optim, name)(model.parameters(), 0.01)

    def program(run):
        for step in range(4):
            if step == 2:
                run = resume(run, tmp_path, OddShapes, optimizer, stage)
            run.backward(step, mean_square)
            nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
            run.step()
        return run.weights()

    start = OddShapes()
    expected = program(Plain(copy.deepcopy(start), optimizer))
    assert_close(program(Sharded(start, optimizer, stage, "plain")), expected)


def test_a_tensor_that_was_set_as_a_gradient_cannot_follow_a_pass(world):
    run = Sharded(mlp(), sgd, 3)
    before = run.weights()
    run.model[0].bias.grad = kept = torch.zeros(16)
    run.backward(0)
    kept.mul_(2)
    with pytest.raises(shardrun.Error, match=r"was set as the gradient of 0\.bias"):
        run.step()
    assert_same(run.weights(), before)


def test_tensors_that_were_set_as_gradients_are_not_kept(world):
    run = Sharded(mlp(), sgd, 3)
    run.backward(0)
    for p in run.model.parameters():
        p.grad = p.grad * 2
    assert len(run.engine._shards.assigned) == 1


def test_a_new_optimizer_takes_over_the_state_of_another_in_bf16(world):
    run = Sharded(mlp(), sgd, 3, "plain", precision="bf16")
    run.optimizer = adam(run.model)
    run.train([0])
    state = run.optimizer.state_dict()
    expected = copy.deepcopy(state["state"])
    run.optimizer = adam(run.model)
    run.optimizer.load_state_dict(state)
    assert_same(copy.deepcopy(run.optimizer.state_dict()["state"]), expected)
    run.train([1])
