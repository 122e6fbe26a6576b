"""Jobs whose data is on a hub on loopback, GLUE's tasks among them."""

import io
import json
import random
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
import pytest
import torch
from data.probe import QUICKSTART
from hub.mock_hub import MockDataset
from support.jobs import Job, random_rows, shardrun
from torchmetrics import functional

Rows = list[dict[str, Any]]
WORDS = (QUICKSTART / "text.txt").read_text().split()[:40]
CLASS_CARD = b"""---
dataset_info:
  features:
  - {name: text, dtype: string}
  - name: label
    dtype: {class_label: {names: {'0': sad, '1': glad, '2': mad}}}
---
"""


def lines(rows: Rows) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def parquet(rows: Rows) -> bytes:
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content)
    return content.getvalue()


def texts(count: int, columns: str, label: Callable[[int], Any], seed: int = 0) -> Rows:
    rng = random.Random(seed)
    return [
        {name: " ".join(rng.sample(WORDS, 3)) for name in columns.split()}
        | {"label": label(index), "idx": index}
        for index in range(count)
    ]


def published(seed: int) -> dict[str, bytes]:
    rows = random_rows(40, seed=seed)
    return {
        "data/train-00000-of-00002.jsonl": lines(rows[:20]),
        "data/train-00001-of-00002.jsonl": lines(rows[20:32]),
        "data/test-00000-of-00001.jsonl": lines(rows[32:]),
        "data/unused-00000-of-00001.jsonl": b"not rows",
        ".gitattributes": b"",
    }


@pytest.fixture
def hub() -> Iterator[MockDataset]:
    hub = MockDataset(published(0))
    yield hub
    hub.close()


@pytest.fixture
def env(hub: MockDataset, tmp_path: Path) -> dict[str, str]:
    return hub.variables(tmp_path / "cache")


def on_hub(folder: Path, **keys: Any) -> Job:
    return Job(folder, **{"train_file": None, "dataset_name": "owner/rows", "nproc_per_node": 1} | keys)


def of_texts(folder: Path, **keys: Any) -> Job:
    return on_hub(folder, **{"model_name_or_path": QUICKSTART, "task": None, "max_steps": 3} | keys)


def classes_of(job: Job) -> list[str]:
    return list(json.loads((job.output / "config.json").read_text())["id2label"].values())


def predictions(job: Job, task: str) -> list[str]:
    return [
        line.split("\t")[1]
        for line in (job.output / f"predict_results_{task}.txt").read_text().splitlines()[1:]
    ]


def test_a_node_downloads_once_and_trains_as_from_files(
    hub: MockDataset, env: dict[str, str], tmp_path: Path
) -> None:
    job = on_hub(tmp_path / "hub", nproc_per_node=2, do_train=True, do_eval=True).train(env=env)
    assert "at commit c0c0c0c: train for training, test for evaluation" in job.console
    assert hub.downloads() == sorted(name for name in hub.files if "-0" in name and "unused" not in name)
    assert not hub.store.seen

    data = tmp_path / f"cache/datasets--owner--rows/snapshots/{hub.commit}/data"
    plain = Job(tmp_path / "files", train_file=data / "train-*", validation_file=data / "test-*").train()
    assert job.model_bytes() == plain.model_bytes()
    assert job.results()["eval_loss"] == plain.results()["eval_loss"]


def test_the_cache_serves_without_the_hub(hub: MockDataset, env: dict[str, str], tmp_path: Path) -> None:
    offline = env | {"HF_DATASETS_OFFLINE": "1"}
    assert "unset HF_DATASETS_OFFLINE" in on_hub(tmp_path / "empty").train(env=offline, expect=2).console
    model = on_hub(tmp_path / "online").train(env=env).model_bytes()
    hub.failures = [400] * 99
    down = on_hub(tmp_path / "down").train(env=env)
    assert down.model_bytes() == model and "using commit c0c0c0c of owner/rows from the cache" in down.console

    # This leaves the cache as the library would, without a list of the repository's files.
    repository = tmp_path / "cache/datasets--owner--rows"
    shutil.rmtree(repository / ".shardrun")
    hub.hub.seen.clear()
    assert on_hub(tmp_path / "offline").train(env=offline).model_bytes() == model
    (repository / f"snapshots/{hub.commit}/data/train-00001-of-00002.jsonl").unlink()
    assert "only 1 of the 2 files" in on_hub(tmp_path / "partial").train(env=offline, expect=2).console
    assert not hub.hub.seen


def test_a_run_keeps_its_commit(hub: MockDataset, env: dict[str, str], tmp_path: Path) -> None:
    unbroken = on_hub(tmp_path / "unbroken").train(env=env)
    job = on_hub(tmp_path / "job", save_steps=1, max_restarts=0)
    job.train(env=env | {"SHARDRUN_INJECT": "kill:step=4"}, expect=1)
    hub.publish(published(1), "d1" * 20)
    shutil.rmtree(tmp_path / "cache")
    assert on_hub(tmp_path / "new").train(env=env).model_bytes() != unbroken.model_bytes()
    assert "continuing from" in job.train(env=env).console
    assert job.model_bytes() == unbroken.model_bytes()
    assert (tmp_path / "cache/datasets--owner--rows/refs/main").read_text() == hub.commit


@pytest.mark.parametrize("tree", ["flat", "none"])
def test_a_mirror_that_answers_less_will_do(
    tree: str, hub: MockDataset, env: dict[str, str], tmp_path: Path
) -> None:
    hub.tree, hub.bare_404 = tree, True
    job = on_hub(tmp_path / "job", validation_split_percentage=25)
    assert "24 training samples" in shardrun("plan", job.file, env=env)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"dataset_name": "owner/other"}, '"owner/other" is neither a folder nor a data set'),
        ({"dataset_revision": "v2"}, 'no branch, tag or commit "v2"; check dataset_revision'),
        ({"dataset_test_split": "dev"}, "set validation_split_name to one of test, train, unused"),
        ({"train_file": QUICKSTART / "text.txt"}, "both name the training data"),
        ({"task_name": "squad"}, "not one of GLUE's tasks: cola, mnli"),
    ],
)
def test_a_mistake_is_named(keys: dict[str, Any], cause: str, env: dict[str, str], tmp_path: Path) -> None:
    assert cause in shardrun("plan", on_hub(tmp_path, **keys).file, env=env, expect=2)


def test_a_folders_card_names_the_classes(tmp_path: Path) -> None:
    names = ["sad", "glad", "mad"]
    models = []
    for kind, label in {"ids": lambda index: index % 3, "names": lambda index: names[index % 3]}.items():
        folder = tmp_path / kind / "rows"
        folder.mkdir(parents=True)
        (folder / "README.md").write_bytes(CLASS_CARD)
        (folder / "all.jsonl").write_bytes(lines(texts(12, "text", label)))
        job = of_texts(tmp_path / kind, dataset_name=folder, output_dir=folder / "out").train()
        assert classes_of(job) == names
        models.append(job.model_bytes())
    assert models[0] == models[1]
    # The first run's metrics.jsonl is in the data set's folder now.
    assert "continuing from" in job.update(max_steps=4).train().console


def glue(hub: MockDataset, folder: Path, task: str, splits: dict[str, Rows], **keys: Any) -> Job:
    entries = [{"split": split, "path": f"{task}/{split}-*"} for split in splits]
    configs = [{"config_name": "ax", "data_files": "ax/*"}, {"config_name": task, "data_files": entries}]
    hub.name = "nyu-mll/glue"
    hub.files = {f"{task}/{split}-00000-of-00001.parquet": parquet(rows) for split, rows in splits.items()}
    hub.files["README.md"] = f"---\n{json.dumps({'configs': configs})}\n---\n".encode()
    stages = dict.fromkeys(["do_train", "do_eval", "do_predict"], True)
    job = of_texts(
        folder, dataset_name=None, task_name=task.upper(), per_device_eval_batch_size=3, **stages | keys
    )
    return job.train(env=hub.variables(folder / "cache"))


def unlabelled(rows: Rows) -> Rows:
    return [row | {"label": -1} for row in rows]


def test_stsb_has_correlations(hub: MockDataset, tmp_path: Path) -> None:
    rows = texts(14, "sentence1 sentence2", lambda index: index * 7 % 5 * 1.25)
    splits = {"train": rows, "validation": rows, "test": unlabelled(rows)}
    best = {"eval_strategy": "steps", "eval_steps": 3, "metric_for_best_model": "spearmanr"}
    job = glue(hub, tmp_path, "stsb", splits, nproc_per_node=2, **best)
    pair = (
        torch.tensor(list(map(float, predictions(job, "stsb")))),
        torch.tensor([row["label"] for row in rows]),
    )
    pearson, spearman = (
        measure(*(side.double() for side in pair)).item()
        for measure in [functional.pearson_corrcoef, functional.spearman_corrcoef]
    )
    results = job.results()
    assert results["eval_pearson"] == pytest.approx(pearson, abs=1e-4)
    assert results["best_metric"] == results["eval_spearmanr"] == pytest.approx(spearman, abs=1e-4)
    assert results["eval_combined_score"] == pytest.approx((pearson + spearman) / 2, abs=1e-4)


def test_mnli_has_two_validation_sets(hub: MockDataset, tmp_path: Path) -> None:
    matched = texts(9, "hypothesis genre premise", lambda index: index % 3)
    # It lacks a class, which must not renumber the others.
    mismatched = texts(7, "hypothesis genre premise", lambda index: 1 + index % 2, seed=1)
    splits = {"train": matched, "validation_matched": matched, "validation_mismatched": mismatched}
    splits |= {"test_matched": unlabelled(matched), "test_mismatched": unlabelled(mismatched)}
    job = glue(hub, tmp_path, "mnli", splits)
    names = ["entailment", "neutral", "contradiction"]
    assert classes_of(job) == names and '["premise", "hypothesis"]' in job.console
    for rows, file, suffix in [(matched, "mnli", ""), (mismatched, "mnli-mm", "_mm")]:
        hits = [
            names[row["label"]] == answer for row, answer in zip(rows, predictions(job, file), strict=True)
        ]
        assert job.results()["eval_accuracy" + suffix] == pytest.approx(sum(hits) / len(rows))
        assert job.results()["eval_samples" + suffix] == len(rows)

    keys = {"dataset_name": None, "text_column_names": "premise,hypothesis", "model_name_or_path": job.output}
    alone = of_texts(tmp_path / "alone", validation_file=tmp_path / "named.jsonl", **keys)
    (tmp_path / "named.jsonl").write_bytes(
        lines([row | {"label": names[row["label"]]} for row in mismatched])
    )
    assert job.results()["eval_loss_mm"] == pytest.approx(alone.train().results()["eval_loss"], rel=1e-5)


def test_a_task_takes_files_of_your_own(hub: MockDataset, env: dict[str, str], tmp_path: Path) -> None:
    file = tmp_path / "rows.jsonl"
    file.write_bytes(lines(texts(9, "sentence1 sentence2", lambda index: index % 2)))
    job = of_texts(
        tmp_path, dataset_name=None, task_name="mrpc", train_file=file, validation_file=file
    ).train(env=env)
    results = job.results()
    assert results["eval_combined_score"] == pytest.approx(
        (results["eval_accuracy"] + results["eval_f1"]) / 2
    )
    assert classes_of(job) == ["not_equivalent", "equivalent"] and not hub.hub.seen
