"""The data loader that `initialize` gives, whose position goes into checkpoints."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from . import _native
from ._native import InputError


class Position(NamedTuple):
    """It counts the rows of all ranks together, so it holds on any number of them."""

    epoch: int
    rows: int


class _Sampler(DistributedSampler):
    """Deals out DistributedSampler's order, from the row `start` on."""

    start = 0

    def __iter__(self) -> Iterator[int]:
        size = len(self.dataset)
        order = torch.randperm(size, generator=torch.Generator().manual_seed(self.seed + self.epoch)).tolist()
        end = self.start + self.rows_left(self.start) * self.num_replicas
        return (order[row % size] for row in range(self.start + self.rank, end, self.num_replicas))

    def rows_left(self, start: int) -> int:
        """For each rank."""
        return int(math.ceil((len(self.dataset) - start) / self.num_replicas))


class Loader(DataLoader):
    """Shuffles anew in each epoch, whether or not the loop sets the sampler's."""

    def __init__(self, data: Dataset, collate: Callable[[Any], Any] | None, config: _native.Config) -> None:
        if isinstance(data, IterableDataset):
            raise InputError(
                "training_data is an IterableDataset, which has no rows to deal out; use a DataLoader"
            )
        # Without a generator of its own, each iteration would draw from the one that dropout uses.
        super().__init__(
            data,
            config.micro_batch,
            sampler=_Sampler(data),
            collate_fn=collate,
            drop_last=config.drop_last,
            generator=torch.Generator(),
        )
        # A weak reference to the engine's method, since reading the epoch is like reading its count of steps.
        self.recover: Callable[[], Callable[[], None] | None] = lambda: None
        self.has_started = False
        self._position = Position(0, 0)
        # It holds until the engine steps, so that a look at the first batch does not use it up.
        self._loaded: Position | None = None

    @property
    def epoch(self) -> int:
        """The one that the next iteration is in, from 0."""
        if recover := self.recover():
            recover()
        return int(self.sampler.epoch)

    def __iter__(self) -> Iterator[Any]:
        self.has_started = True
        epoch = self.sampler.epoch
        rows = self.sampler.start = self._loaded.rows if self._loaded and self._loaded.epoch == epoch else 0
        for batch in super().__iter__():
            rows += self.batch_size * self.sampler.num_replicas
            self._position = Position(epoch, rows)
            yield batch
        self.sampler.set_epoch(epoch + 1)

    def note_step(self) -> None:
        self._loaded = None

    def state_dict(self) -> dict[str, int]:
        return (self._loaded or self._position)._asdict() | {"size": len(self.dataset)}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """A position in other data is passed over."""
        if state["size"] != len(self.dataset):
            return
        epoch, rows = self._position = self._loaded = Position(state["epoch"], state["rows"])
        has_ended = rows > 0 and self.sampler.rows_left(rows) < (self.batch_size if self.drop_last else 1)
        self.sampler.set_epoch(epoch + has_ended)
