"""Trains with TRL as a script that knows nothing of shardrun does, once for each run in FOLDER/runs.json.

    trl_runs.py FOLDER plain|sharded

FOLDER has the models `policy`, `reference` and `reward`. Each run leaves its model in FOLDER/MODE/NAME.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
import trl
from accelerate.utils import gather_object
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

WORDS = 24
STEPS = 4
GENERATIONS = 2
NOISE = torch.rand(GENERATIONS, WORDS, generator=torch.Generator().manual_seed(0)) ** 4
# The end of the text is likely, so that one rank finishes its completions before the other.
NOISE[:, 1] = 1

draws = 0


def text(seed: int, length: int) -> str:
    return "".join(f"w{2 + (seed * 7 + place * (seed % 5 + 1)) % (WORDS - 2)} " for place in range(length))


def rows(args: Any, kind: str, count: int) -> Dataset:
    """They are in files, because precomputing leaves its results beside them for all ranks to read."""
    columns = {
        "SFT": {"prompt": 2, "completion": 3},
        "DPO": {"prompt": 2, "chosen": 3, "rejected": 4},
        "GRPO": {"prompt": 2},
    }[kind]
    made = [
        {name: text(row + 11 * size, size + (row + size) % 4) for name, size in columns.items()}
        for row in range(count)
    ]
    folder = f"{args.output_dir}/rows-{count}"
    with args.main_process_first():
        if args.process_index == 0:
            Dataset.from_list(made).save_to_disk(folder)
    return Dataset.load_from_disk(folder)


def draw(probabilities: torch.Tensor, num_samples: int) -> torch.Tensor:
    """Stands in for sampling, so that a completion depends on the weights but not on the rank."""
    global draws
    draws += 1
    return (probabilities * NOISE.repeat(len(probabilities) // GENERATIONS, 1)).argmax(dim=1, keepdim=True)


def word_reward(completion_ids: list[list[int]], **_others: Any) -> list[float]:
    return [sum(ids) / len(ids) / WORDS for ids in completion_ids]


class Witness(TrainerCallback):
    """Counts the tokens that this rank draws in each step."""

    def __init__(self) -> None:
        self.draws: list[int] = []
        self._before = draws

    def on_step_end(self, *_args: Any, **_kwargs: Any) -> None:
        self.draws.append(draws - self._before)
        self._before = draws


def train(folder: Path, out: Path, sharded: bool, run: dict[str, Any]) -> None:
    kind, ranks = run["kind"], int(os.environ.get("WORLD_SIZE", 1))
    zero = {"stage": run["stage"], "stage3_param_persistence_threshold": 0} | run.get("zero", {})
    auto = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    deepspeed = dict.fromkeys(auto, "auto") | {"zero_optimization": zero, "bf16": {"enabled": "auto"}}
    settings = {
        "output_dir": str(out),
        "deepspeed": deepspeed if sharded else None,
        "use_cpu": True,
        "bf16": False,
        "per_device_train_batch_size": 4 // ranks,
        # In evaluation, GRPO averages over the tokens of all ranks, and the others over those of each batch.
        "per_device_eval_batch_size": 4 // ranks if kind == "GRPO" else 2,
        "gradient_accumulation_steps": 2,
        "max_steps": STEPS,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,
        "weight_decay": 0.1,
        "logging_steps": 1,
        "save_steps": STEPS // 2,
        "report_to": "none",
        "disable_tqdm": True,
    }
    more: dict[str, Any] = {}
    if kind == "GRPO":
        settings |= {"num_generations": GENERATIONS, "max_completion_length": 12, "shuffle_dataset": False}
        more["reward_funcs"] = [word_reward, *[str(folder / "reward")] * run.get("reward_model", False)]
    else:
        settings["train_sampling_strategy"] = "sequential"
    args = getattr(trl, f"{kind}Config")(**settings | run.get("args", {}))
    model = str(folder / "policy")
    if not run.get("by_name"):
        model = AutoModelForCausalLM.from_pretrained(model)
    if run.get("reference"):
        more["ref_model"] = AutoModelForCausalLM.from_pretrained(folder / "reference")
    if "lora" in run:
        targets = ["q_proj", "v_proj", "down_proj"]
        more["peft_config"] = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=targets, **run["lora"])
    witness = Witness()
    torch.manual_seed(1)
    trainer = getattr(trl, f"{kind}Trainer")(
        model=model,
        args=args,
        train_dataset=rows(args, kind, 8 * STEPS),
        eval_dataset=rows(args, kind, 4),
        processing_class=AutoTokenizer.from_pretrained(folder / "policy"),
        callbacks=[witness],
        **more,
    )
    earlier = run.get("resume") and str(out.with_name(run["resume"]) / f"checkpoint-{STEPS // 2}")
    trainer.train(resume_from_checkpoint=earlier)
    # With an adapter, DPO precomputes for a new data set with the engine that it made before training.
    evaluation = trainer.evaluate(rows(args, kind, 8) if "lora" in run else None)
    trainer.save_model()
    draws_by_rank = gather_object([witness.draws])
    if trainer.is_world_process_zero():
        steps = [line for line in trainer.state.log_history if "loss" in line]
        facts = {
            "stage": trainer.model_wrapped.zero_optimization_stage() if sharded else None,
            "draws": draws_by_rank,
            "losses": [line["loss"] for line in steps] + [evaluation["eval_loss"]],
            "norms": [line["grad_norm"] for line in steps],
            "lengths": [[line.get(f"completions/{end}_length") for end in ("min", "max")] for line in steps],
        }
        (out / "facts.json").write_text(json.dumps(facts))
    trainer.accelerator.wait_for_everyone()


if __name__ == "__main__":
    torch.multinomial = draw
    folder, mode = Path(sys.argv[1]), sys.argv[2]
    for name, run in json.loads((folder / "runs.json").read_text()).items():
        if mode == "sharded" or "like" not in run:
            train(folder, folder / mode / name, mode == "sharded", run)
