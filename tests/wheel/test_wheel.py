"""An installed wheel, beside pip's PyTorch. scripts/check-pip installs one, and runs these."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from support.jobs import DEADLINE, random_rows, shardrun, write_rows

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("_shardrun") is None,
    reason="needs the installed wheel; run scripts/check-pip wheel",
)
QUICK_START = Path(sys.prefix, "share/shardrun/configs/quickstart.json")
PROGRAM = """
import {imports}
import copy, io, pyarrow.parquet, torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1))
plain, batch = copy.deepcopy(model), torch.randn(2, 4)
sgd = dict(type="SGD", params=dict(lr=0.5))
config = dict(train_batch_size=2, optimizer=sgd, gradient_clipping=0, zero_optimization=dict(stage=3))
engine, *_ = shardrun.initialize(model=model, config=config)
engine.backward(engine(batch[torch.distributed.get_rank()]).mean())
engine.step()
plain(batch).mean().backward()
for name, weight in engine.full_state_dict().items():
    torch.testing.assert_close(weight, plain.get_parameter(name) - 0.5 * plain.get_parameter(name).grad)
try:
    shardrun.initialize(model=torch.nn.Linear(1, 1), config=dict(zero_optimization=dict(stage=7)))
except shardrun.InputError:
    print("refused")
# Packages with a Protocol Buffers, an Arrow or an OpenSSL of their own.
onnx.ModelProto.FromString(onnx.helper.make_model(onnx.GraphProto()).SerializeToString())
pyarrow.parquet.write_table(pyarrow.table(dict(a=[1])), io.BytesIO())
ssl.create_default_context()
"""


def losses(folder):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record["loss"] for record in records if "loss" in record]


def test_it_needs_only_pytorch_and_numpy():
    assert sorted(metadata.requires("shardrun")) == ["numpy", "torch"]


def test_a_model_that_is_not_built_in_trains(tmp_path):
    sizes = {"hidden_size": 8, "n_layer": 1, "n_head": 2, "vocab_size": 101}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bloom"} | sizes))
    rows = write_rows(tmp_path / "rows.jsonl", random_rows(8))
    flags = ["--train_file", rows, "--max_steps", 2, "--device", "cpu", "--output_dir", tmp_path / "out"]
    assert "bloom of transformers" in shardrun("train", "--model_name_or_path", tmp_path, *flags)
    assert len(losses(tmp_path / "out")) == 2


def test_no_binary_seeks_libraries_outside_the_package():
    root = Path(importlib.util.find_spec("_shardrun").origin).parent
    binaries = [*root.glob("bin/*"), *root.glob("**/*.so")]
    found = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    paths = {line.split()[2] for line in found.splitlines() if "=> /" in line}
    assert any(path.startswith(str(root)) for path in paths)
    assert {path for path in paths if not path.startswith((str(root), "/lib", "/usr/lib"))} == set()


def test_doctor_names_the_installed_pytorch():
    assert metadata.version("torch").split("+")[0].rpartition(".")[0] in shardrun("doctor")


def test_a_worker_can_load_nvrtc_whole():
    """cuDNN's attention needs it, and it opens its second library by name alone."""
    builtins = [
        *Path(importlib.util.find_spec("torch").origin).parents[1].glob("nvidia/*/lib/libnvrtc-builtins.so*")
    ]
    if not builtins:
        pytest.skip("this PyTorch has no CUDA")
    searches = re.findall(r"path=(\S+)\s+\(LD_LIBRARY_PATH\)", shardrun("doctor", env={"LD_DEBUG": "libs"}))
    assert any(str(builtins[0].parent) in folders.split(":") for folders in searches)


def test_parquet_trains_as_json_does(tmp_path):
    import pyarrow.parquet

    rows = random_rows(16)
    write_rows(tmp_path / "rows.jsonl", rows)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    for kind in ("jsonl", "parquet"):
        flags = ["--train_file", tmp_path / f"rows.{kind}", "--output_dir", tmp_path / kind]
        shardrun("train", QUICK_START, *flags, "--max_steps", 3, "--logging_steps", 1, "--bf16")
    assert len(losses(tmp_path / "parquet")) == 3
    assert losses(tmp_path / "parquet") == losses(tmp_path / "jsonl")


def run_unactivated(folder, *arguments):
    done = subprocess.run(
        [Path(sys.prefix, "bin/shardrun"), "run", *arguments],
        cwd=folder,
        env=os.environ | {"PATH": "/usr/bin:/bin"},
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("imports", ["shardrun, onnx, pyarrow, ssl", "ssl, pyarrow, onnx, shardrun"])
def test_the_module_follows_pytorch_in_an_environment_that_was_not_activated(imports, tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM.format(imports=imports))
    assert run_unactivated(tmp_path, "--standalone", "--nproc_per_node=2", "train.py").count("refused") == 2


def test_a_deepspeed_script_runs_from_a_shell_script_in_an_environment_that_was_not_activated(tmp_path):
    (tmp_path / "train.py").write_text(
        PROGRAM.format(imports="deepspeed, shardrun, onnx, ssl").replace("shardrun.init", "deepspeed.init")
    )
    assert run_unactivated(tmp_path, "sh", "-c", "deepspeed --num_gpus 2 train.py").count("refused") == 2
    assert importlib.util.find_spec("deepspeed") is None


@pytest.mark.parametrize(
    ("version", "from_source"),
    [
        ("2.9.1+cu128", False),
        ("2.13.0.dev20260401", True),
        ("2.11.0a0+eb65b36.nv26.2", True),
        ("3.0.0", False),
    ],
)
def test_another_pytorch_gets_one_line(version, from_source, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("")
    (tmp_path / "torch/version.py").write_text(f"__version__ = '{version}'\n")
    env = {"PYTHONPATH": str(tmp_path)}
    for command in (["train", QUICK_START], ["doctor"], ["plan", QUICK_START]):
        (line,) = shardrun(*command, env=env, expect=2).splitlines()
        assert f"but {version} is installed" in line
        assert "pip install 'torch==" in line
        assert ("git+URL" in line) == from_source
    done = subprocess.run(
        [sys.executable, "-c", "import shardrun"], env=os.environ | env, capture_output=True, text=True
    )
    assert done.stderr.splitlines()[-1].endswith(line.removeprefix("shardrun: "))
    assert "shardrun" in shardrun("--version", env=env) + shardrun("train", "--help", env=env)
