"""Joins the job's other ranks."""

import logging
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from . import _native

_TIMEOUT = timedelta(minutes=30)
_world: _native.World | None = None


def init_distributed(
    dist_backend: str | None = None,
    *,
    timeout: timedelta = _TIMEOUT,
    init_method: str | None = None,
    rank: int = -1,
    world_size: int = -1,
    device: torch.device | None = None,
) -> _native.World:
    """Starts torch.distributed unless the caller has, and joins the job. Only the first call counts.

    Under `shardrun run` the ranks find each other through the job's own store, which takes its token.
    Without a launcher the process is a job of one rank.
    """
    global _world
    if _world is not None:
        return _world
    if not dist.is_initialized():
        backend = dist_backend or ("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        if init_method is None and world_size < 0 and "WORLD_SIZE" not in os.environ:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        elif init_method is None and world_size < 0 and (store := _native.job_store()) is not None:
            # The engine joins first, so that the coordinator can name a rank that never comes.
            _world = _native.join(
                store, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), device, timeout
            )
            dist.init_process_group(
                backend, timeout=timeout, store=store, rank=_world.rank, world_size=_world.size
            )
        else:
            dist.init_process_group(backend, init_method, timeout, world_size, rank)
    store = dist.distributed_c10d._get_default_store()
    _world = _native.join(store, dist.get_rank(), dist.get_world_size(), device, timeout)
    if _world.device.type == "cuda":
        torch.cuda.set_device(_world.device)
    return _world


def note(line: str) -> None:
    """Tells the user, once for all ranks, of a setting that has no effect."""
    if init_distributed().rank == 0:
        logging.getLogger("shardrun").warning("shardrun: %s", line)


def barrier() -> None:
    """Waits for all ranks, and meanwhile serves those that still need parameters."""
    init_distributed()
    _native.barrier()
