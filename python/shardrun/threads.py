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
def _wait_for_gloo() -> None:
    """Its threads free a collective's tensors only after the caller has gone on, and need Python for that.

    One that asks for the interpreter once that has begun to shut down aborts the process.
    """
    if not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1:
        return
    deadline, idle = time.monotonic() + 1, 0
    # A thread that waits for the interpreter looks idle too, but gets it during the next sleep.
    while idle < 3 and time.monotonic() < deadline:
        time.sleep(0.002)
        idle = 0 if _another_thread_runs() else idle + 1


@atexit.register
def _stop_daemons() -> None:
    """A daemon thread that returns from an operator while the interpreter shuts down aborts the process.

    One that waits for other ranks is likely to. Handlers that the program registers later run before this.
    """
    _native.stop_other_threads()
    if threading.active_count() > 1:
        # The thread that had the last turn still has to get back into Python.
        time.sleep(0.02)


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
