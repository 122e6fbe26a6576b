"""metrics.jsonl, TensorBoard and report.html of a program under `shardrun run`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.jobs import DEADLINE, command

PROGRAM = Path(__file__).with_name("reporting_program.py")
RECORDS = {"metrics.jsonl", "runs", "report.html"}


def run(folder, *flags, **arguments):
    """Returns the launcher's standard error."""
    words = command("run", *flags, PROGRAM, json.dumps(arguments))
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == 0, done.stderr
    return done.stderr


def assert_has_steps(folder, steps, *event_folders):
    """Each record has the losses that the program saw, once each."""
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    numbers = list(range(1, steps + 1))
    losses = pytest.approx([float((folder / f"loss-{step}").read_text()) for step in numbers], rel=2**-23)
    lines = [json.loads(line) for line in (folder / "out/metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == numbers
    assert [line["loss"] for line in lines] == losses
    for name in ("out/runs", *event_folders):
        events = reader.EventAccumulator(str(folder / name)).Reload()
        assert [scalar.step for scalar in events.Scalars("train/loss")] == numbers
        assert [scalar.value for scalar in events.Scalars("train/loss")] == losses
        assert "train/tokens_per_second" not in events.Tags()["scalars"]
    report = (folder / "out/report.html").read_text()
    assert f"Training loss {lines[-1]['loss']:.4g}</strong> at step {steps}," in report
    return report


def test_a_restart_and_a_rerun_replace_the_steps_after_their_checkpoint(tmp_path):
    config = {"steps_per_print": 4, "tensorboard": {"enabled": True, "output_path": "board", "job_name": "a"}}
    console = run(tmp_path, "--log_dir=out", "--max_restarts=1", steps=8, crash_after=6, config=config)
    report = assert_has_steps(tmp_path, 8, "board/a")
    assert "with 15 parameters" in report and "Throughput" not in report
    assert re.findall(r'<td class="(\w+)">', report) == ["start", "save", "fault", "restart", "end"]
    printed = re.findall(r"^shardrun: step (\d+)  loss \S+  \S+ s a step$", console, re.MULTILINE)
    assert printed == ["4", "4", "8"]
    assert "ignored" not in console

    run(tmp_path, "--log_dir=out", steps=5, config=config)
    assert_has_steps(tmp_path, 5, "board/a")


def test_a_program_that_makes_no_step_has_no_records(tmp_path):
    console = run(tmp_path, "--log_dir=out", steps=0, config={"tensorboard": {"enabled": True}})
    assert not RECORDS & {path.name for path in [*tmp_path.iterdir(), *(tmp_path / "out").iterdir()]}
    assert "report.html" not in console


def test_without_a_log_dir_the_records_are_kept_and_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    console = run(tmp_path, "--nproc_per_node=2", steps=2)
    [folder] = tmp_path.glob("shardrun-run-*")
    assert f"report.html are in {folder};" in console.splitlines()[-1]
    assert {path.name for path in folder.iterdir()} >= RECORDS
    assert "shardrun: step" not in console


def test_a_programs_own_files_are_left_alone(tmp_path):
    own = {"metrics.jsonl": '{"step": 1, "loss": 7}\n', "report.html": "mine", "all_results.json": "{}"}
    (tmp_path / "out").mkdir()
    for name, text in own.items():
        (tmp_path / "out" / name).write_text(text)
    console = run(tmp_path, "--log_dir=out", steps=2)
    assert {name: (tmp_path / "out" / name).read_text() for name in own} == own
    assert console.count("leaves it alone") == 2


def test_a_program_on_its_own_is_told_what_needs_the_launcher(tmp_path):
    words = [sys.executable, PROGRAM, json.dumps({"steps": 1, "config": {"steps_per_print": 1}})]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=DEADLINE, check=True)
    assert done.stderr.count("it needs `shardrun run`: steps_per_print") == 1
