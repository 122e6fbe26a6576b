"""A graph network that needs its batches in the weights' type, and a loop on lightning_fabric alone."""

import copy
import os

import lightning_fabric
import pytorch_lightning as pl
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from pytorch_lightning.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict

RANKS = int(os.environ["WORLD_SIZE"])


class Network(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, nodes, edges, labels):
        return torch.nn.functional.binary_cross_entropy(torch.bmm(edges, self.layer(nodes)).sigmoid(), labels)

    def training_step(self, batch):
        return self(*batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


torch.manual_seed(0)
start = Network()
rows = torch.utils.data.TensorDataset(torch.randn(8, 3, 4), torch.rand(8, 3, 3), torch.rand(8, 3, 1))
plain = copy.deepcopy(start)
optimizer = plain.configure_optimizers()
plain(*rows.tensors).backward()
optimizer.step()

saver = pl.callbacks.ModelCheckpoint(save_weights_only=True)
trainer = pl.Trainer(
    strategy="deepspeed_stage_3",
    precision="bf16-mixed",
    devices=RANKS,
    max_epochs=1,
    logger=False,
    callbacks=saver,
    enable_progress_bar=False,
)
trainer.fit(copy.deepcopy(start), torch.utils.data.DataLoader(rows, 8 // RANKS))
trainer.save_checkpoint("shards.ckpt")
if trainer.is_global_zero:
    convert_zero_checkpoint_to_fp32_state_dict(saver.best_model_path, "whole.ckpt")
    weights = Network.load_from_checkpoint("whole.ckpt").state_dict()
    torch.testing.assert_close(weights, plain.state_dict(), rtol=0, atol=2**-8)
    torch.testing.assert_close(get_fp32_state_dict_from_zero_checkpoint(saver.best_model_path), weights)
    torch.testing.assert_close(
        Network.load_from_checkpoint("shards.ckpt").state_dict(), weights, rtol=0, atol=0
    )

fabric = lightning_fabric.Fabric(strategy="deepspeed_stage_2", devices=RANKS)
fabric.launch()
model = copy.deepcopy(start)
model, optimizer = fabric.setup(model, model.configure_optimizers())
for batch in fabric.setup_dataloaders(torch.utils.data.DataLoader(rows, 4 // RANKS)):
    fabric.backward(model(*batch) / 2)
optimizer.step()
torch.testing.assert_close(fabric.strategy.model.full_state_dict(), dict(plain.state_dict()))
