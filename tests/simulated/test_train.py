"""`shardrun train` on simulated GPUs, against plain PyTorch on the CPU."""

import pytest
from safetensors.torch import load_file
from support import reference, simulated
from support.jobs import Job
from support.parity import FP32_TOLERANCE, TOLERANCE, Case

ON_GPUS = {"device": "cuda", "max_restarts": 0}


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return Case(tmp_path_factory.mktemp("gpt2"), "gpt2", "causal_lm")


@pytest.mark.parametrize(
    ("ranks", "stage", "precision", "optimizer", "param"),
    [
        (2, 0, "fp32", "none", "none"),
        (2, 1, "bf16", "cpu", "none"),
        (2, 2, "fp16", "none", "none"),
        (1, 2, "bf16", "cpu", "none"),
        (2, 2, "fp32", "nvme", "none"),
        (3, 3, "fp32", "none", "none"),
        (2, 3, "bf16", "none", "cpu"),
        (2, 3, "fp16", "nvme", "nvme"),
    ],
)
def test_matches_pytorch(gpt2, tmp_path, ranks, stage, precision, optimizer, param):
    keys = {"offload_optimizer": optimizer, "offload_param": param, "nvme_path": tmp_path} | ON_GPUS
    job = gpt2.job(tmp_path, stage, nproc_per_node=ranks, gradient_accumulation_steps=2, **keys)
    if precision != "fp32":
        job.update(**{precision: True})
    if precision == "fp16":
        job.update(deepspeed=job.keys["deepspeed"] | {"fp16": {"enabled": True, "initial_scale_power": 12}})
    gpt2.check(job, TOLERANCE.get(precision, FP32_TOLERANCE), simulated.environment(gpus=ranks))


def test_saves_on_each_ranks_own_gpu_and_resumes_exactly(tmp_path):
    keys = {"zero_stage": 3, "bf16": True, "save_steps": 2, "lr_scheduler_type": "constant"} | ON_GPUS
    log = tmp_path / "log"
    whole = Job(tmp_path / "whole", max_steps=4, **keys).train(env=simulated.environment(log=log))
    lines = log.read_text().splitlines()
    assert sorted(line for line in lines if line.startswith("context")) == ["context 0", "context 1"]
    assert lines.count("communicator destroyed") == 2

    resumed = Job(tmp_path / "resumed", max_steps=2, **keys).train(env=simulated.environment())
    resumed.update(max_steps=4).train(env=simulated.environment())
    assert resumed.metrics("step") == [1, 2, 3, 4]
    assert resumed.model_bytes() == whole.model_bytes()


@pytest.mark.parametrize(
    ("optim", "ranks", "stage", "more"),
    [
        ("adamw_8bit", 1, 3, {"gradient_sums": "bf16"}),
        ("adamw_8bit", 2, 2, {"gradient_sums": "bf16"}),
        ("adamw_8bit", 2, 3, {"offload_optimizer": "nvme"}),
        ("muon", 2, 0, {}),
        ("muon", 2, 2, {"offload_optimizer": "cpu"}),
        ("muon", 3, 3, {"offload_param": "cpu"}),
    ],
)
def test_8_bit_adamw_and_muon_follow_the_cpu_across_a_resume(tmp_path, optim, ranks, stage, more):
    model = reference.save_random_model(tmp_path / "model", "gpt2", "causal_lm", n_inner=211)
    keys = {"model_name_or_path": model, "optim": optim, "nproc_per_node": ranks, "zero_stage": stage} | more
    keys |= {
        "bf16": True,
        "gradient_accumulation_steps": 2,
        "lr_scheduler_type": "constant",
        "nvme_path": tmp_path,
    }
    on_cpus = Job(tmp_path / "cpu", max_steps=3, **keys).train()
    job = Job(tmp_path / "gpu", save_steps=2, **keys | ON_GPUS)
    for steps in (2, 3):
        job.update(max_steps=steps).train(env=simulated.environment(gpus=ranks))
    start, expected, found = (
        load_file(path / "model.safetensors") for path in (model, on_cpus.output, job.output)
    )
    for name in (name for name in expected if "mlp" in name and "weight" in name):
        # Both optimizers enlarge the gradients that are mostly rounding.
        assert (found[name] - expected[name]).norm() < 0.25 * (expected[name] - start[name]).norm(), name


def test_a_fault_of_the_network_is_named_without_a_timeout(tmp_path):
    job = Job(tmp_path, zero_stage=2, step_timeout=3600, **ON_GPUS)
    job.train(expect=1, env=simulated.environment(nccl_fault=4))
    assert "during a collective on the GPU: a simulated fault of the network" in job.console
