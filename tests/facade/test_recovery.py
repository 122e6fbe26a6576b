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


def test_a_trainer_with_a_best_model_loses_no_step_to_a_fault_at_its_end(script):
    options = {"save_strategy": "steps", "save_steps": 5, "saves_epochs": True, "save_total_limit": 1}
    options |= {"eval_strategy": "steps", "eval_steps": 5, "eval_on_start": True, "logging_steps": 4}
    # The worst model counts as the best, so that the Trainer deletes the last checkpoint at its end.
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    unbroken, broken = script("recovered_trainer", **options).run(), script("recovered_trainer", **options)
    plan = {"step 7": "save", "save 15 after its epoch": "SIGKILL", "the end": "SIGKILL"}
    broken.run("--max_restarts", 2, plan=plan).assert_ends_as(unbroken)
    assert broken.console.count("checkpoint-15, which this command saved") == 2
    assert broken.names("out/*") == sorted([*unbroken.names("out/*"), "checkpoint-7"])
    for key in ("losses", "mean_loss", "evaluations"):
        assert broken.result()[key] == pytest.approx(unbroken.result()[key], rel=1e-6)


def test_a_call_is_made_again_if_a_later_one_has_replaced_its_best_model(script):
    options = {"save_strategy": "epoch", "num_train_epochs": 2, "trains_again": True}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    broken = script("recovered_trainer", **options)
    broken.run("--max_restarts", 1, plan={"the second end": "SIGKILL"})
    assert "checkpoint-5 has been replaced" in broken.console
    broken.assert_ends_as(script("recovered_trainer", **options).run())


def test_an_adapter_continues_only_over_the_same_frozen_weights(script):
    pytest.importorskip("peft")
    options = {
        "adapter": True,
        "max_steps": 4,
        "save_strategy": "steps",
        "save_steps": 2,
        "eval_strategy": "no",
    }
    plan = {"step 3": "SIGKILL", "step 4": "SIGKILL"}
    broken = script("recovered_trainer", remove_unused_columns=False, **options)
    console = broken.run("--max_restarts", 2, ranks=1, plan=plan).console
    assert console.count("now has other values") == console.count("shardrun: continuing from") == 1


def test_the_clock_leaves_the_checkpoints_of_other_runs_alone(script):
    timed = script("recovered_trainer", max_steps=4)
    (timed.folder / "out/checkpoint-2").mkdir(parents=True)
    (timed.folder / "out/checkpoint-2/kept").touch()
    assert timed.run("--save_seconds", 0.001).names("out/*/*") == ["kept"]


def test_another_optimizer_block_starts_afresh(script):
    block = {"type": "SGD", "params": {"lr": "auto", "momentum": 0.9}}
    stopped = script("recovered_trainer", blocks={"optimizer": block}).run(plan={"step 2": "stop"}, expect=75)
    block["params"]["momentum"] = 0.5
    assert "with another optimizer block" in stopped.run(plan={"step 1": "stop"}, expect=75).console


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("recovered_trainer", {"stream": True, "max_steps": 9}),
        ("recovered_trainer", {"dataloader_num_workers": 1, "max_steps": 9}),
        ("recovered_lightning", {"loader": "stream", "workers": 1, "max_epochs": 2}),
        ("recovered_lightning", {"loader": "stateful", "limit_train_batches": 10, "max_epochs": 2}),
        ("recovered_lightning", {"loader": "sampler", "max_epochs": 2}),
    ],
    ids=["trainer-stream", "trainer-workers", "lightning-stream", "lightning-stateful", "lightning-sampler"],
)
def test_any_loader_continues_in_an_epoch_and_after_one(script, name, options):
    plan = {"step 5": "save", "step 6": "SIGKILL", "step 8": "save", "step 9": "SIGKILL"}
    broken = script(name, **options).run("--max_restarts", 2, plan=plan)
    assert broken.console.count("continuing from") == 2
    broken.assert_ends_as(script(name, **options).run())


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


def test_lightning_scripts_get_the_types_and_files_that_they_expect_of_deepspeed(script):
    assert script("lightning_graph").run().names("whole.ckpt")
