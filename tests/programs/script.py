"""A user's script with dropout, shuffling and noise from three generators. Its flags are its habits."""

import argparse
import random
import signal
import time
from pathlib import Path

import numpy
import shardrun
import torch
from torch import nn

STEPS = 40

parser = argparse.ArgumentParser()
for flag in ("loads", "counts", "registers", "asks", "tags", "handles", "steps_optimizer", "ignores_steps"):
    parser.add_argument(f"--{flag}", action="store_true")
parser.add_argument("--stage", type=int, default=3)
parser.add_argument("--saves_at", type=int, default=3)
habits = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.3), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
engine, _, loader, scheduler = shardrun.initialize(
    model=model,
    optimizer=optimizer,
    lr_scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95),
    training_data=torch.randn(27, 8),
    config={"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": habits.stage}},
)
for seed in (torch.manual_seed, random.seed, numpy.random.seed):
    seed(engine.global_rank)
if habits.handles:
    signal.signal(signal.SIGTERM, lambda *_: Path(f"handled-{engine.global_rank}").touch())

step = 0
if habits.registers:
    engine.register_client_state(lambda: {"step": step})
if habits.loads:
    _, state = engine.load_checkpoint("saved")
if not habits.ignores_steps:
    step = (state["step"] if state else 0) if habits.counts else engine.global_steps
Path(f"began-{step}").touch()


def save():
    engine.save_checkpoint(
        "saved", f"at-{step}" if habits.tags else None, {"step": step} if habits.counts else None
    )


def batches():
    while True:
        yield from loader


for rows in batches():
    if step >= STEPS:
        break
    noise = random.random() + numpy.random.rand()
    engine.backward((engine(rows + noise) - rows[:, :1]).square().mean())
    step += 1
    if habits.steps_optimizer:
        optimizer.step()
        scheduler.step()
    else:
        engine.step()
    if (step == habits.saves_at and (habits.counts or habits.tags)) or (habits.asks and engine.should_save()):
        save()
    if (habits.asks and engine.should_stop()) or (habits.handles and Path("handled-0").exists()):
        raise SystemExit
    # A test acts while the job is slow.
    if step > 3 and Path("slow").exists():
        time.sleep(0.5)

weights = engine.full_state_dict()
if engine.global_rank == 0:
    torch.save(weights, "weights.pt")
