"""Reads whole fp32 weights from a checkpoint of shardrun's or DeepSpeed's, in one process and with no model.

python -m shardrun.integrations.zero_to_fp32 CHECKPOINT OUT
"""

import argparse
import contextlib
import functools
import json
import math
import re
import tempfile
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import _native, checkpoints
from .._native import InputError
from ..shards import find_engine, names_with_wrappers, plain_name
from .ds_checkpoint import DeepSpeedCheckpoint, is_deepspeeds, model_file
from .ds_files import File, Stored

__all__ = [
    "convert_zero_checkpoint_to_fp32_state_dict",
    "get_fp32_state_dict_from_zero_checkpoint",
    "get_model_state_file",
    "get_model_state_files",
    "get_optim_files",
    "load_state_dict_from_zero_checkpoint",
    "main",
]

_SCRIPT = f'''#!/usr/bin/env python
"""Writes this checkpoint's weights in fp32: python zero_to_fp32.py . OUT"""

from {__package__}.zero_to_fp32 import *

if __name__ == "__main__":
    main()
'''


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """contiguous() reads it."""

    shape: torch.Size
    dtype: torch.dtype
    contiguous: Callable[[], torch.Tensor]


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _lazy(stored: Stored) -> LazyTensor:
    dtype = _widened(stored.dtype)
    return LazyTensor(torch.Size(stored.shape), dtype, functools.partial(stored.to, dtype))


def _of_deepspeed(folder: Path, without_frozen: bool) -> dict[str, LazyTensor]:
    saved = DeepSpeedCheckpoint(folder)
    saved.verify()
    if without_frozen and not saved.trained:
        raise InputError(
            f"{folder} is of DeepSpeed's stage 0, which does not say which parameters are frozen"
        )
    tensors, by_source = {}, dict[Any, LazyTensor]()
    for name in saved.names():
        first = saved.ties.get(name, name)
        stored, trained = saved.find([first, name])
        if stored and (trained or first in saved.buffers or not without_frozen):
            tensors[name] = by_source.setdefault(stored, _lazy(stored))
    return tensors


def _of_shardrun(folder: Path, without_frozen: bool) -> dict[str, LazyTensor]:
    saved = _native.SavedWeights(folder)
    described = checkpoints.plain_state(saved.attachments()).get("tensors")
    if without_frozen and described is None:
        raise InputError(f"{folder} does not say which parameters are frozen, so they cannot be left out")

    def read(name: str, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        values = torch.empty(shape, dtype=dtype, device="cpu")
        saved.read(name, values)
        return values

    tensors = {}
    for saved_name, sizes in saved.shapes():
        name = plain_name(saved_name)
        dtype = _widened(described["types"].get(name, torch.float32) if described else torch.float32)
        shape = torch.Size(sizes[:-1] if dtype.is_complex else sizes)
        if not (without_frozen and described and name in described["frozen"]):
            tensors[name] = LazyTensor(shape, dtype, functools.partial(read, saved_name, shape, dtype))
    ties = described["ties"] if described else {}
    return tensors | {name: tensors[first] for name, first in ties.items() if first in tensors}


def _of_lightning(path: Path, without_frozen: bool) -> dict[str, LazyTensor]:
    """With weights_only, the strategy writes one file where DeepSpeed's would write a folder."""
    file = File(path)
    if "pytorch-lightning_version" not in file.contents:
        raise InputError(f"{path} is a file, but must be the folder that save_checkpoint was given")
    if without_frozen:
        raise InputError(f"{path} does not say which parameters are frozen, so they cannot be left out")
    weights = file.contents["state_dict"].items()
    return {name: _lazy(Stored.whole(file, value)) for name, value in weights if torch.is_tensor(value)}


def _lazy_state_dict(checkpoint_dir: str | Path, tag: object, without_frozen: bool) -> dict[str, LazyTensor]:
    if Path(checkpoint_dir).is_file():
        return _of_lightning(Path(checkpoint_dir), without_frozen)
    if not Path(checkpoint_dir).is_dir():
        raise FileNotFoundError(f"there is no folder {checkpoint_dir}")
    folder = checkpoints.locate(Path(checkpoint_dir), tag, has_trained=True)
    return (_of_deepspeed if is_deepspeeds(folder) else _of_shardrun)(folder, without_frozen)


def _read(tensors: dict[str, LazyTensor], share: bool = True) -> dict[str, torch.Tensor]:
    """With `share`, tied names get the same tensor."""
    read = functools.cache(_values) if share else _values
    return OrderedDict((name, read(tensor)) for name, tensor in tensors.items())


def _values(tensor: LazyTensor) -> torch.Tensor:
    return tensor.contiguous()


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: str | Path,
    tag: object = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Any]:
    """Only 16-bit floats change their type. In `lazy_mode`, a value's contiguous() reads it."""
    tensors = _lazy_state_dict(checkpoint_dir, tag, exclude_frozen_parameters)
    return OrderedDict(tensors) if lazy_mode else _read(tensors)


def _bytes_in(size: int | str | None) -> float:
    if size is None:
        return math.inf
    if not (match := re.fullmatch(r"(\d+\.?\d*) *([KMGT]?)(I?)B?", str(size).strip().upper())):
        raise InputError(f"max_shard_size is {size!r}, but must be a number of bytes, or like 5GB or 500MiB")
    return float(match[1]) * float(1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")


def _split(tensors: dict[str, LazyTensor], limit: float) -> list[dict[str, LazyTensor]]:
    """Tied names stay in one file."""
    files: list[dict[str, LazyTensor]] = [{}]
    homes, used = {}, 0
    for name, tensor in tensors.items():
        if tensor not in homes:
            size = tensor.shape.numel() * tensor.dtype.itemsize
            if used and used + size > limit:
                files.append({})
                used = 0
            homes[tensor], used = files[-1], used + size
        homes[tensor][name] = tensor
    return files


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: str | Path,
    output_dir: str | Path,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: object = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Writes pytorch_model.bin or model.safetensors, or shards with an index, one file at a time."""
    limit = _bytes_in(max_shard_size)
    tensors = _lazy_state_dict(checkpoint_dir, tag, exclude_frozen_parameters)
    files = _split(tensors, limit)
    single = Path(output_dir, "model.safetensors" if safe_serialization else "pytorch_model.bin")
    single.parent.mkdir(parents=True, exist_ok=True)
    homes: dict[str, str] = {}
    for number, contents in enumerate(files, 1):
        path = (
            single if len(files) == 1 else single.with_stem(f"{single.stem}-{number:05}-of-{len(files):05}")
        )
        partial = path.with_name(f".{path.name}.partial")
        if safe_serialization:
            from safetensors.torch import save_file

            # That format cannot share memory between names.
            save_file(_read(contents, share=False), partial, {"format": "pt"})
        else:
            torch.save(_read(contents), partial)
        partial.replace(path)
        homes |= dict.fromkeys(contents, path.name)
    index = single.with_name(f"{single.name}.index.json")
    if len(files) > 1:
        total = sum(tensor.shape.numel() * tensor.dtype.itemsize for tensor in set(tensors.values()))
        index.write_text(
            json.dumps({"metadata": {"total_size": total}, "weight_map": homes}, indent=2) + "\n"
        )
    # A loader could otherwise take an earlier conversion for this one.
    (single if len(files) > 1 else index).unlink(missing_ok=True)


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: str | Path, tag: object = None
) -> nn.Module:
    """Moves the model to the CPU, unless an engine has it. Names that only one side has are passed over."""
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    if not any(map(find_engine, model.parameters())):
        model = model.cpu()
    own_names = names_with_wrappers(model)
    model.load_state_dict({own_names.get(name, name): value for name, value in state.items()}, strict=False)
    return model


@functools.cache
def _scratch() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="shardrun-")


def _temporary_file(name: str, contents: Any) -> str:
    path = Path(tempfile.mkdtemp(dir=_scratch().name), name)
    torch.save(contents, path)
    return str(path)


def _client_state(attachments: dict[str, bytes]) -> dict[str, Any]:
    return dict(checkpoints.unpack(attachments, weights_only=False).get("client_state") or {})


@dataclass
class _PickledClientState:
    """It is unpickled only by a caller that loads the file with weights_only=False, and so trusts it."""

    attachments: dict[str, bytes]

    def __reduce__(self) -> tuple[Any, ...]:
        return _client_state, (self.attachments,)


def _files(folder: Path, pattern: str) -> list[str]:
    if not (paths := list(folder.glob(pattern))):
        raise FileNotFoundError(f"{folder} has no files named {pattern}")
    return [str(path) for path in sorted(paths, key=lambda path: (len(path.name), path.name))]


def get_optim_files(checkpoint_dir: str | Path) -> list[str]:
    """Takes a tag's folder. For shardrun's, gives a temporary file with only the stage."""
    folder = Path(checkpoint_dir)
    if is_deepspeeds(folder):
        return _files(folder, "*_optim_states.pt")
    stage = checkpoints.plain_state(_native.SavedWeights(folder).attachments()).get("stage", 3)
    return [_temporary_file("optim_states.pt", {"optimizer_state_dict": {"zero_stage": stage}})]


def get_model_state_files(checkpoint_dir: str | Path) -> list[str]:
    """Takes a tag's folder. For shardrun's, gives a temporary file with only the client state."""
    folder = Path(checkpoint_dir)
    if is_deepspeeds(folder):
        return _files(folder, "*_model_states.pt")
    return [
        _temporary_file("model_states.pt", _PickledClientState(_native.SavedWeights(folder).attachments()))
    ]


def get_model_state_file(checkpoint_dir: str | Path, zero_stage: int) -> str:
    folder = Path(checkpoint_dir)
    if is_deepspeeds(folder):
        return _files(folder, model_file(folder, 0 if zero_stage == 3 else None).name)[0]
    return get_model_state_files(folder)[0]


def add_script(folder: Path) -> None:
    """Leaves a zero_to_fp32.py there, unless the folder has one, which may be DeepSpeed's."""
    if not (script := folder / "zero_to_fp32.py").exists():
        script.write_text(_SCRIPT)
        with contextlib.suppress(OSError):
            script.chmod(script.stat().st_mode | 0o111)


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes a checkpoint's weights in fp32.")
    parser.add_argument("checkpoint_dir", help="the folder that save_checkpoint was given")
    parser.add_argument("output_dir", help="a folder for pytorch_model.bin or model.safetensors")
    parser.add_argument("--max_shard_size", default="5GB", help="the size of one file (default: 5GB)")
    parser.add_argument("--safe_serialization", action="store_true", help="write safetensors")
    parser.add_argument("-t", "--tag", help="which checkpoint (default: the latest)")
    parser.add_argument("--exclude_frozen_parameters", action="store_true", help="leave those out")
    parser.add_argument("-d", "--debug", action="store_true", help="show an error's traceback")
    arguments = vars(parser.parse_args())
    debug = arguments.pop("debug")
    try:
        convert_zero_checkpoint_to_fp32_state_dict(**arguments)
    except (_native.Error, OSError) as error:
        if debug:
            raise
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
