"""A loader is brought back to a checkpoint's batch, whenever its sampler draws its random numbers."""

import pytest
import torch
from shardrun.integrations.data_position import Batching, DataPosition


class Buckets:
    def __init__(self, is_lazy):
        self.is_lazy = is_lazy

    def lazily(self):
        yield from torch.randperm(16).view(8, 2).tolist()

    def __iter__(self):
        return self.lazily() if self.is_lazy else iter(list(self.lazily()))


@pytest.mark.parametrize("is_lazy", [False, True])
def test_an_epoch_goes_on_in_the_order_that_it_began_in(is_lazy):
    loader, position = torch.utils.data.DataLoader(range(16), batch_sampler=Buckets(is_lazy)), DataPosition()
    position.follow([loader])
    position.before_epoch()
    batches = iter(loader)
    for _ in range(5):
        position.before_batch()
        next(batches)
    saved = position.describe(Batching(2, 4, 1, 1), 5, 8)
    expected = torch.cat(list(batches))
    assert torch.cat(list(position.seek(saved, 5, loader.__iter__, can_skip=True))).equal(expected)
