"""A plain loop over transformers and PEFT, with the model's own loss, and a job to compare with it."""

import os

import pytest
import torch
from shardrun.worker import lora
from support import reference, tiny
from support.jobs import Job, random_rows, write_rows
from support.parity import FP32_TOLERANCE, PLAIN_SGD, tight_zero

# Each rank spends seconds on importing transformers, so most jobs run only if asked.
sweep = pytest.mark.skipif(not os.environ.get("SHARDRUN_SWEEP"), reason="runs under SHARDRUN_SWEEP=1")

STEPS = 3
RATE = 0.05
SEED = 42
LORA = {"r": 4, "lora_alpha": 8, "lora_dropout": 0.0, "target_modules": "all-linear"}
TASK_TYPES = {"causal_lm": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "classification": "SEQ_CLS"}


def rows_for(task, count):
    rows = random_rows(count, task)
    if task == "seq2seq":
        targets = random_rows(count, seed=1)
        rows = [row | {"labels": target["input_ids"]} for row, target in zip(rows, targets, strict=True)]
    return rows


def batch_of(task, rows):
    """The model's arguments, and the number of terms in its loss."""
    ids = reference.padded(rows, "input_ids", 0)
    if "label" in rows[0]:
        labels = torch.tensor([row["label"] for row in rows])
    else:
        labels = reference.padded(rows, "labels" if "labels" in rows[0] else "input_ids", -100)
    terms = (labels[:, 1:] if task == "causal_lm" else labels).ne(-100).sum().item()
    return {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": labels}, terms


def load(folder, task, **changes):
    model, report = tiny.CLASSES[task].from_pretrained(folder, output_loading_info=True, **changes)
    assert not any(report.values()), report
    return model


def with_adapter(model, task, **settings):
    """Its factors start as a job's do."""
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(task_type=TASK_TYPES.get(task), **LORA | settings))
    for name, parameter in model.get_base_model().named_parameters():
        if (plain := lora.plain_name(name)) and lora.is_factor(plain):
            parameter.data = lora.initial_factor(plain, parameter.shape, SEED)
    return model


def train(model, task, steps, rate=RATE):
    """`steps` has the rows of each micro-batch of each step."""
    trained = {name: one for name, one in model.train().named_parameters() if one.requires_grad}
    run = reference.Run(initial={name: one.detach().clone() for name, one in trained.items()})
    optimizer = torch.optim.SGD(trained.values(), lr=rate)
    for micro_batches in steps:
        batches = [batch_of(task, rows) for rows in micro_batches]
        total = sum(terms for _, terms in batches)
        optimizer.zero_grad()
        loss = sum(model(**batch).loss * terms / total for batch, terms in batches if terms)
        loss.backward()
        run.losses.append(loss.item())
        run.norms.append(torch.nn.utils.clip_grad_norm_(trained.values(), float("inf")).item())
        optimizer.step()
    run.final = {name: one.detach() for name, one in trained.items()}
    return run


def cut(items, size):
    return [items[first : first + size] for first in range(0, len(items), size)]


class Case:
    """A job of three steps, with two rows in a micro-batch. With packing, each step is over all the rows."""

    def __init__(self, folder, model_type, task, stage, ranks, changes=None, **keys):
        self.task, self.ranks = task, ranks
        self.model = tiny.save_tiny_model(folder / "model", model_type, task, **changes or {})
        self.rows = rows_for(task, 11 if keys.get("packing") else 2 * ranks * STEPS)
        defaults = {
            "task": task,
            "model_name_or_path": self.model,
            "train_file": write_rows(folder / "train.jsonl", self.rows),
            "nproc_per_node": ranks,
            "deepspeed": {"zero_optimization": tight_zero(stage)},
            **PLAIN_SGD,
            "learning_rate": RATE,
            "max_steps": STEPS,
            "max_restarts": 0,
        }
        if keys.get("packing"):
            defaults |= {"max_length": 60, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
        if keys.get("use_peft"):
            defaults |= {"lora_r": 4, "lora_alpha": 8, "lora_dropout": 0, "lora_target_modules": "all-linear"}
        self.job = Job(folder, **defaults | keys)

    def plain_run(self):
        weight = self.job.keys.get("router_aux_loss_coef")
        routers = {"output_router_logits": True, "router_aux_loss_coef": weight} if weight else {}
        model = load(self.model, self.task, **routers)
        if self.job.keys.get("use_peft"):
            model = with_adapter(model, self.task, target_modules=self.job.keys["lora_target_modules"])
        steps = [[self.rows]] * STEPS if self.job.keys.get("packing") else cut(cut(self.rows, 2), self.ranks)
        return train(model, self.task, steps, self.job.keys["learning_rate"])

    def exported(self):
        if not self.job.keys.get("use_peft"):
            return load(self.job.output, self.task)
        import peft

        return peft.PeftModel.from_pretrained(load(self.model, self.task), self.job.output)

    def check(self, tolerance=FP32_TOLERANCE, **options):
        job, run = self.job.train(**options), self.plain_run()
        assert job.metrics("loss") == pytest.approx(run.losses, rel=tolerance)
        assert job.metrics("grad_norm") == pytest.approx(run.norms, rel=tolerance)
        weights = {
            name: one.detach() for name, one in self.exported().named_parameters() if name in run.final
        }
        errors = reference.errors_of(weights, run)
        assert max(errors.values()) <= tolerance, {
            name: one for name, one in errors.items() if one > tolerance
        }
