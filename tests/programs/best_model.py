"""A script that goes back to its best model, and has an idle teacher and, at the end, unsavable state."""

import copy
from pathlib import Path

import shardrun
import torch

CONFIG = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW", "params": {}}}

model = torch.nn.Linear(4, 4)
engine, teacher = (shardrun.initialize(model=one, config=CONFIG)[0] for one in (model, copy.deepcopy(model)))


def train(steps):
    while engine.global_steps < steps:
        engine.backward(engine(torch.ones(1, 4)).sum())
        engine.step()


def unsavable():
    if engine.global_rank == 0:
        raise TypeError("this cannot be pickled")
    return {}


for tag in (None, "best"):
    train(engine.global_steps + 2)
    best = engine.save_checkpoint(f"out-{tag}", tag)
    train(engine.global_steps + 3)
    assert len(list(Path(f"out-{tag}").rglob("checkpoint-*"))) > 1, "the clock has saved too"
    assert engine.load_checkpoint(f"out-{tag}")[0] == str(best)

# The clock's only checkpoint is still being written.
best = engine.save_checkpoint("out-at-once")
train(engine.global_steps + 1)
assert engine.load_checkpoint("out-at-once")[0] == str(best)

engine.register_client_state(unsavable)
train(8)
