"""Sharded training of any torch.nn.Module, with DeepSpeed's calling convention."""

from . import utils, zero
from ._native import Error, InputError, PeerError
from .engine import Engine
from .initialization import add_config_arguments, initialize
from .world import barrier, init_distributed
from .zero import GatheredParameters

__all__ = [
    "Engine",
    "Error",
    "GatheredParameters",
    "InputError",
    "PeerError",
    "add_config_arguments",
    "barrier",
    "init_distributed",
    "initialize",
    "utils",
    "zero",
]
