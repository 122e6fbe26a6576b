"""Decides where each of a model's first values come from: its files, or its initialisers."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._native import InputError
from ..missing_weights import new_in_transformers, some_of
from .initial_values import InitialValues
from .source import Source
from .stored_weights import Stored, StoredWeights

# Constants that older versions of transformers saved along with the weights.
_OLD_BUFFERS = r"(position_ids|token_type_ids|attn\.bias|masked_bias|rotary_emb\.inv_freq)$"


class Weights:
    """Takes the model before it has an adapter, and knows its tensors by the names that they have then."""

    def __init__(self, model: Any, source: Source, folder: Path, seed: int, grown: list[int]) -> None:
        self._folder, self._grown = folder, grown
        self._files = StoredWeights(model, folder)
        self.initial = InitialValues(source, seed)
        self._latest = ("", torch.empty(0))
        self._untie_differing(model)
        tensors = model.state_dict(keep_vars=True)
        self._shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        names: dict[torch.Tensor, list[str]] = defaultdict(list)
        for name in sorted(tensors, key=lambda name: name in model.all_tied_weights_keys):
            names[tensors[name]].append(name)
        # For each name, all those of its tensor. The first is the one that transformers saves.
        self.names = {name: same for same in names.values() for name in same}

        self._stored: dict[str, Stored] = {}
        self._reshaped: dict[str, Stored] = {}
        for same in names.values():
            if stored := next((self._files.tensors[key] for key in same if key in self._files.tensors), None):
                (self._stored if self._fits(stored, same[0]) else self._reshaped)[same[0]] = stored
        parameters = {same[0] for tensor, same in names.items() if isinstance(tensor, nn.Parameter)}
        self._missing = parameters - self._stored.keys() - self._reshaped.keys()
        self.heads = new_in_transformers(model, parameters, ())
        self._body = parameters - self.heads
        # These are constants, such as sinusoids.
        self._missing -= set(model._keys_to_ignore_on_save or ())
        expected = "|".join([_OLD_BUFFERS, *(model._keys_to_ignore_on_load_unexpected or ())])
        self._unused = sorted(key for key in self._files.unused if not re.search(expected, key))

    def _untie_differing(self, model: Any) -> None:
        for name, first in list(model.all_tied_weights_keys.items()):
            one, other = self._files.tensors.get(name), self._files.tensors.get(first)
            if one is None or other is None or torch.equal(one.sample(), other.sample()):
                continue
            path, _, leaf = name.rpartition(".")
            setattr(
                model.get_submodule(path), leaf, nn.Parameter(torch.empty_like(model.get_parameter(name)))
            )
            del model.all_tied_weights_keys[name]

    def _fits(self, stored: Stored, name: str) -> bool:
        """An output layer's bias may be a matrix of one row."""
        old, new = self._grown
        grown = (new, *stored.shape[1:]) if stored.shape[:1] == (old,) else None
        return self._shapes[name] in (stored.shape, (1, new) if stored.shape == (1, old) else grown)

    def check(self, trains: bool, given: set[str], ignore_mismatched_sizes: bool) -> list[str]:
        """For a folder that has weights. Those `given` come from elsewhere. Returns lines for the console."""
        changes = {
            name: (list(stored.shape), list(self._shapes[name]))
            for name, stored in self._reshaped.items()
            if name not in given
        }
        for name, (old, new) in changes.items() if not ignore_mismatched_sizes else ():
            raise InputError(
                f"{name} has shape {old} in {self._folder}, but the model needs {new}; correct config.json "
                "or the labels, or set ignore_mismatched_sizes to start that tensor from scratch"
            )
        missing = self._missing - given
        missing_body, missing_head = sorted(missing - self.heads), sorted(missing & self.heads)
        reshaped = [f"{name} ({old} to {new})" for name, (old, new) in changes.items()]
        if 2 * (matched := len(self._body & self._stored.keys())) < len(self._body):
            details = {"lack": missing_body, "have other shapes for": reshaped, "also hold": self._unused}
            detail = "".join(f"; they {what} {some_of(names)}" for what, names in details.items() if names)
            raise InputError(
                f"the weights in {self._folder} match only {matched} of the {len(self._body)} tensors of the "
                f"model's body{detail}. Use the config.json that belongs to them, or a folder without "
                "weights to train from scratch"
            )
        if not trains and (fresh := missing_body + reshaped + missing_head):
            raise InputError(
                f"the job does not train, and the weights in {self._folder} lack {some_of(fresh)}, so its "
                "results would be random; set do_train, or name a model that was trained for this task"
            )
        notes = {
            "Missing from the pretrained body, and so starting from scratch": missing_body,
            "Of another shape, and so starting from scratch": reshaped,
            "New head, starting from scratch": missing_head,
            "Pretrained tensors not used": self._unused,
        }
        return [f"{what}: {some_of(names)}" for what, names in notes.items() if names]

    def stored_names(self, name: str) -> list[str] | None:
        """None for a tensor that is new or has grown. Empty unless equal pieces, end to end, are this one."""
        name = self.names[name][0]
        stored = self._stored.get(name)
        if stored is None or stored.shape != self._shapes[name]:
            return None if stored or name in self._missing or name in self._reshaped else []
        equal = len({piece.shape for piece in stored.pieces}) == 1
        return [piece.key for piece in stored.pieces] if equal else []

    def read(self, name: str, begin: int, end: int) -> torch.Tensor:
        """Elements of the flattened tensor, in any type. A buffer need not be in the state_dict."""
        name = self.names.get(name, [name])[0]
        stored = self._stored.get(name)
        if stored is None:
            if self._latest[0] != name:
                self.forget()
                self._latest = name, self.initial.draw(name).reshape(-1)
            return self._latest[1][begin:end]
        values = stored.read(min(begin, stored.numel), min(end, stored.numel))
        if end <= stored.numel:
            return values
        # resize_token_embeddings draws new rows around the mean, with a billionth of the covariance.
        added = torch.arange(max(begin, stored.numel), end) % stored.mean_row.numel()
        return torch.cat([values.float(), stored.mean_row[added]])

    def forget(self) -> None:
        """Frees the tensor that is kept whole while its parts are read."""
        self._latest = ("", torch.empty(0))
        self._files.forget()
