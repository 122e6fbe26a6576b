"""A Lightning script with dropout, shuffling, random data, validation, and a scheduler that follows it."""

import json
import os
from pathlib import Path

import faults
import pytorch_lightning as pl
import torch

options = json.loads(Path("options.json").read_text())
noise = options.pop("noise", 0.1)


class Rows(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        (row,) = super().__getitem__(index)
        return row + noise * torch.randn(4), row[:1].sin()


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (rows[index] for index in range(trainer.global_rank, len(rows), trainer.world_size))


class StatefulLoader:
    """Its state is its rank's own, and runs on from one epoch to the next."""

    def __init__(self):
        self.place = trainer.global_rank * 20

    def __iter__(self):
        while True:
            self.place += 2
            yield torch.utils.data.default_collate([rows[(self.place + i) % 37] for i in range(2)])

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Model(pl.LightningModule):
    def __init__(self, activation):
        super().__init__()
        self.save_hyperparameters()
        layers = torch.nn.Linear(4, 16), activation, torch.nn.Dropout(noise), torch.nn.Linear(16, 1)
        self.layers = torch.nn.Sequential(*layers)

    def training_step(self, batch, _index):
        faults.at(f"step {self.global_step + 1}")
        loss = torch.nn.functional.mse_loss(self.layers(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch, _index):
        loss = torch.nn.functional.mse_loss(self.layers(batch[0]), batch[1])
        self.log("worse", loss + self.current_epoch * 10, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=1e-2, eps=1e-3)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "worse"}}


pl.seed_everything(0)
rows = Rows(torch.randn(40, 4))
saver = pl.callbacks.ModelCheckpoint(**options.pop("saver", {"monitor": "worse", "save_last": True}))
resume, workers = options.pop("resume", None), options.pop("workers", 0)
kind = options.pop("loader", None)
trainer = pl.Trainer(
    strategy="deepspeed_stage_3",
    devices=int(os.environ["WORLD_SIZE"]),
    default_root_dir="out",
    logger=pl.loggers.CSVLogger("out"),
    callbacks=saver,
    enable_progress_bar=False,
    **{"max_epochs": 3, "accumulate_grad_batches": 2, "log_every_n_steps": 1} | options,
)
if kind == "stateful":
    loader = StatefulLoader()
elif kind == "stream":
    loader = torch.utils.data.DataLoader(Stream(), 2, num_workers=workers)
elif kind == "sampler":
    sampler = torch.utils.data.WeightedRandomSampler(torch.rand(40), 40, generator=torch.Generator())
    loader = torch.utils.data.DataLoader(rows, 2, sampler=sampler)
else:
    loader = torch.utils.data.DataLoader(rows, 2, shuffle=True, num_workers=workers)
trainer.fit(Model(torch.nn.Tanh()), loader, torch.utils.data.DataLoader(rows, 10), ckpt_path=resume)
faults.at("the end")
weights = trainer.strategy.model.full_state_dict()
if trainer.is_global_zero:
    torch.save({"weights": weights, "best": saver.best_model_path}, "result.pt")
