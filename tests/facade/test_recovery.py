"""Unedited Trainer and Lightning scripts save, stop and continue under `shardrun run`."""

import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import shardrun as package
import torch
from support.jobs import shardrun, wait_for

PROGRAMS = Path(__file__).with_name("programs")

pytest.importorskip("lightning")
pytestmark = pytest.mark.xdist_group("recovery")


class Script:
    """One command, in a folder of its own. An epoch of either library's script has five steps."""

    def __init__(self, address, folder, name, **options):
        self.folder, self.options = folder, options
        self.command = [PROGRAMS / "warm.py", address, PROGRAMS / f"{name}.py"]
        folder.mkdir(exist_ok=True)

    def run(self, *flags, ranks=2, plan=None, expect=0):
        (self.folder / "options.json").write_text(json.dumps(self.options))
        (self.folder / "plan.json").write_text(json.dumps(plan or {}))
        line = ("run", "--nproc_per_node", ranks, "--log_dir", "logs", *flags, *self.command)
        self.console = shardrun(*line, cwd=self.folder, expect=expect)
        return self

    def result(self):
        return torch.load(self.folder / "result.pt")

    def status(self):
        return json.loads(shardrun("status", self.folder / "logs", "--json"))

    def names(self, pattern):
        return sorted(path.name for path in self.folder.glob(pattern))

    def assert_ends_as(self, other, atol=0):
        torch.testing.assert_close(self.result()["weights"], other.result()["weights"], rtol=0, atol=atol)


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    startup = Path(package.__file__).with_name("startup")
    environment = {"SHARDRUN_ENGINE": "shardrun", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = f"{startup}:{os.environ.get('PYTHONPATH', '')}"
    # The path of a socket must be short.
    with tempfile.TemporaryDirectory() as folder:
        address = Path(folder, "socket")
        line = [sys.executable, PROGRAMS / "warm.py", "serve", address]
        with subprocess.Popen(line, env=os.environ | environment) as server:
            try:
                wait_for(lambda: address.exists() or server.poll() is not None, "the imports")
                yield lambda name, **options: Script(address, tmp_path_factory.mktemp(name), name, **options)
            finally:
                server.kill()


@pytest.fixture(scope="module")
def trainer(script):
    return script("recovered_trainer").run()


@pytest.fixture(scope="module")
def lightning(script):
    return script("recovered_lightning").run()


def test_status_has_the_step_and_the_loss_that_the_trainer_logs(trainer):
    status, losses = trainer.status(), trainer.result()["losses"]
    assert status["step"] == len(losses) == 15
    assert status["loss"] == pytest.approx(losses[-1], rel=1e-5)


def test_a_trainer_that_is_killed_five_times_ends_as_an_unbroken_one(script, trainer):
    killed = script("recovered_trainer", save_strategy="steps", save_steps=2, save_total_limit=1)
    moments = ("step 4", "save 8", "step 11", "step 14", "the end")
    killed.run("--max_restarts", 5, plan=dict.fromkeys(moments, "SIGKILL")).assert_ends_as(trainer)
    assert killed.status()["restarts"] == killed.console.count("continuing from") == 5
    assert killed.result()["losses"] == trainer.result()["losses"]
    assert killed.names("out/*") == ["checkpoint-15"]


def test_a_trainer_saves_and_stops_on_request_and_keeps_its_own_checkpoints(script, trainer):
    stopped = script("recovered_trainer", save_strategy="epoch", save_total_limit=2)
    stopped.run(plan={"step 6": "save", "step 8": "stop"}, expect=75)
    assert stopped.names("out/checkpoint-*") == ["checkpoint-5", "checkpoint-6", "checkpoint-8"]
    assert not stopped.names("result.pt")

    resume = str(stopped.folder / "out/checkpoint-6")
    resumed = script("recovered_trainer", resume=resume).run(plan={"step 12": "SIGTERM"}, expect=75)
    assert "continuing from" in resumed.run().console and "checkpoint-12," in resumed.console
    resumed.assert_ends_as(trainer)

    stopped.options["learning_rate"] = 0.5
    assert "with another learning_rate" in stopped.run(plan={"step 2": "stop"}, expect=75).console
    assert stopped.status()["step"] == 2


def test_the_clock_saves_a_trainer_until_it_has_finished(script, trainer):
    timed = script("recovered_trainer")
    timed.run("--save_seconds", 0.001, "--max_restarts", 1, plan={"step 6": "SIGKILL"}).assert_ends_as(
        trainer
    )
    assert "checkpoint-5," in timed.console and not timed.names("out/*")
    assert "continuing" not in timed.run(plan={"step 2": "stop"}, expect=75).console


@pytest.mark.parametrize("name", ["recovered_trainer", "recovered_lightning"])
def test_other_numbers_of_ranks_keep_the_global_batch_or_say_what_changes(script, name):
    moved = script(name, noise=0).run(plan={"step 7": "stop"}, expect=75)
    assert "a step now has 4 batches" in moved.run(ranks=1).console
    moved.assert_ends_as(script(name, noise=0).run(), atol=1e-5)

    assert "continuing" not in moved.run(plan={"step 2": "stop"}, expect=75).console
    console = moved.run(ranks=3).console
    assert "the global batch changes from 8 to 6" in console and "the last 4 samples" in console
    # An epoch now has seven steps, of which the first has two behind it.
    assert moved.status()["step"] == 21


def test_status_has_the_step_that_lightning_logs(lightning):
    with (lightning.folder / "out/lightning_logs/version_0/metrics.csv").open() as file:
        steps = {int(row["step"]) + 1 for row in csv.DictReader(file) if row["loss"]}
    assert lightning.status()["step"] == max(steps) == 15


def test_lightning_continues_after_faults_and_stops_and_keeps_its_best_model(script, lightning):
    broken = script("recovered_lightning")
    plan = {"step 2": "save", "step 4": "SIGKILL", "step 7": "SIGKILL", "step 8": "SIGTERM"}
    broken.run("--max_restarts", 2, plan=plan, expect=75)
    assert not broken.names("result.pt") and broken.status()["checkpoint_step"] == 8
    checkpoint = broken.status()["checkpoint_path"]
    broken.run("--max_restarts", 2, plan={"step 11": "SIGKILL", "the end": "SIGKILL"}).assert_ends_as(
        lightning
    )
    assert broken.result()["best"].endswith("version_0/checkpoints/epoch=0-step=5.ckpt")
    assert (broken.folder / broken.result()["best"]).is_dir()
    script("recovered_lightning", resume=checkpoint).run().assert_ends_as(lightning)


def test_deepspeeds_strategies_train_a_gru_with_its_adam_as_plain_pytorch_does(script):
    assert script("lightning_gru").run().names("whole.ckpt")


def test_a_loop_on_accelerate_is_told_that_it_cannot_continue_from_a_stop(script):
    stopped = script("accelerate_counter").run(plan={"step 2": "stop"}, expect=75)
    assert "the program has state of its own" in stopped.console
    assert stopped.names("logs/without-client-state/*") == ["checkpoint-2"]
