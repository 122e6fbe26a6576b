"""A loop on Accelerate, whose count of steps only it knows."""

import faults
import torch
from accelerate import Accelerator, DeepSpeedPlugin

config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))
model = torch.nn.Linear(4, 1)
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
for step in range(1, 5):
    faults.at(f"step {step}")
    accelerator.backward(model(torch.ones(4)).sum())
