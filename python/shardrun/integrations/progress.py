"""Remembers which of a training library's checkpoints an unfinished command has saved.

A library's output folder may hold checkpoints of other runs, and one that a fault has cut short. So each call
of train() or fit() keeps a record there, named after the command. A checkpoint enters it once it is whole.
"""

import functools
import glob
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

import torch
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


def _change_kind(checkpoint: str, kind: Kind) -> None:
    mark = Path(checkpoint, _MARK)
    write_whole(mark, json.dumps(read_json(mark) | {"kind": kind}).encode())


def exists_for_leader(path: Path) -> bool:
    """Together. Ranks on other hosts may see the folder later than rank 0 does."""
    answer = [path.exists()]
    dist.broadcast_object_list(answer)
    return answer[0]


def _mark_of(checkpoint: Path) -> dict[str, Any]:
    """Also of one that `Progress.finish` has renamed."""
    places = (checkpoint, *checkpoint.parent.glob(f"_shardrun-*.{glob.escape(checkpoint.name)}"))
    marks = [place / _MARK for place in places if (place / _MARK).exists()]
    return read_json(max(marks, key=os.path.getmtime)) if marks else {}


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
    # As a script's only argument, a JSON file has its settings. Among others, it is data or DeepSpeed's.
    suffixes = (*_SETTINGS_FILES, ".json") if len(_command()) == 2 else _SETTINGS_FILES
    for argument in _command():
        with suppress(OSError, ValueError):
            if (name := argument.rpartition("=")[2]).endswith(suffixes) and not argument.startswith(
                "--deepspeed"
            ):
                files[name] = _digest(Path(name).read_bytes())
    return files


def _describe_frozen(model: nn.Module) -> dict[str, list[float]]:
    """Together. The sum and the norm of each frozen weight."""
    return {
        name: [p.sum(dtype=torch.float32).item(), torch.linalg.vector_norm(p, dtype=torch.float32).item()]
        for name, p in model.named_parameters()
        if not p.requires_grad and p.is_floating_point() and p.itemsize in (2, 4) and not p.is_meta
    }


class Progress:
    """Of one call of train() or fit(). Every rank makes each call, and rank 0 keeps the files.

    `settings` are the values in which another run of the same command would differ. Unless the checkpoints
    have the frozen weights (`saves_frozen`), each attempt must have made the same ones.
    """

    def __init__(
        self, folder: str | Path, model: nn.Module, settings: dict[str, Any], saves_frozen: bool
    ) -> None:
        global _job
        self._leads = init_distributed().rank == 0
        self.name = f"shardrun-{_digest((_command(), next(_calls)))}"
        # The Trainer does not upload a file whose name begins so.
        self._file = Path(folder, f"_{self.name}.json").resolve()
        last = DelegatedSaves.last_checkpoint()
        self._is_kept = self._leads and last is not None
        self._last = _mark_of(Path(last)) if last and self._leads else {}
        _job = _job or self._last.get("job") or uuid.uuid4().hex
        shapes = [(name, tuple(parameter.shape)) for name, parameter in model.named_parameters()]
        self._settings = {name: _digest(value) for name, value in (settings | {"the model": shapes}).items()}
        self._settings |= _source_files()
        self._frozen = {} if saves_frozen or last is None else _describe_frozen(model)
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
        if obstacle := self._obstacle(record, earlier, restarted):
            if whole:
                note(f"not continuing from {whole[-1]}, {obstacle}")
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

    def _obstacle(self, record: dict[str, Any], file: Path, restarted: bool) -> str | None:
        if not restarted and (changed := self._changes_since(record)):
            return f"which this command saved with another {changed}"
        for name, (total, norm) in self._frozen.items():
            # The rows of added tokens are drawn so close to the mean that they count as the same.
            if abs(total - record["frozen"].get(name, [total])[0]) > 1e-4 * norm:
                return (
                    f"which lacks the frozen weights, and {name} now has other values. If they are random, "
                    "set a seed before the model is made"
                )
        if record.get("best") and not self._is_ours(record["best"], file):
            return f"since its best model in {record['best']} has been replaced or deleted"
        return None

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
            self._record |= {"job": _job, "settings": self._settings, "frozen": self._frozen}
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
        path = os.path.realpath(checkpoint)
        # A step may be saved again as its epoch ends, and by then all earlier ones may have been pruned.
        is_repeated = path in self._record["checkpoints"][-1:]
        if self._leads and not ((is_atomic or is_repeated) and os.path.exists(path)):
            self._record["writing"] = path
            self._write()
            Path(checkpoint, _MARK).unlink(missing_ok=True)
        elif self._leads and not is_atomic:
            _change_kind(path, "script")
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

    def spares(self, checkpoint: str) -> bool:
        """Whether this one, which the library is about to delete, stays until the script has succeeded."""
        path = os.path.realpath(checkpoint)
        is_needed = (
            self._is_kept and path in self._record["checkpoints"][-1:] and self._is_ours(path, self._file)
        )
        if is_needed:
            _change_kind(path, "clock")
            self._by_the_clock.append(path)
        return is_needed

    def _set_aside(self, checkpoint: Path) -> Path:
        """A later call may save under the same name, and its checkpoint must not be removed for this one."""
        if self.name in checkpoint.name:
            return checkpoint
        aside = checkpoint.with_name(f"_{self.name}.{checkpoint.name}")
        shutil.rmtree(aside, ignore_errors=True)
        listed = self._record["checkpoints"]
        listed.insert(listed.index(str(checkpoint)), str(aside))
        self._write()
        try:
            return checkpoint.rename(aside)
        except OSError:
            # Some mounts of object stores cannot rename a folder.
            return checkpoint

    def finish(self, best: str | None = None) -> None:
        """Training has ended. Until the script has too, a fault must not cost all of it.

        `best` is a checkpoint that the call has loaded at its end, and would load again after a fault.
        """
        if not self._is_kept or not self._file.exists():
            return
        self._record["finished"] = True
        if best and self._is_ours(best, self._file):
            self._record["best"] = os.path.realpath(best)
        self._write()
        temporary = [Path(path) for path in self._by_the_clock if kind_of(path) == "clock"]
        for path in (self._file, *map(self._set_aside, temporary)):
            DelegatedSaves.remove_after_success(path)
