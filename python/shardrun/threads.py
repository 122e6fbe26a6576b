"""Python's part of Note [Threads] in runtime/zero/dispatch/engine_lock.h."""

import atexit
import contextlib
import functools
import sys
import threading
import time
from pathlib import Path
from typing import Any

import torch

from . import _native


def _another_thread_runs() -> bool:
    """Gloo's threads have no names to tell them by."""
    for stat in Path("/proc/self/task").glob("*/stat"):
        # The thread may have ended meanwhile.
        with contextlib.suppress(OSError):
            state = stat.read_text().rpartition(") ")[2][0]
            if state == "R" and int(stat.parent.name) != threading.get_native_id():
                return True
    return False


@atexit.register
def _let_other_threads_settle() -> None:
    """A thread that asks for the interpreter once that has begun to shut down aborts the process.

    A daemon thread does so as it returns from an operator. Gloo's threads do so to free a collective's
    tensors, after the caller has gone on. Handlers that the program registers later run before this.
    """
    _native.stop_other_threads()
    has_peers = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
    if not has_peers and threading.active_count() == 1:
        return
    deadline, idle = time.monotonic() + 1, 0
    # A thread that waits for the interpreter looks idle too, but gets it during the next sleep.
    while idle < 3 and time.monotonic() < deadline:
        time.sleep(0.002)
        idle = 0 if _another_thread_runs() else idle + 1


@functools.cache
def intercept_new_threads() -> None:
    """Without this, a thread's mixed types would be converted only from its first use of a parameter on.

    A profile function is the one thing that Python runs in every new thread. This one then steps aside.
    """
    profiler = threading.getprofile()

    def begin(*_event: Any) -> None:
        sys.setprofile(profiler)
        _native.guard_this_thread()

    threading.setprofile(begin)
