"""A Lightning GRU with DeepSpeedCPUAdam, and a Fabric loop. Each must end as plain PyTorch does."""

import copy
import os

import lightning
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict
from torch.utils.data import DataLoader, TensorDataset

RANKS = int(os.environ["WORLD_SIZE"])
ADAM = {"lr": 1e-2, "eps": 1e-2, "weight_decay": 0.1}


class Forecaster(lightning.LightningModule):
    def __init__(self, width=16):
        super().__init__()
        self.save_hyperparameters()
        self.gru = torch.nn.GRU(16, width, batch_first=True)
        self.head = torch.nn.Linear(width, 1)

    def forward(self, sequences):
        return self.head(self.gru(sequences)[0][:, -1])

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        assert isinstance(self.trainer.strategy, DeepSpeedStrategy)
        return DeepSpeedCPUAdam(self.parameters(), **ADAM)


class Subclass(DeepSpeedStrategy):
    def __init__(self):
        super().__init__(None, True, 1)
        self.config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}


torch.manual_seed(0)
start, rows = Forecaster(), TensorDataset(torch.randn(16, 8, 16), torch.randn(16, 1))


def plain(clip=None, decay=1.0):
    model = copy.deepcopy(start)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    for batch in DataLoader(rows, 4):
        optimizer.zero_grad()
        model.training_step(batch).backward()
        if clip:
            torch.nn.utils.clip_grad_value_(model.parameters(), clip)
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= decay
    return model.state_dict()


def assert_close(weights, expected):
    torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=1e-6)


expected, expected_of_fabric = plain(), plain(clip=0.05, decay=0.5)
for stage, strategy in ((3, "deepspeed_stage_3_offload"), (1, Subclass())):
    trainer = lightning.Trainer(
        strategy=strategy, devices=RANKS, max_epochs=1, logger=False, enable_progress_bar=False
    )
    sampler = torch.utils.data.DistributedSampler(rows, RANKS, trainer.global_rank, shuffle=False)
    trainer.fit(copy.deepcopy(start), DataLoader(rows, 4 // RANKS, sampler=sampler))
    assert trainer.strategy.model.zero_optimization_stage() == stage
    assert_close(trainer.strategy.model.full_state_dict(), expected)

fabric = lightning.Fabric(strategy="deepspeed_stage_3", devices=RANKS)
fabric.launch()
batches = list(fabric.setup_dataloaders(DataLoader(rows, 4 // RANKS)))
for steps in (2, 4):
    model = copy.deepcopy(start)
    optimizer = DeepSpeedCPUAdam(model.parameters(), **ADAM)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model, optimizer = fabric.setup(model, optimizer)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}
    if steps == 4:
        fabric.load("fabric", state)
    for inputs, targets in batches[state["step"] : steps]:
        optimizer.zero_grad()
        fabric.backward(torch.nn.functional.mse_loss(model(inputs), targets), model=model)
        fabric.clip_gradients(model, optimizer, clip_val=0.05)
        optimizer.step()
        scheduler.step()
    fabric.save("fabric", state | {"step": steps})
assert_close(fabric.strategy.model.full_state_dict(), expected_of_fabric)

if trainer.is_global_zero:
    convert_zero_checkpoint_to_fp32_state_dict(trainer.checkpoint_callback.best_model_path, "whole.ckpt")
    assert_close(Forecaster.load_from_checkpoint("whole.ckpt").state_dict(), expected)
