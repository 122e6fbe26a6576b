"""Accelerate's loop with a DeepSpeedPlugin, against plain PyTorch."""

import copy

import pytest
import torch
from python.training import Pass, Unsharded, config, every_stage, mlp, mlp_loss, sgd, square


def plugin(stage, **keys):
    from accelerate import DeepSpeedPlugin

    return DeepSpeedPlugin(hf_ds_config=config(stage, **keys), zero3_init_flag=False)


def run(accelerator, model, optimizer, scheduler, steps, loss=mlp_loss):
    """Returns the last gradient's norm."""
    for step in steps:
        for index in range(accelerator.gradient_accumulation_steps):
            with accelerator.accumulate(model):
                accelerator.backward(loss(model, Pass(step, accelerator.process_index, index)))
                norm = accelerator.clip_grad_norm_(model.parameters(), 0.05)
                optimizer.step()
                if scheduler:
                    scheduler.step()
                # Under DeepSpeed this drops nothing that has been accumulated.
                model.zero_grad()
    return norm


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


@every_stage
def test_dummies_accumulation_clipping_and_saved_state(stage, tmp_path):
    from accelerate import Accelerator
    from accelerate.utils import DummyOptim, DummyScheduler

    model = mlp()
    reference = Unsharded(model, scheduler=halving, clip=0.05, accumulation=2).train(steps=range(4))
    block = {"type": "SGD", "params": {"lr": "auto", "weight_decay": "auto", "momentum": 0.9}}
    keys = {"optimizer": block, "gradient_clipping": 0.05, "gradient_accumulation_steps": 2}
    accelerator = Accelerator(deepspeed_plugin=plugin(stage, **keys), gradient_accumulation_steps=2)
    dummy = DummyOptim(model.parameters(), lr=0.05, weight_decay=0.01)
    prepared = accelerator.prepare(model, dummy, DummyScheduler(dummy, lr_scheduler_callable=halving))
    run(accelerator, *prepared, range(2))
    accelerator.save_state(tmp_path)
    run(accelerator, *prepared, [9])
    accelerator.load_state(tmp_path)
    assert run(accelerator, *prepared, range(2, 4)) == pytest.approx(reference.norm, rel=1e-4)
    assert accelerator.unwrap_model(prepared[0]) is model
    weights = accelerator.get_state_dict(prepared[0])
    if accelerator.is_main_process or stage < 3:
        reference.assert_matches(weights)


def test_offload_keeps_the_scripts_optimizer():
    from accelerate import Accelerator

    model = mlp()
    reference = Unsharded(model).train()
    accelerator = Accelerator(deepspeed_plugin=plugin(2, zero={"offload_optimizer": {"device": "cpu"}}))
    engine, optimizer = accelerator.prepare(model, sgd(model))
    run(accelerator, engine, optimizer, None, range(3))
    reference.assert_matches(engine)


def test_a_student_learns_from_a_teacher_with_a_plugin_of_its_own(tmp_path):
    from accelerate import Accelerator

    def distillation(teacher):
        def loss(model, at):
            inputs = at.randn(4, 16)
            with torch.no_grad():
                target = teacher(inputs)
            return square(model(inputs) - target)

        return loss

    student, teacher = mlp(), mlp()
    reference = Unsharded(student).train(distillation(copy.deepcopy(teacher)))
    accelerator = Accelerator(deepspeed_plugin={"student": plugin(2), "teacher": plugin(3)})
    student, optimizer = accelerator.prepare(student, sgd(student))
    accelerator.state.select_deepspeed_plugin("teacher")
    teacher = accelerator.prepare(teacher)
    accelerator.state.select_deepspeed_plugin("student")
    run(accelerator, student, optimizer, None, range(2), distillation(teacher))
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    run(accelerator, student, optimizer, None, [2], distillation(teacher))
    reference.assert_matches(student)
    accelerator.free_memory()
    reference.assert_matches(student.module.state_dict())


@pytest.mark.parametrize("has_config", [False, True])
def test_the_model_is_gathered_unless_the_script_has_forbidden_that(has_config):
    from accelerate import Accelerator, DeepSpeedPlugin

    key = "stage3_gather_16bit_weights_on_model_save"
    chosen = plugin(3, zero={key: "auto"}) if has_config else DeepSpeedPlugin(zero_stage=3)
    chosen.deepspeed_config["train_micro_batch_size_per_gpu"] = 1
    accelerator, model = Accelerator(deepspeed_plugin=chosen), mlp()
    expected = copy.deepcopy(model.state_dict())
    engine = accelerator.prepare(model)
    weights = accelerator.get_state_dict(engine)
    if accelerator.is_main_process:
        torch.testing.assert_close(weights, expected)
    chosen.deepspeed_config_process(**{f"zero_optimization.{key}": False})
    with pytest.raises(ValueError, match=key):
        accelerator.get_state_dict(engine)


def test_a_configuration_may_forbid_gathering_the_model():
    from accelerate import Accelerator

    accelerator = Accelerator(
        deepspeed_plugin=plugin(3, zero={"stage3_gather_16bit_weights_on_model_save": False})
    )
    with pytest.raises(ValueError, match="stage3_gather_16bit_weights_on_model_save"):
        accelerator.get_state_dict(accelerator.prepare(mlp()))
