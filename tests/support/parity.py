"""Compares a job with a plain PyTorch loop, in losses, norms and final weights."""

import functools

import pytest
import torch
from support import reference
from support.jobs import Job, random_rows, write_rows

STEPS = 4
ROWS = 29
RATE = 0.1
FP32_TOLERANCE = 1e-4
# One rounding is at most 2^-8 of a value in bf16, and 2^-11 in fp16. A gradient passes through some
# fifty rounded operators, whose errors add like a random walk to about seven roundings, and later steps
# start from weights that already differ; 16 roundings cover both. A wrong scale is off by 33% or more.
TOLERANCE = {"bf16": 16 * 2**-8, "fp16": 16 * 2**-11}
# With these keys a job takes the steps of a plain loop.
PLAIN_SGD = {
    "train_sampling_strategy": "sequential",
    "optim": "sgd",
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "gradient_accumulation_steps": 1,
}


def tight_zero(stage):
    """Buckets and a budget this small give a dozen units, and force eviction and prefetch."""
    zero = {"stage": stage, "reduce_bucket_size": 1200}
    if stage == 3:
        zero |= {"max_live_parameters": 4000, "prefetch_bucket_size": 1000, "param_persistence_threshold": 0}
    return zero


class Case:
    def __init__(self, folder, model_type, task, **fields):
        self.task = task
        self.model = reference.save_random_model(folder / "model", model_type, task, **fields)
        self.rows = random_rows(ROWS, task)
        self.train_file = write_rows(folder / "train.jsonl", self.rows)
        self.sgd_run = functools.cache(self.sgd_run)

    def sgd_run(self, batch, clip):
        def sgd(model):
            return torch.optim.SGD(model.parameters(), lr=RATE)

        return reference.train(self.model, self.task, self.rows, batch, STEPS, sgd, clip)

    def job(self, folder, stage, zero=None, **keys):
        defaults = {
            "task": self.task,
            "model_name_or_path": self.model,
            "train_file": self.train_file,
            "deepspeed": {"zero_optimization": tight_zero(stage) | (zero or {})},
            **PLAIN_SGD,
            "learning_rate": RATE,
            "max_steps": STEPS,
            "save_strategy": "no",
        }
        return Job(folder, **defaults | keys)

    def check(self, job, tolerance=FP32_TOLERANCE, env=None):
        keys = job.keys
        batch = (
            keys["nproc_per_node"] * keys["per_device_train_batch_size"] * keys["gradient_accumulation_steps"]
        )
        assert_follows(job.train(env=env), self.sgd_run(batch, keys["max_grad_norm"]), tolerance)


def assert_follows(job, run, tolerance):
    assert job.metrics("loss") == pytest.approx(run.losses, rel=tolerance)
    assert job.metrics("grad_norm") == pytest.approx(run.norms, rel=tolerance)
    errors = reference.update_errors(job, run)
    assert max(errors.values()) <= tolerance, {name: e for name, e in errors.items() if e > tolerance}
