"""Keeps `optimizer.state` and the engine's slots the same thing.

Each tensor there that has its parameter's shape becomes a ShardedTensor over a slot. The program may read and
change those, or put others in their place, as it would in plain PyTorch.
"""

import weakref
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_flatten_with_path, tree_map, tree_unflatten

from .sharded_tensor import SLOT_TYPES, ShardedTensor, map_tensors
from .shards import Shards
from .sources import MASTER, Source, flat_parts, keep_values

Entry = dict[str, Any]


def _slot_name(path: tuple[Any, ...]) -> str:
    return ".".join(str(getattr(key, "key", getattr(key, "idx", key))) for key in path)


def _is_cut_like(value: Any, parameter: torch.Tensor) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.shape == parameter.shape
        and value.dtype in SLOT_TYPES
        and value.is_complex() == parameter.is_complex()
        and value.layout == torch.strided
    )


class OptimizerState:
    """All ranks call its methods together. `number` tells apart further optimizers of one parameter."""

    def __init__(self, optimizer: Optimizer, shards: Shards, is_main: bool, number: int = 1) -> None:
        self._optimizer: Optimizer = weakref.proxy(optimizer)
        self._shards, self._is_main, self.number = shards, is_main, number
        self.label = type(optimizer).__name__ + (f"_{number}" if number > 1 else "")
        # The slots that this optimizer has, by parameter.
        self._slots: dict[torch.Tensor, set[str]] = {}
        # For the engine's own update: the entries as they were last seen, and its counts of updates. Each
        # entry's "step" is a view of _steps.
        self._shown: dict[torch.Tensor, Entry] = {}
        self._steps = self._known_steps = torch.empty(0)

    def _entries(self) -> dict[torch.Tensor, Entry]:
        names = self._shards.names
        return {
            p: entry for p, entry in self._optimizer.state.items() if p in names and isinstance(entry, dict)
        }

    def _name(self, parameter: torch.Tensor, path: tuple[Any, ...]) -> str:
        name = _slot_name(path)
        shared = not self._is_main and (self.number > 1 or parameter in self._shards.optimized)
        return f"{self.label}.{name}" if shared or name in (MASTER, "gradient") else name

    def absorb(self) -> None:
        """Moves into the shards what has been put in the state, and drops what has been taken out."""
        entries = self._entries()
        changed = [
            parameter
            for parameter in self._shards.names
            if (parameter in entries or parameter in self._slots)
            and not self._is_absorbed(parameter, entries.get(parameter, {}))
        ]
        if changed and not self._shards.updating:
            self._shards.state.begin_edit(len(changed), 0)
        for parameter in changed:
            self._absorb(parameter, entries.get(parameter, {}))
        self._gather_general_state()

    def general_state(self) -> dict[Any, Any]:
        """What the optimizer keeps under keys that are no parameters, such as one count of all steps."""
        return {key: v for key, v in self._optimizer.state.items() if not isinstance(key, torch.Tensor)}

    def _gather_general_state(self) -> None:
        """A piece that no parameter's entry has can get no slot, so a checkpoint needs it whole."""
        pieces: list[torch.Tensor] = []

        def whole(tensor: torch.Tensor) -> torch.Tensor:
            if not isinstance(tensor, ShardedTensor) or tensor.source.local is None:
                return tensor
            pieces.append(tensor)
            return tensor.gathered()

        for holder in (self._optimizer.state, *self._optimizer.param_groups):
            for key in [key for key in holder if not isinstance(key, torch.Tensor) and key != "params"]:
                pieces.clear()
                value = map_tensors(whole, holder[key])
                if pieces:
                    holder[key] = value

    def _tensors(self, parameter: torch.Tensor, entry: Entry) -> dict[str, torch.Tensor]:
        """Those that belong in a slot, or cannot stay as they are."""
        return {
            name: value
            for path, value in tree_flatten_with_path(entry)[0]
            if (name := self._name(parameter, path)) != "step"
            and (
                isinstance(value, ShardedTensor)
                or (_is_cut_like(value, parameter) and (parameter.dim() or name in self._moments(parameter)))
            )
        }

    def _moments(self, parameter: torch.Tensor) -> list[str]:
        return [slot for slot in self._shards.state.slots(parameter) if slot != MASTER]

    def _is_in_slot(self, parameter: torch.Tensor, name: str, value: Any) -> bool:
        source = self._shards.sources.get((id(parameter), name))
        return isinstance(value, ShardedTensor) and value.source is source and _is_cut_like(value, parameter)

    def _is_absorbed(self, parameter: torch.Tensor, entry: Entry) -> bool:
        tensors = self._tensors(parameter, entry)
        return tensors.keys() == self._slots.get(parameter, set()) and all(
            self._is_in_slot(parameter, name, value) for name, value in tensors.items()
        )

    def _absorb(self, parameter: torch.Tensor, entry: Entry) -> None:
        shards, tensors = self._shards, self._tensors(parameter, entry)
        staying = {name for name, value in tensors.items() if self._is_in_slot(parameter, name, value)}
        # Somebody may still have what a slot held, if only under another key of this entry.
        for name in sorted((self._slots.get(parameter, set()) | tensors.keys()) - staying):
            if source := shards.sources.get((id(parameter), name)):
                source.leave_slot()
            if name not in tensors:
                shards.state.remove(parameter, name)

        leaves, structure = tree_flatten_with_path(entry)
        values = []
        self._slots[parameter] = staying
        for path, value in leaves:
            name = self._name(parameter, path)
            values.append(
                self._take(parameter, name, value) if name in tensors and name not in staying else value
            )
        entry.update(tree_unflatten(values, structure))

    def _take(self, parameter: torch.Tensor, name: str, value: torch.Tensor) -> torch.Tensor:
        fits = _is_cut_like(value, parameter)
        if (
            isinstance(value, ShardedTensor)
            and fits
            and value.source.parameter is parameter
            and value.covers_source()
        ):
            if value.source.slot is None:
                value.source.become_slot(name)
                self._slots[parameter].add(name)
                return value
            piece = value.source.piece().clone()
        else:
            value = value.gathered() if isinstance(value, ShardedTensor) else value.detach()
            if not fits:
                return value
            piece = flat_parts(value)[slice(*self._shards.state.place(parameter))].clone()
        Source(self._shards, parameter, piece.dtype, local=piece).become_slot(name)
        self._slots[parameter].add(name)
        return ShardedTensor.of_slot(self._shards, parameter, name, value.dtype)

    def before_fused_update(self) -> None:
        """Takes over whatever the program has changed since show()."""
        state = self._optimizer.state
        same = len(state) == len(self._shown) and all(
            (entry := state.get(parameter)) is not None
            and len(entry) == len(shown)
            and all(entry.get(key) is value for key, value in shown.items())
            for parameter, shown in self._shown.items()
        )
        if same and self._steps.equal(self._known_steps):
            return
        for parameter, entry in self._entries().items():
            # An optimizer may make its state, all zeros, ahead of any update. A frozen parameter needs none.
            zeros = (isinstance(value, torch.Tensor) and not value.any() for value in entry.values())
            if parameter not in self._slots and all(zeros):
                del state[parameter]
        had_slots = {parameter for parameter, slots in self._slots.items() if slots}
        self.absorb()
        entries = self._entries()
        for parameter in self._slots:
            if self._slots.get(parameter):
                count = entries[parameter].get("step", max(1, *self._shards.state.updates([parameter])))
                self._shards.state.set_updates(parameter, int(count))
            elif parameter in had_slots:
                self._shards.state.set_updates(parameter, 0)
        self._shown = {}

    def show(self, parameters: list[torch.Tensor]) -> None:
        """Gives an entry to each of the parameters that the engine's own optimizer has updated."""
        counts = dict(zip(parameters, self._shards.state.updates(parameters), strict=True))
        updated = [parameter for parameter in parameters if counts[parameter]]
        steps = torch.tensor([counts[parameter] for parameter in updated], dtype=torch.float32, device="cpu")
        self._known_steps = steps.clone()
        if len(updated) == len(self._shown) == len(self._steps) and all(
            a is b for a, b in zip(updated, self._shown, strict=True)
        ):
            self._steps.copy_(steps)
            return
        self._steps, self._shown = steps, {}
        for parameter, step in zip(updated, steps, strict=True):
            entry = self._optimizer.state[parameter]
            moments = [slot for slot in self._moments(parameter) if "." not in slot]
            if moments and moments != ["momentum_buffer"]:
                entry["step"] = step
            for slot in moments:
                if not self._is_in_slot(parameter, slot, entry.get(slot)):
                    entry[slot] = ShardedTensor.of_slot(self._shards, parameter, slot)
            self._slots[parameter] = set(moments)
            self._shown[parameter] = dict(entry)

    def let_go(self, parameters: set[torch.Tensor]) -> None:
        """For those that are about to leave the engine. The optimizer keeps their state, if it is small."""
        keep_values(source for source in self._shards.sources.values() if source.parameter in parameters)
        for parameter in parameters:
            self._slots.pop(parameter, None)
            # If it comes back, its entry must be taken over again.
            self._shown.pop(parameter, None)

    def discard(self) -> None:
        """Frees the slots of an optimizer that the program has dropped."""
        for parameter, slots in self._slots.items():
            for slot in slots:
                if source := self._shards.sources.get((id(parameter), slot)):
                    source.leave_slot()
                self._shards.state.remove(parameter, slot)

    def outline(self) -> dict[str, Entry]:
        """By parameter: what a checkpoint must hold besides the slots, which show as empty tensors."""

        def mark(value: Any) -> Any:
            return torch.empty(0, dtype=value.dtype) if isinstance(value, ShardedTensor) else value

        return {self._shards.names[p]: tree_map(mark, entry) for p, entry in self._entries().items() if entry}

    def restore(self, outline: dict[str, Entry], general: dict[Any, Any] | None = None) -> None:
        """After the engine has loaded its slots."""
        if general is not None:
            for key in self.general_state():
                del self._optimizer.state[key]
            self._optimizer.state.update(general)
        shards, before = self._shards, self._slots
        self._slots, self._shown = {}, {}
        for parameter, name in shards.names.items():
            self._optimizer.state.pop(parameter, None)
            for slot in before.get(parameter, ()):
                if source := shards.sources.get((id(parameter), slot)):
                    source.forget_slot()
            if name not in outline:
                continue
            leaves, structure = tree_flatten_with_path(outline[name])
            loaded, values = self._moments(parameter), []
            for path, value in leaves:
                slot = self._name(parameter, path)
                if slot in loaded and isinstance(value, torch.Tensor) and value.numel() == 0:
                    value = ShardedTensor.of_slot(shards, parameter, slot, value.dtype)
                    self._slots.setdefault(parameter, set()).add(slot)
                elif isinstance(value, torch.Tensor) and slot != "step":
                    value = value.to(shards.device)
                values.append(value)
            self._optimizer.state[parameter] = tree_unflatten(values, structure)
