"""DeepSpeed's side of compare_deepspeed.py: one rank, which runs every case in a folder."""

import json
import math
import os
import sys
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from harness import read_rows, write_rows
from transformers import GPT2Config, GPT2LMHeadModel


def prepare(folder: Path) -> None:
    """Writes the weights and the rows that both trainers start from."""
    torch.manual_seed(0)
    dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    sizes = {"vocab_size": 101, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **dropouts)
    GPT2LMHeadModel(config).save_pretrained(folder / "model")
    # Arithmetic progressions can be learnt, so the loss falls. Rows of one length make DeepSpeed's mean of
    # micro-batch means equal to the mean over all tokens.
    rows = (torch.randint(0, 101, (2048, 1)) + torch.randint(1, 4, (2048, 1)) * torch.arange(16)) % 101
    write_rows(folder / "rows.jsonl", ({"input_ids": row} for row in rows.tolist()))


def train(folder: Path, config: Path, steps: int) -> dict[str, list[float]]:
    model = GPT2LMHeadModel.from_pretrained(folder / "model").train()
    engine, optimizer, _, _ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=str(config)
    )
    rows = torch.tensor([row["input_ids"] for row in read_rows(folder / "rows.jsonl")])
    batches = rows.split(engine.train_micro_batch_size_per_gpu())
    own = iter(batches[dist.get_rank() :: dist.get_world_size()])
    passes = engine.gradient_accumulation_steps()
    result: dict[str, list[float]] = {"learning_rate": [], "loss": []}
    for _ in range(steps):
        result["learning_rate"].append(optimizer.param_groups[0]["lr"])
        total = torch.zeros((), dtype=torch.float64)
        for _ in range(passes):
            ids = next(own)
            loss = engine(input_ids=ids, labels=ids, use_cache=False).loss
            total += loss.item()
            engine.backward(loss)
            engine.step()
        dist.all_reduce(total)
        result["loss"].append(total.item() / (passes * dist.get_world_size()))
    engine.destroy()
    return result


def replay_overflows(config: Path, skipped: list[bool]) -> dict[str, list[float]]:
    """The scales and rates of an engine whose gradients overflow at exactly the given steps."""
    model = torch.nn.Linear(4, 4)
    engine, optimizer, _, _ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=str(config)
    )
    result: dict[str, list[float]] = {"learning_rate": [], "loss_scale": []}
    for overflows in skipped:
        result["learning_rate"].append(optimizer.param_groups[0]["lr"])
        result["loss_scale"].append(optimizer.loss_scale)
        output = engine(torch.ones(1, 4, dtype=torch.float16)).float().sum()
        engine.backward(output * (math.inf if overflows else 0.0))
        engine.step()
    engine.destroy()
    return result


def run_cases(folder: Path, rank: int, world_size: int) -> None:
    # Keeps DeepSpeed on Gloo, where it would first compile its shared-memory collectives.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # DeepSpeed offers fp16 only on CPUs that have instructions for it; PyTorch emulates it on the others.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world_size)
    results: dict[str, Any] = {}
    for name, skipped in json.loads((folder / "skipped.json").read_text()).items():
        config = folder / f"{name}.json"
        fp16 = "fp16" in json.loads(config.read_text())
        results[name] = replay_overflows(config, skipped) if fp16 else train(folder, config, len(skipped))
    if rank == 0:
        (folder / "reference.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["prepare", folder]:
            prepare(Path(folder))
        case ["train", folder]:
            run_cases(Path(folder), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        case _:
            sys.exit("run compare_deepspeed.py, which starts this script")
