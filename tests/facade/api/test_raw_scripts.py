"""DeepSpeed's own calls, against plain PyTorch."""

import argparse
import copy
import functools
import json

import numpy
import pytest
import shardrun
import torch
import torch.distributed as dist
from python.training import (
    Pass,
    Unsharded,
    assert_same,
    config,
    every_stage,
    mlp,
    mlp_loss,
    sgd,
    square,
    train,
)
from torch import nn
from torch.utils.checkpoint import checkpoint


def start(model, stage=3, precision="fp32", optimizer=sgd, scheduler=None, **keys):
    import deepspeed

    settings = config(stage, precision, **keys)
    return deepspeed.initialize(
        None, model, optimizer and optimizer(model), None, None, scheduler, config=settings
    )[0]


ADAM = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}


@pytest.mark.parametrize(
    ("name", "settings", "plain"),
    [
        ("adam.DeepSpeedCPUAdam", ADAM, "AdamW"),
        ("adam.DeepSpeedCPUAdam", ADAM | {"adamw_mode": False}, "Adam"),
        ("adam.FusedAdam", ADAM, "AdamW"),
        ("adam.FusedAdam", ADAM | {"adam_w_mode": False}, "Adam"),
        ("adagrad.DeepSpeedCPUAdagrad", {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}, "Adagrad"),
        ("lamb.FusedLamb", ADAM, None),
        (
            "lamb.FusedLamb",
            ADAM | {"eps_inside_sqrt": True, "max_coeff": 0.3, "bias_correction": False},
            None,
        ),
        ("lion.FusedLion", {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1}, None),
        ("lion.DeepSpeedCPULion", {"lr": 0.01}, None),
    ],
)
def test_the_optimizers_are_fused_and_make_their_plain_update(name, settings, plain):
    import deepspeed

    module, kind = name.split(".")
    ours = functools.partial(getattr(getattr(deepspeed.ops, module), kind), **settings)
    shared = {key: value for key, value in settings.items() if not key.endswith("_mode")}
    theirs = functools.partial(getattr(torch.optim, plain), **shared) if plain else ours
    model = mlp()
    reference = Unsharded(model, optimizer=lambda model: theirs(model.parameters())).train()
    engine = train(start(model, optimizer=lambda model: ours(model.parameters())))
    assert engine._stepping.main.is_fused()
    reference.assert_matches(engine)


def test_adam_without_bias_correction_needs_an_engine():
    from deepspeed.ops.adam import FusedAdam

    model = mlp()
    with pytest.raises(shardrun.InputError, match="bias_correction"):
        FusedAdam(mlp().parameters(), bias_correction=False).step()
    reference = Unsharded(model)
    reference.backward(mlp_loss, 0)
    engine = start(model, optimizer=lambda model: FusedAdam(model.parameters(), 0.01, False, eps=1e-3))
    weights = train(engine, steps=[0]).full_state_dict()
    for name, p in reference.masters.named_parameters():
        expected = p - 0.01 * 0.1 * p.grad / (0.001**0.5 * p.grad.abs() + 1e-3)
        torch.testing.assert_close(weights[name], expected)


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("WarmupLR", {"warmup_num_steps": 4, "warmup_min_lr": 0.001}),
        ("WarmupDecayLR", {"warmup_num_steps": 3, "total_num_steps": 8, "warmup_type": "linear"}),
        ("WarmupCosineLR", {"warmup_num_steps": 3, "total_num_steps": 8, "warmup_min_ratio": 0.1}),
        ("LRRangeTest", {"lr_range_test_step_size": 3, "lr_range_test_staircase": True}),
        (
            "OneCycle",
            {
                "cycle_min_lr": 0.01,
                "cycle_max_lr": 0.1,
                "cycle_first_step_size": 3,
                "cycle_second_step_size": 4,
            }
            | {
                "cycle_second_stair_count": 2,
                "decay_step_size": 2,
                "decay_lr_rate": 0.5,
                "decay_mom_rate": 0.01,
            },
        ),
    ],
)
def test_a_scheduler_has_the_rates_of_the_engines_own_and_takes_over_from_it(kind, params, tmp_path):
    keys = {
        "optimizer": {"type": "Adam", "params": {"lr": 0.02}},
        "scheduler": {"type": kind, "params": params},
    }
    native = shardrun.initialize(model=mlp(1), config=config(1, **keys))[0]
    engine, later = (initialize(mlp(1), config(1, **keys)) for _ in range(2))
    assert type(engine.lr_scheduler).__name__ == kind
    for step in range(10):
        assert engine.lr_scheduler.get_last_lr() == pytest.approx(native.get_lr())
        assert engine.get_mom()[0] == pytest.approx(native.optimizer.param_groups[0]["betas"])
        train(engine, steps=[step]), train(native, steps=[step])
    native.save_checkpoint(tmp_path)
    later.load_checkpoint(tmp_path)
    assert later.lr_scheduler.state_dict() == {"last_batch_iteration": 9}


def initialize(model, settings, **arguments):
    import deepspeed

    return deepspeed.initialize(model=model, config=settings, **arguments)[0]


def test_the_configuration_may_name_pytorchs_optimizers_and_schedulers():
    model = mlp()
    reference = Unsharded(
        model,
        optimizer=lambda model: torch.optim.RMSprop(model.parameters(), 0.01, eps=1e-3),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
    )
    blocks = {
        "optimizer": {"type": "RMSprop", "params": {"lr": 0.01, "eps": 1e-3}},
        "scheduler": {"type": "StepLR", "params": {"step_size": 1, "gamma": 0.5}},
    }
    reference.train().assert_matches(train(initialize(model, config(3, **blocks))))


class Recomputed(nn.Module):
    """No parameter is in the graph that a backward pass starts with."""

    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, inputs):
        return checkpoint(self.layers, inputs.requires_grad_(), use_reentrant=True)


@pytest.mark.parametrize(
    ("stage", "precision", "make"),
    [(1, "fp32", mlp), (2, "fp16", mlp), (3, "bf16", mlp), (3, "fp32", Recomputed)],
)
def test_a_plain_backward_is_divided_by_the_accumulation_steps(stage, precision, make):
    model = make()
    reference = Unsharded(model, precision, accumulation=3).train(steps=range(2))
    engine = start(model, stage, precision, gradient_accumulation_steps=3)
    for step in range(2):
        for index in range(3):
            loss = mlp_loss(engine, Pass(step, engine.global_rank, index))
            if index == 1:
                assert engine.backward(loss) == loss / 3
            else:
                engine.scale(loss).backward()
            engine.step()
    reference.assert_matches(engine)
    outside = torch.ones(2, requires_grad=True)
    outside.sum().backward()
    assert_same(outside.grad, torch.ones(2))


def test_a_plain_backward_from_outputs_is_divided_too():
    model = mlp()
    reference = Unsharded(model, accumulation=2).train(steps=[0])
    engine = start(model, gradient_accumulation_steps=2)
    for index in range(2):
        outputs = engine(Pass(0, engine.global_rank, index).randn(4, 16))
        cut = outputs.detach().requires_grad_()
        square(cut).backward()
        outputs.backward(cut.grad)
        engine.step()
    reference.assert_matches(engine)
    other = start(mlp(), gradient_accumulation_steps=3)
    with pytest.raises(shardrun.Error, match=r"engines with \[2, 3\] accumulation steps"):
        other(engine(torch.ones(4, 16))).sum().backward()


def test_activation_checkpointing_keeps_the_gradient():
    import deepspeed

    def loss(model, at):
        outputs = at.randn(4, 16)
        for layer in model.module:
            outputs = deepspeed.checkpointing.checkpoint(lambda x, layer=layer: (layer(x),), outputs)
        return square(outputs)

    deepspeed.checkpointing.configure(None, partition_activations=True)
    assert deepspeed.checkpointing.is_configured()
    model = mlp()
    Unsharded(model).train().assert_matches(train(start(model), loss))


def test_an_overflow_shows_on_the_optimizer_and_holds_the_scheduler():
    from deepspeed.runtime.lr_schedules import WarmupLR

    engine = start(
        mlp(), 2, scheduler=WarmupLR, fp16={"enabled": True, "initial_scale_power": 8, "hysteresis": 1}
    )
    optimizer = engine.optimizer
    for factor, overflow, scale, position in [(1e9, True, 128, -1), (1, False, 128, 0)]:
        train(engine, lambda model, at, factor=factor: factor * mlp_loss(model, at), [0])
        assert (optimizer.overflow, optimizer.cur_scale) == (overflow, scale)
        assert engine.lr_scheduler.last_batch_iteration == position
        assert (engine.get_global_grad_norm() == 0) if overflow else (0 < engine.get_global_grad_norm() < 1)
    assert isinstance(optimizer.optimizer, torch.optim.SGD) and not hasattr(optimizer.optimizer, "optimizer")


@every_stage
def test_checkpoints_have_deepspeeds_tags_and_a_tag_is_overwritten(stage, tmp_path):
    model = mlp()
    reference, twin = Unsharded(model).train(steps=range(4)), copy.deepcopy(model)
    engine = start(model, stage)
    assert engine.load_checkpoint(tmp_path) == (None, None)
    assert train(engine, steps=range(2)).save_checkpoint(tmp_path, client_state={"epoch": 1}) is True
    assert (tmp_path / "latest").read_text() == "global_step2"
    train(engine, steps=[7]).save_checkpoint(tmp_path, "best", save_latest=False)
    resumed = start(twin, stage)
    assert resumed.load_checkpoint(tmp_path)[1] == {"epoch": 1}
    for _ in range(2):
        resumed.save_checkpoint(tmp_path, "best")
    assert len(list((tmp_path / "best").glob("*/manifest.json"))) == 1
    engine.load_checkpoint(tmp_path)
    assert (engine.global_steps, engine.global_samples) == (2, 16)
    reference.assert_matches(train(engine, steps=range(2, 4)))


def test_the_consolidated_model_has_ties_and_may_lack_what_is_frozen(tmp_path):
    from safetensors.torch import load_file

    model = mlp(3)
    model[2].weight = model[0].weight
    model[4].requires_grad_(False)
    engine = train(start(model, 3, "bf16"))
    expected = {name: tensor.bfloat16() for name, tensor in engine.full_state_dict().items()}
    state = engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=True)
    if engine.global_rank == 0:
        assert_same(dict(state), {name: tensor for name, tensor in expected.items() if name[0] != "4"})
        assert state["0.weight"].data_ptr() == state["2.weight"].data_ptr()
    else:
        assert state is None
    engine.save_16bit_model(tmp_path, "model.safetensors")
    assert_same(load_file(tmp_path / "model.safetensors"), expected)


@pytest.mark.parametrize("form", ["block", "decorator", "module", "initialize inside"])
def test_zero_init_gives_the_plain_values_in_the_configured_type(form):
    import deepspeed

    expected = {name: tensor.bfloat16() for name, tensor in mlp().state_dict().items()}
    torch.manual_seed(0)
    init = functools.partial(deepspeed.zero.Init, config_dict_or_path=config(3, "bf16"), remote_device="cpu")
    if form == "decorator":
        model = init()(mlp)()
    elif form == "module":
        init(module=(model := mlp()))
    else:
        with init(), deepspeed.zero.Init(enabled=False):
            model = mlp()
            if form != "block":
                start(model, 3, "bf16")
    assert all(hasattr(parameter, "ds_id") for parameter in model.parameters())
    assert_same({name: tensor.clone() for name, tensor in model.state_dict().items()}, expected)


def test_only_parameters_at_stage_3_have_the_attributes():
    from deepspeed import zero
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    assert not any(hasattr(model[0].weight, "ds_id") for model in (mlp(), start(mlp(), 2).module))
    model = nn.Linear(3, 5)
    whole = model.weight.detach().clone()
    weight = start(model, zero={"stage3_param_persistence_threshold": 100}).module.weight
    assert (weight.ds_shape, weight.ds_numel, weight.partition_numel()) == ((5, 3), 15, 8)
    assert weight.ds_tensor.tolist() == [*whole.flatten().tolist(), 0][8 * dist.get_rank() :][:8]
    with pytest.raises(shardrun.InputError, match="ds_tensor is a copy"):
        weight.ds_tensor.data.zero_()
    gather = zero.GatheredParameters(iter([weight, weight, None, torch.ones(1)]), modifier_rank=1)
    for turn in range(2):
        assert weight.ds_status == ZeroParamStatus.NOT_AVAILABLE
        with gather:
            assert weight.ds_status == ZeroParamStatus.AVAILABLE
            weight.data.fill_(turn + dist.get_rank())
        assert_same(weight.detach().clone(), torch.full((5, 3), turn + 1.0))


def test_the_safe_functions_read_and_write_whole_and_local_state():
    from deepspeed import utils

    model = mlp(1)
    reference = Unsharded(model)
    reference.backward(mlp_loss, 0)
    engine, weight, own = (
        start(model),
        model[0].weight,
        slice(128 * dist.get_rank(), 128 * dist.get_rank() + 128),
    )
    gradient, before = reference.masters[0].weight.grad, utils.safe_get_full_fp32_param(weight)
    engine.backward(mlp_loss(engine, Pass(0, engine.global_rank)))
    torch.testing.assert_close(utils.safe_get_full_grad(weight), gradient)
    utils.safe_set_local_grad(weight, 2 * utils.safe_get_local_grad(weight))
    utils.safe_update_full_grad_vectorized([weight], lambda values, _parameter: values + 1)
    engine.step()
    change = 2 * gradient + 1 + 0.01 * before
    torch.testing.assert_close(
        utils.safe_get_local_fp32_param(weight), (before - 0.05 * change).flatten()[own]
    )
    torch.testing.assert_close(utils.safe_get_full_optimizer_state(weight, "momentum_buffer"), change)
    assert utils.safe_get_full_fp32_param(nn.Parameter(torch.ones(1))) is None


def test_a_configuration_is_read_as_leniently_as_by_deepspeed(tmp_path):
    import deepspeed

    settings = {
        "train_batch_size": numpy.int64(8),
        "steps_per_print": float("inf"),
        "epochs": 3,
        "zero_optimization.reduce_bucket_size": 5,
        "zero_optimization": dict.fromkeys(["sub_group_size", "stage3_max_reuse_distance"], "auto")
        | {"stage": 3},
        "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 0}},
        "tensor_parallel": {"autotp_size": 1},
        "hybrid_engine": {"enabled": False, "max_out_tokens": 512},
        "data_types": {"grad_accum_dtype": None},
    }
    before = copy.deepcopy(settings)
    engine = initialize(mlp(), settings)
    assert engine.config is settings and settings == before
    assert (engine.get_batch_info(), engine.optimizer, engine.lr_scheduler) == ((8, 4, 1), None, None)

    file = tmp_path / f"{dist.get_rank()}.json"
    file.write_text('{ // a comment\n "train_batch_size": 4, "note": "a // b,]", /* another */ }')
    parser = deepspeed.add_tuning_arguments(deepspeed.add_config_arguments(argparse.ArgumentParser()))
    engine = initialize(mlp(), None, args=parser.parse_args(["--deepspeed", "--deepspeed_config", str(file)]))
    assert engine.config == {"train_batch_size": 4, "note": "a // b,]"}
    for source, message in [("none.json", "neither a file"), (json.dumps(before, default=int)[:-1], "JSON")]:
        with pytest.raises(shardrun.InputError, match=message):
            initialize(mlp(), source)
    with pytest.raises(shardrun.InputError, match="scheduler WarmupLR is not valid.*warmup_steps"):
        initialize(
            mlp(),
            config(
                0, optimizer={"type": "SGD"}, scheduler={"type": "WarmupLR", "params": {"warmup_steps": 1}}
            ),
        )


def test_autocast_computes_in_bf16_over_fp32_weights():
    def loss(model, at):
        with torch.autocast("cpu", torch.bfloat16):
            outputs = model(at.randn(4, 16))
        return square(outputs)

    model = mlp()
    reference = Unsharded(model).train(loss, [0])
    reference.assert_matches(
        train(start(model, torch_autocast={"enabled": True, "dtype": "bfloat16"}), steps=[0])
    )


def test_an_earlier_engine_follows_the_model_to_its_next():
    model = mlp()
    reference, earlier = Unsharded(model).train(), start(model, optimizer=None)
    earlier.destroy()
    reference.assert_matches(train(start(model)))
    with torch.no_grad():
        torch.testing.assert_close(earlier(torch.ones(16)), reference.masters(torch.ones(16)))
