"""Python's part of Note [Threads] in runtime/zero/dispatch/engine_lock.h."""

import atexit
import functools
import sys
import threading
import time
from typing import Any

from . import _native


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
