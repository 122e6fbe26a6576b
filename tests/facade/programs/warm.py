"""Runs scripts in forks of one process that has paid for the imports, which take far longer than they do.

`warm.py serve SOCKET` is that process. `warm.py SOCKET SCRIPT` stands in for `python SCRIPT`: the fork gets
its environment, folder and streams, and each of the two ends when the other does.
"""

import contextlib
import gc
import json
import os
import runpy
import select
import signal
import socket
import sys


def run(connection):
    _, streams, _, _ = socket.recv_fds(connection, 1, 2)
    request = json.loads(connection.makefile().readline())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if child := os.fork():
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            if select.select([connection], [], [], 0.02)[0]:
                os.kill(child, signal.SIGKILL)
        with contextlib.suppress(OSError):
            connection.send(str(os.waitstatus_to_exitcode(ended[1])).encode())
        os._exit(0)
    os.dup2(streams[0], 1)
    os.dup2(streams[1], 2)
    os.environ.update(request["environment"])
    os.chdir(request["folder"])
    sys.argv = request["command"]
    runpy.run_path(sys.argv[0], run_name="__main__")


def serve(address):
    import pytorch_lightning  # noqa: F401
    import torch._dynamo  # noqa: F401
    import transformers.trainer  # noqa: F401

    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.create_server(address, family=socket.AF_UNIX)
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            return run(connection)
        connection.close()


def ask(address, *command):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b"."], [1, 2])
    request = {"environment": dict(os.environ), "folder": os.getcwd(), "command": command}
    connection.sendall(json.dumps(request).encode() + b"\n")
    if (code := int(connection.recv(8))) < 0:
        os.kill(os.getpid(), -code)
    sys.exit(code)


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1] == "serve" else ask(*sys.argv[1:])
