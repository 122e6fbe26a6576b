"""A classifier's scores and the predictions for a test file, against PyTorch and torchmetrics."""

import csv
import json

import pytest
import torch
from support import reference
from support.jobs import Job, random_rows, write_rows
from torchmetrics import functional

NAMES = ["-1", 'a "tab"\there', "=SUM(A1)"]


def trained(folder, task, rows, **keys):
    """Returns the job, and its model's outputs for the rows."""
    model = reference.save_random_model(folder / "model", "bert", task)
    file = write_rows(folder / "rows.jsonl", rows)
    tests = [{"idx": 100 + i, "input_ids": row["input_ids"]} for i, row in enumerate(rows)]
    unlabelled = write_rows(folder / "test.jsonl", tests)
    files = {"train_file": file, "validation_file": file, "test_file": unlabelled}
    sizes = {"nproc_per_node": 3, "per_device_eval_batch_size": 4, "max_steps": 30, "zero_stage": 3}
    job = Job(folder, task=task, model_name_or_path=model, **files, **sizes, **keys).train()
    with torch.no_grad():
        dummies = [row | {"label": 0} for row in rows]
        logits, _ = reference.predictions_and_labels(reference.load(job.output, task), task, dummies)
    return job, logits


def predictions(job):
    with (job.output / "predict_results.txt").open(newline="") as file:
        table = list(csv.DictReader(file, delimiter="\t"))
    assert [int(row["index"]) for row in table] == list(range(int(job.results()["predict_samples"])))
    return [row["prediction"] for row in table]


@pytest.mark.parametrize("classes", [2, 3])
def test_a_classifier(tmp_path, classes):
    names = sorted(NAMES[:classes])
    labels = torch.arange(61) % 5 % classes
    rows = [row | {"label": names[label]} for row, label in zip(random_rows(61), labels, strict=True)]
    job, logits = trained(tmp_path, "classification", rows, ignore_mismatched_sizes=True)
    answers = logits.argmax(1)
    assert len(set(predictions(job))) == classes
    assert predictions(job) == [names[answer].replace("=", "'=") for answer in answers]
    lines = (job.output / "predict_results.jsonl").read_text().splitlines()
    for i, (line, row) in enumerate(zip(lines, logits.softmax(1).tolist(), strict=True)):
        probabilities = pytest.approx(dict(zip(names, row, strict=True)), abs=1e-5)
        expected = {
            "index": i,
            "idx": 100 + i,
            "prediction": names[answers[i]],
            "probabilities": probabilities,
        }
        assert json.loads(line) == expected

    kind = {"task": "binary"} if classes == 2 else {"task": "multiclass", "num_classes": classes}
    f1 = functional.f1_score(answers, labels, average="macro", **kind).item()
    correlation = functional.matthews_corrcoef(answers, labels, **kind).item()
    assert 0 < correlation < 1
    assert job.results()["eval_f1"] == pytest.approx(f1)
    assert job.results()["eval_matthews_correlation"] == pytest.approx(correlation)


def test_a_regressor_predicts_after_training_or_alone(tmp_path):
    job, logits = trained(tmp_path, "regression", random_rows(29, "regression"))
    assert list(map(float, predictions(job))) == pytest.approx(logits[:, 0].tolist(), abs=1e-5)
    files = {"train_file": None, "test_file": job.keys["test_file"]}
    alone = Job(tmp_path / "alone", task="regression", model_name_or_path=job.output, **files).train()
    assert list(map(float, predictions(alone))) == pytest.approx(logits[:, 0].tolist(), abs=1e-5)
