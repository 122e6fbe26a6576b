"""report_to, with W&B's client in its offline mode and MLflow's on a local folder."""

import json
import runpy
import signal
import struct
from pathlib import Path
from typing import Any

import pytest
from hub.mock_hub import Server
from support.jobs import ROOT, Job, random_rows, wait_for, write_rows

SECRET = "0123456789abcdef0123456789abcdef01234567"
PROBLEM = "may lack this job's metrics"


@pytest.fixture
def env(tmp_path: Path) -> dict[str, str]:
    """With these, neither client contacts any host."""
    folders = {f"WANDB_{kind}DIR": str(tmp_path) for kind in ["", "CACHE_", "CONFIG_", "DATA_"]}
    return folders | {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_META": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }


def tracked(folder: Path, **keys: Any) -> Job:
    job = Job(folder / "job", nproc_per_node=1, eval_strategy="steps", eval_steps=4, max_steps=8, **keys)
    return job.update(validation_file=write_rows(folder / "validation.jsonl", random_rows(4)))


def wandb_records(folder: Path) -> list[Any]:
    """Those of every offline launch, in order. A file is a LevelDB log after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    records = []
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        content, at, payload = file.read_bytes(), 7, b""
        while at < len(content):
            if (left := -at % 32768) and left < 7:
                at += left
            _, size, part = struct.unpack_from("<IHB", content, at)
            payload += content[at + 7 : at + 7 + size]
            at += 7 + size
            if part in (1, 4):
                records.append(Record.FromString(payload))
                payload = b""
    return records


def as_dict(items: Any) -> dict[str, Any]:
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def wandb_series(records: list[Any], key: str) -> list[tuple[int, float]]:
    rows = [as_dict(record.history.item) for record in records]
    return [(row["train/global_step"], row[key]) for row in rows if key in row]


def mlflow_runs(folder: Path) -> list[Path]:
    return [path.parent for path in folder.glob("mlruns/*/*/metrics")]


def mlflow_series(run: Path, key: str) -> list[tuple[int, float]]:
    lines = [line.split() for line in (run / "metrics" / key).read_text().splitlines()]
    return [(int(step), float(value)) for _, value, step in lines]


def evaluations(job: Job) -> list[tuple[int, float]]:
    lines = map(json.loads, (job.output / "evaluations.jsonl").read_text().splitlines())
    return [(line["step"], line["eval_loss"]) for line in lines]


def test_one_run_spans_a_fault_and_a_second_launch(env: dict[str, str], tmp_path: Path) -> None:
    job = tracked(
        tmp_path, report_to=["wandb", "mlflow"], run_name="first try", save_steps=3, logging_steps=2
    )
    job.update(max_restarts=1, hub_token=SECRET)
    env |= {"WANDB_PROJECT": "tests", "WANDB_API_KEY": SECRET, "MLFLOW_EXPERIMENT_NAME": "tests"}
    env |= {"MLFLOW_TAGS": '{"team": "a"}'}
    faults = "kill:step=5,generation=0,after=save;kill:step=6,generation=1"
    job.train(env=env | {"SHARDRUN_INJECT": faults}, expect=1)
    assert "continuing from" in job.train(env=env).console and PROBLEM not in job.console
    losses = job.metrics("loss")
    means = [(step, pytest.approx((losses[step - 2] + losses[step - 1]) / 2)) for step in [2, 4, 6, 8]]

    records = wandb_records(tmp_path)
    runs = [record.run for record in records if record.HasField("run")]
    assert len({(run.run_id, run.project, run.display_name) for run in runs}) == 1
    assert (runs[0].project, runs[0].display_name) == ("tests", "first try")
    assert wandb_series(records, "train/loss") == means
    assert wandb_series(records, "eval/loss") == evaluations(job)
    config = as_dict(item for record in records for item in record.config.update)
    assert (config["learning_rate"], config["n_embd"], config["bf16"]) == (1e-2, 22, False)
    summary = as_dict(item for record in records for item in record.summary.update)
    assert summary["train_loss"] == job.results()["train_loss"]
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]

    (run,) = mlflow_runs(tmp_path)
    assert mlflow_series(run, "loss") == means
    assert mlflow_series(run, "eval_loss") == evaluations(job)
    assert mlflow_series(run, "train_loss") == [(8, job.results()["train_loss"])]
    files = ["params/learning_rate", "tags/team", "tags/mlflow.runName"]
    assert [(run / file).read_text() for file in files] == ["0.01", "a", "first try"]
    assert "name: tests" in (run.parent / "meta.yaml").read_text()
    assert f"mlflow: run {run.name} at" in job.console

    written = [
        path for name in ["mlruns", "job/out"] for path in (tmp_path / name).rglob("*") if path.is_file()
    ]
    assert not any(SECRET.encode() in path.read_bytes() for path in written)
    assert SECRET not in str(records) + job.console


def test_a_server_that_fails_is_named_once_and_later_gets_what_it_missed(
    env: dict[str, str], tmp_path: Path
) -> None:
    job = tracked(tmp_path, report_to="mlflow")
    server = Server(lambda request: request.reply(503))
    broken = {
        "MLFLOW_TRACKING_URI": server.url.replace("//", "//me:hunter2@"),
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    }
    try:
        job.train(env=env | broken | {"MLFLOW_EXPERIMENT_NAME": "tests"})
    finally:
        server.close()
    assert server.seen and job.console.count(PROBLEM) == 1 and "hunter2" not in job.console

    job.update(max_steps=9).train(env=env)
    (run,) = mlflow_runs(tmp_path)
    assert mlflow_series(run, "loss") == list(enumerate(job.metrics("loss"), 1))
    assert mlflow_series(run, "eval_loss") == evaluations(job)

    job.update(max_steps=2, overwrite_output_dir=True).train(env=env)
    assert len(mlflow_runs(tmp_path)) == 2


def test_a_stop_reaches_the_trackers(env: dict[str, str], tmp_path: Path) -> None:
    job = tracked(tmp_path, report_to="wandb,mlflow").update(max_steps=10**6, eval_steps=10**6)
    process = job.start(env=env | {"SHARDRUN_INJECT": "slow:phase=backward,seconds=0.3"})
    console = job.folder / "console.txt"
    wait_for(
        lambda: all(line in console.read_text() for line in ["wandb: offline", "mlflow: run"]), "both runs"
    )
    wait_for(job.metrics, "a step")
    process.terminate()
    assert process.wait() == 75 and PROBLEM not in console.read_text()
    losses = list(enumerate(job.metrics("loss"), 1))
    (run,) = mlflow_runs(tmp_path)
    assert mlflow_series(run, "loss") == wandb_series(wandb_records(tmp_path), "train/loss") == losses
    # MLflow numbers its states, and this one is KILLED.
    assert "status: 5" in (run / "meta.yaml").read_text()


def test_mlflow_takes_the_figures_of_a_class_with_any_name(
    env: dict[str, str], tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    report = runpy.run_path(str(ROOT / "python/shardrun/trackers/report.py"))
    client = report["Mlflow"](None, None, {})
    client.log([report["Entry"]("evaluation", 4, {"eval_PRP$_f1": 0.5}, 0)])
    client.close("succeeded")
    assert mlflow_series(mlflow_runs(tmp_path)[0], "eval_PRP__f1") == [(4, 0.5)]


def with_client(source: str, folder: Path) -> dict[str, str]:
    (folder / "wandb.py").write_text(
        f"import os, pathlib, signal\npathlib.Path(__file__ + '.ran').touch()\n{source}\n"
    )
    return {"PYTHONPATH": str(folder)}


@pytest.mark.parametrize(
    ("source", "cause"),
    [("os._exit(1)", "its process has died"), ("raise OSError(os.environ['WANDB_API_KEY'])", "OSError: ***")],
)
def test_a_client_that_breaks_is_named_once(source: str, cause: str, tmp_path: Path) -> None:
    job = tracked(tmp_path, report_to="wandb").train(
        env=with_client(source, tmp_path) | {"WANDB_API_KEY": SECRET}
    )
    assert job.console.count(PROBLEM) == 1 and cause in job.console
    assert len(job.metrics()) == 8


def test_a_client_that_is_missing_is_named(tmp_path: Path) -> None:
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['wandb'] = None\n")
    job = tracked(tmp_path, report_to="wandb").train(env={"PYTHONPATH": str(tmp_path)})
    assert job.console.count(PROBLEM) == 1 and "-m pip install wandb" in job.console


def test_a_client_that_hangs_holds_up_only_the_exit(tmp_path: Path) -> None:
    job = tracked(tmp_path, report_to="wandb").update(max_steps=400, eval_steps=400)
    process = job.start(env=with_client("signal.raise_signal(signal.SIGSTOP)", tmp_path))
    console = job.folder / "console.txt"
    wait_for(
        lambda: "finished 400 steps" in console.read_text() and (tmp_path / "wandb.py.ran").exists(),
        "the end",
    )
    wait_for(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None, "the exit")
    assert process.returncode == 0 and console.read_text().count(PROBLEM) == 1


@pytest.mark.parametrize("names", [None, "all", "none", "tensorboard"])
def test_a_tracker_that_is_not_named_is_not_started(names: str | None, tmp_path: Path) -> None:
    job = tracked(tmp_path, report_to=names).train(env=with_client("", tmp_path))
    assert not (tmp_path / "wandb.py.ran").exists()
    assert ("report_to has all, which sends nothing" in job.console) == (names == "all")
