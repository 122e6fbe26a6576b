"""Brings a training library's data loader back to the batch, and the random state, of a checkpoint.

Shuffling, collators and dropout all draw from the same generators, and a loader may read one batch ahead. So
the random state is noted when an epoch's iterator is made, and before its first and its latest batch. A
continued run makes those same calls with those same states, and passes over the batches in between.
"""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy
import torch
import torch.distributed as dist

from ..world import init_distributed, note

# A worker's random state follows from all the batches that it has made, so up to this many are made again.
_MOST_REPLAYED = 1000

RandomState = dict[str, Any]


def _parts(loader: Any) -> list[Any]:
    """The loader and the samplers inside it, with the innermost last."""
    parts = [loader]
    for _ in range(8):
        names = ("base_dataloader", "batch_sampler", "sampler")
        inner = next((part for name in names if (part := getattr(parts[-1], name, None)) is not None), None)
        if type(parts[-1]).__name__ == "DistributedSamplerWrapper":
            # Lightning divides a script's own sampler among the ranks by taking it for a data set.
            inner = getattr(parts[-1].dataset, "_sampler", None)
        if inner is None:
            break
        parts.append(inner)
    return parts


def follows_from_its_sampler(loader: Any) -> bool:
    """Whether `seek` finds a batch of this loader as quickly and surely as its own state would."""
    is_indexed = isinstance(loader, torch.utils.data.DataLoader) and not isinstance(
        loader.dataset, torch.utils.data.IterableDataset
    )
    return is_indexed and not any(
        hasattr(part, "load_state_dict") for part in (loader.dataset, *_parts(loader)[1:])
    )


def length_of(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (AttributeError, TypeError, NotImplementedError):
        return None


def count_examples(loader: Any) -> int | None:
    return length_of(getattr(loader, "dataset", None))


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, torch.Tensor):
        return value.numpy().tobytes().hex()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, numpy.ndarray) else value


def _tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)


class _SkipsOnce:
    """A batch sampler whose next epoch begins late."""

    def __init__(self, sampler: Any, count: int) -> None:
        self._sampler, self._count = sampler, count

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_sampler"), name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        # A sampler may shuffle right here, so it must be asked at the same moment as in an unbroken run.
        return self._skip(iter(self._sampler))

    def _skip(self, batches: Iterator[Any]) -> Iterator[Any]:
        """A loader with workers makes two iterators, and uses only the second."""
        count, self._count = self._count, 0
        yield from itertools.islice(batches, count, None)


@dataclass
class Batching:
    """How samples make up a step."""

    ranks: int
    # The samples in one batch of every rank.
    per_pass: int
    accumulation: int
    # What the script asks for.
    given_accumulation: int

    @property
    def global_batch(self) -> int:
        return self.per_pass * self.accumulation

    def has_settings_of(self, saved: "Batching") -> bool:
        """Whether the two differ only as their numbers of ranks make them."""
        same_size = self.per_pass * saved.ranks == saved.per_pass * self.ranks
        return same_size and self.given_accumulation == saved.given_accumulation

    def keep_global_batch(self, saved: "Batching") -> None:
        """Changes the accumulation to come as near as it can, and says what has changed."""
        self.accumulation = max(1, round(saved.global_batch / self.per_pass))
        ranks = f"the checkpoint is from {saved.ranks} ranks, and this job has {self.ranks}"
        if self.global_batch != saved.global_batch:
            note(
                f"{ranks}, which take {self.per_pass} samples at a time. So the global batch changes from "
                f"{saved.global_batch} to {self.global_batch}, and with it the number of steps in an epoch"
            )
        elif self.accumulation != saved.accumulation:
            note(f"{ranks}; a step now has {self.accumulation} batches, to keep {self.global_batch} samples")


def batches_done(saved: dict[str, Any], batching: Batching, length: int | None) -> int:
    """How many batches of its epoch a checkpoint has behind it, now that an epoch has `length` of them."""
    if saved["batches"] == saved["length"] and length is not None:
        return length
    samples = saved["batches"] * saved["batching"]["per_pass"]
    steps, repeated = divmod(samples, batching.global_batch)
    if repeated:
        note(f"the last {repeated} samples before the checkpoint are trained on again, to make a whole step")
    return int(steps * batching.accumulation)


class DataPosition:
    """Follows the loaders that a library trains on."""

    def __init__(self) -> None:
        self._loaders: list[Any] = []
        self._parts: list[Any] = []
        self._states: dict[str, RandomState] = {}

    def follow(self, loaders: list[Any]) -> None:
        self._loaders = loaders
        self._parts = [part for loader in loaders for part in _parts(loader)]

    def before_epoch(self) -> None:
        self._states = {"epoch": self._random_state()}

    def before_batch(self) -> None:
        self._states["latest" if "first" in self._states else "first"] = self._random_state()

    def describe(self, batching: Batching, batches: int, length: int | None) -> dict[str, Any]:
        """Together. The place after `batches` batches of an epoch, as data that JSON can hold."""
        states: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(states, _plain(self._states | {"now": self._random_state(device=True)}))
        return {
            "batching": asdict(batching),
            "batches": batches,
            "length": length,
            "examples": [count_examples(loader) for loader in self._loaders],
            "random": states,
        }

    def has_data_of(self, saved: dict[str, Any]) -> bool:
        """A script that divides its data among the ranks itself has another share of it on other ranks."""
        same_ranks = saved["batching"]["ranks"] == dist.get_world_size()
        return not same_ranks or saved["examples"] == [count_examples(loader) for loader in self._loaders]

    def restore_random_state(self, saved: dict[str, Any] | None, moment: str = "now") -> None:
        if saved is None:
            return
        state = saved["random"][dist.get_rank() % len(saved["random"])].get(moment)
        if state is None:
            return
        version, words, spare = state["python"]
        random.setstate((version, tuple(words), spare))
        numpy.random.set_state(state["numpy"])
        torch.set_rng_state(_tensor(state["torch"]))
        if "cuda" in state and init_distributed().device.type == "cuda":
            torch.cuda.set_rng_state(_tensor(state["cuda"]))
        # One rank has fewer samplers around the innermost than several have.
        for part, own in zip(reversed(self._parts), reversed(state["parts"]), strict=False):
            if "generator" in own and isinstance(getattr(part, "generator", None), torch.Generator):
                part.generator.set_state(_tensor(own["generator"]))
            for name in own.keys() & getattr(part, "__dict__", {}).keys() - {"generator"}:
                setattr(part, name, own[name])

    def seek(
        self, saved: dict[str, Any] | None, batches: int, begin: Callable[[], Iterator[Any]], can_skip: bool
    ) -> Iterator[Any]:
        """Calls `begin` for an epoch's iterator, and returns that after `batches` of its batches.

        `can_skip` says that each of them is one batch of one DataLoader. Most are then not loaded.
        """
        loader = getattr(self._loaders[0], "base_dataloader", self._loaders[0])
        can_skip = can_skip and isinstance(loader, torch.utils.data.DataLoader)
        can_skip = can_skip and not isinstance(loader.dataset, torch.utils.data.IterableDataset)
        sampler = loader.batch_sampler if can_skip else None
        skipped = max(batches - 2, 0) if sampler is not None else 0
        if skipped and loader.num_workers and batches <= _MOST_REPLAYED:
            skipped = 0
        elif skipped and loader.num_workers:
            note("the data order is kept, but the loader's workers draw other random numbers in this epoch")
        if skipped:
            # A DataLoader refuses an ordinary assignment.
            vars(loader)["batch_sampler"] = _SkipsOnce(sampler, skipped)
        try:
            self.restore_random_state(saved, "epoch")
            self.before_epoch()
            iterator = begin()
            self.restore_random_state(saved, "first")
            for index in range(skipped, batches):
                if index == batches - 1 and index > 0:
                    self.restore_random_state(saved, "latest")
                self.before_batch()
                next(iterator, None)
        finally:
            if skipped:
                vars(loader)["batch_sampler"] = sampler
        self.restore_random_state(saved)
        return iterator

    def warn_of_other_order(self, saved: dict[str, Any], steady_samplers: set[str]) -> None:
        """`steady_samplers` names the classes whose order is the same on any number of ranks."""
        if saved["batching"]["ranks"] == dist.get_world_size() or saved["batches"] in (0, saved["length"]):
            return
        kinds = ({type(part).__name__ for part in _parts(loader)} for loader in self._loaders)
        if any(map(steady_samplers.isdisjoint, kinds)):
            note(
                "this loader's order may depend on the number of ranks, which has changed. So the rest of "
                "this epoch may repeat some samples and miss others"
            )

    def _random_state(self, device: bool = False) -> RandomState:
        parts = []
        for part in self._parts:
            own = getattr(part, "__dict__", {})
            seeds = {name: own[name] for name in ("seed", "initial_seed") if isinstance(own.get(name), int)}
            if isinstance(generator := own.get("generator"), torch.Generator):
                seeds["generator"] = generator.get_state()
            parts.append(seeds)
        state = {
            "python": random.getstate(),
            "numpy": numpy.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
            "parts": parts,
        }
        if device and init_distributed().device.type == "cuda":
            state["cuda"] = torch.cuda.get_rng_state()
        return state
