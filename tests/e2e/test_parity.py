"""Every way of sharding gives the mathematics of a plain PyTorch loop."""

import itertools

import pytest
import torch
import transformers
from support import reference
from support.jobs import random_rows, write_rows
from support.parity import FP32_TOLERANCE, TOLERANCE, Case, assert_follows


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return Case(tmp_path_factory.mktemp("gpt2"), "gpt2", "causal_lm")


@pytest.mark.parametrize(
    ("stage", "ranks", "accumulation", "transport"),
    list(itertools.product(range(4), (1, 2, 3), (1, 3), ("shm", "gloo"))),
)
def test_fp32(gpt2, tmp_path, stage, ranks, accumulation, transport):
    """With three ranks and accumulation, an epoch's last step leaves some ranks without data."""
    keys = {"nproc_per_node": ranks, "gradient_accumulation_steps": accumulation, "collectives": transport}
    gpt2.check(gpt2.job(tmp_path, stage, **keys))


@pytest.mark.parametrize("stage", range(4))
def test_with_collectives_on_their_own_thread(gpt2, tmp_path, stage):
    """That is how shared memory works where a worker has more than one core."""
    job = gpt2.job(tmp_path, stage, nproc_per_node=3, gradient_accumulation_steps=3)
    gpt2.check(job, env={"OMP_NUM_THREADS": "2"})


def offload_cases():
    for stage, optimizer in itertools.product((1, 2), ("none", "cpu", "nvme")):
        yield stage, optimizer, "none"
    for optimizer, param in itertools.product(("none", "cpu", "nvme"), repeat=2):
        yield 3, optimizer, param
    yield 0, "none", "none"


def offload_blocks(folder, optimizer, param):
    tiers = {"offload_optimizer": optimizer, "offload_param": param}
    return {
        key: {"device": tier, "nvme_path": folder / "nvme"} for key, tier in tiers.items() if tier != "none"
    }


@pytest.mark.parametrize(("stage", "optimizer", "param"), list(offload_cases()))
@pytest.mark.parametrize(
    ("accumulation", "clip", "recompute"), list(itertools.product((1, 3), (0, 0.5), (0, 1)))
)
def test_offload_clipping_and_recomputation(
    gpt2, tmp_path, stage, optimizer, param, accumulation, clip, recompute
):
    job = gpt2.job(
        tmp_path,
        stage,
        zero=offload_blocks(tmp_path, optimizer, param),
        gradient_accumulation_steps=accumulation,
        max_grad_norm=clip,
        gradient_checkpointing=bool(recompute),
    )
    gpt2.check(job)
    assert min(job.metrics("grad_norm")) > clip


@pytest.mark.parametrize(
    ("model_type", "task", "stage"),
    [
        ("bert", "masked_lm", 3),
        ("bert", "regression", 1),
        ("distilbert", "classification", 3),
        ("distilbert", "masked_lm", 2),
        ("gpt2", "classification", 0),
        ("roberta", "masked_lm", 3),
        ("deberta-v2", "masked_lm", 3),
        ("deberta-v2", "regression", 2),
        ("llama", "causal_lm", 3),
        ("qwen2", "classification", 1),
    ],
)
def test_other_models_and_tasks(tmp_path, model_type, task, stage):
    case = Case(tmp_path, model_type, task)
    keys = {"nproc_per_node": 3, "gradient_accumulation_steps": 2, "max_grad_norm": 1}
    case.check(case.job(tmp_path, stage, zero={"param_persistence_threshold": 30}, **keys))


@pytest.mark.parametrize(("model_type", "task"), [("deberta-v2", "classification"), ("mistral", "causal_lm")])
def test_layers_with_a_side_input_are_recomputed_at_stage_3(tmp_path, model_type, task):
    case = Case(tmp_path, model_type, task)
    case.check(case.job(tmp_path, 3, gradient_checkpointing=True))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("stage", "offload"), [(0, "none"), (1, "cpu"), (2, "none"), (3, "none"), (3, "nvme")]
)
def test_16_bits(gpt2, tmp_path, precision, stage, offload):
    zero = offload_blocks(tmp_path, offload, offload if stage == 3 else "none")
    job = gpt2.job(
        tmp_path, stage, zero, nproc_per_node=3, gradient_accumulation_steps=3, **{precision: True}
    )
    if precision == "fp16":
        job.update(deepspeed=job.keys["deepspeed"] | {"fp16": {"enabled": True, "initial_scale_power": 12}})
    gpt2.check(job, TOLERANCE[precision])


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_adamw_with_the_trainers_decay_groups_and_schedule(gpt2, tmp_path, schedule):
    def adamw(model):
        decaying = [parameter for parameter in model.parameters() if parameter.dim() > 1]
        exempt = [parameter for parameter in model.parameters() if parameter.dim() == 1]
        groups = [{"params": decaying}, {"params": exempt, "weight_decay": 0}]
        return torch.optim.AdamW(groups, lr=1e-2, eps=1e-4, weight_decay=0.3)

    def warm_up(optimizer):
        return transformers.get_scheduler(schedule, optimizer, num_warmup_steps=2, num_training_steps=10)

    # A large epsilon keeps Adam from blowing up the gradients that are only rounding.
    keys = {"optim": "adamw_torch", "learning_rate": 1e-2, "adam_epsilon": 1e-4, "weight_decay": 0.3}
    job = gpt2.job(
        tmp_path, 3, lr_scheduler_type=schedule, warmup_steps=2, max_steps=10, max_grad_norm=1, **keys
    )
    run = reference.train(gpt2.model, gpt2.task, gpt2.rows, 4, 10, adamw, 1, warm_up)
    assert_follows(job.train(), run, FP32_TOLERANCE)


@pytest.mark.parametrize(("task", "ranks"), [("causal_lm", 1), ("causal_lm", 4), ("classification", 3)])
def test_evaluation_counts_each_sample_once(tmp_path, task, ranks):
    case = Case(tmp_path, "gpt2", task)
    rows = random_rows(101, task, seed=1)
    validation = write_rows(tmp_path / "validation.jsonl", rows)
    job = case.job(
        tmp_path, 3, nproc_per_node=ranks, validation_file=validation, per_device_eval_batch_size=7
    )
    results = job.train().results()

    model = reference.load(job.output, task).eval()
    logits, labels = reference.predictions_and_labels(model, task, rows)
    assert results["eval_samples"] == 101
    assert results["eval_loss"] == pytest.approx(reference.mean_loss(model, task, rows).item(), rel=1e-5)
    assert results["eval_accuracy"] == pytest.approx((logits.argmax(1) == labels).double().mean().item())
