"""Reads the tensors of safetensors and PyTorch files, with little memory beyond the tensor itself."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ._native import InputError

_CHUNK_NUMEL = 2**22


class _Mapping:
    """Keeps one file open. Its pages count as this process's memory once read, until it is opened anew."""

    def __init__(self, weights_only: bool) -> None:
        self._weights_only = weights_only
        self._file: Path | None = None
        self._contents: Any = None
        self._mapped = False
        self._numel_read = 0

    def shapes(self, file: Path) -> dict[str, tuple[int, ...]]:
        contents = self._open(file)
        if file.suffix == ".safetensors":
            return {key: tuple(contents.get_slice(key).get_shape()) for key in list(contents.keys())}
        return {key: tuple(value.shape) for key, value in contents.items() if isinstance(value, torch.Tensor)}

    def rows(self, file: Path, key: str, rows: Any) -> torch.Tensor:
        contents = self._open(file)
        if file.suffix != ".safetensors":
            part: torch.Tensor = contents[key].detach()[rows]
        else:
            part = contents.get_tensor(key) if rows is ... else contents.get_slice(key)[rows]
        self._numel_read += part.numel()
        return part

    def _open(self, file: Path) -> Any:
        if file == self._file and not (self._mapped and self._numel_read >= _CHUNK_NUMEL):
            return self._contents
        self._file = self._contents = None
        if not file.is_file():
            raise InputError(f"{file} is missing, and with it some of the model's weights")
        if file.suffix == ".safetensors":
            from safetensors import SafetensorError, safe_open

            self._mapped = True
            try:
                self._contents = safe_open(file, "pt")
            except SafetensorError as error:
                raise InputError(f"{file} is damaged or incomplete: {error}") from error
        else:
            # Files from before PyTorch 1.6 cannot be mapped.
            with file.open("rb") as start:
                self._mapped = start.read(2) == b"PK"
            self._contents = torch.load(file, "cpu", weights_only=self._weights_only, mmap=self._mapped)
        self._file, self._numel_read = file, 0
        return self._contents


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that is still in its file. transformers' loader reads one with `stored[...].to(...)`."""

    mapping: _Mapping
    file: Path
    key: str
    shape: tuple[int, ...]

    def __getitem__(self, index: Any) -> Any:
        return self if index is ... else self.to()[index]

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Reads it, and converts it a few rows at a time."""
        if math.prod(self.shape) <= _CHUNK_NUMEL:
            return self.mapping.rows(self.file, self.key, ...).to(device, dtype, copy=True)
        dtype = dtype or self.mapping.rows(self.file, self.key, slice(0, 1)).dtype
        whole = torch.empty(self.shape, dtype=dtype, device="cpu" if device is None else device)
        count = max(1, _CHUNK_NUMEL // math.prod(self.shape[1:]))
        for first in range(0, self.shape[0], count):
            rows = slice(first, min(first + count, self.shape[0]))
            whole[rows] = self.mapping.rows(self.file, self.key, rows)
        return whole

    def on_meta(self) -> torch.Tensor:
        return torch.empty(self.shape, device="meta")


def stored_tensors(files: Iterable[str | Path], weights_only: bool = True) -> dict[str, StoredTensor]:
    mapping = _Mapping(weights_only)
    return {
        key: StoredTensor(mapping, file, key, shape)
        for file in map(Path, files)
        for key, shape in mapping.shapes(file).items()
    }
