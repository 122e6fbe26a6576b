"""Any optimizer steps on the shards as it does in plain PyTorch, and its state is the program's to use."""

import copy
import io
from functools import partial
from pathlib import Path

import pytest
import shardrun
import torch
import torch.distributed as dist
from python.ranks import Ranks
from python.training import Unsharded, assert_same, every_stage, mlp, sgd, square, start, train
from python.twins import Plain, Sharded, assert_close, compare, rows
from torch import nn, optim
from transformers.optimization import Adafactor


class Lamb(optim.Optimizer):
    """It uses norms of whole parameters, their names, `.data`, and state that it makes by shape."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.01})
        self.names = {parameter: name for name, parameter in model.named_parameters()}

    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            if not state:
                state.update(mean=torch.zeros(p.shape), history=[], count=0)
            state["count"] += 1
            state["mean"] = 0.9 * state["mean"] + p.grad.data
            state["history"] = [*state["history"][-1:], p.grad.clone()]
            update = state["mean"] + state["history"][0] / state["count"]
            if "bias" not in self.names[p]:
                update *= p.data.norm() / update.norm()
            p.data = p.data - self.param_groups[0]["lr"] * update


class Lookahead(optim.Optimizer):
    def __init__(self, model):
        self.inner = optim.AdamW(model.parameters(), 0.01, eps=1e-4)
        super().__init__(self.inner.param_groups, {})

    @torch.no_grad()
    def step(self, closure=None):
        parameters = self.param_groups[0]["params"]
        for p in parameters:
            self.state[p].setdefault("slow", p.clone())
        self.inner.step()
        slow = [self.state[p]["slow"] for p in parameters]
        torch._foreach_lerp_(slow, parameters, 0.5)
        torch._foreach_copy_(parameters, slow)


def of_all(kind, **settings):
    return lambda model: kind(model.parameters(), **settings)


OPTIMIZERS = {
    "Adadelta": of_all(optim.Adadelta),
    "Adafactor": of_all(optim.Adafactor),
    "Adafactor of transformers": of_all(Adafactor, beta1=0.9),
    "Adagrad": of_all(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.1),
    "Adamax": of_all(optim.Adamax, eps=1e-4),
    "amsgrad": of_all(optim.AdamW, eps=1e-4, amsgrad=True, fused=True),
    "ASGD": of_all(optim.ASGD),
    "maximize": of_all(optim.SGD, lr=0.01, momentum=0.9, maximize=True),
    "NAdam": of_all(optim.NAdam, eps=1e-4, foreach=True),
    "RAdam": of_all(optim.RAdam),
    "RMSprop": of_all(optim.RMSprop, eps=1e-3, lr=1e-3, centered=True, momentum=0.5),
    "Rprop": of_all(optim.Rprop),
    "Lamb": Lamb,
    "Lookahead": Lookahead,
    "fused AdamW": of_all(optim.AdamW, eps=1e-4),
    "fused SGD": sgd,
}
every_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)


@every_optimizer
@pytest.mark.parametrize(("world", "stage"), [(2, 0), (3, 1), (2, 2), (3, 3)])
def test_updates_and_state(world, stage, name):
    def program(run):
        run.train(range(3))
        return copy.deepcopy(run.optimizer.state_dict()["state"])

    compare(program, stage, partial(mlp, 2), OPTIMIZERS[name])


@every_optimizer
@pytest.mark.parametrize("world", [3])
def test_a_checkpoint_continues_at_another_stage(world, name, tmp_path):
    model = mlp(2)
    plain = Plain(copy.deepcopy(model), OPTIMIZERS[name])
    plain.train(range(4))
    first = Sharded(model, OPTIMIZERS[name], 3)
    first.train(range(2))
    first.engine.save_checkpoint(tmp_path)
    second = Sharded(mlp(2), OPTIMIZERS[name], 0)
    second.train([9])
    second.engine.load_checkpoint(tmp_path)
    second.train(range(2, 4))
    assert_close(second.weights(), plain.weights())


def go_on_from(folder, first_step):
    """All ranks get the same rows, so that their number does not matter."""

    def loss(model, _inputs):
        return square(model(rows(0, 0)))

    for name in ("RMSprop", "Adafactor", "Lamb"):
        torch.manual_seed(0)
        model = nn.Linear(16, 50)
        plain = Plain(copy.deepcopy(model), OPTIMIZERS[name])
        plain.train(range(first_step + 2), loss)
        run = Sharded(model, OPTIMIZERS[name], 3)
        run.engine.load_checkpoint(folder / name)
        run.train(range(2), loss)
        assert_close(run.weights(), plain.weights())
        run.engine.save_checkpoint(folder / name)


def test_a_checkpoint_continues_on_another_number_of_ranks(tmp_path):
    for size, first_step in ((3, 0), (2, 2)):
        ranks = Ranks(size, tmp_path)
        try:
            ranks.run(Path(__file__), "go_on_from", {"folder": tmp_path, "first_step": first_step})
        finally:
            ranks.stop()


@pytest.mark.parametrize("name", ["fused AdamW", "fused SGD", "RMSprop", "Adafactor"])
def test_a_state_dict_moves_in_and_out(world, name):
    def program(run):
        run.train(range(2))
        file = io.BytesIO()
        torch.save(run.optimizer.state_dict(), file)
        run.train([2])
        file.seek(0)
        run.optimizer.load_state_dict(torch.load(file))
        run.train([3])

    compare(program, 3, optimizer=OPTIMIZERS[name])


@pytest.mark.parametrize("name", ["fused AdamW", "fused SGD", "RMSprop"])
def test_an_optimizer_that_has_stepped_goes_on(world, name):
    plain = Plain(mlp(), OPTIMIZERS[name])
    plain.train(range(2))
    model, optimizer = copy.deepcopy((plain.model, plain.optimizer))
    run = Sharded(model, lambda _: optimizer, 2)
    for either in (plain, run):
        either.train(range(2, 4))
    assert_close(run.weights(), plain.weights())


@pytest.mark.parametrize("name", ["fused AdamW", "amsgrad"])
def test_the_program_resets_state(world, name):
    def program(run):
        state, model = run.optimizer.state, run.model
        run.train(range(2))
        state[model[0].weight]["exp_avg"].zero_()
        state[model[0].bias]["exp_avg_sq"] = torch.ones(16)
        state[model[2].weight]["step"].fill_(7)
        del state[model[4].weight]
        run.train([2])
        state.clear()
        run.train([3])

    compare(program, 3, optimizer=OPTIMIZERS[name])


def test_one_rank_reads_the_state_alone(world):
    def program(run):
        run.train(range(2))
        seen = copy.deepcopy(run.optimizer.state_dict()["state"]) if dist.get_rank() == 1 else None
        run.train([2])
        return seen

    compare(program, 2, optimizer=OPTIMIZERS["RMSprop"])


def test_element_wise_state_is_sharded(world):
    run = Sharded(nn.Linear(16, 3000), OPTIMIZERS["RMSprop"], 1)
    run.train([0])
    piece = run.optimizer.state[run.model.weight]["square_avg"].source.piece()
    assert piece.numel() < 1.1 * run.model.weight.numel() / world


@every_stage
@pytest.mark.parametrize("loop", ["engine", "plain"])
def test_muon_beside_adamw(world, stage, loop, tmp_path):
    """Muon computes in bf16, so the last bit of a gradient may move an update by a part in 256."""

    def begin(kind, model, *settings):
        run = kind(
            model, lambda model: optim.Muon([p for p in model.parameters() if p.dim() == 2]), *settings
        )
        run.second = optim.AdamW([p for p in model.parameters() if p.dim() == 1], eps=1e-4)
        return run

    def go(run, steps):
        for step in steps:
            run.backward(step)
            run.engine.step() if getattr(run, "loop", "") == "engine" else run.optimizer.step()
            run.second.step()
            run.model.zero_grad()

    model = mlp(2)
    plain = begin(Plain, copy.deepcopy(model))
    initial = plain.weights()
    go(plain, range(3))
    first = begin(Sharded, model, stage, loop)
    go(first, range(2))
    first.engine.save_checkpoint(tmp_path)
    second = begin(Sharded, mlp(2), 3, loop)
    second.engine.load_checkpoint(tmp_path)
    go(second, [2])
    for name, weight in plain.weights().items():
        assert (second.weights()[name] - weight).norm() < 4e-2 * (weight - initial[name]).norm(), name


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("name", ["LBFGS", "RMSprop", "fused AdamW"])
def test_a_closure(world, stage, name):
    def program(run):
        def closure():
            run.optimizer.zero_grad()
            return run.backward(0)

        return [run.optimizer.step(closure) for _ in range(2)]

    optimizers = OPTIMIZERS | {"LBFGS": of_all(optim.LBFGS, lr=0.1, max_iter=3)}
    compare(program, stage, partial(mlp, 2), optimizers[name], loop="plain")


@pytest.mark.parametrize("name", ["RMSprop", "fused AdamW"])
def test_hooks_see_the_gradient_and_then_the_update(world, name):
    def program(run):
        seen, weight = [], run.model[0].weight
        run.optimizer.register_step_pre_hook(lambda *_: seen.append(weight.grad.sum().item()))
        run.optimizer.register_step_post_hook(lambda *_: seen.append(weight.sum().item()))
        run.train(range(2))
        return seen

    compare(program, 3, optimizer=OPTIMIZERS[name])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("tier", ["none", "cpu", "nvme"])
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("world", [2])
def test_masters_and_clipping_in_16_bits(world, stage, precision, tier, tmp_path):
    model, optimizer = mlp(), of_all(optim.RMSprop, lr=1e-5, eps=1e-2)
    reference = Unsharded(model, precision, optimizer, clip=0.1).train()
    offload = {"offload_optimizer": {"device": tier, "nvme_path": str(tmp_path)}}
    reference.assert_matches(
        train(start(model, stage, precision, optimizer, zero=offload, gradient_clipping=0.1))
    )


def test_an_overflow_changes_nothing(world):
    run = Sharded(
        mlp(), OPTIMIZERS["RMSprop"], 2, precision="fp16", fp16={"enabled": True, "initial_scale_power": 30}
    )
    before = run.weights()
    run.train([0])
    assert run.engine.skipped_steps == 1 and not run.optimizer.state
    assert_same(run.weights(), before)


def test_a_checkpoint_of_another_optimizer_changes_nothing(world, tmp_path):
    first = Sharded(mlp(), OPTIMIZERS["RMSprop"], 2)
    first.train([0])
    first.engine.save_checkpoint(tmp_path)
    for name in ("Adamax", "fused AdamW"):
        second = Sharded(mlp(), OPTIMIZERS[name], 2)
        before = second.weights()
        with pytest.raises(shardrun.InputError, match="optimizer"):
            second.engine.load_checkpoint(tmp_path)
        assert_same(second.weights(), before)
        second.engine.load_checkpoint(tmp_path, load_optimizer_states=False)
        assert_same(second.weights(), first.weights())
        second.train([1])


class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(2)
        self.modes = nn.Parameter(torch.randn(40, 9, dtype=torch.complex64))
        self.fixed = nn.Parameter(torch.randn(9, dtype=torch.complex64), requires_grad=False)
        self.order = nn.Parameter(torch.randperm(16), requires_grad=False)

    def forward(self, inputs):
        spectrum = torch.fft.rfft(self.body(inputs).float())[:, None] * self.modes * self.fixed
        return torch.fft.irfft(spectrum)[..., self.order]


@every_stage
@pytest.mark.parametrize("name", ["fused AdamW", "fused SGD", "RMSprop"])
def test_complex_and_integer_parameters(world, stage, name, tmp_path):
    def program(run):
        run.backward(0)
        seen = [run.model.modes.grad.clone(), nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)]
        run.step()
        with torch.no_grad():
            run.model.modes[3] *= 1j
        run.train([1, 2])
        return seen

    run = compare(program, stage, Fourier, OPTIMIZERS[name])
    run.engine.save_checkpoint(tmp_path)
    other = Sharded(Fourier(), OPTIMIZERS[name], 3 - stage)
    other.engine.load_checkpoint(tmp_path)
    for either in (run, other):
        either.train([3])
    assert_close(other.weights(), run.weights())


@every_stage
def test_a_complex_parameter_keeps_its_precision_in_bf16(world, stage):
    model = Fourier()
    plain = Plain(copy.deepcopy(model), sgd)
    initial = plain.weights()
    run = Sharded(model, sgd, stage, precision="bf16")
    for either in (run, plain):
        either.train(range(3))
    assert_same(model.modes.detach().clone(), run.weights()["modes"])
    moved = plain.weights()["modes"] - initial["modes"]
    assert (run.weights()["modes"] - plain.weights()["modes"]).norm() < 4e-2 * moved.norm()
