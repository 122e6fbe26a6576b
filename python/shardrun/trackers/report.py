"""Passes a job's metrics to one tracker's client: report.py wandb|mlflow OUTPUT_DIR.

The launcher runs this file by its path, so that PyTorch is not loaded. Standard input is a socket to
launcher/output/trackers.cpp, which describes the lines in both directions.
"""

import collections
import contextlib
import hashlib
import importlib.util
import json
import math
import os
import queue
import re
import signal
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

# A client that takes longer over one call is named on the console.
SLOW_SECONDS = 30
RETRY_SECONDS = 60
# How long this process outlives a launcher that was killed.
ORPHAN_SECONDS = 30
# While a tracker is away, older entries than these are dropped.
MOST_WAITING = 100_000

SECRET_NAME = re.compile(r"(^|_)(token|api_?key|access_key|secret|password)(_key)?$", re.IGNORECASE)
# These are names of a model's special tokens, and not of credentials.
SPECIAL_TOKEN = re.compile(r"(bos|eos|pad|unk|sep|cls|mask)_token$")

Metrics = dict[str, float]


class Entry(NamedTuple):
    """One call of the Trainer's `log`, under the Trainer's names."""

    kind: str  # "step", "evaluation" or "results"
    step: int
    metrics: Metrics
    seconds: float


def without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: without_secrets(item)
            for key, item in value.items()
            if not SECRET_NAME.search(key) or SPECIAL_TOKEN.search(key)
        }
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if not isinstance(value, str):
        return value
    for name, secret in os.environ.items():
        if SECRET_NAME.search(name) and len(secret) >= 6:
            value = value.replace(secret, "***")
    return re.sub(r"(?<=://)[^/\s]*@", "***@", value)


class Launcher:
    """Reads and watches on threads of its own, so that a client that hangs holds nothing up."""

    def __init__(self) -> None:
        # A client's own child processes must not inherit the socket.
        self.socket = socket.socket(fileno=os.dup(0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self.lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=self.read, daemon=True).start()

    def read(self) -> None:
        with contextlib.suppress(OSError):
            for line in self.socket.makefile(encoding="utf-8"):
                if line.endswith("\n"):
                    self.lines.put(line)
        self.lines.put("failed {}")
        time.sleep(ORPHAN_SECONDS)
        os.killpg(0, signal.SIGKILL)

    def say(self, kind: str, text: str = "") -> None:
        line = " ".join([kind, *without_secrets(text).split()])
        with contextlib.suppress(OSError):
            self.socket.sendall(line[:500].encode(errors="replace") + b"\n")

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        alarm = threading.Timer(
            SLOW_SECONDS, self.say, ["problem", f"it has not answered for {SLOW_SECONDS} s"]
        )
        alarm.daemon = True
        alarm.start()
        try:
            yield
        finally:
            alarm.cancel()


class Wandb:
    IGNORED_VARIABLES = ("WANDB_LOG_MODEL", "WANDB_WATCH")

    def __init__(self, run_id: str | None, name: str | None, settings: dict[str, Any]) -> None:
        import wandb

        self.id = os.environ.get("WANDB_RUN_ID") or run_id or uuid.uuid4().hex[:12]
        self.run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "huggingface"),
            id=self.id,
            name=name,
            resume=None if "WANDB_RESUME" in os.environ else "allow",
            # This process's output and code are not the job's.
            settings=wandb.Settings(console="off", disable_code=True, program="shardrun"),
        )
        self.run.config.update(settings, allow_val_change=True)
        self.run.define_metric("train/global_step")
        self.run.define_metric("*", step_metric="train/global_step", step_sync=True)

    def place(self) -> str:
        if self.run.disabled:
            return "disabled by WANDB_MODE"
        return f"offline, in {Path(self.run.dir).parent}" if self.run.offline else str(self.run.url)

    def log(self, entries: list[Entry]) -> None:
        for entry in entries:
            row: dict[str, float] = {}
            for key, value in entry.metrics.items():
                if entry.kind == "results" and key.startswith("train_"):
                    self.run.summary[key] = value
                elif key.startswith("eval_") or key == "perplexity":
                    row["eval/" + key.removeprefix("eval_")] = value
                elif key.startswith("predict_"):
                    row["test/" + key.removeprefix("predict_")] = value
                else:
                    row["train/" + key] = value
            self.run.log(row | {"train/global_step": entry.step})

    def close(self, outcome: str) -> None:
        if outcome == "stopped":
            self.run.mark_preempting()
        self.run.finish(exit_code=0 if outcome == "succeeded" else 1)


class Mlflow:
    IGNORED_VARIABLES = ("HF_MLFLOW_LOG_ARTIFACTS",)

    def __init__(self, run_id: str | None, name: str | None, settings: dict[str, Any]) -> None:
        import mlflow

        self.mlflow = mlflow
        self.client = mlflow.MlflowClient()
        if experiment := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            mlflow.set_experiment(experiment)
        if os.environ.get("MLFLOW_RUN_ID") or not self.can_continue(run_id):
            run_id = None
        run = mlflow.active_run() or mlflow.start_run(run_id=run_id, run_name=name)
        self.id: str = run.info.run_id
        if tags := os.environ.get("MLFLOW_TAGS"):
            mlflow.set_tags(json.loads(tags))
        limit = os.environ.get("MLFLOW_MAX_LOG_PARAMS", "")
        longest = mlflow.utils.validation.MAX_PARAM_VAL_LENGTH
        fitting = [(self.allowed_name(key), str(value)) for key, value in settings.items()]
        fitting = [(key, text) for key, text in fitting if len(text) <= longest]
        # A run's parameters cannot be changed, so those of its first launch stay.
        new = [
            item
            for item in fitting[: int(limit) if limit.isdigit() else None]
            if item[0] not in run.data.params
        ]
        self.client.log_batch(
            self.id, params=[mlflow.entities.Param(*item) for item in new], synchronous=True
        )

    @staticmethod
    def allowed_name(name: str) -> str:
        """One bad name, as a class such as PRP$ gives its figures, would have a whole request refused."""
        return re.sub(r"[^\w./ -]", "_", name)

    def can_continue(self, run_id: str | None) -> bool:
        try:
            run = self.client.get_run(run_id) if run_id else None
        except self.mlflow.exceptions.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False
        return run is not None and run.info.lifecycle_stage == "active"

    def place(self) -> str:
        return f"run {self.id} at {self.mlflow.get_tracking_uri()}"

    def log(self, entries: list[Entry]) -> None:
        metrics = [
            self.mlflow.entities.Metric(self.allowed_name(key), value, int(entry.seconds * 1000), entry.step)
            for entry in entries
            for key, value in entry.metrics.items()
        ]
        self.client.log_batch(self.id, metrics=metrics, synchronous=True)

    def close(self, outcome: str) -> None:
        self.mlflow.end_run({"succeeded": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[outcome])


def read_object(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_text()), dict):
            return content
    return {}


def lines_up_to(path: Path, last_step: int) -> Iterator[dict[str, Any]]:
    with contextlib.suppress(OSError, ValueError), path.open() as lines:
        for line in map(json.loads, lines):
            if line["step"] > last_step:
                return
            yield line


class Reporter:
    """Turns the job's events into entries, and remembers in the output folder which run has which of them."""

    def __init__(self, tracker: str, output_dir: Path, launcher: Launcher) -> None:
        self.kind: type[Wandb | Mlflow] = Wandb if tracker == "wandb" else Mlflow
        self.output_dir = output_dir
        self.launcher = launcher
        self.job = read_object(output_dir / ".shardrun/tracked.json")
        self.record_file = output_dir / f".shardrun/{tracker}.json"
        # Unset in a job that does not train, which has a run of its own.
        self.record: dict[str, Any] | None = None
        interval = self.job.get("logging_steps", 1)
        self.interval = max(1, math.ceil(interval * self.job["total_steps"] if interval < 1 else interval))
        self.client: Wandb | Mlflow | None = None
        self.waiting: collections.deque[Entry] = collections.deque(maxlen=MOST_WAITING)
        # The last step of each kind of entry. A step that is repeated after a fault is left out.
        self.logged = {"step": 0, "evaluation": -1}
        self.step = 0
        self.epoch: Metrics = {}
        self.losses: list[float] = []
        self.last_evaluation: Metrics = {}
        self.retry_at = 0.0

    def take(self, event: str, content: dict[str, Any]) -> None:
        step = content.pop("step", 0)
        # JSON has null in place of a number that is not finite.
        metrics = {key: math.nan if value is None else float(value) for key, value in content.items()}
        if event == "begin":
            self.begin(step)
        elif event == "step":
            self.take_step(step, metrics)
        elif event == "evaluation":
            self.last_evaluation = metrics | self.epoch
            self.add("evaluation", step, self.last_evaluation)
        elif new := {key: value for key, value in metrics.items() if self.last_evaluation.get(key) != value}:
            self.waiting.append(Entry("results", self.step, new, time.time()))

    def begin(self, finished_steps: int) -> None:
        if self.record is None:
            self.record = self.find_run(finished_steps)
            self.logged |= self.record["logged"]
        # The folder has the steps that the tracker missed, and the losses since its last entry.
        self.losses = []
        self.epoch = {}
        evaluations = {
            line["step"]: line for line in lines_up_to(self.output_dir / "evaluations.jsonl", finished_steps)
        }
        if finished_steps > 0 and 0 in evaluations:
            self.take("evaluation", evaluations[0])
        for line in lines_up_to(self.output_dir / "metrics.jsonl", finished_steps):
            self.take("step", line)
            if self.step in evaluations:
                self.take("evaluation", evaluations[self.step])
        self.step = finished_steps

    def find_run(self, finished_steps: int) -> dict[str, Any]:
        settings = hashlib.sha256(json.dumps(self.job.get("settings"), sort_keys=True).encode()).hexdigest()
        own = {"run": self.job.get("run"), "settings": settings, "finished": False}
        earlier = read_object(self.record_file)
        same_settings = earlier.get("settings") == settings
        starts_again = finished_steps == 0 and (earlier.get("finished") or not same_settings)
        if "id" not in earlier or earlier.get("run") != own["run"] or starts_again:
            return own | {"logged": {}}
        # Under other settings, the steps after the checkpoint come out differently.
        last = math.inf if same_settings else finished_steps
        logged = {kind: min(step, last) for kind, step in earlier["logged"].items()}
        return own | {"id": earlier["id"], "logged": logged}

    def take_step(self, step: int, metrics: Metrics) -> None:
        self.step = step
        self.epoch = {"epoch": metrics["epoch"]}
        if math.isfinite(metrics["loss"]):
            self.losses.append(metrics["loss"])
        if step % self.interval == 0:
            mean = sum(self.losses) / len(self.losses) if self.losses else math.nan
            self.add("step", step, metrics | {"loss": mean})
            self.losses = []

    def add(self, kind: str, step: int, metrics: Metrics) -> None:
        if step > self.logged[kind]:
            self.logged[kind] = step
            self.waiting.append(Entry(kind, step, metrics, time.time()))

    def deliver(self, outcome: str | None) -> None:
        """Sends what is waiting, and with an outcome ends the run. After a failure, all is kept for later."""
        if not outcome and time.monotonic() < self.retry_at:
            return
        try:
            client = self.client = self.client or self.connect()
            while self.waiting:
                entries = [self.waiting[index] for index in range(min(len(self.waiting), 80))]
                with self.launcher.watching():
                    client.log(entries)
                for _ in entries:
                    self.waiting.popleft()
                self.remember(
                    logged={entry.kind: entry.step for entry in entries if entry.kind in self.logged}
                )
            if outcome:
                client.close(outcome)
                self.remember(finished=outcome == "succeeded")
        except Exception as error:
            self.launcher.say("problem", f"{type(error).__name__}: {error}")
            self.retry_at = time.monotonic() + RETRY_SECONDS

    def connect(self) -> Wandb | Mlflow:
        earlier_id = (self.record or {}).get("id")
        with self.launcher.watching():
            client = self.kind(
                earlier_id, self.job.get("run_name") or None, without_secrets(self.job.get("settings", {}))
            )
        self.remember(id=client.id)
        self.launcher.say("note", client.place())
        for name in client.IGNORED_VARIABLES:
            if os.environ.get(name, "").lower() not in ("", "0", "false", "no", "off"):
                self.launcher.say("note", f"{name} is ignored; only metrics and settings are sent")
        return client

    def remember(self, logged: dict[str, int] | None = None, **fields: Any) -> None:
        if self.record is None:
            return
        self.record |= fields
        self.record["logged"] |= logged or {}
        draft = self.record_file.with_suffix(".draft")
        with contextlib.suppress(OSError):
            draft.write_text(json.dumps(self.record))
            draft.replace(self.record_file)


def report(tracker: str, output_dir: Path, launcher: Launcher) -> None:
    if (spec := importlib.util.find_spec(tracker)) is None or spec.origin is None:
        launcher.say("problem", f"it is not installed; run `{sys.executable} -m pip install {tracker}`")
        return
    reporter = Reporter(tracker, output_dir, launcher)
    outcome = None
    while not outcome:
        event, _, content = launcher.lines.get().partition(" ")
        reporter.take(event, json.loads(content))
        outcome = event if event in ("succeeded", "stopped", "failed") else None
        if outcome or launcher.lines.empty():
            reporter.deliver(outcome)
            # Steps that come meanwhile share one request.
            time.sleep(0 if outcome else 0.5)


def main() -> None:
    tracker, output_dir = sys.argv[1:]
    # A client records the program's name and arguments as the run's source.
    sys.argv[:] = ["shardrun"]
    launcher = Launcher()
    try:
        report(tracker, Path(output_dir), launcher)
    except Exception as error:
        launcher.say("problem", f"{type(error).__name__}: {error}")
    launcher.say("done")


if __name__ == "__main__":
    main()
