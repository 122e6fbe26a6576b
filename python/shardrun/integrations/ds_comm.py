"""What deepspeed.comm has besides torch.distributed."""

import functools
import itertools
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import world
from .._native import InputError

VERSION = "0.19.6"

_store: dist.Store | None = None
_restarts = itertools.count()


@functools.cache
def _announce() -> None:
    world.note(f"the engine is shardrun, in place of DeepSpeed {VERSION}")


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: Any = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Starts torch.distributed unless it runs, and joins the job. Without a GPU the backend is Gloo."""
    global _store
    backend = dist_backend if torch.cuda.is_available() else "gloo"
    if "WORLD_SIZE" in os.environ:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
    elif world_size < 0 and not dist.is_initialized() and int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        # Each process would otherwise train alone.
        raise InputError("shardrun does not find its ranks through MPI; set RANK and WORLD_SIZE")
    options: dict[str, Any] = {"timeout": timeout} if timeout else {}
    joined = world.init_distributed(
        backend, init_method=init_method, rank=rank, world_size=world_size, **options
    )
    if not dist.is_initialized():
        # Accelerate's end_training() destroys the group, and a script may then train again.
        store = dist.PrefixStore(f"restart{next(_restarts)}", _store) if _store else None
        dist.init_process_group(backend, store=store, rank=joined.rank, world_size=joined.size, **options)
    _store = _store or dist.distributed_c10d._get_default_store()
    _announce()


def get_local_rank() -> int:
    return world.init_distributed().local_rank


def get_world_group() -> Any:
    return dist.group.WORLD


def get_global_rank(group: Any = None, group_rank: int = 0) -> int:
    return int(dist.get_global_rank(group or dist.group.WORLD, group_rank))


def get_all_ranks_from_group(group: Any = None) -> list[int]:
    return list(dist.get_process_group_ranks(group or dist.group.WORLD))
