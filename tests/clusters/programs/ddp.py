"""DistributedDataParallel with a snapshot after each step. It dawdles while FOLDER/hold exists."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from regression import loss_at, make_model, make_optimizer

folder, steps = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
rank = dist.get_rank()
module = make_model()
optimizer = make_optimizer(module)
first = 0
if (folder / "snapshot.pt").exists():
    first, weights, state = torch.load(folder / "snapshot.pt")
    module.load_state_dict(weights)
    optimizer.load_state_dict(state)
model = torch.nn.parallel.DistributedDataParallel(module)

for step in range(first, steps):
    optimizer.zero_grad()
    loss_at(model, step, rank, dist.get_world_size()).backward()
    optimizer.step()
    if rank == 0:
        torch.save((step + 1, module.state_dict(), optimizer.state_dict()), folder / "snapshot.tmp")
        (folder / "snapshot.tmp").rename(folder / "snapshot.pt")
        print(f"step {step + 1}")
    if (folder / "hold").exists():
        time.sleep(0.2)

if rank == 0:
    torch.save(module.state_dict(), folder / "weights.pt")
dist.destroy_process_group()
