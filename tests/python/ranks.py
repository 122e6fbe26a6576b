"""Keeps a group of ranks alive, and runs one test function after another on all of them."""

import functools
import gc
import importlib.util
import multiprocessing
import os
import re
import socket
import sys
import time
import traceback
import warnings
from multiprocessing.connection import wait

import pytest
from support.jobs import DEADLINE

# The ranks are forked from one process that has paid for these imports.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["pytest", "torch._dynamo", "shardrun", "transformers.modeling_utils", "shardrun.lightning"]
)

_UNUSED_SETTINGS = re.compile(r"^shardrun: (ignored, as|without effect beside) .*\n", re.MULTILINE)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@functools.cache
def _load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _serve(connection, environment, output):
    import shardrun
    import torch

    os.environ.update(environment)
    with output.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    torch.set_num_threads(1)
    shardrun.init_distributed()
    gc.freeze()
    connection.send(None)
    while case := connection.recv():
        path, name, arguments = case
        try:
            test = getattr(_load(path), name)
            torch.manual_seed(0)
            # Otherwise ranks would differ in which models are still there to close.
            gc.disable()
            with warnings.catch_warnings():
                test(**arguments)
            for shards in list(shardrun.shards.live.values()):
                shards.close(keep_weights=False)
            gc.collect()
            print(end="", flush=True)
            connection.send(None)
        except BaseException:
            connection.send(traceback.format_exc())


class Ranks:
    """They get torchrun's environment. After a failure they are gone, and the next test starts others."""

    context = _CONTEXT

    def __init__(self, world, folder):
        self.outputs = [folder / f"rank-{rank}.txt" for rank in range(world)]
        self.processes, self.connections = [], []
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
        shared |= {
            "WORLD_SIZE": world,
            "LOCAL_WORLD_SIZE": world,
            "GROUP_RANK": 0,
            "TORCHELASTIC_RUN_ID": "test",
        }
        for rank, output in enumerate(self.outputs):
            environment = {key: str(value) for key, value in shared.items()}
            environment |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "CUDA_VISIBLE_DEVICES": ""}
            ours, theirs = self.context.Pipe()
            output.touch()
            process = self.context.Process(target=_serve, args=(theirs, environment, output), daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self.connections.append(ours)
        self._collect()

    def run(self, path, name, arguments):
        """Fails if a rank raises, dies, hangs or prints anything but the names of unused settings."""
        for connection, output in zip(self.connections, self.outputs, strict=True):
            output.write_text("")
            connection.send((path, name, arguments))
        self._collect()
        if printed := self._printed():
            pytest.fail(f"the ranks were not silent:\n{printed}", pytrace=False)

    def stop(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        self.processes = []

    def _collect(self):
        waiting = {connection: rank for rank, connection in enumerate(self.connections)}
        deadline = time.monotonic() + int(os.environ.get("SHARDRUN_TEST_DEADLINE", DEADLINE))
        while waiting:
            ready = wait(waiting, timeout=deadline - time.monotonic())
            if not ready:
                self._fail(f"ranks {list(waiting.values())} hang")
            for connection in ready:
                rank = waiting.pop(connection)
                try:
                    if error := connection.recv():
                        self._fail(f"rank {rank}: {error}")
                except EOFError:
                    self.processes[rank].join()
                    self._fail(f"rank {rank} died with exit code {self.processes[rank].exitcode}")

    def _printed(self):
        texts = (_UNUSED_SETTINGS.sub("", output.read_text()) for output in self.outputs)
        return "".join(f"--- rank {rank} ---\n{text}" for rank, text in enumerate(texts) if text)

    def _fail(self, message):
        self.stop()
        pytest.fail(f"{message}\n{self._printed()}", pytrace=False)
