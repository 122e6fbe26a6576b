"""A Trainer script with dropout, shuffling, a random collator, evaluation, and a best model to keep."""

import dataclasses
import json
import os
import random
from pathlib import Path

import faults
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed

options = json.loads(Path("options.json").read_text())
noise, saves_epochs = options.pop("noise", 0.1), options.pop("saves_epochs", False)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, 16), torch.nn.Dropout(noise), torch.nn.Linear(16, 1)
        )

    def forward(self, inputs, labels):
        return {"loss": torch.nn.functional.mse_loss(self.layers(inputs), labels)}

    def state_dict(self, *args, **kwargs):
        step = trainer.state.global_step
        faults.at(f"save {step} after its epoch" if step == Faults.end_of_epoch else f"save {step}")
        return super().state_dict(*args, **kwargs)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(random.sample(rows, len(rows)))


class Faults(TrainerCallback):
    end_of_epoch = None

    def on_epoch_end(self, args, state, control, **kwargs):
        Faults.end_of_epoch = state.global_step
        control.should_save |= saves_epochs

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
# A chain has a __len__ that raises.
data = torch.utils.data.ChainDataset([Stream()]) if options.pop("stream", False) else rows
deepspeed = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
} | options.pop("blocks", {})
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
model, trains_again = Model(), options.pop("trains_again", False)
if options.pop("adapter", False):
    import peft

    # The first attempt has other frozen weights than the later ones, as if the script had no seed.
    set_seed(min(1, int(os.environ["TORCHELASTIC_RESTART_COUNT"])))
    model = peft.get_peft_model(Model(), peft.LoraConfig(target_modules=["layers.0"]))
args = TrainingArguments(
    deepspeed=deepspeed, use_cpu=True, report_to="none", disable_tqdm=True, **defaults | options
)
trainer = Trainer(model, args, collate, data, rows[:8], callbacks=[Faults()])
mean_loss = trainer.train(resume_from_checkpoint=resume).training_loss
faults.at("the end")
weights = trainer.deepspeed.full_state_dict()
if os.environ["RANK"] == "0":
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    evaluations = [line["step"] for line in trainer.state.log_history if "eval_loss" in line]
    result = {"weights": weights, "losses": losses, "mean_loss": mean_loss, "evaluations": evaluations}
    torch.save(result, "result.pt")
if trains_again:
    args = dataclasses.replace(args, max_steps=5)
    Trainer(Model(), args, collate, data, rows[:8]).train()
    faults.at("the second end")
