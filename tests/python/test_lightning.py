"""The Lightning strategy, under both of Lightning's package names."""

import copy
import importlib
import json
import logging
import warnings

import pytest
import shardrun
import torch
from python.recurrent import Forecaster, adam, forecast_batch, forecast_loss
from python.training import LOSS_SCALE, Pass, Unsharded, assert_same, sgd
from torch import nn

pl = pytest.importorskip("lightning.pytorch")

from shardrun.lightning import ShardrunStrategy, strategy_class  # noqa: E402

BUDGET = {
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 400,
        "stage3_max_live_parameters": 800,
        "stage3_param_persistence_threshold": 0,
    }
}
# What Lightning says under any strategy.
ADVICE = [
    "LeafSpec",
    "`srun` command",
    "many workers",
    "Using `DistributedSampler`",
    "exists and is not empty",
    "callbacks used to create",
    "overrides the configure_model",
]
two_ranks = pytest.mark.parametrize("world", [2])


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def make_module(package=pl, optimizer=sgd, scheduler=None, accumulation=1, late=False):
    """Each epoch is two steps. A batch is a number, from which the module makes the reference's data."""

    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = None if late else Forecaster()

        def configure_model(self):
            self.model = self.model or nn.Sequential(Forecaster(), nn.Linear(1, 5000), nn.Linear(5000, 1))

        def train_dataloader(self):
            return list(range(2 * accumulation))

        def training_step(self, number, _index):
            step, index = divmod(number, accumulation)
            return self.loss(forecast_batch(Pass(2 * self.current_epoch + step, self.global_rank, index)))

        def val_dataloader(self):
            return torch.utils.data.DataLoader([forecast_batch(Pass(99, 0))] * self.trainer.world_size, None)

        def validation_step(self, batch, _index):
            assert batch[0].dtype == torch.float32 and self.dtype == next(self.parameters()).dtype
            self.log("loss", self.loss(batch), sync_dist=True, batch_size=4)

        def loss(self, batch):
            return nn.functional.mse_loss(self.model(batch[0]).float(), batch[1].float())

        def configure_optimizers(self):
            made = optimizer(self)
            schedule = (
                {"lr_scheduler": {"scheduler": scheduler(made), "interval": "step"}} if scheduler else {}
            )
            return {"optimizer": made} | schedule

    return Module()


def make_trainer(world, folder, strategy, package=pl, **options):
    for name in ("lightning", "pytorch_lightning", "lightning_fabric"):
        for logger in (name, f"{name}.pytorch", f"{name}.fabric"):
            logging.getLogger(logger).setLevel(logging.WARNING)
    for advice in ADVICE:
        warnings.filterwarnings("ignore", f".*{advice}")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = quiet | {"max_epochs": 2, "enable_checkpointing": False, "default_root_dir": folder}
    return package.Trainer(accelerator="cpu", devices=world, strategy=strategy, **defaults | options)


def weights_of(trainer):
    return {
        name.removeprefix("model."): value
        for name, value in trainer.strategy.engine.full_state_dict().items()
    }


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_the_gru_in_fp16_at_stage_3_with_offload_and_the_users_adam(world, package, tmp_path):
    offload = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    config = {"zero_optimization": BUDGET["zero_optimization"] | offload}
    strategy = strategy_class(package)(config=config, loss_scale=LOSS_SCALE)
    package = importlib.import_module(package)
    module = make_module(package, adam)
    reference = Unsharded(module.model, "fp16", adam).train(forecast_loss, range(4))
    trainer = make_trainer(world, tmp_path, strategy, package, precision="16-mixed")
    trainer.fit(module)
    reference.assert_matches(weights_of(trainer))


@two_ranks
@pytest.mark.parametrize("name", ["1", "2", "2_offload", "3", "3_offload"])
def test_deepspeeds_names_with_the_trainers_clipping_and_accumulation(world, name, tmp_path):
    module = make_module(scheduler=halving, accumulation=2)
    reference = Unsharded(module.model, scheduler=halving, clip=0.1, accumulation=2).train(
        forecast_loss, range(4)
    )
    trainer = make_trainer(
        world, tmp_path, f"deepspeed_stage_{name}", gradient_clip_val=0.1, accumulate_grad_batches=2
    )
    trainer.fit(module)
    assert reference.norm > 0.1 and trainer.strategy.engine.zero_optimization_stage() == int(name[0])
    reference.assert_matches(weights_of(trainer))
    expected = forecast_loss(reference.masters, Pass(99, 0, sharded=False)).item()
    assert trainer.validate(module, verbose=False)[0]["loss"] == pytest.approx(expected, rel=1e-4)


def test_the_configuration_may_come_from_the_environment(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(BUDGET), encoding="utf-8-sig")
    monkeypatch.setenv("PL_DEEPSPEED_CONFIG_PATH", str(tmp_path / "config.json"))
    assert ShardrunStrategy().config == BUDGET


def test_validating_first_then_fitting_in_bf16(world, tmp_path):
    # An engine that only evaluates keeps no more than the compute type.
    module = make_module().bfloat16().float()
    reference = Unsharded(module.model, "bf16").train(forecast_loss, range(4))
    trainer = make_trainer(world, tmp_path, ShardrunStrategy(config=BUDGET), precision="bf16-mixed")
    trainer.validate(module, verbose=False)
    trainer.fit(module)
    reference.assert_matches(weights_of(trainer))


def test_a_resumed_fit_gives_the_bits_of_an_unbroken_one(world, tmp_path):
    def fit(folder, epochs, resume=None):
        torch.manual_seed(0)
        saver = pl.callbacks.ModelCheckpoint(tmp_path / folder, save_last=True)
        strategy = ShardrunStrategy(config=BUDGET)
        trainer = make_trainer(
            world, tmp_path, strategy, max_epochs=epochs, callbacks=saver, enable_checkpointing=True
        )
        trainer.fit(make_module(optimizer=adam, scheduler=halving), ckpt_path=resume)
        return trainer

    unbroken = fit("unbroken", 3)
    fit("broken", 1)
    assert_same(weights_of(fit("broken", 3, "last")), weights_of(unbroken))
    assert sorted(path.name for path in (tmp_path / "unbroken").iterdir()) == [
        "epoch=2-step=6.ckpt",
        "last.ckpt",
    ]

    fresh = make_trainer(world, tmp_path, "deepspeed_stage_2")
    fresh.validate(make_module(), ckpt_path=unbroken.checkpoint_callback.best_model_path, verbose=False)
    assert_same(weights_of(fresh), weights_of(unbroken))


@two_ranks
def test_a_checkpoint_of_the_weights_alone_is_an_ordinary_file(world, tmp_path):
    module, path = make_module(), tmp_path / "weights.ckpt"
    trainer = make_trainer(world, tmp_path, "deepspeed_stage_3", max_epochs=1)
    trainer.fit(module)
    trainer.save_checkpoint(path, weights_only=True)
    assert_same(dict(type(module).load_from_checkpoint(path).model.state_dict()), weights_of(trainer))
    fresh = make_trainer(world, tmp_path, "deepspeed_stage_3")
    fresh.validate(make_module(), ckpt_path=path, verbose=False)
    assert_same(weights_of(fresh), weights_of(trainer))

    module.on_save_checkpoint = lambda checkpoint: checkpoint["state_dict"].pop("model.gru.bias_hh_l0")
    trainer.save_checkpoint(path, weights_only=True)
    assert module.state_dict().keys() - torch.load(path)["state_dict"].keys() == {"model.gru.bias_hh_l0"}


@two_ranks
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_checkpoints_keep_what_a_callback_makes_of_the_weights(world, precision, tmp_path):
    def fit(folder, epochs, resume=None):
        torch.manual_seed(0)
        callbacks = [pl.callbacks.WeightAveraging(), pl.callbacks.ModelCheckpoint(tmp_path / folder, "last")]
        options = {"callbacks": callbacks, "enable_checkpointing": True, "precision": precision}
        trainer = make_trainer(world, tmp_path, ShardrunStrategy(config=BUDGET), max_epochs=epochs, **options)
        trainer.fit(make_module(), ckpt_path=resume)
        return trainer

    unbroken, first = fit("unbroken", 2), fit("broken", 1)
    if precision == "32-true":
        torch.manual_seed(0)
        reference = Unsharded(make_module().model)
        steps = [
            copy.deepcopy(reference.train(forecast_loss, [step]).masters.state_dict()) for step in range(2)
        ]
        average = {name: (steps[0][name] + steps[1][name]) / 2 for name in steps[0]}
        torch.testing.assert_close(weights_of(first), average)
    fresh = make_trainer(world, tmp_path, "deepspeed_stage_2", precision=precision)
    fresh.validate(make_module(), ckpt_path=tmp_path / "broken/last.ckpt", verbose=False)
    # At its end, the callback has written the average in the compute type.
    assert_same(dict(fresh.lightning_module.state_dict()), dict(first.lightning_module.state_dict()))
    assert_same(weights_of(fit("broken", 2, tmp_path / "broken/last.ckpt")), weights_of(unbroken))


@two_ranks
def test_configure_model_builds_without_memory(world, tmp_path):
    def optimizer(module):
        assert shardrun._native.is_init_sharded(module.model[1].weight)
        return adam(module)

    module = make_module(optimizer=optimizer, late=True)
    trainer = make_trainer(world, tmp_path, "deepspeed_stage_3", max_epochs=1)
    trainer.fit(module)
    assert trainer.strategy.engine.global_steps == 2


@two_ranks
def test_manual_optimization(world, tmp_path):
    module = make_module()
    reference = Unsharded(module.model, clip=0.1).train(forecast_loss, range(4))
    automatic = module.training_step

    def training_step(number):
        module.manual_backward(automatic(number + 1, 0))
        module.optimizers().zero_grad()
        module.manual_backward(automatic(number, 0))
        module.clip_gradients(module.optimizers(), 0.1)
        module.optimizers().step()

    module.automatic_optimization, module.training_step = False, training_step
    trainer = make_trainer(world, tmp_path, ShardrunStrategy(config=BUDGET))
    trainer.fit(module)
    reference.assert_matches(weights_of(trainer))


@two_ranks
def test_what_the_engine_cannot_do_is_named(world, tmp_path):
    with pytest.raises(shardrun.InputError, match="no argument stages"):
        ShardrunStrategy(stages=3)
    with pytest.raises(shardrun.InputError, match="bf16.enabled is True, but the Trainer's precision is 32"):
        make_trainer(world, tmp_path, ShardrunStrategy(config={"bf16": {"enabled": True}})).fit(make_module())
    with pytest.raises(shardrun.InputError, match="gradient_clipping is 2, but .* gradient_clip_val is 1"):
        strategy = ShardrunStrategy(config={"gradient_clipping": 2})
        make_trainer(world, tmp_path, strategy, gradient_clip_val=1).fit(make_module())


def fit_by_ddp_and_by_the_engine(world, folder, make, ddp="ddp", **options):
    """`make` gives a module, and the Trainer's callbacks."""
    trained = []
    for strategy in (ddp, ShardrunStrategy(config=BUDGET)):
        torch.manual_seed(0)
        module, callbacks = make()
        make_trainer(world, folder, strategy, callbacks=callbacks, **options).fit(module)
        trained.append(dict(module.state_dict()))
    torch.testing.assert_close(trained[1], trained[0], rtol=0, atol=1e-6)
    torch.manual_seed(0)
    assert not any(torch.equal(trained[0][name], value) for name, value in make()[0].state_dict().items())


@two_ranks
@pytest.mark.parametrize("algorithm", ["value", "norm"])
@pytest.mark.parametrize("optimizer", ["Adam", "RMSprop"])
def test_clipping_with_a_fused_optimizer_and_with_any_other(world, algorithm, optimizer, tmp_path):
    def make_optimizer(module):
        return getattr(torch.optim, optimizer)(module.parameters(), lr=1e-2, eps=1e-2)

    options = {"gradient_clip_val": 0.02, "gradient_clip_algorithm": algorithm, "accumulate_grad_batches": 2}
    fit_by_ddp_and_by_the_engine(
        world, tmp_path, lambda: (make_module(optimizer=make_optimizer, accumulation=2), []), **options
    )


@two_ranks
def test_two_optimizers_take_turns(world, tmp_path):
    def make():
        module = make_module()
        automatic = module.training_step

        def training_step(number):
            for optimizer in module.optimizers():
                with optimizer.toggle_model():
                    optimizer.zero_grad()
                    module.manual_backward(automatic(number, 0))
                    module.clip_gradients(optimizer, 0.05)
                    optimizer.step()

        module.automatic_optimization, module.training_step = False, training_step
        module.configure_optimizers = lambda: [adam(module.model.gru), adam(module.model.head)]
        return module, []

    fit_by_ddp_and_by_the_engine(world, tmp_path, make, "ddp_find_unused_parameters_true")


class Unfreezing(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.model.gru)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.model.gru, optimizer, initial_denom_lr=2)


@two_ranks
def test_a_callback_unfreezes_a_part_and_a_resumed_fit_goes_on_with_it(world, tmp_path):
    def fit(epochs, resume=None):
        torch.manual_seed(0)
        module = make_module(optimizer=lambda module: adam(module.model.head))
        trainer = make_trainer(
            world, tmp_path, "deepspeed_stage_3", callbacks=Unfreezing(), max_epochs=epochs
        )
        trainer.fit(module, ckpt_path=resume)
        return trainer

    torch.manual_seed(0)
    model = Forecaster()
    optimizer = adam(model.head)
    for step in range(6):
        if step == 2:
            optimizer.add_param_group({"params": model.gru.parameters(), "lr": 5e-3})
        model.zero_grad()
        sum(forecast_loss(model, Pass(step, rank)) / world for rank in range(world)).backward()
        optimizer.step()
    torch.testing.assert_close(weights_of(fit(3)), dict(model.state_dict()), rtol=0, atol=1e-6)
    fit(2).save_checkpoint(tmp_path / "half.ckpt")
    assert_same(weights_of(fit(3, tmp_path / "half.ckpt")), weights_of(fit(3)))


@two_ranks
def test_a_callback_changes_the_accumulation(world, tmp_path):
    scheduler = pl.callbacks.GradientAccumulationScheduler
    fit_by_ddp_and_by_the_engine(world, tmp_path, lambda: (make_module(), [scheduler({0: 2, 1: 1})]))
