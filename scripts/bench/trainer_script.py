"""An ordinary Trainer script at stage 3, which knows nothing of shardrun. trainer_speed.py launches it."""

import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

# The Trainer derives these from the model, and DeepSpeed's other sizes keep their defaults.
AUTO_SIZES = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
# These suit DeepSpeed better on a CPU.
TUNED_SIZES = {"reduce_bucket_size": 10_000_000, "sub_group_size": 4_000_000}


def deepspeed_config(tuned: bool) -> dict[str, Any]:
    sizes: dict[str, Any] = TUNED_SIZES if tuned else dict.fromkeys(AUTO_SIZES, "auto")
    return {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        # Without the sequential gather, Gloo now and then gives DeepSpeed wrong weights.
        "zero_optimization": {"stage": 3, "stage3_allgather_sequential": True} | sizes,
    }


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())


def peak_bytes() -> int:
    """Returns this process's resident peak. That of getrusage would start from its launcher's size."""
    (kilobytes,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def collate(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """Pads to the longest row. Rows without a label are a language model's."""
    tokens = [torch.tensor(row["input_ids"]) for row in rows]
    ids = pad_sequence(tokens, batch_first=True)
    mask = pad_sequence([torch.ones_like(row) for row in tokens], batch_first=True)
    labels = torch.tensor([row["label"] for row in rows]) if "label" in rows[0] else ids
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def train(job: dict[str, Any], folder: Path) -> None:
    arguments = TrainingArguments(
        output_dir=str(folder / "out"),
        deepspeed=deepspeed_config(tuned=not job["untuned"]),
        use_cpu=True,
        bf16=True,
        per_device_train_batch_size=job["rows"],
        max_steps=job["steps"],
        lr_scheduler_type="constant",
        weight_decay=0.01,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [json.loads(line) for line in Path(job["data"]).read_text().splitlines()]
    kind = AutoModelForSequenceClassification if "label" in rows[0] else AutoModelForCausalLM
    model = kind.from_pretrained(job["model"])
    clock = Clock()
    trainer = Trainer(
        model=model, args=arguments, train_dataset=rows, data_collator=collate, callbacks=[clock]
    )
    trainer.train()
    figures = {
        "engine": sys.modules["deepspeed"].__file__,
        "ends": clock.ends,
        "peak_bytes": peak_bytes(),
        "losses": [line["loss"] for line in trainer.state.log_history if "loss" in line],
    }
    (folder / f"rank-{arguments.process_index}.json").write_text(json.dumps(figures))
    trainer.accelerator.end_training()


if __name__ == "__main__":
    job_file = Path(sys.argv[1])
    train(json.loads(job_file.read_text()), job_file.parent)
