"""The loader that `initialize` gives, against PyTorch's sampler, and its position in a checkpoint."""

from itertools import islice

import pytest
import shardrun
import torch
from torch.utils.data import DataLoader, DistributedSampler

ROWS = torch.arange(23.0)[:, None]


def start(drop_last=False, rows=ROWS, batch=2):
    config = {
        "train_micro_batch_size_per_gpu": batch,
        "optimizer": {"type": "SGD", "params": {}},
        "dataloader_drop_last": drop_last,
    }
    engine, _, loader, _ = shardrun.initialize(model=torch.nn.Linear(1, 1), config=config, training_data=rows)
    return engine, loader


def train(engine, loader, epochs=3):
    for _ in range(loader.epoch, epochs):
        for batch in loader:
            engine.backward(engine(batch).sum())
            engine.step()
            yield batch.flatten().tolist()


def pytorchs_batches(drop_last):
    sampler = DistributedSampler(ROWS)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        yield from (
            batch.flatten().tolist() for batch in DataLoader(ROWS, 2, sampler=sampler, drop_last=drop_last)
        )


@pytest.mark.parametrize("drop_last", [False, True])
def test_it_goes_on_from_any_step(world, drop_last, tmp_path):
    expected = list(pytorchs_batches(drop_last))
    for steps in range(len(expected) + 1):
        engine, loader = start(drop_last)
        seen = list(islice(train(engine, loader), steps))
        engine.save_checkpoint(tmp_path)
        engine, loader = start(drop_last)
        engine.load_checkpoint(tmp_path)
        if steps < len(expected):
            assert next(iter(loader)).flatten().tolist() == expected[steps], "a look does not move it"
        assert seen + list(train(engine, loader)) == expected


def test_another_batch_size_takes_up_the_same_order(world, tmp_path):
    engine, loader = start()
    seen = list(islice(train(engine, loader), 2))
    engine.save_checkpoint(tmp_path)
    engine, loader = start(batch=3)
    engine.load_checkpoint(tmp_path)
    seen += train(engine, loader, epochs=1)
    assert [row for batch in seen for row in batch] == list(DistributedSampler(ROWS))


def test_a_position_in_other_data_is_passed_over(world, tmp_path):
    engine, loader = start()
    list(islice(train(engine, loader), 2))
    engine.save_checkpoint(tmp_path)
    engine, loader = start(rows=ROWS[:20])
    engine.load_checkpoint(tmp_path)
    assert len(list(loader)) == len(loader)
