"""What Python adds to a checkpoint: DeepSpeed's tags, and state that only Python can read."""

import io
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ._native import InputError

_LATEST = "latest"
_STATE = "python_state.pt"


def model_extra_state(model: nn.Module) -> dict[str, Any]:
    """By module, under the names of state_dict()."""
    return {
        f"{prefix}._extra_state".removeprefix("."): module.get_extra_state()
        for prefix, module in model.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def restore_extra_state(model: nn.Module, extra_state: dict[str, Any]) -> None:
    for name in model_extra_state(model).keys() & extra_state.keys():
        model.get_submodule(name.rpartition(".")[0]).set_extra_state(extra_state[name])


def pack(model: nn.Module, state: dict[str, Any]) -> dict[str, bytes]:
    file = io.BytesIO()
    torch.save(state, file)
    attachments = {_STATE: file.getvalue()}
    # What `shardrun export` needs to make a Hugging Face folder.
    if describe := getattr(getattr(model, "config", None), "to_json_string", None):
        attachments["config.json"] = describe().encode()
    return attachments


def unpack(attachments: dict[str, bytes], weights_only: bool) -> dict[str, Any]:
    """Empty for a checkpoint of `shardrun train` or of a C++ program."""
    if _STATE not in attachments:
        return {}
    return dict(torch.load(io.BytesIO(attachments[_STATE]), map_location="cpu", weights_only=weights_only))


def set_latest(folder: Path, tag: object) -> None:
    """One rank calls it, once the checkpoint is whole. Without the file, the newest is the latest."""
    if tag is None:
        (folder / _LATEST).unlink(missing_ok=True)
        return
    partial = folder / f".{_LATEST}.partial"
    partial.write_text(str(tag))
    partial.replace(folder / _LATEST)


def locate(folder: Path, tag: object) -> Path:
    if tag is None and (folder / _LATEST).is_file():
        tag = (folder / _LATEST).read_text().strip()
    if tag is None:
        return folder
    if not (folder / str(tag)).is_dir():
        raise InputError(f"{folder} has no checkpoint with the tag {tag}")
    return folder / str(tag)
