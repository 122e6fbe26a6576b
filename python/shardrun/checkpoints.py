"""What Python adds to a checkpoint: DeepSpeed's tags, and state that only Python can read."""

import contextlib
import io
import json
import random
import warnings
from pathlib import Path
from typing import Any, NoReturn

import numpy
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from . import export_plan, inert_pickle, safe_pickle
from ._native import InputError
from .shards import plain_name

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
    saved = {plain_name(name): state for name, state in extra_state.items()}
    for name in model_extra_state(model):
        if plain_name(name) in saved:
            model.get_submodule(name.rpartition(".")[0]).set_extra_state(saved[plain_name(name)])


def describe_tensors(model: nn.Module) -> dict[str, Any]:
    """What a reader without the model cannot see in the shards, which hold each parameter once, in fp32."""
    first_names = {parameter: plain_name(name) for name, parameter in model.named_parameters()}
    parameters = {plain_name(name): p for name, p in model.named_parameters(remove_duplicate=False)}
    buffers = {plain_name(name): buffer for name, buffer in model.named_buffers(remove_duplicate=False)}
    others = {name: p for name, p in parameters.items() if not p.is_floating_point()} | buffers
    return {
        "ties": {name: first_names[p] for name, p in parameters.items() if name != first_names[p]},
        "types": {name: tensor.dtype for name, tensor in others.items()},
        "frozen": {name for name, p in parameters.items() if not p.requires_grad},
    }


def random_state() -> bytes:
    """Python's and NumPy's, on this rank. The engine saves PyTorch's."""
    states = random.getstate(), numpy.random.get_state(legacy=False)
    return json.dumps(states, default=numpy.ndarray.tolist).encode()


def restore_random_state(saved: bytes) -> None:
    (version, words, spare), numpy_state = json.loads(saved)
    random.setstate((version, tuple(words), spare))
    numpy.random.set_state(numpy_state)


def can_go_stale(client_state: dict[str, Any]) -> bool:
    """Anything but text may be a measure of progress, which is true only of the step that it was saved at."""
    return not all(isinstance(leaf, str) for leaf in tree_leaves(client_state))


def _is_automatic(manifest: Path) -> bool:
    return b'"automatic"' in manifest.read_bytes()


class MissingClientState(dict[str, Any]):
    """What a program gets from a checkpoint that the engine saved before the program had saved any state.

    A program that looks inside would take its own counters for 0, beside trained weights. So that is an
    error, and such checkpoints are moved to where the next start does not find them.
    """

    def __init__(self, checkpoint: Path) -> None:
        self._folder = checkpoint.parent

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        """What the program has put in is saved as an ordinary dict."""
        return dict, (list(self.items()),)

    def _refuse(self, key: object, *_default: Any) -> NoReturn:
        aside = self._folder / "without-client-state"
        aside.mkdir(exist_ok=True)
        for manifest in list(self._folder.glob("checkpoint-*/manifest.json")):
            # Another rank may be first.
            with contextlib.suppress(OSError):
                if _is_automatic(manifest):
                    manifest.parent.rename(aside / manifest.parent.name)
        raise InputError(
            f"the program reads {key!r} from client_state, but shardrun saved this checkpoint before the "
            f"program had given any. It is now in {aside}, so the next start is from the beginning. To lose "
            "no steps, call engine.register_client_state() before training"
        )

    __getitem__ = __contains__ = get = pop = setdefault = _refuse


def _load_safely(content: bytes) -> dict[str, Any]:
    try:
        return dict(safe_pickle.load(content))
    except safe_pickle.UnsafeObject as error:
        raise InputError(
            f"the checkpoint's Python state holds {error}. Loading that could run code, so it takes "
            "load_checkpoint(..., weights_only=False), for a checkpoint that you trust. Automatic recovery "
            "never passes that: keep plain data in client_state, or first allow the class or function with "
            "torch.serialization.add_safe_globals"
        ) from None
    except Exception as error:
        raise InputError(
            f"the checkpoint's Python state cannot be read as plain data ({error!r}). If you trust the "
            "checkpoint, try load_checkpoint(..., weights_only=False)"
        ) from error


def pack(model: nn.Module, state: dict[str, Any]) -> dict[str, bytes]:
    file = io.BytesIO()
    torch.save(state, file)
    content = file.getvalue()
    try:
        _load_safely(content)
    except InputError as error:
        warnings.warn(f"shardrun is saving a checkpoint that will not load by default: {error}", stacklevel=2)
    return {_STATE: content} | export_plan.attachments(model)


def unpack(attachments: dict[str, bytes], weights_only: bool) -> dict[str, Any]:
    """Empty for a checkpoint of `shardrun train` or of a C++ program."""
    if _STATE not in attachments:
        return {}
    if weights_only is False:
        return dict(torch.load(io.BytesIO(attachments[_STATE]), map_location="cpu", weights_only=False))
    return _load_safely(attachments[_STATE])


def plain_state(attachments: dict[str, bytes]) -> dict[str, Any]:
    """As unpack(), but with inert records in place of the program's objects."""
    if _STATE not in attachments:
        return {}
    return dict(inert_pickle.load(attachments[_STATE], inert_pickle.LenientUnpickler))


def set_latest(folder: Path, tag: object) -> None:
    """One rank calls it, once the checkpoint is whole. Without the file, the newest is the latest."""
    if tag is None:
        (folder / _LATEST).unlink(missing_ok=True)
        return
    partial = folder / f".{_LATEST}.partial"
    partial.write_text(str(tag))
    partial.replace(folder / _LATEST)


def _has_later_automatic_save(folder: Path) -> bool:
    """The engine's own saves have no tag, and leave the `latest` file alone."""
    tagged_at = (folder / _LATEST).stat().st_mtime_ns
    manifests = (
        path for path in folder.glob("checkpoint-*/manifest.json") if path.stat().st_mtime_ns > tagged_at
    )
    return any(map(_is_automatic, manifests))


def locate(folder: Path, tag: object, has_trained: bool) -> Path:
    """A load after training has begun is of what the program saved, such as its best model."""
    if (
        tag is None
        and (folder / _LATEST).is_file()
        and (has_trained or not _has_later_automatic_save(folder))
    ):
        tag = (folder / _LATEST).read_text().strip()
    if tag is None:
        return folder
    if not (folder / str(tag)).is_dir():
        raise InputError(f"{folder} has no checkpoint with the tag {tag}")
    return folder / str(tag)
