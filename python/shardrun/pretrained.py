"""Reads a Hugging Face folder one tensor at a time."""

import copy
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ._native import InputError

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


def _weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [
                folder / file for file in sorted(set(json.loads(index.read_text())["weight_map"].values()))
            ]
    raise InputError(f"{folder} has neither model.safetensors nor pytorch_model.bin, nor an index of either")


def _read_safetensor(file: Path, key: str) -> torch.Tensor:
    from safetensors import safe_open

    # Opening the file for each tensor lets its mapped pages go.
    with safe_open(file, "pt") as tensors:
        return tensors.get_tensor(key)


def _loaders(folder: Path) -> dict[str, Loader]:
    loaders: dict[str, Loader] = {}
    for file in _weight_files(folder):
        if file.suffix == ".safetensors":
            from safetensors import safe_open

            with safe_open(file, "pt") as tensors:
                keys = tensors.keys()
            loaders |= {key: partial(_read_safetensor, file, key) for key in keys}
        else:
            # Files from before PyTorch 1.6 cannot be mapped.
            with file.open("rb") as start:
                zipped = start.read(2) == b"PK"
            tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=zipped)
            loaders |= {key: tensor.detach for key, tensor in tensors.items()}
    return loaders


def _converted(model: Any, loaders: dict[str, Loader]) -> Iterator[tuple[str, torch.Tensor]]:
    """Applies transformers' own table of old names and of tensors that a model keeps fused."""
    from transformers import conversion_mapping, core_model_loading

    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [entry for entry in transforms if isinstance(entry, core_model_loading.WeightRenaming)]
    converters = [entry for entry in transforms if isinstance(entry, core_model_loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    wanted = model.state_dict(keep_vars=True)
    rename = partial(
        core_model_loading.rename_source_key,
        base_model_prefix=model.base_model_prefix,
        meta_state_dict=wanted,
    )
    conversions: dict[str, Any] = {}
    for key in sorted(loaders, key=core_model_loading.dot_natural_key):
        name, pattern = rename(key, renamings, converters)
        if name not in wanted:
            name, pattern = rename(key, [], [])
        if name not in wanted:
            continue
        if pattern is None:
            yield name, loaders[key]()
        else:
            conversion = conversions.setdefault(name, copy.deepcopy(by_pattern[pattern]))
            conversion.add_tensor(name, key, pattern, loaders[key])
    for first, conversion in conversions.items():
        for name, tensor in conversion.convert(first, model=model, config=model.config).items():
            yield name, tensor[0] if isinstance(tensor, list) else tensor


def read_weights(model: torch.nn.Module, folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """The folder's tensors, under the names that `model` has for them."""
    loaders = _loaders(folder)
    if hasattr(model, "base_model_prefix"):
        return _converted(model, loaders)
    return ((key, load()) for key, load in loaders.items())
