"""A Trainer script with dropout, shuffling, a random collator, evaluation, and a best model to keep."""

import json
import os
import random
from pathlib import Path

import faults
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed

options = json.loads(Path("options.json").read_text())
noise = options.pop("noise", 0.1)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, 16), torch.nn.Dropout(noise), torch.nn.Linear(16, 1)
        )

    def forward(self, inputs, labels):
        return {"loss": torch.nn.functional.mse_loss(self.layers(inputs), labels)}

    def state_dict(self, *args, **kwargs):
        faults.at(f"save {trainer.state.global_step}")
        return super().state_dict(*args, **kwargs)


class Faults(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        faults.at(f"step {state.global_step + 1}")


def collate(rows):
    inputs = torch.stack([row["inputs"] for row in rows])
    return {
        "inputs": inputs + noise * random.random() * torch.randn_like(inputs),
        "labels": inputs[:, :1].sin(),
    }


set_seed(0)
rows = [{"inputs": row, "labels": row[:1]} for row in torch.randn(40, 4)]
resume = options.pop("resume", None)
deepspeed = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
defaults = {
    "output_dir": "out",
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 3,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-3,
    "logging_steps": 1,
    "eval_strategy": "epoch",
    "save_strategy": "no",
}
args = TrainingArguments(
    deepspeed=deepspeed, use_cpu=True, report_to="none", disable_tqdm=True, **defaults | options
)
trainer = Trainer(Model(), args, collate, rows, rows[:8], callbacks=[Faults()])
trainer.train(resume_from_checkpoint=resume)
faults.at("the end")
weights = trainer.deepspeed.full_state_dict()
if os.environ["RANK"] == "0":
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    torch.save({"weights": weights, "losses": losses}, "result.pt")
