"""A user's script. It takes a folder, and the step to train up to."""

import sys
import time
from pathlib import Path

import shardrun
import torch
from torch import nn

CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 0,
    "optimizer": {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}},
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 0,
        "stage3_max_live_parameters": 0,
        "stage3_param_persistence_threshold": 0,
    },
}


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))


def loss_on(model, step, rank=0, world=1):
    """Each step has six rows, however many ranks share them."""
    rows = torch.randn(6, 8, generator=torch.Generator().manual_seed(step))[rank::world]
    return (model(rows) - rows[:, :1]).square().mean()


def main(folder, steps):
    engine, _, _, _ = shardrun.initialize(model=make_model(), config=CONFIG)
    engine.load_checkpoint(folder)
    for step in range(engine.global_steps, steps):
        engine.backward(loss_on(engine, step, engine.global_rank, engine.world_size))
        engine.step()
    engine.save_checkpoint(folder)
    while (folder / "hold").exists():
        time.sleep(0.05)
    # The other ranks are on their way out by now, and still have to serve this one.
    if engine.global_rank == 0:
        torch.save(engine.module.state_dict(), folder / "weights.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
