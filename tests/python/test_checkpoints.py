"""Checkpoints from Python, which have the format of `shardrun train`'s."""

import json

import pytest
import shardrun
import torch
from python.architectures import build
from python.training import assert_same, config, every_precision, every_stage, mlp, start, train
from safetensors.torch import load_file
from support import jobs
from torch import nn

pytestmark = pytest.mark.parametrize("world", [2])


class Counted(nn.Identity):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return inputs

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, calls):
        self.calls = calls


def scheduled_engine(stage, precision):
    model = nn.Sequential(mlp(), nn.BatchNorm1d(16), Counted())
    model[0][6].weight = model[0][0].weight
    model[0][2].requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    settings = config(stage, precision, gradient_accumulation_steps=2)
    return shardrun.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=settings)[0]


@every_stage
@every_precision
def test_a_resumed_run_gives_the_bits_of_an_unbroken_one(world, stage, precision, tmp_path):
    unbroken = train(scheduled_engine(stage, precision), steps=[0, 1])
    unbroken.save_checkpoint(tmp_path, client_state={"epoch": 7})
    train(unbroken, steps=[2, 3])

    resumed = scheduled_engine(stage, precision)
    assert resumed.load_checkpoint(tmp_path) == (str(tmp_path / "checkpoint-2"), {"epoch": 7})
    assert (resumed.global_steps, resumed.micro_steps) == (2, 4)
    assert_same(train(resumed, steps=[2, 3]).full_state_dict(), unbroken.full_state_dict())


def test_another_stage_loads_it(world, tmp_path):
    saved = train(scheduled_engine(3, "fp32"))
    saved.save_checkpoint(tmp_path)
    loaded = scheduled_engine(1, "fp32")
    loaded.load_checkpoint(tmp_path)
    torch.testing.assert_close(train(loaded).full_state_dict(), train(saved).full_state_dict())


def test_tags(world, tmp_path):
    engine, weights = start(mlp(), 3), {}
    assert engine.load_checkpoint(tmp_path / "nothing") == (None, None)
    for tag in ["best", 12, "best", "aside"]:
        train(engine, steps=[0]).save_checkpoint(tmp_path, tag, save_latest=tag != "aside")
        weights[tag] = engine.full_state_dict()
    assert [path.name for path in (tmp_path / "best").glob("checkpoint-*")] == ["checkpoint-3"]
    for tag, expected in [(12, 12), (None, "best"), ("aside", "aside")]:
        engine.load_checkpoint(tmp_path, tag)
        assert_same(engine.full_state_dict(), weights[expected])
    with pytest.raises(shardrun.InputError, match="no checkpoint with the tag worst"):
        engine.load_checkpoint(tmp_path, "worst")


def test_the_module_alone_is_loaded(world, tmp_path):
    saved = train(start(mlp(), 3))
    saved.save_checkpoint(tmp_path)
    loaded = start(mlp(), 3, optimizer=lambda model: torch.optim.Adam(model.parameters()))
    loaded.load_checkpoint(tmp_path, load_module_only=True)
    assert_same(loaded.full_state_dict(), saved.full_state_dict())
    assert (loaded.global_steps, loaded.get_lr()) == (0, [1e-3])


@pytest.mark.parametrize("name,load", [("pytorch_model.bin", torch.load), ("model.safetensors", load_file)])
def test_save_16bit_model(world, name, load, tmp_path):
    engine = train(start(mlp(), 3, "bf16"))
    engine.save_16bit_model(tmp_path, name)
    assert_same(
        load(tmp_path / name), {key: value.bfloat16() for key, value in engine.full_state_dict().items()}
    )


def test_the_files_for_an_export_are_not_taken_for_the_programs_own_state(world, tmp_path):
    model, loss = build("llama")
    engine = start(model, 3)
    saved = train(engine, loss, [engine.global_steps]).save_checkpoint(tmp_path)
    assert "recoverable_engine" in json.loads((saved / "manifest.json").read_text())["values"]


def test_shardrun_export_makes_a_hugging_face_folder_of_it(world, tmp_path):
    model, loss = build("llama")
    engine = train(start(model, 3), loss, [0])
    engine.save_checkpoint(tmp_path / "out")
    expected = engine.full_state_dict()
    if engine.global_rank == 0:
        jobs.shardrun("export", tmp_path / "out", tmp_path / "model")
        assert_same(dict(type(model).from_pretrained(tmp_path / "model").state_dict()), expected)


def test_an_export_replaces_that_of_an_earlier_tag_and_not_another_programs(world, tmp_path):
    engine = start(mlp(), 3)
    for tag in ("first", "second"):
        train(engine).save_checkpoint(tmp_path / "out", tag)
    train(start(mlp(), 3)).save_checkpoint(tmp_path / "out", "other")
    if engine.global_rank == 0:
        for tag in ("first", "second"):
            jobs.shardrun("export", tmp_path / "out" / tag, tmp_path / "model")
        assert "did not write" in jobs.shardrun(
            "export", tmp_path / "out/other", tmp_path / "model", expect=2
        )
