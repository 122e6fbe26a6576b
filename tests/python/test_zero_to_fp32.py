"""Whole fp32 weights from either trainer's checkpoint, without an engine."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import shardrun
import torch
from python.deepspeed_checkpoints.archive import expected, initialize_as_deepspeed, unpack
from python.deepspeed_checkpoints.runs import RUNS, SAVED_AT, Model
from safetensors.torch import load_file
from shardrun.integrations.zero_to_fp32 import (
    convert_zero_checkpoint_to_fp32_state_dict as convert,
)
from shardrun.integrations.zero_to_fp32 import (
    get_fp32_state_dict_from_zero_checkpoint as state_dict_of,
)
from shardrun.integrations.zero_to_fp32 import load_state_dict_from_zero_checkpoint
from support import jobs

FROZEN = {"frozen.weight", "frozen.bias"}
TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("deepspeed"))


def assert_equal(actual, wanted):
    torch.testing.assert_close(dict(actual), dict(wanted), rtol=0, atol=0)


def tensors_of(state):
    return {name: value for name, value in state.items() if name != "_extra_state"}


def whole_state(folder):
    run = RUNS[folder.name]
    state = tensors_of(run.arguments(seed=0)["model"].state_dict())
    masters = expected(folder)[0]["masters"]
    state |= masters | {"head.weight": masters["embedding.weight"], "calls": state["calls"] + 2 * SAVED_AT}
    # Without a model, the masters of stage 0 have no names.
    for name in FROZEN | ({"head.weight", *masters} if run.stage == 0 else set()):
        state[name] = state[name].to(TYPES[run.precision]).float()
    return {name: value for name, value in state.items() if name not in FROZEN or not run.exclude_frozen}


@pytest.mark.parametrize("name", RUNS)
def test_deepspeeds_checkpoints(name, saved):
    wanted = whole_state(saved / name)
    state = state_dict_of(saved / name)
    assert_equal(state, wanted)
    assert state["head.weight"] is state["embedding.weight"]
    lazy = state_dict_of(str(saved / name), f"global_step{SAVED_AT}", lazy_mode=True)
    assert_equal({key: value.contiguous() for key, value in lazy.items()}, wanted)
    if RUNS[name].stage:
        assert state_dict_of(saved / name, exclude_frozen_parameters=True).keys() == wanted.keys() - FROZEN
    else:
        with pytest.raises(shardrun.InputError, match="does not say which parameters are frozen"):
            state_dict_of(saved / name, exclude_frozen_parameters=True)


class Opaque:
    """A default load refuses it."""


@pytest.mark.parametrize("world", [2])
def test_shardruns_checkpoints(world, tmp_path):
    run = RUNS["stage3_bf16_offload"]
    arguments = run.arguments(seed=0)
    arguments["model"].register_buffer("exact", torch.tensor([1 / 3], dtype=torch.float64))
    arguments["model"].register_buffer("phases", torch.tensor([1 + 2j]))
    engine = initialize_as_deepspeed(**arguments)[0]
    run.train(engine, [0, 1])
    engine.save_checkpoint(tmp_path, "first", exclude_frozen_parameters=True)
    first = tensors_of(engine.full_state_dict())
    run.train(engine, [2])
    with pytest.warns(UserWarning) if engine.global_rank == 0 else torch.enable_grad():
        engine.save_checkpoint(tmp_path, client_state={"opaque": Opaque()})
    wanted = tensors_of(engine.full_state_dict())
    if engine.global_rank == 0:
        state = state_dict_of(tmp_path)
        assert_equal(state, wanted)
        assert state["head.weight"] is state["embedding.weight"]
        assert state_dict_of(tmp_path, exclude_frozen_parameters=True).keys() == wanted.keys() - FROZEN
        assert_equal(state_dict_of(tmp_path, "first"), {name: first[name] for name in first.keys() - FROZEN})

        arguments, sys.argv = sys.argv, ["zero_to_fp32.py", str(tmp_path), str(tmp_path / "out")]
        runpy.run_path(str(tmp_path / "zero_to_fp32.py"), run_name="__main__")
        sys.argv = arguments
        assert_equal(torch.load(tmp_path / "out" / "pytorch_model.bin"), wanted)

        shard = next(tmp_path.glob("global_step3/*/shard-00001-*"))
        shard.write_bytes(shard.read_bytes()[:-1] + b"\x7f")
        with pytest.raises(shardrun.InputError, match=f"{shard.name} does not match its checksum"):
            state_dict_of(tmp_path)
    shardrun.barrier()
    load_state_dict_from_zero_checkpoint(engine.module, tmp_path, "first")
    assert_equal(tensors_of(engine.full_state_dict()), first)


def test_a_model_takes_the_weights(saved):
    model = load_state_dict_from_zero_checkpoint(Model(), saved / "stage3")
    assert_equal(tensors_of(model.state_dict()), whole_state(saved / "stage3"))


@pytest.mark.parametrize(
    ("name", "load"), [("pytorch_model.bin", torch.load), ("model.safetensors", load_file)]
)
def test_converting_to_one_file_or_several(name, load, saved, tmp_path):
    wanted, safe = whole_state(saved / "stage2"), load is load_file
    convert(saved / "stage2", tmp_path, safe_serialization=safe)
    assert_equal(load(tmp_path / name), wanted)

    convert(saved / "stage2", tmp_path, "0.3KB", safe)
    homes = json.loads((tmp_path / f"{name}.index.json").read_text())["weight_map"]
    assert len(set(homes.values())) > 2
    assert not (tmp_path / name).exists()
    assert_equal({key: load(tmp_path / file)[key] for key, file in homes.items()}, wanted)


def test_bad_input(saved, tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        state_dict_of(tmp_path / "absent")
    with pytest.raises(ValueError, match="is not a shardrun checkpoint and holds none"):
        state_dict_of(tmp_path)
    with pytest.raises(ValueError, match="no checkpoint with the tag best"):
        state_dict_of(saved / "stage2", "best")
    with pytest.raises(ValueError, match="max_shard_size is 'large'"):
        convert(saved / "stage2", tmp_path, "large")


_LIGHTNING = """
import sys, torch, deepspeed
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict as convert

saved, out = sys.argv[1:]
engine = deepspeed.initialize(model=torch.nn.Linear(2, 2), config={"train_batch_size": 1})[0]
engine.save_checkpoint(f"{out}/ours", "checkpoint", {"epoch": 7})
for name, folder in {"ours": f"{out}/ours", "2": f"{saved}/stage2", "3": f"{saved}/stage3"}.items():
    convert(folder, f"{out}/{name}.pt")
"""


def test_lightnings_converter(saved, tmp_path):
    facade = Path(shardrun.__file__).with_name("facade")
    environment = os.environ | {"PYTHONPATH": f"{facade}:{facade.parents[1]}"}
    subprocess.run(
        [sys.executable, "-c", _LIGHTNING, saved, tmp_path],
        env=environment,
        check=True,
        timeout=jobs.DEADLINE,
    )
    files = {name: torch.load(tmp_path / f"{name}.pt") for name in ("ours", "2", "3")}
    assert [file["epoch"] for file in files.values()] == [7, 7, 7]
    assert files["ours"]["state_dict"].keys() == {"weight", "bias"}
    assert_equal(files["3"]["state_dict"], whole_state(saved / "stage3"))
