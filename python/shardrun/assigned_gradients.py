"""Follows the tensors that a program has set as gradients.

After `p.grad = x` in PyTorch, a change to `x` is a change to the gradient. The shards have only a copy.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import torch

from ._native import Error
from .sources import GRADIENT

if TYPE_CHECKING:
    from .shards import Shards

# A loop's variables keep the tensors of its last turns alive, so each assignment looks back this far.
_RECENT = 4


@dataclass
class _Assigned:
    # It shares its memory and its version with the program's tensor.
    alias: torch.Tensor
    version: int
    # The shards have changed since, and the tensor has not followed.
    outdated: bool = False

    def has_changed(self) -> bool:
        return bool(self.alias._version != self.version)

    def is_abandoned(self) -> bool:
        users = torch._C._storage_Use_Count(torch._C._storage_address(self.alias))
        return users == 1 and not self.has_changed()


class AssignedGradients(dict[torch.Tensor, _Assigned]):
    """By parameter. It lets a tensor go once the program has, so no rank keeps a whole gradient unasked."""

    def note(self, parameter: torch.Tensor, values: torch.Tensor) -> None:
        self.pop(parameter, None)
        self._forget_abandoned(list(islice(reversed(self), _RECENT)))
        if values.layout == torch.strided and not values.is_inference():
            self[parameter] = _Assigned(values.detach(), values._version)

    def note_change(self, parameter: torch.Tensor) -> None:
        if assigned := self.get(parameter):
            assigned.outdated = True

    def note_pass(self) -> None:
        for assigned in self.values():
            assigned.outdated = True

    def follow(self, shards: Shards, parameter: torch.Tensor) -> None:
        """Copies the tensor again if it has changed. All ranks must then do so."""
        assigned = self.get(parameter)
        if assigned is None or not assigned.has_changed():
            return
        if assigned.outdated:
            raise Error(
                f"the tensor that was set as the gradient of {shards.names[parameter]} has been changed, but "
                "it lacks what has reached the sharded gradient since; change p.grad itself, or set it again"
            )
        shards.state.assign(parameter, GRADIENT, assigned.alias)
        assigned.version = assigned.alias._version

    def follow_all(self, shards: Shards) -> None:
        self._forget_abandoned(list(self))
        for parameter in self:
            self.follow(shards, parameter)

    def _forget_abandoned(self, parameters: list[torch.Tensor]) -> None:
        for parameter in parameters:
            if self[parameter].is_abandoned():
                del self[parameter]
