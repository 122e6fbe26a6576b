"""Reads a configuration as leniently as DeepSpeed does, and cleans a copy of it for the engine."""

import base64
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from .._native import Config, InputError
from ..world import note
from . import ds_schedules

GATHERS_ON_SAVE = "stage3_gather_16bit_weights_on_model_save"
# DeepSpeed reads a file as Hjson, of which people use the comments and the trailing commas.
_STRING = r'("(?:\\.|[^"\\])*")'
_COMMENT = re.compile(_STRING + r"|//[^\n]*|#[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[}\]])")
# The engine makes an optimizer block of these types. Unlike PyTorch's, its Muon has AdamW for the rest.
_ENGINES_TYPES = {"adam", "adamw", "sgd", "adagrad", "muon"}


def read(source: Any) -> dict[str, Any]:
    """From a dict, which is returned itself, a path, JSON text or its base64."""
    if isinstance(source, Mapping):
        return source if isinstance(source, dict) else dict(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"the configuration is {type(source).__name__}, but must be a dict or a path")
    name = os.fspath(source)
    is_file = os.path.isfile(name)
    try:
        if is_file:
            text = Path(name).read_text(encoding="utf-8-sig")
        else:
            text = name if name.lstrip().startswith("{") else base64.urlsafe_b64decode(name).decode()
        config = json.loads(_TRAILING_COMMA.sub(r"\1", _COMMENT.sub(r"\1", text)))
    except ValueError as error:
        problem = f"is not valid JSON: {error}" if is_file else "is neither a file nor JSON text"
        raise InputError(f"the DeepSpeed configuration {name} {problem}") from None
    if not isinstance(config, dict):
        raise InputError(f"the DeepSpeed configuration {name} must be a JSON object")
    return config


def _plain(value: Any) -> Any:
    """Scripts compute their settings with NumPy and PyTorch."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _block(config: Mapping[str, Any], name: str) -> tuple[str | None, dict[str, Any]]:
    """Its type, and its parameters but those that are left to their defaults."""
    block = config.get(name) or {}
    if not isinstance(block, Mapping) or not isinstance(block.get("params") or {}, Mapping):
        raise InputError(f"the configuration's {name} must be an object with a type and params")
    params = block.get("params") or {}
    return block.get("type"), {key: value for key, value in params.items() if str(value) != "auto"}


def _factory(name: str, kind: Any, params: dict[str, Any]) -> Callable[[Any], Any]:
    def make(subject: Any) -> Any:
        try:
            return kind(subject, **params)
        except (TypeError, ValueError) as error:
            raise InputError(f"the configuration's {name} {kind.__name__} is not valid: {error}") from error

    return make


def optimizer_factory(config: Mapping[str, Any]) -> Callable[[Any], Optimizer] | None:
    """None unless the optimizer block names a class of torch.optim that the engine does not fuse."""
    name, params = _block(config, "optimizer")
    kind = getattr(torch.optim, str(name), None)
    is_own = isinstance(kind, type) and str(name).lower() not in _ENGINES_TYPES
    return _factory("optimizer", kind, params) if is_own else None


def scheduler_factory(config: Mapping[str, Any]) -> Callable[[Optimizer], Any] | None:
    name, params = _block(config, "scheduler")
    if name is None:
        return None
    known = ds_schedules.VALID_LR_SCHEDULES
    kind = getattr(ds_schedules if name in known else torch.optim.lr_scheduler, str(name), None)
    if not isinstance(kind, type):
        raise InputError(
            f"the configuration's scheduler type is {name}, but must be {', '.join(known)} or a class of "
            "torch.optim.lr_scheduler"
        )
    return _factory("scheduler", kind, params)


def for_engine(config: Mapping[str, Any], keeps_optimizer: bool) -> dict[str, Any]:
    """The scheduler is left out, since a script may move the object that it gets by itself."""
    is_kept = {"scheduler": False, "optimizer": keeps_optimizer, "torch_autocast": not autocasts(config)}
    # TRL writes nested keys with dots, and DeepSpeed ignores them.
    kept = {key: value for key, value in config.items() if is_kept.get(key, "." not in key)}
    # Accelerate and the Trainer add these two, so the engine is not to tell the user that it ignores them.
    kept.pop("zero_allow_untested_optimizer", None)
    if isinstance(zero := kept.get("zero_optimization"), Mapping):
        kept["zero_optimization"] = {key: value for key, value in zero.items() if key != GATHERS_ON_SAVE}
    text = json.dumps(kept, default=_plain)
    try:
        Config(text, None)
    except InputError as error:
        # Scripts keep settings of their own at the top level. Any other problem comes up again.
        if unknown := [key for key in kept if f"unknown key deepspeed.{key} in " in str(error)]:
            note(f"ignored, as DeepSpeed has no such key either: {', '.join(unknown)}")
        return {key: value for key, value in json.loads(text).items() if key not in unknown}
    return dict(json.loads(text))


def setting(config: Mapping[str, Any], path: str, default: Any = None) -> Any:
    value: Any = config
    for key in path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return default if value is None or value == "auto" else value


def half_type(config: Mapping[str, Any]) -> torch.dtype | None:
    if setting(config, "bf16.enabled") or setting(config, "bfloat16.enabled"):
        return torch.bfloat16
    return torch.float16 if setting(config, "fp16.enabled") else None


def autocasts(config: Mapping[str, Any]) -> bool:
    """Only to bf16. In fp16 it would need a loss scale over fp32 weights, so the engine refuses it."""
    is_bf16 = str(setting(config, "torch_autocast.dtype")).removeprefix("torch.") in ("bfloat16", "bf16")
    return bool(setting(config, "torch_autocast.enabled")) and is_bf16
