"""One rank of a contender that trains a `transformers` model from Python. speed.py starts it."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from harness import Json, read_rows
from speed_workloads import LEARNING_RATE, MAX_GRAD_NORM, WEIGHT_DECAY

# From a batch to its loss and the gradient's norm.
Step = Callable[[Json], tuple[Any, Any]]


def adamw(model: Any) -> Any:
    return torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)


def plain_step(model: Any, autocast: bool) -> Step:
    parameters = list(model.parameters())
    optimizer = adamw(model)

    def step(batch: Json) -> tuple[Any, Any]:
        with torch.autocast(parameters[0].device.type, torch.bfloat16, enabled=autocast):
            loss = model(**batch).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss, norm

    return step


def engine_step(engine: Any) -> Step:
    def step(batch: Json) -> tuple[Any, Any]:
        loss = engine(**batch).loss
        engine.backward(loss)
        engine.step()
        return loss, engine.get_global_grad_norm()

    return step


def engine_config(job: Json, **zero: Any) -> Json:
    return {
        "train_micro_batch_size_per_gpu": job["rows"],
        "gradient_clipping": MAX_GRAD_NORM,
        "bf16": {"enabled": job["bf16"]},
        "zero_optimization": zero,
    }


def ddp(model: Any, job: Json, device: Any) -> Step:
    wrapped = torch.nn.parallel.DistributedDataParallel(
        model.to(device), broadcast_buffers=False, init_sync=False, gradient_as_bucket_view=True
    )
    return plain_step(wrapped, autocast=job["bf16"])


def fsdp2(model: Any, job: Json, device: Any) -> Step:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if job["bf16"] else None)
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    for module in [*layers, model]:
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return plain_step(model, autocast=False)


def deepspeed_zero(model: Any, job: Json, device: Any) -> Step:
    import deepspeed

    stage = int(job["trainer"][-1])
    zero: Json = {"overlap_comm": True}
    if device.type == "cpu":
        # It would compile collectives that only its inference uses.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        zero = {"reduce_bucket_size": 10_000_000}
        if stage == 2:
            zero |= {"contiguous_gradients": False}
        if stage == 3:
            # Without the sequential gather, Gloo now and then gives it wrong weights.
            zero |= {"sub_group_size": 4_000_000, "stage3_allgather_sequential": True}
    config = engine_config(job, stage=stage, **zero)
    return engine_step(deepspeed.initialize(model=model, optimizer=adamw(model), config=config)[0])


def module(model: Any, job: Json, device: Any) -> Step:
    import shardrun

    config = engine_config(job, stage=3)
    config["optimizer"] = {"type": "AdamW", "params": {"lr": LEARNING_RATE, "weight_decay": WEIGHT_DECAY}}
    return engine_step(shardrun.initialize(model=model, config=config)[0])


TRAINERS = {"ddp": ddp, "fsdp2": fsdp2, "deepspeed": deepspeed_zero, "module": module}


def collate(rows: list[Json], device: Any) -> Json:
    """Pads to the longest row. Id 0 is in no row."""
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    labels = torch.tensor([row["label"] for row in rows]) if "label" in rows[0] else ids
    # Without a mask, attention can take its fastest path.
    mask = {} if ids.all() else {"attention_mask": (ids != 0).long()}
    return {name: value.to(device) for name, value in ({"input_ids": ids, "labels": labels} | mask).items()}


def train(job: Json, folder: Path) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cuda", rank) if job["device"] == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    torch.manual_seed(rank)
    causal = job["task"] == "causal_lm"
    kind = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForSequenceClassification
    step = TRAINERS[job["trainer"].split("-")[0]](kind.from_pretrained(job["model"]).train(), job, device)
    rows = read_rows(Path(job["data"]))
    for index in range(job["steps"]):
        start = (index * ranks + rank) * job["rows"]
        own = rows[start : start + job["rows"]]
        if index == 0 and job["brief"]:
            own = [own[0] | {"input_ids": own[0]["input_ids"][:2]}]
        loss, norm = step(collate(own, device))
        total = loss.detach().float()
        dist.all_reduce(total)
        line = {"loss": total.item() / ranks, "grad_norm": float(norm)}
        if rank == 0:
            with (folder / "metrics.jsonl").open("a") as file:
                print(json.dumps(line), file=file)
    # A thread of Gloo's that frees a tensor while Python exits aborts the process.
    dist.destroy_process_group()


if __name__ == "__main__":
    job_file = Path(sys.argv[1])
    train(json.loads(job_file.read_text()), job_file.parent)
