"""Fine-tunes a tiny DeBERTa-v2 in fp16, as a script for the Trainer or for Accelerate would.

It says nothing of devices or ranks. It runs in a folder from test_deberta.py. Its argument is a DeepSpeed
file for the Trainer; without one, the launcher's settings serve a loop and then the Trainer.
"""

import json
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments

RATE, EPSILON, STEPS, ROWS = 1e-2, 1e-2, 6, 2


def load(folder):
    return AutoModelForSequenceClassification.from_pretrained(folder)


def with_the_trainer(rows, out, deepspeed=None):
    arguments = TrainingArguments(
        output_dir=out,
        deepspeed=deepspeed,
        fp16=True,
        # Otherwise the Trainer multiplies this model's loss by the number of ranks, under any engine.
        average_tokens_across_devices=False,
        per_device_train_batch_size=ROWS,
        max_steps=STEPS,
        learning_rate=RATE,
        adam_epsilon=EPSILON,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        save_strategy="no",
        report_to="none",
    )
    trainer = Trainer(model=load("model"), args=arguments, train_dataset=rows)
    trainer.train()
    trainer.save_model()
    return trainer.accelerator, trainer.model_wrapped


def with_a_loop(rows, out):
    accelerator = Accelerator()
    model = load("model").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, eps=EPSILON, weight_decay=0)
    loader = torch.utils.data.DataLoader(rows, batch_size=ROWS)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    weights = accelerator.get_state_dict(model)
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(out, state_dict=weights)
    return accelerator, model


def record(train, out, *arguments):
    accelerator, engine = train(torch.load("rows.pt"), out, *arguments)
    facts = [accelerator.num_processes, engine.zero_optimization_stage(), engine.fp16_enabled()]
    if accelerator.is_main_process:
        Path(out, "facts.json").write_text(json.dumps([*facts, engine.skipped_steps]))


if __name__ == "__main__":
    if sys.argv[1:]:
        record(with_the_trainer, "trainer-json", sys.argv[1])
    else:
        record(with_a_loop, "loop-yaml")
        record(with_the_trainer, "trainer-yaml")
    torch.distributed.destroy_process_group()
