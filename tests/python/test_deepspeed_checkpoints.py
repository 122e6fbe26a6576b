"""Continues runs that DeepSpeed itself saved on three ranks, and compares with how it went on itself."""

import os
import shutil

import pytest
import shardrun
import torch
from python.deepspeed_checkpoints.archive import edit, expected, initialize_as_deepspeed, unpack
from python.deepspeed_checkpoints.runs import CLIENT_STATE, RUNS, SAVED_AT, STEPS, Model
from python.training import assert_same
from shardrun.utils import safe_get_full_optimizer_state
from torch import nn

pytestmark = pytest.mark.parametrize("world", [2])
TAG = f"global_step{SAVED_AT}"
# Both trainers round each gradient to the compute type, but add them up in different orders.
TOLERANCES = {"fp32": 2e-6, "fp16": 1e-3, "bf16": 2e-3}


@pytest.fixture
def saved(tmp_path):
    return unpack(tmp_path)


def start(name, stage=None, **changes):
    return shardrun.initialize(**RUNS[name].arguments(seed=1, stage=stage) | changes)[0]


def assert_masters(engine, masters, tolerance=0):
    state = engine.full_state_dict()
    torch.testing.assert_close({name: state[name] for name in masters}, masters, rtol=0, atol=tolerance)


def on_rank_zero(change):
    shardrun.barrier()
    if torch.distributed.get_rank() == 0:
        change()
    shardrun.barrier()


def assert_refused(engine, folder, message, **options):
    before = engine.full_state_dict()
    with pytest.raises(shardrun.InputError, match=message):
        engine.load_checkpoint(folder, **options)
    assert_same(engine.full_state_dict(), before)
    assert engine.global_steps == 0


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("stage", [1, 3])
def test_the_run_goes_on_as_it_did_on_deepspeed(world, name, stage, saved):
    run, (then, final) = RUNS[name], expected(saved / name)
    # DeepSpeed's own configuration makes its schedulers as objects, and shardrun's does not.
    initialize = initialize_as_deepspeed if stage == run.stage % 2 * 2 + 1 else shardrun.initialize
    arguments = run.arguments(seed=0 if run.exclude_frozen else 1, stage=stage)
    if "elastic_checkpoint" in run.zero:
        # That layout has no settings, so the script must have the rate already.
        for group, rate in zip(arguments["optimizer"].param_groups, then["lr"], strict=True):
            group["lr"] = rate
    engine = initialize(**arguments)[0]
    assert engine.load_checkpoint(saved / name) == (str(saved / name / TAG), CLIENT_STATE)

    assert_masters(engine, then["masters"])
    parameters = dict(engine.module.named_parameters())
    for key, moment in then["exp_avg_sq"].items():
        assert safe_get_full_optimizer_state(parameters[key], "exp_avg_sq").equal(moment)
    assert (engine.global_steps, engine.micro_steps) == (SAVED_AT, 2 * SAVED_AT)
    assert engine.skipped_steps == then["skipped_steps"]
    assert engine.get_lr() == pytest.approx(then["lr"])
    assert engine._native.loss_scale() == then["loss_scale"]
    assert (engine.module.calls.item(), engine.module.label) == (2**40 + 2 * SAVED_AT, 0)

    run.train(engine, range(SAVED_AT, STEPS))
    assert_masters(engine, final["masters"], TOLERANCES[run.precision])
    assert engine.get_lr() == pytest.approx(final["lr"])
    assert engine._native.loss_scale() == final["loss_scale"]


@pytest.mark.parametrize("name", ["stage0_fp16", "stage2", "stage3"])
def test_the_switches(world, name, saved):
    then, _ = expected(saved / name)
    rates = start(name).get_lr()

    engine = start(name)
    assert engine.load_checkpoint(saved / name, load_module_only=True)[1] == CLIENT_STATE
    assert_masters(engine, then["masters"])
    assert (engine.global_steps, engine.get_lr(), len(engine.optimizer.state)) == (0, rates, 0)

    engine = start(name)
    engine.load_checkpoint(saved / name, load_optimizer_states=False)
    assert (engine.global_steps, engine.get_lr(), len(engine.optimizer.state)) == (SAVED_AT, then["lr"], 0)
    assert engine.optimizer.param_groups[0]["weight_decay"] == 0.1

    engine = start(name)
    engine.load_checkpoint(saved / name, TAG, load_lr_scheduler_states=False)
    assert (engine.get_lr(), engine.lr_scheduler.last_epoch) == (rates, 0)
    # At stage 0 in 16 bits, DeepSpeed makes the optimizer's state by a step with no gradient.
    updates = SAVED_AT - then["skipped_steps"] + (name == "stage0_fp16")
    assert engine.optimizer.state[engine.module.gain]["step"] == updates


def test_the_configurations_schedule_can_start_afresh(world, saved):
    engine = start("stage0")
    engine.load_checkpoint(saved / "stage0", load_lr_scheduler_states=False)
    assert engine.get_lr() == [0.002]


def test_an_engine_without_an_optimizer_takes_the_weights(world, saved):
    engine = start("stage3", optimizer=None, lr_scheduler=None)
    engine.load_checkpoint(saved / "stage3" / TAG)
    assert_masters(engine, expected(saved / "stage3")[0]["masters"])


@pytest.mark.parametrize("name", ["stage0_fp16", "stage3"])
def test_an_empty_group_which_deepspeed_drops(world, name, saved):
    arguments = RUNS[name].arguments(seed=1)
    groups = [{"params": group["params"]} for group in arguments["optimizer"].param_groups]
    optimizer = torch.optim.AdamW([{"params": []}, *groups], 0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
    engine = shardrun.initialize(**arguments | {"optimizer": optimizer, "lr_scheduler": scheduler})[0]
    engine.load_checkpoint(saved / name)
    assert scheduler.base_lrs == [0.5, 0.02, 0.02]
    RUNS[name].train(engine, range(SAVED_AT, STEPS))
    assert_masters(engine, expected(saved / name)[1]["masters"], TOLERANCES[RUNS[name].precision])


def test_what_does_not_fit_changes_nothing(world, saved):
    def with_model(change):
        model = Model()
        change(model)
        return start("stage0", 3, model=model)

    folder, weights_alone = saved / "stage3", {"load_module_only": True}
    engine = with_model(lambda model: setattr(model, "down", nn.Linear(7, 6)))
    assert_refused(engine, folder, r"down.weight has the shape \[5, 7\], and the model's \[6, 7\]")
    engine = with_model(lambda model: delattr(model, "mask"))
    assert_refused(engine, folder, "it has mask, which the model lacks")
    engine = with_model(lambda model: setattr(model, "more", nn.Linear(2, 2)))
    assert_refused(engine, folder, "it lacks more.weight")
    engine.load_checkpoint(folder, load_module_strict=False, **weights_alone)
    assert_masters(engine, expected(folder)[0]["masters"])

    assert_refused(start("stage0"), folder, "were in groups with different settings")
    assert_refused(start("stage1_sgd"), folder, r"this optimizer needs \[master, momentum_buffer\]")
    assert_refused(start("stage3_rmsprop"), folder, "has no alpha, so it is no RMSprop")
    assert_refused(start("stage3"), saved / "stage3_bf16_offload", "so it is no StepLR")
    assert_refused(start("stage3"), saved / "stage0", "1 groups, and this one 2")
    arguments = RUNS["stage0_fp16"].arguments(seed=1)
    arguments["optimizer"].param_groups[0]["params"].reverse()
    assert_refused(
        shardrun.initialize(**arguments)[0], saved / "stage0_fp16", "where this one has down.weight"
    )


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[torch._C.PyTorchFileReader(str(path)).get_record_offset("data/1")] ^= 1
    path.write_bytes(content)


def from_another_run(path):
    shutil.copy(path.parents[2] / "stage3_rmsprop" / TAG / path.name, path)


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def test_a_folder_that_cannot_be_read_is_an_error_with_the_cause(world, saved):
    optimizer, model = (
        "zero_pp_rank_2_mp_rank_00_optim_states.pt",
        "zero_pp_rank_1_mp_rank_00_model_states.pt",
    )
    faults = [
        (optimizer, os.unlink, f"{optimizer} is missing"),
        (model, os.unlink, f"{model} is missing"),
        (optimizer, lambda path: os.truncate(path, 3000), f"{optimizer} is truncated"),
        (optimizer, flip_a_bit, f"{optimizer} is damaged: .* checksum"),
        (model, flip_a_bit, f"{model} is damaged: .* checksum"),
        (optimizer, from_another_run, "different runs"),
        ("layer_01-model_00-model_states.pt", touch, "pipeline parallelism"),
        ("zero_pp_rank_0_mp_rank_01_optim_states.pt", touch, "tensor parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", touch, "mixture of experts"),
        ("zero/up.weight/fp32.pt", touch, "universal checkpoint"),
        ("offloaded_tensors/rank0/0.tensor.swp", touch, "NVMe"),
    ]
    engine = start("stage3")
    for number, (name, damage, message) in enumerate(faults):
        folder = saved / f"copy{number}"
        on_rank_zero(lambda: (shutil.copytree(saved / "stage3", folder), damage(folder / TAG / name)))  # noqa: B023
        assert_refused(engine, folder, message)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.makedirs, (str(self.path), 0o777, True)


def test_no_code_from_it_is_run(world, saved):
    folder, sign = saved / "stage2", saved / "sign"
    trap = {"trap": MakesAFolder(sign)}
    on_rank_zero(lambda: edit(folder / TAG / "zero_pp_rank_1_mp_rank_00_optim_states.pt", trap))
    start("stage2").load_checkpoint(folder)
    on_rank_zero(lambda: edit(folder / TAG / "mp_rank_00_model_states.pt", trap))
    engine = start("stage2")
    assert_refused(engine, folder, "holds os.makedirs.*weights_only=False")
    assert not sign.exists()
    shardrun.barrier()
    assert engine.load_checkpoint(folder, weights_only=False)[1] == CLIENT_STATE | {"trap": None}
    assert sign.exists()


@pytest.mark.parametrize("tag", [None, TAG])
@pytest.mark.parametrize("initialize", [shardrun.initialize, initialize_as_deepspeed])
def test_saving_beside_it_leaves_it_whole(world, tag, initialize, saved):
    folder, run = saved / "stage3", RUNS["stage3"]
    on_rank_zero(lambda: (folder / "zero_to_fp32.py").write_text("DeepSpeed's"))
    files = {path: path.read_bytes() for path in folder.rglob("*.p[ty]")}
    engine = initialize(**run.arguments(seed=1))[0]
    engine.load_checkpoint(folder)
    for step in (SAVED_AT, SAVED_AT + 1):
        run.train(engine, [step])
        engine.save_checkpoint(folder, tag)
    assert {path: path.read_bytes() for path in files} == files

    # A copy of the folder may have any times.
    on_rank_zero(lambda: list(map(os.utime, files)))
    resumed = initialize(**run.arguments(seed=2))[0]
    resumed.load_checkpoint(folder)
    assert resumed.global_steps == SAVED_AT + 2
    run.train(resumed, range(SAVED_AT + 2, STEPS))
    assert_masters(resumed, expected(folder)[1]["masters"], TOLERANCES["fp32"])


def test_deepspeed_has_saved_over_a_tag_of_ours(world, saved):
    folder, engine = saved / "stage3", start("stage3")
    engine.save_checkpoint(folder, TAG)
    on_rank_zero(lambda: os.utime(next(folder.rglob("manifest.json")), (-1, -1)))
    engine.load_checkpoint(folder)
    assert engine.global_steps == SAVED_AT


def test_saving_over_its_folder_as_lightning_does(world, saved):
    engine = start("stage2")
    engine.load_checkpoint(saved / "stage2")
    RUNS["stage2"].train(engine, [SAVED_AT])
    engine.save_checkpoint(saved, "stage2", save_latest=False)
    for tag, steps in [(TAG, SAVED_AT), (None, SAVED_AT + 1)]:
        engine.load_checkpoint(saved / "stage2", tag)
        assert engine.global_steps == steps


def test_lightning_fits_from_it(world, saved):
    pl = pytest.importorskip("lightning.pytorch")
    from python.test_lightning import make_trainer

    class Module(Model, pl.LightningModule):
        def training_step(self, tokens, _index):
            return self(tokens)

        def configure_optimizers(self):
            trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
            return torch.optim.AdamW([{"params": [p for p in trained if p.dim() == dim]} for dim in (2, 1)])

    def fit(**arguments):
        trainer = make_trainer(world, saved, "deepspeed_stage_3", max_epochs=1)
        trainer.fit(Module(), torch.utils.data.DataLoader(torch.arange(world)), **arguments)
        return trainer

    # Lightning gives DeepSpeed all of its state but these two, as the client state.
    state = fit()._checkpoint_connector.dump_checkpoint()
    del state["state_dict"], state["optimizer_states"]
    folder = saved / "stage2"
    on_rank_zero(lambda: edit(folder / TAG / "mp_rank_00_model_states.pt", state))
    trainer, (then, _) = fit(ckpt_path=folder), expected(folder)
    assert (trainer.global_step, trainer.strategy.engine.get_lr()) == (1, then["lr"])
    assert_masters(trainer.strategy.engine, then["masters"])
