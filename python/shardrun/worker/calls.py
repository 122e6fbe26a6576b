"""Answers the worker's calls. It does without transformers, so that it can report that as missing."""

import importlib.metadata
import importlib.util
import json
import re
import sys
import traceback
from pathlib import Path
from typing import Any

import torch

from .._native import InputError

Tensors = dict[str, torch.Tensor]

# PyTorch turns the engine's exceptions into plain ones, so only the message shows that a peer has gone.
_LOST_PEER = re.compile(r"rank \d+ went away|did not reach .* within|waited for the parameter")
# A failure in any other call depends only on the job, so a restart would not help.
_PASSES = ("forward", "generate", "probe", "read_weight")

_objects: list[Any] = [sys.modules[__name__]]


def require(package: str, least: tuple[int, int], reason: str) -> None:
    wanted = f"{package}>={least[0]}.{least[1]}"
    install = f"run `{sys.executable} -m pip install '{wanted}'`"
    if importlib.util.find_spec(package) is None:
        raise InputError(f"{reason}. That needs {package}, which is not installed; {install}")
    version = importlib.metadata.version(package)
    if tuple(int(part) for part in re.findall(r"\d+", version)[:2]) < least:
        raise InputError(f"{reason}. That needs {wanted}, and {version} is installed; {install}")


def _kept(made: Any) -> dict[str, int]:
    _objects.append(made)
    return {"object": len(_objects) - 1}


def open_source(reason: str, **arguments: Any) -> dict[str, Any]:
    require("transformers", (5, 10), f"the model is not built in ({reason})")
    from .source import Source

    return _kept(Source(reason, **arguments))


def build_model(source: int, lora: dict[str, Any] | None, **arguments: Any) -> dict[str, Any]:
    if lora is not None:
        require("peft", (0, 18), "use_peft is set for a model of transformers")
    from .model import Model

    model = Model(_objects[source], lora, **arguments)
    return _kept(model) | model.description()


def _failure(method: str, error: Exception) -> dict[str, str]:
    if isinstance(error, InputError):
        return {"kind": "input", "error": str(error)}
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return {"kind": "memory", "error": str(error)}
    if _LOST_PEER.search(str(error)):
        return {"kind": "peer", "error": str(error)}
    traceback.print_exception(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    text = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {str(error).strip()}"
    if method in _PASSES:
        return {"kind": "error", "error": f"the model raised {text}"}
    return {"kind": "input", "error": f"transformers cannot build the model: {text}"}


def answer(packet: tuple[str, Tensors]) -> tuple[str, Tensors]:
    """A method returns a dictionary, whose tensors travel beside the JSON of the rest."""
    request = json.loads(packet[0])
    try:
        method = getattr(_objects[request["object"]], request["method"])
        result = method(**request["arguments"], **packet[1]) or {}
        tensors = {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}
        rest = {name: value for name, value in result.items() if name not in tensors}
        return json.dumps({"result": rest}, allow_nan=False), tensors
    except Exception as error:
        return json.dumps(_failure(request["method"], error)), {}
