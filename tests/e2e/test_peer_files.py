"""Files written for DeepSpeed, Accelerate and the Trainer work as they are, or are refused by name."""

import dataclasses
import json
import math
import re

import pytest
from support.jobs import ROOT, Job, random_rows, shared, write_rows

# The first step's learning rate and loss scale. Files that leave fp16 to the job train in fp32.
TRAINED = {
    "accelerate_z1_decay.json": (0, 2**16),
    "alpaca_z3_offload_decay.json": (0, 1),
    "axolotl_z1.json": (5e-5, 1),
    "axolotl_z3.json": (5e-5, 1),
    "deberta_mrpc_accelerate.yaml": (5e-5, 2**16),
    "deberta_mrpc_zero3.json": (0, 1),
    "deepspeed_z2_cpu_offload.json": (5e-5, 2**16),
    "deepspeed_z3_warmuplr.json": (0, 1),
    "dsexamples_bert_lamb.json": (2e-3, 2**16),
    "dsexamples_imagenet_z1_fp16.json": (1e-3, 2**16),
    "dsexamples_z3_nvme.json": (5e-5, 1),
    "dsexamples_z3_torch_autocast.json": (1e-4, 1),
    "fastchat_z2_offload.json": (5e-5, 1),
    "glm_z2_adam.json": (1e-4, 2**16),
    "handbook_accelerate_ddp.yaml": (5e-5, 1),
    "handbook_accelerate_fsdp.yaml": (5e-5, 1),
    "handbook_accelerate_z3.yaml": (5e-5, 1),
    "llamafactory_accelerate_fsdp2.yaml": (5e-5, 1),
    "llamafactory_z0.json": (5e-5, 1),
    "llamafactory_z3_offload.json": (5e-5, 1),
    "llava_z2.json": (5e-5, 1),
    "msswift_z2_offload_cosine.json": (0, 1),
    "openfold_z2_bfloat16.json": (5e-5, 1),
    "qwen_z2.json": (0, 1),
    "transformers_z3_offload.json": (0, 1),
}
REFUSED = {
    "deepspeed_2020_zero_true.json": "optimizer.params.max_grad_norm",
    "dsexamples_onebit_adam.json": "OnebitAdam",
}


def job_under(name, folder):
    """Leaves the rate and the batch to the file. All rows are the same, so any update lowers the loss."""
    key = "accelerate_config" if name.endswith(".yaml") else "deepspeed"
    rows = write_rows(folder / "rows.jsonl", random_rows(1) * 8)
    job = Job(folder, train_file=rows, max_steps=5, **{key: shared("configs", name)})
    return job.update(learning_rate=None, per_device_train_batch_size=None)


def test_every_file_has_an_expected_outcome():
    names = {path.name for path in shared("configs").iterdir() if path.suffix in (".json", ".yaml")}
    assert names == TRAINED.keys() | REFUSED.keys()


@pytest.mark.parametrize("name", TRAINED)
def test_a_real_file_trains(name, tmp_path):
    job = job_under(name, tmp_path).update(config_overrides="resid_pdrop=0,embd_pdrop=0,attn_pdrop=0")
    if "nvme" in name:
        # As in DeepSpeed, its train_batch_size of 1 fits one rank only.
        assert "train_batch_size" in job.train(expect=2).console
        job.update(nproc_per_node=1, nvme_path=tmp_path / "nvme")
    steps = job.train().metrics()
    assert (steps[0]["learning_rate"], steps[0]["loss_scale"]) == TRAINED[name]
    assert len(steps) == 5
    assert all(math.isfinite(step["loss"]) for step in steps)
    assert steps[-1]["loss"] < steps[0]["loss"]


@pytest.mark.parametrize("name", REFUSED)
def test_a_real_file_is_refused_by_name(name, tmp_path):
    job = job_under(name, tmp_path).train(expect=2)
    assert REFUSED[name] in job.console
    assert "not supported" in job.console
    assert not job.metrics()


def test_a_batch_triad_for_two_ranks_continues_on_three_but_does_not_start_there(tmp_path):
    triad = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2}
    job = Job(tmp_path, deepspeed=triad, max_steps=2, save_steps=2)
    assert "train_batch_size" in job.train("--nproc_per_node", 3, expect=2).console
    job.train().train("--nproc_per_node", 3, "--max_steps", 6)
    assert "global batch of 8" in job.console
    assert job.metrics("epoch") == pytest.approx([step * 8 / 48 for step in range(1, 7)])


def test_every_training_argument_is_known_and_its_default_is_accepted(tmp_path):
    from transformers import TrainingArguments
    from transformers.trainer_utils import SchedulerType
    from transformers.training_args import OptimizerNames

    defaults = {
        field.name: field.default_factory() if field.default is dataclasses.MISSING else field.default
        for field in dataclasses.fields(TrainingArguments)
    }
    job = Job(tmp_path)
    # Job.update would drop the keys whose default is None.
    job.file.write_text(json.dumps(defaults | job.keys | {"do_train": True}, default=str))
    assert len(job.train().metrics()) == job.keys["max_steps"]

    words = set(re.findall(r"\w+", (ROOT / "docs" / "keys.md").read_text()))
    assert {name.value for name in [*OptimizerNames, *SchedulerType]} <= words
