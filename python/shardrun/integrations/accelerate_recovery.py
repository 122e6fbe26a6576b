"""Tells the engine that a loop on Accelerate has a position which only its own save_state() records."""

import sys
from typing import Any

from ..engine import Engine
from ..module_methods import Method, wrap


def _wrap_engine(original: Method, wrapper: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
    original(wrapper, engine, *args, **kwargs)
    if isinstance(engine, Engine):
        engine._native.declare_state(False)


def install() -> None:
    wrap(sys.modules["accelerate.utils.deepspeed"].DeepSpeedEngineWrapper, "__init__", _wrap_engine)
