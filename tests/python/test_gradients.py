"""p.grad and an ordinary loop do what they do in plain PyTorch."""

import copy
import io
import math
import warnings

import pytest
import shardrun
import torch
import torch.distributed as dist
from python.training import config, every_stage, mlp, sgd, square
from python.twins import Plain, Sharded, assert_close, compare, rows
from torch import nn

every_loop = pytest.mark.parametrize("loop", ["engine", "plain"])


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return torch.load(file)


READS = [
    torch.clone,
    copy.deepcopy,
    saved_and_loaded,
    torch.norm,
    lambda g: g.data.norm(1),
    lambda g: g.detach().norm(math.inf),
    lambda g: g.norm(3),
    lambda g: g.norm(dim=0),
    lambda g: g.view(-1)[3:9].clone(),
    lambda g: g.t().abs().max(),
    lambda g: torch.tensor(g.tolist()),
    lambda g: torch.tensor(g.cpu().numpy()),
    lambda g: g.isfinite().all(),
    lambda g: g.flatten()[0].item(),
    lambda g: len(repr(g.sign())),
    lambda g: torch._foreach_norm([g, g]),
]


@every_stage
@every_loop
def test_reads(world, stage, loop):
    def program(run):
        seen = [[p.grad for p in run.model.parameters()]]
        for step in range(2):
            run.backward(step)
            seen.append([read(p.grad) for p in run.model[2].parameters() for read in READS])
        run.step()
        return seen + [[p.grad for p in run.model.parameters()]]

    compare(program, stage, loop=loop)


def scale_in_place(model):
    for p in model.parameters():
        p.grad *= 0.5


def set_all(model):
    for p in model.parameters():
        p.grad = p.grad.sign() + torch.randn(p.shape)


def set_data(model):
    model[0].weight.grad.data = torch.ones(16, 16)


def set_rows(model):
    model[0].weight.grad[3:12] = 1
    model[2].weight.grad.t()[0].neg_()


def drop_one(model):
    model[0].weight.grad = None
    del model[2].bias.grad


def add_decay(model):
    for p in model.parameters():
        p.grad.add_(p.detach(), alpha=0.1)


def all_reduce(model):
    for p in model.parameters():
        dist.all_reduce(p.grad)
        p.grad.div_(dist.get_world_size())


EDITS = {
    "norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01),
    "norm of a part": lambda model: nn.utils.clip_grad_norm_(model[2].parameters(), 0.01, foreach=False),
    "largest": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.001, math.inf),
    "value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.001),
    "zero_grad of a part": lambda model: model[0].zero_grad(),
    "zeros": lambda model: model.zero_grad(set_to_none=False),
    "mask": lambda model: model[0].weight.grad.mul_(torch.eye(16)).sum(),
    "foreach": lambda model: (
        torch._foreach_mul_([p.grad for p in model[0].parameters()], [2.0, 3.0]) and None
    ),
} | {f.__name__: f for f in (scale_in_place, set_all, set_data, set_rows, drop_one, add_decay, all_reduce)}


@every_stage
@pytest.mark.parametrize("edit", EDITS)
def test_edits(world, stage, edit):
    def program(run):
        results = []
        for step in range(3):
            run.backward(step)
            results.append(EDITS[edit](run.model))
            if step == 1:
                run.backward(10)
            run.step()
        return results

    compare(program, stage, loop="plain" if stage % 2 else "engine")


@pytest.mark.parametrize("tier", ["cpu", "nvme"])
def test_edits_of_an_offloaded_gradient(world, tier, tmp_path):
    def program(run):
        for step, edit in enumerate(EDITS.values()):
            run.backward(step)
            edit(run.model)
            run.step()

    compare(program, 3, zero={"offload_optimizer": {"device": tier, "nvme_path": str(tmp_path)}})


@every_stage
def test_the_engine_clips_what_the_program_has_changed(world, stage):
    def program(run):
        run.backward(0)
        run.model[0].weight.grad.mul_(30)
        norm = nn.utils.get_total_norm([p.grad for p in run.model.parameters()])
        if isinstance(run, Sharded):
            run.step()
            return torch.tensor(run.engine.get_global_grad_norm())
        nn.utils.clip_grad_norm_(run.model.parameters(), 0.01)
        run.step()
        return norm

    compare(program, stage, gradient_clipping=0.01)


@every_stage
@every_loop
def test_one_rank_reads_alone_between_passes(world, stage, loop):
    start = mlp()
    plain = Plain(copy.deepcopy(start), sgd)
    run = Sharded(start, sgd, stage, loop, gradient_accumulation_steps=3)
    for step in range(6):
        loss = square(run.model(rows(step, dist.get_rank())))
        run.engine.backward(loss, scale_wrt_gas=False) if loop == "engine" else loss.backward()
        plain.backward(step)
        if dist.get_rank() == step % world:
            for own, wanted in zip(run.model.parameters(), plain.model.parameters(), strict=True):
                assert_close([own.grad.norm(), own.grad.clone()], [wanted.grad.norm(), wanted.grad])
        for either in (run, plain):
            if step % 3 == 2:
                nn.utils.clip_grad_value_(either.model.parameters(), 0.01)
                either.step()
        if loop == "engine" and step % 3 != 2:
            run.step()
    assert_close(run.weights(), plain.weights())


@every_stage
@every_loop
def test_clipping_waits_for_ranks_with_more_passes(world, stage, loop):
    start = mlp()
    plain, run = Plain(copy.deepcopy(start), sgd), Sharded(start, sgd, stage, loop)
    for rank in range(world):
        for index in range(rank + 1):
            (square(plain.model(rows(index, rank))) / world).backward()
    for index in range(dist.get_rank() + 1):
        loss = square(run.model(rows(index, dist.get_rank())))
        run.engine.backward(loss) if loop == "engine" else loss.backward()
    assert_close(*(nn.utils.clip_grad_norm_(either.model.parameters(), 0.01) for either in (run, plain)))
    for either in (run, plain):
        either.step()
    assert_close(run.weights(), plain.weights())


@every_stage
def test_a_gradient_stays_until_zero_grad(world, stage):
    def program(run):
        seen = []
        for step in range(3):
            run.backward(step)
            run.optimizer.step()
            seen.append(run.model[0].weight.grad.clone())
        kept = run.model[0].weight.grad
        run.optimizer.zero_grad()
        run.train([3])
        return [*seen, kept * 1]

    compare(program, stage, loop="plain")


@every_stage
def test_unused_parameters_have_no_gradient(world, stage):
    def program(run):
        run.backward(0, lambda model, inputs: square(run.model[2](inputs)))
        missing = [p.grad is None for p in run.model.parameters()]
        run.model[6].bias.grad = torch.ones(16)
        run.step()
        return missing

    compare(program, stage)


@every_stage
def test_gradients_that_ranks_set_differently_are_averaged(world, stage):
    def program(run):
        if not isinstance(run, Sharded):
            return run.train(range(2))
        for step in range(2):
            parameters = list(run.model.parameters())
            own = torch.autograd.grad(square(run.model(rows(step, dist.get_rank()))), parameters)
            for parameter, gradient in zip(parameters, own, strict=True):
                parameter.grad = gradient
            run.step()
        return None

    compare(program, stage, loop="plain")


def test_parameters_outside_the_optimizer_count_in_the_norm(world):
    def program(run):
        run.backward(0)
        norm = nn.utils.clip_grad_norm_(run.model.parameters(), 0.01)
        run.step()
        return norm

    compare(program, 3, optimizer=lambda model: sgd(model[4:]))


def test_a_large_part_outside_the_optimizer_says_that_it_has_no_gradient(world):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shardrun.model_changes, "_MOST_SPARE_NUMEL", 0)
        run = Sharded(mlp(), lambda model: sgd(model[4:]), 3)
    run.backward(0)
    with pytest.raises(shardrun.Error, match=r"0\.weight is in no optimizer"):
        nn.utils.clip_grad_norm_(run.model.parameters(), 0.01)


def test_a_change_on_one_rank_is_refused(world):
    run = Sharded(mlp(), sgd, 2)
    run.backward(0)
    with pytest.raises(shardrun.Error, match="rank 0 is changing a gradient"):
        run.model[0].weight.grad.zero_() if dist.get_rank() == 0 else run.step()


@pytest.mark.parametrize("stage", [1, 3])
def test_a_plain_backward_is_scaled_in_fp16(world, stage):
    def fast(model):
        return torch.optim.SGD(model.parameters(), 1e4)

    model = mlp(2)
    inputs = rows(0, dist.get_rank()).requires_grad_()
    (wanted,) = torch.autograd.grad(square(model(inputs)) * 1e-5, inputs)
    plain = Plain(copy.deepcopy(model), fast)
    start = plain.weights()
    run = Sharded(model, fast, stage, "plain", precision="fp16", fp16={"enabled": True, "loss_scale": 2**15})
    (square(model(inputs)) * 1e-5).backward()
    run.step()
    plain.train([0], lambda model, inputs: square(model(inputs)) * 1e-5)

    assert (inputs.grad - wanted).norm() < 0.01 * wanted.norm()
    for name, weight in run.weights().items():
        assert (weight - plain.weights()[name]).norm() < 0.01 * (plain.weights()[name] - start[name]).norm()


def test_clamping_does_not_hide_an_overflow(world):
    run = Sharded(mlp(), sgd, 2, precision="fp16", fp16={"enabled": True, "initial_scale_power": 30})
    before = run.weights()
    run.backward(0)
    for p in run.model.parameters():
        p.grad.nan_to_num_().clamp_(-1, 1)
    run.step()
    assert run.engine.skipped_steps == 1
    assert_close(run.weights(), before)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_plain_loop_gets_over_an_overflow(world, set_to_none):
    scales = {"enabled": True, "initial_scale_power": 26, "hysteresis": 1}
    run = Sharded(mlp(), sgd, 2, "plain", precision="fp16", fp16=scales)
    for _ in range(12):
        run.backward(0)
        nn.utils.clip_grad_norm_(run.model.parameters(), 1)
        run.optimizer.step()
        run.optimizer.zero_grad(set_to_none)
    assert run.engine.skipped_steps > 0 and run.engine.was_step_applied()


@pytest.mark.parametrize("fused", [False, True])
def test_the_programs_own_grad_scaler(world, fused):
    def program(run):
        scaler = torch.amp.GradScaler("cpu")
        for step in range(3):
            factor = math.inf if step == 1 else 1
            run.backward(
                step, lambda model, inputs, factor=factor: scaler.scale(square(model(inputs)) * factor)
            )
            scaler.step(run.optimizer)
            scaler.update()
            run.optimizer.zero_grad()
        return scaler.get_scale()

    compare(
        program,
        3,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1, fused=fused),
        loop="plain",
    )


def test_a_gradient_has_no_graph(world):
    run = Sharded(mlp(), sgd, 2, "plain")
    warnings.filterwarnings("ignore", "Using backward")
    square(run.model(rows(0, 0))).backward(create_graph=True)
    with pytest.raises(shardrun.Error, match="has no graph"):
        run.model[0].weight.grad.square().sum().backward()


@pytest.mark.parametrize("stage", [1, 3])
def test_engines_with_one_loss_share_a_scale_that_suits_both(world, stage):
    encoder, head = nn.Linear(16, 16), nn.Linear(16, 16)
    with torch.no_grad():
        encoder.weight /= 500
    plain = Plain(
        copy.deepcopy(nn.Sequential(encoder, head)), lambda model: torch.optim.SGD(model.parameters(), 0)
    )
    settings = config(stage, "fp16", fp16={"enabled": True, "hysteresis": 1})
    engines = [
        shardrun.initialize(model=part, optimizer=torch.optim.SGD(part.parameters(), 0), config=settings)[0]
        for part in (encoder, head)
    ]
    for _ in range(12):
        engines[1].backward(square(engines[1](engines[0](500 * rows(0, dist.get_rank())))))
        seen = [part.weight.grad.clone() for part in (encoder, head)]
        for engine in engines:
            engine.step()
    assert engines[0].skipped_steps > 0 and all(engine.was_step_applied() for engine in engines)
    plain.backward(0, lambda model, inputs: square(model(500 * inputs)))
    for gradient, part in zip(seen, plain.model, strict=True):
        assert (gradient - part.weight.grad).norm() < 0.01 * part.weight.grad.norm()
