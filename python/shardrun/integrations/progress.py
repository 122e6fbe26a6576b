"""Remembers which of a training library's checkpoints an unfinished command has saved.

A library's output folder may hold checkpoints of other runs, and one that a fault has cut short. So each call
of train() or fit() keeps a record there, named after the command. A checkpoint enters it once it is whole.
"""

import functools
import hashlib
import itertools
import json
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import torch.distributed as dist
from torch import nn

from .._native import STOPPED_EXIT_CODE, DelegatedSaves
from ..engine import Engine
from ..world import barrier, init_distributed, note

# Who wanted a checkpoint: the script, the job's user or a signal, or the clock.
Kind = Literal["script", "request", "clock"]

_MARK = "shardrun_save.json"
_SETTINGS_FILES = (".py", ".yaml", ".yml", ".toml")

_calls = itertools.count()
# Shared by the attempts that continue from one another.
_job: str | None = None


def _digest(value: Any) -> str:
    return hashlib.sha256(value if isinstance(value, bytes) else repr(value).encode()).hexdigest()[:12]


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def write_whole(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"_{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def kind_of(checkpoint: str | Path) -> Kind:
    kind: Kind = read_json(Path(checkpoint, _MARK)).get("kind", "script")
    return kind


def wanted_kind() -> Kind | None:
    """The checkpoint that the ranks have agreed to save, if any."""
    if DelegatedSaves.is_requested() or DelegatedSaves.is_stopping():
        return "request"
    return "clock" if DelegatedSaves.is_overdue() else None


def exit_if_stopping() -> None:
    if DelegatedSaves.is_stopping():
        DelegatedSaves.stop()
        raise SystemExit(STOPPED_EXIT_CODE)


def _command() -> list[str]:
    return [argument for argument in sys.argv if not argument.startswith(("--local_rank", "--local-rank"))]


@functools.cache
def _source_files() -> dict[str, str]:
    """The script, and the files of settings that its arguments name. They may be edited while it runs."""
    files = {}
    for argument in _command():
        with suppress(OSError, ValueError):
            if (name := argument.rpartition("=")[2]).endswith(_SETTINGS_FILES):
                files[name] = _digest(Path(name).read_bytes())
    return files


class Progress:
    """Of one call of train() or fit(). Every rank makes each call, and rank 0 keeps the files.

    `settings` are the values in which another run of the same command would differ.
    """

    def __init__(self, folder: str | Path, model: nn.Module, settings: dict[str, Any]) -> None:
        global _job
        self._leads = init_distributed().rank == 0
        self.name = f"shardrun-{_digest((_command(), next(_calls)))}"
        # The Trainer does not upload a file whose name begins so.
        self._file = Path(folder, f"_{self.name}.json").resolve()
        last = DelegatedSaves.last_checkpoint()
        self._is_kept = self._leads and last is not None
        self._last = read_json(Path(last, _MARK)) if last else {}
        _job = _job or self._last.get("job") or uuid.uuid4().hex
        shapes = [(name, tuple(parameter.shape)) for name, parameter in model.named_parameters()]
        self._settings = {name: _digest(value) for name, value in (settings | {"the model": shapes}).items()}
        self._settings |= _source_files()
        self._record: dict[str, Any] = {"checkpoints": []}
        self._by_the_clock: list[str] = []
        self._engine: Engine | None = None

    def choose(self, given: str | Path | None) -> tuple[str | None, bool]:
        """The checkpoint to begin from, and whether it is this command's own in place of the `given` one."""
        choice = [self._choose(given) if self._leads else None]
        dist.broadcast_object_list(choice)
        assert choice[0] is not None
        return choice[0]

    def _choose(self, given: str | Path | None) -> tuple[str | None, bool]:
        global _job
        start = None if given is None else os.fspath(given)
        self._record["began_from"] = start and os.path.realpath(start)
        if not self._is_kept:
            return start, False
        # The script may name its output folder by the time at which it starts.
        if not self._file.exists() and Path(self._last.get("record", "")).name == self._file.name:
            earlier = Path(self._last["record"])
        else:
            earlier = self._file
        record = read_json(earlier)
        same_job = record.get("job") == _job
        whole = [path for path in record.get("checkpoints", []) if self._is_ours(path, earlier)]
        if not record or (record["finished"] and not same_job):
            self._file.unlink(missing_ok=True)
            return start, False

        restarted = same_job and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        if not restarted and (changed := self._changes_since(record)):
            if whole:
                note(f"not continuing from {whole[-1]}, which this command saved with another {changed}")
            _job = uuid.uuid4().hex
            self._file.unlink(missing_ok=True)
            return start, False

        # An earlier attempt may have been cut short in a save, which the script then takes for its newest.
        if (partial := record.pop("writing", None)) and not self._is_ours(partial, earlier):
            shutil.rmtree(partial, ignore_errors=True)
            if partial == self._record["began_from"]:
                start = record["began_from"]
        self._file, self._record = earlier, record | {"finished": False}
        self._by_the_clock = [path for path in whole if kind_of(path) == "clock"]
        self._write()
        if not whole:
            return start, False
        note(f"continuing from {whole[-1]}, which this command saved; to start afresh, delete {self._file}")
        return whole[-1], True

    def _is_ours(self, checkpoint: str, record: Path) -> bool:
        return read_json(Path(checkpoint, _MARK)).get("record") == str(record)

    def _changes_since(self, record: dict[str, Any]) -> str:
        now, before = self._settings, record["settings"]
        changes = [name for name in now if before.get(name) != now[name]]
        own = (None, record["began_from"], record.get("writing"), *record["checkpoints"])
        if self._record["began_from"] not in own:
            changes.append("checkpoint to begin from")
        return ", ".join(name.removeprefix("the ") for name in changes)

    def _write(self) -> None:
        if self._is_kept:
            self._record = {"finished": False} | self._record
            self._record |= {"job": _job, "settings": self._settings}
            write_whole(self._file, json.dumps(self._record, indent=1).encode())

    def take_over(self, engine: Engine) -> None:
        """From now on the library's checkpoints are the job's, and the engine saves none by itself."""
        self._engine = engine
        engine._native.delegate_saves()

    @contextmanager
    def saving(self, checkpoint: str | Path, is_atomic: bool = False) -> Iterator[None]:
        """The library writes the folder inside this block. With `is_atomic`, one that is there stays good."""
        assert self._engine is not None
        step = self._engine._native.steps()
        DelegatedSaves.begin_save(step)
        if self._leads and not (is_atomic and os.path.exists(checkpoint)):
            self._record["writing"] = os.path.realpath(checkpoint)
            self._write()
            Path(checkpoint, _MARK).unlink(missing_ok=True)
        barrier()
        try:
            yield
        finally:
            DelegatedSaves.end_save(step)
        if self._record.pop("writing", None):
            self._write()

    def commit(self, checkpoint: str | Path, kind: Kind) -> None:
        """The last call in the block of `saving`, if training can continue from the checkpoint."""
        assert self._engine is not None
        barrier()
        path = os.path.realpath(checkpoint)
        if self._leads:
            self._record["checkpoints"] = [*(old for old in self._record["checkpoints"] if old != path), path]
            self._write()
            mark = {"kind": kind, "job": _job, "record": str(self._file)}
            write_whole(Path(path, _MARK), json.dumps(mark).encode())
        DelegatedSaves.report(self._engine._native.steps(), Path(path))
        if self._leads:
            for old in self._by_the_clock:
                if old != path and kind_of(old) == "clock":
                    Path(old, _MARK).unlink()
                    shutil.rmtree(old, ignore_errors=True)
            self._by_the_clock = [path] if kind == "clock" else []
        if kind == "request" and DelegatedSaves.is_stopping():
            note(f"saved {path}")

    def finish(self) -> None:
        """Training has ended. Until the script has too, a fault must not cost all of it."""
        if not self._is_kept or not self._file.exists():
            return
        self._record["finished"] = True
        self._write()
        for path in (self._file, *map(Path, self._by_the_clock)):
            DelegatedSaves.remove_after_success(path)
