"""The engine on GPUs, over NCCL, against the same job on the CPU."""

import functools
import json

import pytest
from support.jobs import Job, shardrun, write_config
from support.models import DROPOUTS

pytestmark = pytest.mark.gpu


@functools.cache
def gpu_count():
    return len(json.loads(shardrun("doctor", "--json", expect=None))["gpus"])


@pytest.fixture
def ranks():
    if gpu_count() == 0:
        pytest.skip("needs a GPU")
    return min(gpu_count(), 3)


def job(folder, **keys):
    # The two devices draw different dropout masks.
    model = write_config(folder / "model", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    return Job(folder, model_name_or_path=model, gradient_accumulation_steps=2, optim="sgd", **keys)


@pytest.mark.parametrize(
    ("stage", "optimizer", "param"),
    [*((stage, "none", "none") for stage in range(4)), (1, "cpu", "none"), (2, "nvme", "none")]
    + [(3, "cpu", "none"), (3, "none", "cpu"), (3, "cpu", "cpu"), (3, "nvme", "nvme")],
)
def test_matches_the_cpu(tmp_path, ranks, stage, optimizer, param):
    keys = {
        "nproc_per_node": ranks,
        "deepspeed": {"zero_optimization": {"stage": stage, "reduce_bucket_size": 1200}},
        "offload_optimizer": optimizer,
        "offload_param": param,
        "nvme_path": tmp_path,
    }
    cpu, gpu = (job(tmp_path / device, device=device, **keys).train() for device in ("cpu", "cuda"))
    assert gpu.metrics("loss") == pytest.approx(cpu.metrics("loss"), rel=1e-4)
    assert gpu.metrics("grad_norm") == pytest.approx(cpu.metrics("grad_norm"), rel=1e-4)


@pytest.mark.parametrize(("kind", "task"), [("gpt2", "causal_lm"), ("bert", "masked_lm")])
def test_flash_attention_over_ragged_rows_matches_the_cpu(tmp_path, ranks, kind, task):
    # Flash attention needs heads whose width is a multiple of 8.
    fields = {"n_embd" if kind == "gpt2" else "hidden_size": 32} | dict.fromkeys(DROPOUTS[kind], 0)
    model = write_config(tmp_path / "model", kind, initializer_range=0.2, **fields)
    keys = {"task": task, "model_name_or_path": model, "nproc_per_node": ranks, "optim": "sgd", "bf16": True}
    cpu, gpu = (Job(tmp_path / device, device=device, **keys).train() for device in ("cpu", "cuda"))
    # A few roundings to bf16.
    assert gpu.metrics("loss") == pytest.approx(cpu.metrics("loss"), rel=2**-7)
    assert gpu.metrics("grad_norm") == pytest.approx(cpu.metrics("grad_norm"), rel=2**-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_verify_and_repeat_exactly(tmp_path, ranks, precision):
    keys = {"device": "cuda", "nproc_per_node": ranks, "zero_stage": 3, precision: True}
    first, second = Job(tmp_path / "a", **keys), Job(tmp_path / "b", gradient_checkpointing=True, **keys)
    shardrun("verify", first.file)
    assert first.train().model_bytes() == second.train().model_bytes()
