"""Reads single files of a DeepSpeed checkpoint, and parts of the tensors that are spread over several."""

import math
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .. import inert_pickle, safe_pickle
from .._native import InputError

_BLOCK = 1 << 22


def _open_archive(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path} is missing; every rank's files must be in that one folder")
    try:
        return torch._C.PyTorchFileReader(str(path))
    except RuntimeError:
        with path.open("rb") as file:
            is_older = file.read(1) == b"\x80"
        cause = "is in the format of PyTorch before 1.6" if is_older else "is truncated or damaged"
        raise InputError(f"{path} {cause}, and cannot be read") from None


def verify(path: Path) -> None:
    """Compares the file with the checksums that torch.save has put in it."""
    archive = _open_archive(path)
    try:
        with zipfile.ZipFile(path) as directory, path.open("rb") as file:
            # PyTorch can be told to write no checksums, and then writes 0.
            for entry in (entry for entry in directory.infolist() if entry.CRC):
                if entry.compress_type != zipfile.ZIP_STORED:
                    raise zipfile.BadZipFile("it has been compressed since it was saved")
                file.seek(archive.get_record_offset(entry.filename.partition("/")[2]))
                checksum = 0
                for done in range(0, entry.file_size, _BLOCK):
                    checksum = zlib.crc32(file.read(min(_BLOCK, entry.file_size - done)), checksum)
                if checksum != entry.CRC:
                    raise zipfile.BadZipFile(f"{entry.filename} does not match its checksum")
    except (zipfile.BadZipFile, RuntimeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


class File:
    """Its tensors are views of a mapping, which only serves to say where in the file they are.

    Their values are read past it, because its pages would count as this process's memory once touched.
    """

    def __init__(self, path: Path, unpickler: type[Any] = inert_pickle.LenientUnpickler) -> None:
        self.path = path
        _open_archive(path)
        self._mapping = torch.UntypedStorage.from_file(str(path), False, path.stat().st_size)
        try:
            self.contents = dict(inert_pickle.load(str(path), unpickler, self._mapping))
        except safe_pickle.UnsafeObject as error:
            raise InputError(
                f"{path} holds {error}. Loading that could run code, so first allow it with "
                "torch.serialization.add_safe_globals, or pass load_checkpoint(..., weights_only=False) for "
                "a checkpoint that you trust"
            ) from None
        except Exception as error:
            raise InputError(f"{path} is damaged, or is not DeepSpeed's ({error!r})") from error

    def read(self, tensor: torch.Tensor, begin: int, out: torch.Tensor) -> None:
        """Fills `out`, which is flat, with the tensor's elements from `begin` on."""
        start = tensor.data_ptr() - self._mapping.data_ptr()
        if not tensor.is_contiguous() or not 0 <= start < self._mapping.nbytes():
            out.copy_(tensor.detach().reshape(-1)[begin : begin + len(out)])
            return
        with self.path.open("rb") as file:
            file.seek(start + begin * tensor.element_size())
            for part in out.split(_BLOCK):
                block = part if part.dtype == tensor.dtype else torch.empty_like(part, dtype=tensor.dtype)
                if file.readinto(block.view(torch.uint8).numpy()) != block.nbytes:
                    raise InputError(f"{self.path} was truncated while it was being read")
                part.copy_(block)


Part = tuple[File, torch.Tensor]


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor that is still in its files.

    Each part gives `width` elements, from its `offset` on. End to end, they have this tensor from `start` on.
    """

    parts: Sequence[Part]
    shape: tuple[int, ...]
    width: int
    offset: int = 0
    start: int = 0

    @staticmethod
    def whole(file: File, tensor: torch.Tensor) -> "Stored":
        return Stored([(file, tensor)], tuple(tensor.shape), tensor.numel())

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0][1].dtype

    def read(self, begin: int, out: torch.Tensor) -> None:
        """Fills `out`, which is flat, with the elements from `begin` on."""
        done = 0
        while done < len(out):
            index, within = divmod(self.start + begin + done, self.width)
            count = min(len(out) - done, self.width - within)
            file, tensor = self.parts[index]
            file.read(tensor, self.offset + within, out[done : done + count])
            done += count

    def to(self, dtype: torch.dtype) -> torch.Tensor:
        values = torch.empty(math.prod(self.shape), dtype=dtype, device="cpu")
        self.read(0, values)
        return values.view(self.shape)
