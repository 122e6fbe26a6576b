"""Finds a model's tensors in its files, as from_pretrained would, and reads parts of them."""

import copy
import functools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import core_model_loading

from ..pretrained import stored_matches, weight_files
from ..weight_files import StoredTensor, stored_tensors

_SAMPLE_NUMEL = 4096
_BLOCK_NUMEL = 1 << 22


@dataclass
class Stored:
    shape: tuple[int, ...]
    # The tensors that, end to end, are this one. Without any, `convert` gives it whole.
    pieces: list[StoredTensor]
    convert: Callable[[], torch.Tensor] | None = None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def read(self, begin: int, end: int) -> torch.Tensor:
        if self.convert is not None:
            return self.convert().reshape(-1)[begin:end]
        parts = []
        for piece in self.pieces:
            numel = math.prod(piece.shape)
            if begin < numel and end > 0:
                parts.append(_read_piece(piece, max(begin, 0), min(end, numel)))
            begin, end = begin - numel, end - numel
        return torch.cat(parts) if parts else torch.empty(0)

    def sample(self) -> torch.Tensor:
        """Tensors that were trained separately differ nearly everywhere."""
        return self.read(self.numel // 2, min(self.numel // 2 + _SAMPLE_NUMEL, self.numel)).float()

    @functools.cached_property
    def mean_row(self) -> torch.Tensor:
        rows = self.shape[0] if self.shape[0] > 1 else self.numel
        width = self.numel // rows
        step = max(_BLOCK_NUMEL // width, 1) * width
        blocks = (self.read(at, min(at + step, self.numel)) for at in range(0, self.numel, step))
        sums = torch.stack([block.view(-1, width).sum(0, dtype=torch.float64) for block in blocks])
        return (sums.sum(0) / rows).float()


def _read_piece(piece: StoredTensor, begin: int, end: int) -> torch.Tensor:
    if not piece.shape:
        return piece.to().reshape(1)
    width = math.prod(piece.shape[1:])
    first = begin // width
    rows = piece.mapping.rows(piece.file, piece.key, slice(first, -(-end // width)))
    return rows.reshape(-1)[begin - first * width : end - first * width]


def _joined(converter: Any, found: dict[str, list[StoredTensor]]) -> list[StoredTensor]:
    """The pieces in order, if the conversion only joins them end to end, as it does for experts."""
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    stack, join = (core_model_loading.MergeModulelist, 0), core_model_loading.Concatenate
    lists = [found[pattern] for pattern in converter.source_patterns if pattern in found]
    if steps == [(join, 0)] or (steps == [stack] and len(lists) == 1):
        return [piece for pieces in lists for piece in pieces]
    if steps == [stack, (join, 1)]:
        return [piece for pieces in zip(*lists, strict=True) for piece in pieces]
    return []


class StoredWeights:
    """`tensors` has them under the model's names. It is empty for a folder without weights."""

    def __init__(self, model: Any, folder: Path) -> None:
        self._model = model
        self._latest: tuple[str, dict[str, torch.Tensor]] = ("", {})
        files = weight_files(folder, required=False)
        stored = stored_tensors(files)
        self.tensors: dict[str, Stored] = {}
        self.unused = set(stored)
        self._conversions: dict[str, tuple[Any, dict[str, list[StoredTensor]]]] = {}
        for key, name, converter, pattern in stored_matches(model, model.state_dict(), stored):
            self.unused.discard(key)
            if converter is None:
                self.tensors.setdefault(name, Stored(stored[key].shape, [stored[key]]))
            else:
                self._conversions.setdefault(name, (converter, defaultdict(list)))[1][pattern].append(
                    stored[key]
                )
        for first, (converter, found) in self._conversions.items():
            pieces = _joined(converter, found)
            for name, result in self._convert(first, on_meta=True).items():
                convert = None if pieces else functools.partial(self._converted, first, name)
                self.tensors[name] = Stored(tuple(result.shape), pieces, convert)

    def _convert(self, first: str, on_meta: bool) -> dict[str, torch.Tensor]:
        converter, found = self._conversions[first]
        converter = copy.deepcopy(converter)
        for pattern, pieces in found.items():
            for piece in pieces:
                converter.add_tensor(first, piece.key, pattern, piece.on_meta if on_meta else piece.to)
        results = converter.convert(first, model=self._model, config=self._model.config)
        return {name: one[0] if isinstance(one, list) else one for name, one in results.items()}

    def _converted(self, first: str, name: str) -> torch.Tensor:
        """A tensor is read in parts, so the latest conversion is kept."""
        if self._latest[0] != first:
            self.forget()
            results = self._convert(first, on_meta=False)
            self._latest = first, {key: tensor.contiguous() for key, tensor in results.items()}
        return self._latest[1][name]

    def forget(self) -> None:
        self._latest = ("", {})
