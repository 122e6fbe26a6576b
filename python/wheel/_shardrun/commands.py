"""The wheel's two commands. Each prepares the environment, and becomes the real program."""

import os
import signal
import ssl
import sys
from pathlib import Path
from typing import NoReturn

from .builds import ROOT, Build, NoBuildError, find_build

COMMANDS_WITH_WORKERS = {"doctor", "export", "plan", "train", "verify"}
BAD_INPUT = 2


def build_or_exit() -> Build:
    try:
        return find_build()
    except NoBuildError as error:
        print(f"shardrun: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)


def prepend(variable: str, folder: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def become(program: Path) -> NoReturn:
    os.environ.setdefault("SHARDRUN_PYTHON", sys.executable)
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [str(program), *sys.argv[1:]])


def launcher() -> NoReturn:
    if COMMANDS_WITH_WORKERS.intersection(sys.argv[1:2]) and not {"-h", "--help"}.intersection(sys.argv):
        build_or_exit()
    commands = Path(sys.argv[0]).resolve().parent
    os.environ.setdefault("SHARDRUN_WORKER", str(commands / "shardrun-worker"))
    # `run` takes its Python from there, also where the virtual environment has not been activated.
    if commands not in (Path(folder).resolve() for folder in os.get_exec_path()):
        prepend("PATH", commands)
    become(ROOT / "bin" / "shardrun")


def worker() -> NoReturn:
    build = build_or_exit()
    # cuDNN's attention needs NVRTC, which does not find its second library by itself.
    for library in build.torch_libraries.parents[1].glob("nvidia/*/lib/libnvrtc.so.*"):
        prepend("LD_LIBRARY_PATH", library.parent)
    prepend("LD_LIBRARY_PATH", build.torch_libraries)
    # Our libcurl would seek the certificates where it was built.
    os.environ.setdefault("CURL_CA_BUNDLE", ssl.get_default_verify_paths().cafile or str(ROOT / "cacert.pem"))
    become(build.worker)
