"""load_best_model_at_end and its kin, over stops, crashes and reruns."""

import json
import shutil
import signal
from pathlib import Path
from typing import Any

import pytest
import torch
from support import reference
from support.jobs import Job, random_rows, shardrun, wait_for, write_rows
from support.running import running

pytestmark = pytest.mark.xdist_group("best_model")

TASK = "regression"
STEPS = 23
# The model learns to say 3. On its way there it passes the validation rows' 1.
VALIDATION = [row | {"label": 1.0} for row in random_rows(12, seed=1)]


def evaluations(job: Job) -> dict[int, float]:
    lines = [json.loads(line) for line in (job.output / "evaluations.jsonl").read_text().splitlines()]
    return {line["step"]: line["eval_loss"] for line in lines}


def saved_steps(job: Job) -> set[int]:
    return {int(path.name.removeprefix("checkpoint-")) for path in job.output.glob("checkpoint-*")}


def like(job: Job, folder: Path, **keys: Any) -> Job:
    return Job(folder, **job.keys | {"output_dir": folder / "out"}).update(**keys)


def copy_of(job: Job, folder: Path, **keys: Any) -> Job:
    shutil.copytree(job.output, folder / "out")
    return like(job, folder, **keys)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory: pytest.TempPathFactory) -> Job:
    folder = tmp_path_factory.mktemp("unbroken")
    validation = write_rows(folder / "validation.jsonl", VALIDATION)
    return Job(
        folder,
        task=TASK,
        model_name_or_path=reference.save_random_model(folder / "model", "bert", TASK),
        train_file=write_rows(folder / "train.jsonl", [row | {"label": 3.0} for row in random_rows(48)]),
        validation_file=validation,
        test_file=validation,
        zero_stage=3,
        max_steps=STEPS,
        learning_rate=2e-3,
        lr_scheduler_type="constant",
        per_device_eval_batch_size=2,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=20,
        save_total_limit=1,
        load_best_model_at_end=True,
    ).train()


@pytest.fixture(scope="module")
def best(unbroken: Job) -> int:
    losses = evaluations(unbroken)
    step = min(losses, key=losses.__getitem__)
    assert 2 < step < 18, losses
    return step


def test_the_model_the_figures_and_the_predictions_are_the_best_steps(
    unbroken: Job, best: int, tmp_path: Path
) -> None:
    losses = evaluations(unbroken)
    assert list(losses) == [*range(2, STEPS, 2), STEPS]
    assert losses[STEPS] > 2 * losses[best]
    assert saved_steps(unbroken) == {best, STEPS}
    results = unbroken.results()
    assert results["best_global_step"] == best
    assert results["best_metric"] == results["eval_loss"] == losses[best]
    assert f"checkpoint-{best}, which has the lowest eval_loss" in unbroken.console

    shorter = like(unbroken, tmp_path, max_steps=best, load_best_model_at_end=False).train()
    assert shorter.model_bytes() == unbroken.model_bytes()
    with torch.no_grad():
        outputs, _ = reference.predictions_and_labels(reference.load(shorter.output, TASK), TASK, VALIDATION)
    assert losses[best] == pytest.approx((outputs - 1).square().mean().item(), abs=1e-5)
    table = (unbroken.output / "predict_results.txt").read_text().splitlines()[1:]
    assert [float(line.split()[1]) for line in table] == pytest.approx(outputs[:, 0].tolist(), abs=1e-5)


def test_crashes_before_and_after_the_best_step_change_nothing(
    unbroken: Job, best: int, tmp_path: Path
) -> None:
    kills = [f"step={best},phase=evaluating", "step=22,phase=backward", "phase=exporting"]
    faults = ";".join(f"kill:rank=1,generation={i},{where}" for i, where in enumerate(kills))
    job = like(unbroken, tmp_path, save_total_limit=None).train(env={"SHARDRUN_INJECT": faults})
    assert job.status()["restarts"] == 3
    assert evaluations(job) == evaluations(unbroken)
    assert job.model_bytes() == unbroken.model_bytes()
    assert saved_steps(job) == {best, 20, STEPS}


def test_a_stop_in_the_best_evaluation_and_another_world_size(
    unbroken: Job, best: int, tmp_path: Path
) -> None:
    job = like(unbroken, tmp_path)
    slow = f"slow:rank=0,step={best},phase=evaluating,seconds=0,after=stop"
    with running(job, env={"SHARDRUN_INJECT": slow}) as run:
        wait_for(lambda: len(job.metrics()) >= best or run.process.poll() is not None, "the evaluation")
        run.process.send_signal(signal.SIGTERM)
        run.ends_with(75)
    assert max(saved_steps(job)) == best and best not in evaluations(job)

    job.update(nproc_per_node=1, zero_stage=1).train()
    assert evaluations(job) == pytest.approx(evaluations(unbroken), rel=1e-3, abs=1e-5)
    assert job.model_bytes() == unbroken.model_bytes()
    assert saved_steps(job) == {best, STEPS}


def test_a_finished_job_runs_again_or_goes_on_from_its_last_step(
    unbroken: Job, best: int, tmp_path: Path
) -> None:
    job = copy_of(unbroken, tmp_path, nproc_per_node=3).train()
    assert evaluations(job) == evaluations(unbroken)
    assert job.model_bytes() == unbroken.model_bytes()
    assert job.results()["eval_loss"] == pytest.approx(evaluations(job)[best], rel=1e-4)

    job.update(nproc_per_node=1, max_steps=STEPS + 2).train()
    assert evaluations(job)[STEPS + 1] > 2 * evaluations(job)[best]
    assert job.model_bytes() == unbroken.model_bytes()
    assert saved_steps(job) == {best, STEPS + 2}


def test_the_best_may_lie_in_the_folder_that_a_job_began_from(unbroken: Job, tmp_path: Path) -> None:
    job = like(unbroken, tmp_path, nproc_per_node=1, resume_from_checkpoint=unbroken.output).train()
    assert job.model_bytes() == unbroken.model_bytes()
    (job.output / "model.safetensors").unlink()
    assert job.update(resume_from_checkpoint=None).train().model_bytes() == unbroken.model_bytes()


@pytest.mark.parametrize("cause", ["was chosen for the lowest eval_loss", "other validation data", "is gone"])
def test_a_best_that_no_longer_counts_is_named(unbroken: Job, best: int, tmp_path: Path, cause: str) -> None:
    job = copy_of(unbroken, tmp_path, nproc_per_node=1)
    if cause == "is gone":
        shutil.rmtree(job.output / f"checkpoint-{best}")
    elif "lowest" in cause:
        job.update(greater_is_better=True, max_steps=STEPS + 1)
    else:
        job.update(max_eval_samples=5)
    assert cause in job.train().console
    assert job.results()["best_global_step"] >= STEPS
    assert job.model_bytes() != unbroken.model_bytes()


def test_a_damaged_best_is_not_exported(unbroken: Job, best: int, tmp_path: Path) -> None:
    job = copy_of(unbroken, tmp_path, nproc_per_node=1)
    (job.output / f"checkpoint-{best}/shard-00001-of-00002.safetensors").write_text("")
    assert "the best checkpoint cannot be loaded" in job.train(expect=1).console
    assert job.model_bytes() == unbroken.model_bytes()


def test_save_strategy_best_saves_each_record_and_exports_the_last_step(
    unbroken: Job, tmp_path: Path
) -> None:
    keys = {"save_strategy": "best", "metric_for_best_model": "mse", "save_total_limit": None}
    job = like(unbroken, tmp_path, nproc_per_node=1, load_best_model_at_end=None, **keys).train()
    losses = evaluations(job)
    records = {
        step for step in losses if all(losses[step] < losses[other] for other in losses if other < step)
    }
    assert saved_steps(job) == records | {STEPS} != set(losses)
    assert job.results()["eval_loss"] == losses[STEPS]


def test_a_record_between_two_saves_is_kept_only_until_it_is_beaten(
    unbroken: Job, best: int, tmp_path: Path
) -> None:
    job = like(unbroken, tmp_path, nproc_per_node=1, save_total_limit=None, max_steps=best + 1).train()
    assert saved_steps(job) <= {best, best + 1}


def test_a_metric_alone_keeps_the_best_of_the_usual_checkpoints(unbroken: Job, tmp_path: Path) -> None:
    keys = {"metric_for_best_model": "loss", "eval_steps": 1, "save_steps": 3, "save_total_limit": 3}
    job = like(unbroken, tmp_path, nproc_per_node=1, load_best_model_at_end=None, **keys).train()
    kept = min(range(3, STEPS, 3), key=evaluations(job).__getitem__)
    assert kept < 18
    assert saved_steps(job) == {kept, 21, STEPS}


def test_a_metric_that_no_evaluation_gives_is_found_before_training(unbroken: Job, tmp_path: Path) -> None:
    job = like(unbroken, tmp_path, nproc_per_node=1, metric_for_best_model="f1")
    cause = "asks for eval_f1, and this job's evaluations give eval_loss, eval_mse"
    assert cause in job.train(expect=2).console
    assert not job.output.exists()
    assert cause in shardrun("plan", job.file, "--no_load_best_model_at_end")
