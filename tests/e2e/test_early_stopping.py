"""early_stopping_patience, against the Trainer's callback and over faults and reruns."""

import json
from pathlib import Path
from typing import Any

import pytest
import transformers
from support import reference
from support.jobs import Job, random_rows, write_rows

pytestmark = pytest.mark.xdist_group("early_stopping")

TASK = "regression"
# The model learns to say 3. On its way there it passes the validation rows' 1.
TRAINING = [row | {"label": 3.0} for row in random_rows(48)]
VALIDATION = [row | {"label": 1.0} for row in random_rows(12, seed=1)]
SHARED = {
    "max_steps": 40,
    "learning_rate": 2e-3,
    "lr_scheduler_type": "constant",
    "train_sampling_strategy": "sequential",
    "eval_strategy": "steps",
    "eval_steps": 2,
    "metric_for_best_model": "loss",
}


@pytest.fixture(scope="module")
def keys(tmp_path_factory: pytest.TempPathFactory) -> dict[str, Any]:
    folder = tmp_path_factory.mktemp("inputs")
    return SHARED | {
        "task": TASK,
        "model_name_or_path": reference.save_random_model(folder / "model", "bert", TASK),
        "train_file": write_rows(folder / "train.jsonl", TRAINING),
        "validation_file": write_rows(folder / "validation.jsonl", VALIDATION),
        "early_stopping_patience": 3,
        "save_steps": 2,
    }


@pytest.fixture(scope="module")
def unbroken(keys: dict[str, Any], tmp_path_factory: pytest.TempPathFactory) -> Job:
    return Job(tmp_path_factory.mktemp("unbroken"), **keys, load_best_model_at_end=True).train()


def evaluations(job: Job) -> dict[int, float]:
    lines = map(json.loads, (job.output / "evaluations.jsonl").read_text().splitlines())
    return {line["step"]: line["eval_loss"] for line in lines}


def collate(rows: list[dict[str, Any]]) -> dict[str, Any]:
    ids = reference.padded(rows, "input_ids", 0)
    labels = ids.new_tensor([row["label"] for row in rows]).float()
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


@pytest.mark.parametrize(
    ("patience", "threshold", "more"),
    [(3, 0.0, {}), (2, 0.5, {"eval_on_start": True}), (2, 0.0, {"greater_is_better": True, "eval_delay": 3})],
)
def test_it_stops_where_the_trainer_does(
    patience: int, threshold: float, more: dict[str, Any], keys: dict[str, Any], tmp_path: Path
) -> None:
    settings = SHARED | more | {"save_strategy": "no", "per_device_train_batch_size": 4}
    trainer = transformers.Trainer(
        reference.load(keys["model_name_or_path"], TASK),
        transformers.TrainingArguments(tmp_path / "trainer", use_cpu=True, disable_tqdm=True, **settings),
        data_collator=collate,
        train_dataset=TRAINING,
        eval_dataset=VALIDATION,
        callbacks=[transformers.EarlyStoppingCallback(patience, threshold)],
    )
    trainer.train()
    expected = {line["step"]: line["eval_loss"] for line in trainer.state.log_history if "eval_loss" in line}
    assert trainer.state.global_step < SHARED["max_steps"]

    job = Job(tmp_path, **keys | settings, nproc_per_node=1, early_stopping_threshold=threshold)
    job.update(early_stopping_patience=patience).train()
    assert evaluations(job) == pytest.approx(expected, abs=1e-4)
    assert job.metrics("step")[-1] == trainer.state.global_step
    assert f"stopped early, after step {trainer.state.global_step} of 40" in job.console


@pytest.mark.parametrize("phase", ["backward", "evaluating"])
def test_a_fault_does_not_restore_the_patience(phase: str, unbroken: Job, tmp_path: Path) -> None:
    last = unbroken.metrics("step")[-1]
    assert unbroken.results()["best_global_step"] == last - 6
    job = Job(tmp_path, **unbroken.keys | {"output_dir": tmp_path / "out"})
    job.train(env={"SHARDRUN_INJECT": f"kill:rank=1,step={last},phase={phase},generation=0"})
    assert "continuing from" in job.console
    assert evaluations(job) == evaluations(unbroken)
    assert job.model_bytes() == unbroken.model_bytes()


def test_a_stopped_run_goes_on_only_with_more_patience(keys: dict[str, Any], tmp_path: Path) -> None:
    job = Job(tmp_path, **keys | {"save_steps": 500, "nproc_per_node": 1}).train()
    metrics, model = job.metrics(), job.model_bytes()
    assert "To go on, raise early_stopping_patience" in job.train().console
    assert (job.metrics(), job.model_bytes()) == (metrics, model)
    assert "no step is left to train with these" in job.train("--learning_rate=1e-4", expect=2).console
    assert len(job.train("--early_stopping_patience=4").metrics()) == len(metrics) + 2


def test_it_needs_evaluations_and_their_metric(keys: dict[str, Any], tmp_path: Path) -> None:
    job = Job(tmp_path, **keys, nproc_per_node=1)
    assert "which counts evaluations" in job.train("--eval_strategy=no", expect=2).console
    assert "cannot watch eval_f1" in job.train("--metric_for_best_model=f1", expect=2).console
