"""Refuses, by name, the parts of DeepSpeed that shardrun lacks."""

import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from .._native import Error

# The first pattern that is found in a dotted name says which feature the name belongs to.
_FEATURES = {
    r"(?i)pipe|LayerSpec|(train|eval)_batch$": "pipeline parallelism",
    r"(?i)sequence|ulysses": "sequence parallelism",
    r"(?i)moe|expert": "expert parallelism or MoE layers",
    r"(?i)inference|hybrid|transformer": "inference engine or fused transformer layers",
    r"(?i)tp_model|autotp|tensor_parallel|model_parallel|module_inject|rng_tracker": "tensor parallelism",
    r"utils\.groups|\bmpu\b|mesh": "tensor or sequence parallelism",
    r"(?i)compress|quantiz|onebit": "compression or quantisation",
    r"(?i)profil": "FLOPs profiler",
}


def refusal(name: str) -> str:
    feature = next((feature for pattern, feature in _FEATURES.items() if re.search(pattern, name)), None)
    return (
        f"{name} is not available: `import deepspeed` gives shardrun here, which has "
        f"{f'no {feature}' if feature else 'nothing of that name'}. To use DeepSpeed itself, install it and "
        "pass --engine installed to shardrun run"
    )


def refuse(name: str) -> NoReturn:
    raise Error(refusal(name))


def refused(name: str) -> Any:
    """A class or function that a script may import, subclass or test for, but not call."""

    def new(*_args: Any, **_kwargs: Any) -> NoReturn:
        refuse(name)

    return type(name.rpartition(".")[2], (), {"__new__": new})


def missing_from(module: str) -> Callable[[str], Any]:
    """A module's __getattr__."""

    def missing(name: str) -> NoReturn:
        raise AttributeError(refusal(f"{module}.{name}"))

    return missing


class MissingModules:
    """As the last of sys.meta_path, it hears only of modules that do not exist."""

    @staticmethod
    def find_spec(name: str, _path: Any = None, _target: Any = None) -> None:
        # importlib.util.find_spec() only asks whether there is such a module.
        if name.startswith("deepspeed.") and sys._getframe(2).f_code.co_name != "find_spec":
            # Python would replace the message of an error that has the module's name.
            raise ModuleNotFoundError(refusal(name))
