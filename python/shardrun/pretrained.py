"""Matches the tensors of a Hugging Face folder with a model's, for initialize(pretrained=)."""

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import adapters, missing_weights
from ._native import InputError
from .weight_files import stored_tensors

Loader = Callable[[], torch.Tensor]


def find_folder(name: str | Path) -> Path:
    """A folder, or the local copy of a hub repository."""
    if Path(name).is_dir():
        return Path(name)
    if isinstance(name, Path) or name.startswith((".", "/")) or name.count("/") > 1:
        raise InputError(f"pretrained is {name}, which is no folder")
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(name, allow_patterns=["model*.safetensors*"]))
    if not any(folder.glob("model*.safetensors")):
        snapshot_download(name, allow_patterns=["pytorch_model*.bin*"])
    return folder


def weight_files(folder: Path, required: bool = True) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [
                folder / file for file in sorted(set(json.loads(index.read_text())["weight_map"].values()))
            ]
    if not required:
        return []
    raise InputError(f"{folder} has neither model.safetensors nor pytorch_model.bin, nor an index of either")


def stored_matches(
    model: Any, wanted: Mapping[str, Any], keys: Iterable[str]
) -> Iterator[tuple[str, str, Any, str]]:
    """Applies transformers' own table of old names and of tensors that a model keeps fused.

    Gives each key that the model uses, its name there, and any converter with the pattern that matched.
    """
    from transformers import conversion_mapping, core_model_loading

    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [entry for entry in transforms if isinstance(entry, core_model_loading.WeightRenaming)]
    converters = [entry for entry in transforms if isinstance(entry, core_model_loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    rename = partial(
        core_model_loading.rename_source_key,
        base_model_prefix=model.base_model_prefix,
        meta_state_dict=wanted,
    )
    for key in sorted(keys, key=core_model_loading.dot_natural_key):
        name, pattern = rename(key, renamings, converters)
        if name not in wanted:
            name, pattern = rename(key, [], [])
        if name in wanted:
            yield key, name, by_pattern.get(pattern), pattern


def _converted(
    model: Any, wanted: Mapping[str, Any], loaders: dict[str, Loader]
) -> Iterator[tuple[str, Loader]]:
    conversions: dict[str, Any] = {}
    for key, name, converter, pattern in stored_matches(model, wanted, loaders):
        if converter is None:
            yield name, loaders[key]
        else:
            conversion = conversions.setdefault(name, copy.deepcopy(converter))
            conversion.add_tensor(name, key, pattern, loaders[key])
    for first, conversion in conversions.items():
        for name, tensor in conversion.convert(first, model=model, config=model.config).items():
            yield name, (tensor[0] if isinstance(tensor, list) else tensor).detach


class Pretrained:
    """Making it checks the folder against the model, but reads no values and changes nothing."""

    def __init__(
        self,
        model: nn.Module,
        name: str | Path,
        ignore_mismatched_sizes: bool,
        allow_missing: str | Iterable[str],
    ) -> None:
        allowed = missing_weights.patterns_of(allow_missing)
        self.folder = find_folder(name)
        self._stored = stored_tensors(weight_files(self.folder))
        self._base = adapters.base_model(model)
        plain = adapters.tensors_by_plain_name(model)
        # A folder that was saved from the adapted model has the longer names, and the adapters too.
        own = {name: [tensor] for name, tensor in model.state_dict(keep_vars=True).items()}
        self._wanted = own | plain
        if not self._stored.keys() & (own.keys() - plain.keys()):
            adapters.check_independent_of_weights(model)

        self.targets: set[torch.Tensor] = set()
        self._plan: dict[str, list[torch.Tensor]] = {}
        resized: set[torch.Tensor] = set()
        for key, load in self._loaders(on_meta=True):
            shape, targets = load().shape, self._wanted[key]
            if targets[0].shape == shape:
                self._plan[key] = [target for target in targets if target not in self.targets]
                self.targets.update(targets)
            elif ignore_mismatched_sizes:
                resized.update(targets)
            else:
                raise InputError(
                    f"{key} is {list(shape)} in {self.folder}, but {list(targets[0].shape)} in the model; "
                    "pass ignore_mismatched_sizes=True to initialise it afresh"
                )
        if not self.targets:
            raise InputError(f"{self.folder} has none of the model's tensors, such as {next(iter(plain))}")
        weights = {key: same[0] for key, same in plain.items() if same[0].is_floating_point()}
        self.new = [key for key, tensor in weights.items() if tensor not in self.targets]
        missing = {key for key in self.new if weights[key] not in resized}
        missing_weights.refuse_missing(missing - self._new_among(weights, missing), self.folder, allowed)

    def read(self) -> Iterator[tuple[list[torch.Tensor], torch.Tensor]]:
        """Each tensor of the folder that the model needs, after the model's tensors that take it."""
        for key, load in self._loaders(on_meta=False):
            if targets := self._plan.get(key):
                yield targets, load()

    def _loaders(self, on_meta: bool) -> Iterator[tuple[str, Loader]]:
        """Under the names that the model has for the tensors."""
        loaders: dict[str, Loader] = {
            key: stored.on_meta if on_meta else stored.to for key, stored in self._stored.items()
        }
        if missing_weights.is_from_transformers(self._base):
            return _converted(self._base, self._wanted, loaders)
        return ((key, load) for key, load in loaders.items() if key in self._wanted)

    def _new_among(self, weights: dict[str, torch.Tensor], missing: set[str]) -> set[str]:
        if missing_weights.is_from_transformers(self._base):
            config = self.folder / "config.json"
            saved = json.loads(config.read_text()).get("architectures") if config.exists() else None
            return missing_weights.new_in_transformers(self._base, missing, saved or ())
        # A tensor of the same shape that the model has no use for may be the missing one, misnamed.
        spare = {stored.shape for key, stored in self._stored.items() if key not in self._wanted}
        new = missing_weights.new_in_any_model(list(weights), missing)
        return {key for key in new if tuple(weights[key].shape) not in spare}
