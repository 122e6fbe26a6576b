import sys
from pathlib import Path

import torch
import torch.distributed as dist
from regression import loss_at, make_model, make_optimizer
from torch.distributed.fsdp import fully_shard

folder, steps = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
model = make_model()
for module in (model[0], model[2], model):
    fully_shard(module, mesh=mesh)
optimizer = make_optimizer(model)

for step in range(steps):
    optimizer.zero_grad()
    loss_at(model, step, dist.get_rank(), dist.get_world_size()).backward()
    optimizer.step()

weights = {name: shard.full_tensor() for name, shard in model.state_dict().items()}
if dist.get_rank() == 0:
    torch.save(weights, folder / "weights.pt")
dist.destroy_process_group()
