"""`shardrun run` in place of `accelerate launch`: the processes that start, and their variables."""

import json
import os
import socket
import subprocess
import sys

import pytest
from support.jobs import DEADLINE, command, shardrun

ZERO_3 = """\
compute_environment: LOCAL_MACHINE
debug: false
deepspeed_config:
  gradient_accumulation_steps: 4
  gradient_clipping: 0.5
  offload_optimizer_device: cpu
  offload_param_device: none
  zero3_init_flag: True
  zero3_save_16bit_model: false
  zero_stage: 3
distributed_type: DEEPSPEED
downcast_bf16: 'no'
dynamo_config:
  dynamo_backend: EAGER
fsdp_config: {}
main_process_ip: null
main_training_function: main
mixed_precision: fp16
num_machines: 1
num_processes: 2
tpu_env: []
use_cpu: false
"""
FSDP = """\
distributed_type: FSDP
fsdp_config:
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_transformer_layer_cls_to_wrap: LlamaDecoderLayer
  fsdp_reshard_after_forward: false
  state_dict_type: SHARDED_STATE_DICT
  fsdp_version: 2
dynamo_config:
  dynamo_backend: INDUCTOR
gpu_ids: 1,0
mixed_precision: bf16
num_processes: 2
"""
RECORD = ["--no_python", "sh", "-c", "env -0 > rank-$RANK.env"]
# Prints what Accelerate's own launcher would add to the environment, for each file.
ACCELERATES = """
import json, os, sys
from accelerate.commands import launch
launch.deepspeed_launcher = lambda args: print(json.dumps(launch.prepare_deepspeed_cmd_env(args)[1]))
launch.multi_gpu_launcher = lambda args: print(json.dumps(launch.prepare_multi_gpu_env(args)))
for name in sys.argv[1:]:
    launch.launch_command(launch.launch_command_parser().parse_args(["--config_file", name, "train.py"]))
"""


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))


def recorded(folder):
    files = sorted(folder.glob("rank-*.env"))
    ranks = [dict(item.split("=", 1) for item in file.read_text().split("\0")[:-1]) for file in files]
    for file in files:
        file.unlink()
    return ranks


@pytest.fixture
def launch(tmp_path):
    def launch(text, *flags, **options):
        if text is not None:
            (tmp_path / "accelerate.yaml").write_text(text)
            flags = ("--config_file", "accelerate.yaml", *flags)
        launch.console = shardrun("run", *flags, *RECORD, **options)
        return recorded(tmp_path)

    return launch


def test_the_variables_are_those_of_accelerates_launcher(launch, tmp_path):
    (tmp_path / "zero.yaml").write_text(ZERO_3)
    (tmp_path / "fsdp.yaml").write_text(FSDP)
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    lines = subprocess.check_output([sys.executable, "-c", ACCELERATES, "zero.yaml", "fsdp.yaml"], text=True)
    # The launcher takes the hosts of a hostfile to have GPUs, which FSDP needs.
    launches = [launch(ZERO_3), launch(FSDP, "--hostfile=hosts")]

    def settings(variables):
        prefixes = ("ACCELERATE_", "FSDP_", "CUDA_VISIBLE")
        # These are what Accelerate takes where a variable is not set.
        usual = {"DYNAMO_BACKEND": "NO", "DYNAMO_MODE": "default", "DEBUG_MODE": "false"}
        usual |= {f"DYNAMO_USE_{name}": "False" for name in ("FULLGRAPH", "DYNAMIC", "REGIONAL_COMPILATION")}
        found = {name: value for name, value in variables.items() if name.startswith(prefixes)}
        found = {f"ACCELERATE_{name}": value for name, value in usual.items()} | found
        return {
            name: sorted(value.split(",")) if "FIELDS" in name else value for name, value in found.items()
        }

    for line, ranks in zip(lines.splitlines(), launches, strict=True):
        assert len(ranks) == 2
        assert settings(ranks[1]) == settings(json.loads(line))
    assert str(tmp_path) in launches[0][0]["PYTHONPATH"].split(os.pathsep)


def test_flags_win_over_the_file(launch):
    (rank,) = launch(ZERO_3, "--num-processes=1", "--zero_stage", "1", "--mixed_precision=no", "--debug")
    names = ("DEEPSPEED_ZERO_STAGE", "MIXED_PRECISION", "GRADIENT_CLIPPING", "DEBUG_MODE")
    assert [rank[f"ACCELERATE_{name}"] for name in names] == ["1", "no", "0.5", "true"]
    assert len(launch(ZERO_3, "--nproc_per_node=3")) == 3


def test_the_saved_file_serves_only_a_line_with_accelerates_flags(launch, tmp_path):
    saved = tmp_path / "home/accelerate/default_config.yaml"
    saved.parent.mkdir(parents=True)
    saved.write_text(ZERO_3)
    assert [rank["ACCELERATE_DEEPSPEED_ZERO_STAGE"] for rank in launch(None, "--num_processes=3")] == [
        "3"
    ] * 3
    assert str(saved) in launch.console
    (rank,) = launch(None)
    assert "ACCELERATE_USE_DEEPSPEED" not in rank


def test_a_single_process_is_not_distributed(launch):
    (rank,) = launch("distributed_type: 'NO'\nfp16: true\nuse_cpu: true\n")
    assert "LOCAL_RANK" not in rank
    assert (rank["ACCELERATE_MIXED_PRECISION"], rank["ACCELERATE_USE_CPU"]) == ("fp16", "true")


@pytest.mark.parametrize("kind", ["MULTI_CPU", "MULTI_GPU", "FSDP"])
def test_ranks_without_a_gpu_still_train_together(kind, launch):
    ranks = launch(f"distributed_type: {kind}\nnum_processes: 2\n", env={"CUDA_VISIBLE_DEVICES": ""})
    assert [(rank["ACCELERATE_USE_CPU"], rank["LOCAL_RANK"]) for rank in ranks] == [
        ("true", "0"),
        ("true", "1"),
    ]
    assert "ACCELERATE_USE_FSDP" not in ranks[0]
    assert ("this host has no GPU" in launch.console) == (kind != "MULTI_CPU")


def test_num_processes_counts_all_machines(launch):
    flags = ["--nnodes=3", "--main_process_ip=127.0.0.1"]
    assert launch(ZERO_3, *flags, expect=2) == []
    assert "num_processes is 2, which 3 machines cannot share equally" in launch.console


def test_a_deepspeed_file_is_sought_here_and_then_beside_accelerates(launch, tmp_path):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/a.yaml").write_text(
        "distributed_type: DEEPSPEED\nnum_processes: 1\ndeepspeed_config:\n  deepspeed_config_file: ds.json\n"
    )
    for name in ("configs/ds.json", "ds.json"):
        (tmp_path / name).write_text("{}")
        (rank,) = launch(None, "--config_file=configs/a.yaml")
        assert rank["ACCELERATE_DEEPSPEED_CONFIG_FILE"] == name


def test_machines_that_each_run_the_command_share_the_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    text = ZERO_3.replace("num_machines: 1", "num_machines: 2").replace("processes: 2", "processes: 4")
    (tmp_path / "a.yaml").write_text(text.replace("ip: null", f"ip: 127.0.0.1\nmain_process_port: {port}"))
    machines = [
        subprocess.Popen(command("run", "--config_file=a.yaml", f"--machine_rank={rank}", *RECORD))
        for rank in range(2)
    ]
    assert [machine.wait(DEADLINE) for machine in machines] == [0, 0]
    places = [(rank["GROUP_RANK"], rank["LOCAL_RANK"], rank["WORLD_SIZE"]) for rank in recorded(tmp_path)]
    assert places == [("0", "0", "4"), ("0", "1", "4"), ("1", "0", "4"), ("1", "1", "4")]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "zero_stage: 3",
            "zero_stage: 4",
            "zero_stage in accelerate.yaml is '4', but it must be one of 0, 1",
        ),
        ("zero_stage", "zero_stag", "did you mean zero_stage?"),
        ("  zero_stage", "zero_stage", "belongs under deepspeed_config"),
        ("num_processes", "num_proceses", "did you mean num_processes?"),
        ("num_processes: 2", "num_processes: 0", "at least 1"),
        ("distributed_type: DEEPSPEED", "", "has no distributed_type"),
        ("DEEPSPEED", "MEGATRON_LM", "is 'MEGATRON_LM', but"),
        ("num_machines: 1", "num_machines: 2", "give --main_process_ip"),
        ("null\n", "127.0.0.1\nmegatron_lm_config: {megatron_lm_tp_degree: 2}\n", "is not supported"),
        ("zero_stage: 3", "deepspeed_config_file: gone.json", "gone.json, which is not a file"),
        pytest.param(ZERO_3, '{"zero_optimization": {"stage": 3}}', "is a DeepSpeed file", id="deepspeed"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(old, new, message, launch):
    assert launch(ZERO_3.replace(old, new), expect=2) == []
    assert message in launch.console
