"""Serves one worker's thread over a socket: a line of JSON for each request, and one for each answer."""

import json
import signal
import socket
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

SOCKET = 3


def serve(connection: socket.socket) -> None:
    def send(answer: dict[str, Any]) -> None:
        connection.sendall(json.dumps(answer).encode() + b"\n")

    requests = map(json.loads, connection.makefile("rb"))
    setup = next(requests)
    try:
        from shardrun.chat.renderer import Renderer
        from shardrun.chat.template import Refusal
    except ImportError as error:
        send(
            {"error": f"needs Jinja2, which {sys.executable} cannot load ({error}); run `pip install jinja2`"}
        )
        return
    try:
        renderer = Renderer(setup)
        send(renderer.describe())
    except Refusal as error:
        send({"error": str(error)})
        return
    for request in requests:
        try:
            answer = renderer.render(request)
            answer["text"].encode()
        except Exception as error:
            cause = str(error) if isinstance(error, Refusal) else f"cannot be read as a chat: {error}"
            answer = {"error": cause.encode(errors="replace").decode()}
        send(answer)


if __name__ == "__main__":
    # The worker decides what Ctrl-C means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # This stands in for the package, whose __init__.py would load PyTorch.
    package = sys.modules["shardrun"] = ModuleType("shardrun")
    package.__path__ = [str(Path(__file__).parents[1])]
    serve(socket.socket(fileno=SOCKET))
