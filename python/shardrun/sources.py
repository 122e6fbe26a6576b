"""Where the values of a sharded gradient, master or optimizer state are."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from ._native import Error

if TYPE_CHECKING:
    from .shards import Shards

GRADIENT = "gradient"
MASTER = "master"
# Copies of this many elements are made unasked, for tensors that a program keeps after the engine drops them.
_MOST_KEPT_NUMEL = 1 << 24


def flat_parts(tensor: torch.Tensor) -> torch.Tensor:
    """In one dimension, with a complex number as two."""
    tensor = tensor.resolve_conj()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)


class Source:
    """A flat real tensor that is cut among the ranks as a parameter is. A tensor and its views share one.

    It is a slot in the engine, or else this rank's piece of a result that an optimizer has computed. Once the
    engine drops the slot, it is a whole copy.
    """

    def __init__(
        self,
        shards: Shards,
        parameter: torch.Tensor,
        dtype: torch.dtype,
        slot: str | None = None,
        local: torch.Tensor | None = None,
    ) -> None:
        self.shards, self.parameter, self.dtype = shards, parameter, dtype
        self.slot, self.local = slot, local
        self.whole: torch.Tensor | None = None
        # The tensors that were made as views of another, by their ids.
        self.views: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._generation = shards.generation

    @staticmethod
    def of_slot(shards: Shards, parameter: torch.Tensor, slot: str, dtype: torch.dtype) -> Source:
        source = shards.sources.get((id(parameter), slot))
        if source is None:
            source = shards.sources[id(parameter), slot] = Source(shards, parameter, dtype, slot)
        return source

    def become_slot(self, slot: str) -> None:
        """Moves a piece into the engine, where checkpoints and other ranks can reach it."""
        self.shards.state.store(self.parameter, slot, self.piece())
        self.slot, self.local = slot, None
        self.shards.sources[id(self.parameter), slot] = self

    def leave_slot(self) -> None:
        """Goes on with a copy of the piece, since the slot is about to hold something else."""
        self.local = self.piece().clone()
        self._generation = self.shards.generation
        self.forget_slot()

    def copy(self) -> Source:
        """It is whole unless it can stay a piece, as inside an optimizer's step."""
        copy = Source(self.shards, self.parameter, self.dtype)
        if self.whole is None and (self.shards.updating or self.slot is None):
            copy.local = self.piece().clone()
        else:
            copy.whole = self.gather().clone()
        return copy

    def forget_slot(self) -> None:
        if self.slot is not None:
            del self.shards.sources[id(self.parameter), self.slot]
            self.slot = None

    def place(self) -> tuple[int, int]:
        return self.shards.state.place(self.parameter)

    def piece(self) -> torch.Tensor:
        """It may be a copy, so a change counts only once it is stored."""
        if self.slot is not None:
            return self.shards.state.piece(self.parameter, self.slot).to(self.dtype)
        if self.local is None or self._generation != self.shards.generation:
            raise Error(
                f"this gradient or optimizer state of {self.shards.names.get(self.parameter, 'a parameter')} "
                "has since been dropped from the shards; to keep it, take a clone()"
            )
        return self.local

    def store(self, piece: torch.Tensor) -> None:
        self._note_change()
        if self.slot is not None:
            self.shards.state.store(self.parameter, self.slot, piece)
        elif piece is not self.local:
            self.piece().copy_(piece)

    def gather(self) -> torch.Tensor:
        """Any rank may ask alone for a slot, outside an optimizer's step."""
        if self.whole is not None:
            return self.whole
        if self.slot is not None and not self.shards.updating:
            return self.shards.state.gather(self.parameter, self.slot).to(self.dtype)
        return self.shards.state.gather_pieces(self.parameter, self.piece()).to(self.dtype)

    def assign(self, whole: torch.Tensor) -> None:
        """All ranks call it, with what gather() gave and they have changed."""
        if self.whole is not None:
            return
        self._note_change()
        if self.slot is not None and not self.shards.updating:
            self.shards.state.assign(self.parameter, self.slot, whole)
        else:
            self.store(whole[slice(*self.place())].clone())

    def _note_change(self) -> None:
        if self.slot == GRADIENT:
            self.shards.assigned.note_change(self.parameter)


def keep_values(sources: Iterable[Source]) -> None:
    """Call it before their slots are dropped. In PyTorch, whoever has such a tensor can go on using it."""
    sources = list(sources)
    small = len(sources) == 1 or sum(source.parameter.numel() for source in sources) <= _MOST_KEPT_NUMEL
    for source in sources:
        state, parameter, slot = source.shards.state, source.parameter, source.slot
        if small and slot is not None and not (slot == GRADIENT and state.frozen(parameter)):
            source.whole = state.gather(parameter, slot).to(source.dtype)
        source.forget_slot()
