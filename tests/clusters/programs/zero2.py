"""DeepSpeed at stage 2, with the --local_rank argument that its own launcher passes."""

import argparse
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from regression import BATCH, loss_at, make_model, make_optimizer

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
parser.add_argument("folder", type=Path)
parser.add_argument("steps", type=int)
options = parser.parse_args()

# Keeps DeepSpeed on Gloo, where it would first compile its shared-memory collectives.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
model = make_model()
config = {
    "train_batch_size": BATCH,
    "gradient_clipping": 0,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
}
engine, *_ = deepspeed.initialize(options, model, make_optimizer(model), config=config)

for step in range(options.steps):
    engine.backward(loss_at(engine, step, dist.get_rank(), dist.get_world_size()))
    engine.step()

if dist.get_rank() == 0:
    torch.save(model.state_dict(), options.folder / "weights.pt")
dist.destroy_process_group()
