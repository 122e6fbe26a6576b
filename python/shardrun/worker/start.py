"""A worker replaces itself with this script, and gives it its own command line."""

import contextlib
import importlib
import os
import signal
import sys
from pathlib import Path

if __name__ == "__main__":
    # Python would look at Ctrl-C only when the worker next calls it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The package that came with the worker, whatever else is installed.
    sys.path[0] = str(Path(__file__).parents[2])
    from shardrun import _native
    from shardrun.worker import calls

    del sys.path[0]
    # Until a worker has joined, it may take long. A failure comes again once it can be reported.
    with contextlib.suppress(Exception):
        importlib.import_module("shardrun.worker.model")
    library = Path(_native.__file__).with_name("libshardrun-worker.so")
    sys.exit(_native.run_worker(library, [os.fsencode(word) for word in sys.argv[1:]], calls.answer))
