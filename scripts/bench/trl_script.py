"""TRL's SFTTrainer with PEFT, in the setting that a job file gives. compare_trl.py launches it."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from harness import read_rows
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

TURN = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
# TRL finds the assistant's tokens only by these marks. The rendered text stays the same.
MARKED_TURN = (
    "{{'<|im_start|>' + message['role'] + '\n'}}{% if message['role'] == 'assistant' %}"
    "{% generation %}{{message['content'] + '<|im_end|>'}}{% endgeneration %}"
    "{% else %}{{message['content'] + '<|im_end|>'}}{% endif %}{{'\n'}}"
)


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.steps.append({"time": time.perf_counter(), "tokens": logs["num_tokens"]})


def train(job: dict[str, Any], folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    if TURN not in tokenizer.chat_template:
        sys.exit(f"{job['model']} does not have the expected chat template")
    tokenizer.chat_template = tokenizer.chat_template.replace(TURN, MARKED_TURN)
    arguments = SFTConfig(
        output_dir=str(folder / "out"),
        use_cpu=True,
        assistant_only_loss=True,
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **job["arguments"],
    )
    clock = Clock()
    trainer = SFTTrainer(
        model=AutoModelForCausalLM.from_pretrained(job["model"], dtype=getattr(torch, job["dtype"])),
        args=arguments,
        train_dataset=Dataset.from_list(read_rows(Path(job["rows"]))),
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="CAUSAL_LM", **job["lora"]),
        callbacks=[clock],
    )
    trainer.train()
    if arguments.process_index == 0:
        (folder / "steps.json").write_text(json.dumps(clock.steps))
    trainer.accelerator.end_training()


if __name__ == "__main__":
    job_file = Path(sys.argv[1])
    train(json.loads(job_file.read_text()), job_file.parent)
