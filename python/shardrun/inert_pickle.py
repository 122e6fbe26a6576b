"""Reads what torch.save wrote, with inert records in place of the objects of classes that are not wanted."""

import functools
import io
import pickle
import types
from collections.abc import Callable
from typing import Any

import numpy
import torch

from . import safe_pickle


class Record:
    """Keeps what the file would have given to an object, and does nothing with it."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _is_deepspeeds(module: str) -> bool:
    return module.partition(".")[0] == "deepspeed"


class TrustingUnpickler(pickle.Unpickler):
    """Runs any code but DeepSpeed's, which need not be installed."""

    def find_class(self, module: str, name: str) -> Any:
        return Record if _is_deepspeeds(module) else super().find_class(module, name)


class StrictUnpickler(safe_pickle.Unpickler):
    """DeepSpeed's objects become records, and any other unsafe object is an error."""

    def find_class(self, module: str, name: str) -> Any:
        return self._trust(Record) if _is_deepspeeds(module) else super().find_class(module, name)

    def _member(self, owner: Any, name: str) -> Any:
        return Record if owner is Record else super()._member(owner, name)

    def _fill(self, items: list[Any], in_pairs: bool) -> None:
        if not isinstance(self.stack[-1], Record):
            super()._fill(items, in_pairs)


class LenientUnpickler(StrictUnpickler):
    """For a reader of tensors and plain data. Every other object becomes a record."""

    def _or_record(self, find: Callable[[], Any]) -> Any:
        try:
            found = find()
        except safe_pickle.UnsafeObject:
            return self._trust(Record)
        is_class = isinstance(found, safe_pickle.Named) and found.target not in (numpy.ndarray, getattr)
        return self._trust(Record) if is_class else found

    def find_class(self, module: str, name: str) -> Any:
        return self._or_record(functools.partial(super().find_class, module, name))

    def _member(self, owner: Any, name: str) -> Any:
        return self._or_record(functools.partial(super()._member, owner, name))


def load(source: str | bytes, unpickler: type[Any], mapping: torch.UntypedStorage | None = None) -> Any:
    """`source` is a path or a file's content. With a mapping of the file, the tensors are views of that."""
    archive = torch._C.PyTorchFileReader(io.BytesIO(source) if isinstance(source, bytes) else source)
    module = types.SimpleNamespace(Unpickler=unpickler)
    return torch.serialization._load(archive, "cpu", module, overall_storage=mapping)
