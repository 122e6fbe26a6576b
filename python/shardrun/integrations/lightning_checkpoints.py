"""What a Lightning checkpoint's folder holds besides the engine's shards, and its conversion to one file."""

import io
import pickle
import sys
from pathlib import Path
from typing import Any

import torch

from .. import checkpoints
from .._native import InputError
from ..module_methods import Method, wrap
from .ds_utils import move_to_device
from .lightning_weights import with_sharded
from .progress import write_whole
from .zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

_STATE = "python_state.pt"
# Lightning's state at the first point after the save from which a run can continue exactly.
_SETTLED = "shardrun_loop.pt"
_PICKLED = "pickled_hyper_parameters"
_HYPER_PARAMETERS = (
    "hyper_parameters",
    "hparams_type",
    "datamodule_hyper_parameters",
    "datamodule_hparams_type",
)


def _serialize(state: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    torch.save(state, file)
    return file.getvalue()


def make_loadable(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Hyperparameters that only an unpickler can read are kept as bytes. A resumed fit does without them."""
    values = {key: checkpoint[key] for key in _HYPER_PARAMETERS if key in checkpoint}
    try:
        checkpoints.unpack({_STATE: _serialize(values)}, weights_only=True)
    except InputError:
        rest = {key: value for key, value in checkpoint.items() if key not in values}
        return rest | {_PICKLED: torch.frombuffer(bytearray(pickle.dumps(values)), dtype=torch.uint8)}
    return checkpoint


def with_hyper_parameters(
    checkpoint: dict[str, Any], weights_only: bool, module: Any = None
) -> dict[str, Any]:
    """Undoes `make_loadable`. With `weights_only`, the module's own take the place of the saved ones."""
    if (pickled := checkpoint.pop(_PICKLED, None)) is None:
        return checkpoint
    if weights_only:
        return checkpoint | {"hyper_parameters": dict(module.hparams)}
    return checkpoint | dict(pickle.loads(pickled.numpy().tobytes()))


def write_settled(folder: Path, checkpoint: dict[str, Any]) -> None:
    write_whole(folder / _SETTLED, _serialize(make_loadable(checkpoint)))


def remove_settled(folder: Path) -> None:
    (folder / _SETTLED).unlink(missing_ok=True)


def read_settled(folder: Path, weights_only: bool) -> dict[str, Any]:
    file = folder / _SETTLED
    return checkpoints.unpack({_STATE: file.read_bytes()}, weights_only) if file.is_file() else {}


def read_state(folder: Path, weights_only: bool) -> dict[str, Any]:
    """Lightning's part of the checkpoint, with no engine. Empty unless shardrun wrote the folder."""
    files = list(folder.glob(f"checkpoint-*/{_STATE}"))
    if not files:
        return {}
    newest = max(files, key=lambda file: file.stat().st_mtime_ns)
    return dict(checkpoints.unpack({_STATE: newest.read_bytes()}, weights_only).get("client_state") or {})


def _read_whole(folder: Path, weights_only: bool) -> dict[str, Any]:
    """As an ordinary file of the weights has it. Empty unless shardrun wrote the folder."""
    if not (state := read_state(folder, weights_only)):
        return {}
    if weights_only and _PICKLED in state:
        raise InputError(
            f"the hyperparameters in {folder} need an unpickler; if you trust them, pass weights_only=False"
        )
    for key in ("optimizer_states", "shardrun_position", "shardrun_groups"):
        state.pop(key, None)
    state = with_hyper_parameters(state, weights_only)
    return with_sharded(state, get_fp32_state_dict_from_zero_checkpoint(folder))


def _convert(original: Method, checkpoint_dir: Any, output_file: Any, tag: str | None = None) -> Any:
    # Lightning's own function unpickles the checkpoint too.
    if Path(checkpoint_dir).is_file():
        # It was saved with weights_only, and is whole already.
        whole = torch.load(checkpoint_dir, map_location="cpu", weights_only=False)
        torch.save(whole, output_file)
        return whole
    state = _read_whole(Path(checkpoint_dir), weights_only=False)
    if not state:
        return original(checkpoint_dir, output_file, tag)
    torch.save(state, output_file)
    return state


def _load(original: Method, path: Any, map_location: Any = None, weights_only: bool | None = None) -> Any:
    is_folder = isinstance(path, str | Path) and Path(path).is_dir()
    state = _read_whole(Path(path), weights_only is not False) if is_folder else {}
    if not state:
        return original(path, map_location=map_location, weights_only=weights_only)
    if isinstance(map_location, str | torch.device):
        state["state_dict"] = move_to_device(state["state_dict"], map_location)
    return state


def redirect_conversion() -> None:
    """Lightning's function opens files that only DeepSpeed's checkpoints have."""
    _wrap_once("utilities.deepspeed", "convert_zero_checkpoint_to_fp32_state_dict", _convert)


def load_modules_from_folders() -> None:
    """Lets load_from_checkpoint take a folder of shards."""
    _wrap_once("core.saving", "pl_load", _load)


def _wrap_once(module_name: str, name: str, guard: Method) -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        module = sys.modules.get(f"{package}.{module_name}")
        function = getattr(module, name, None)
        if function and not hasattr(function, "__wrapped__"):
            wrap(module, name, guard)
