"""Sequence to sequence, token classification and multi-label jobs, against plain loops over transformers."""

import json
import random
import shutil

import pytest
import torch
import transformers
from data.probe import QUICKSTART, probe
from support import parity
from support.jobs import Job, write_rows
from support.tiny import CLASSES, save_tiny_model
from torchmetrics import functional

LINES = [
    " ".join(line.split()[:7]) for line in (QUICKSTART / "text.txt").read_text().splitlines() if line.strip()
][:17]
TAGS = ["B-A", "I-A", "O"]
STEPS = 3
BATCH = 6


def model_with_tokenizer(folder, model_type, task, **changes):
    model = save_tiny_model(folder / "model", model_type, task, vocab_size=520, **changes)
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(QUICKSTART / name, model)
    # That is id 0, with which the model pads.
    write_rows(model / "tokenizer_config.json", [{"pad_token": "<|endoftext|>"}])
    return model


def run_job(folder, model, rows, **keys):
    """Three ranks at stage 3, the last of which has no rows in some turns. The task is inferred."""
    file = write_rows(folder / "rows.jsonl", [{"id": f"r{i}"} | row for i, row in enumerate(rows)])
    settings = {
        "task": None,
        "model_name_or_path": model,
        "train_file": file,
        "validation_file": file,
        "test_file": file,
        "nproc_per_node": 3,
        "per_device_eval_batch_size": 4,
        "deepspeed": {"zero_optimization": parity.tight_zero(3)},
        "train_sampling_strategy": "sequential",
        "optim": "sgd",
        "learning_rate": parity.RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "max_steps": STEPS,
        "save_strategy": "no",
    }
    job = Job(folder, **settings | keys).train()
    answers = [json.loads(line) for line in (job.output / "predict_results.jsonl").read_text().splitlines()]
    assert [(answer["index"], answer["id"]) for answer in answers] == [(i, f"r{i}") for i in range(len(rows))]
    return job, answers


def assert_trained_alike(job, task, features, collate):
    """Returns the exported model, and its output for all the rows."""
    start = job.keys["model_name_or_path"]
    model = CLASSES[task].from_pretrained(start).train()
    before = {name: value.detach().clone() for name, value in model.named_parameters()}
    optimizer = torch.optim.SGD(model.parameters(), lr=parity.RATE)
    losses = []
    for step in range(STEPS):
        loss = model(**collate(features[step * BATCH : (step + 1) * BATCH])).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert job.metrics("loss") == pytest.approx(losses, rel=parity.FP32_TOLERANCE)
    exported = CLASSES[task].from_pretrained(job.output).requires_grad_(False)
    flat = [torch.cat([one.get_parameter(name).flatten() for name in before]) for one in (exported, model)]
    change = flat[1] - torch.cat([value.flatten() for value in before.values()])
    assert (flat[0] - flat[1]).norm() < parity.FP32_TOLERANCE * change.norm()
    output = exported(**collate(features))
    assert job.results()["eval_loss"] == pytest.approx(output.loss.item(), rel=parity.FP32_TOLERANCE)
    return exported, output


def test_summaries(tmp_path):
    model = model_with_tokenizer(tmp_path, "bart", "seq2seq", tie_word_embeddings=False)
    rows = [{"text": line, "summary": line.split(maxsplit=i % 4)[-1]} for i, line in enumerate(LINES)]
    keys = {
        "source_prefix": "in short: ",
        "max_target_length": 9,
        "num_beams": 2,
        "predict_with_generate": True,
    }
    job, answers = run_job(tmp_path, model, rows, **keys)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.output)
    labels = tokenizer(text_target=[row["summary"] for row in rows], truncation=True, max_length=9)[
        "input_ids"
    ]
    features = [
        dict(tokenizer("in short: " + line), labels=ids) for line, ids in zip(LINES, labels, strict=True)
    ]
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    exported, _ = assert_trained_alike(job, "seq2seq", features, collate)

    batch = collate(features)
    ids = exported.generate(
        batch["input_ids"], attention_mask=batch["attention_mask"], max_length=9, num_beams=2
    )
    texts = [text.strip() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]
    assert any(texts)
    assert [answer["prediction"] for answer in answers] == texts
    assert (job.output / "generated_predictions.txt").read_text().count("\n") == len(rows) - 1
    targets = tokenizer.batch_decode(labels, skip_special_tokens=True)
    scores = probe(score=list(zip(texts, targets, strict=True)))
    scores["gen_len"] = (ids != exported.config.pad_token_id).sum().item() / len(rows)
    for prefix in ("eval_", "predict_"):
        assert {name: job.results()[prefix + name] for name in scores} == pytest.approx(scores)


def entities(rows):
    """Each as its row, start and end. An I-A after an O starts one."""
    found = []
    for row, tags in enumerate(rows):
        for at, tag in enumerate(tags):
            if tag == "I-A" and at > 0 and tags[at - 1] != "O":
                found[-1] = (row, found[-1][1], at)
            elif tag != "O":
                found.append((row, at, at))
    return set(found)


def test_tags(tmp_path):
    model = model_with_tokenizer(tmp_path, "roberta", "token_classification")
    chance = random.Random(0)
    rows = [
        {"tokens": line.split(), "ner_tags": [chance.choice(TAGS) for _ in line.split()]} for line in LINES
    ]
    job, answers = run_job(tmp_path, model, rows, return_entity_level_metrics=True)
    # The export must put a space before each word by itself.
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.output)
    features = []
    for row in rows:
        encoding = tokenizer(row["tokens"], is_split_into_words=True)
        labels = [-100] * len(encoding["input_ids"])
        for word, tag in enumerate(row["ner_tags"]):
            labels[encoding.word_to_tokens(word).start] = TAGS.index(tag)
        features.append(dict(encoding, labels=labels))
    collate = transformers.DataCollatorForTokenClassification(tokenizer)
    exported, output = assert_trained_alike(job, "token_classification", features, collate)
    assert list(exported.config.id2label.values()) == TAGS

    words = collate(features)["labels"] != -100
    best = [logits[mask].softmax(1).max(1) for logits, mask in zip(output.logits, words, strict=True)]
    tags = [[TAGS[index] for index in row.indices] for row in best]
    assert [line.split() for line in (job.output / "predictions.txt").read_text().splitlines()] == tags
    for answer, row in zip(answers, best, strict=True):
        assert answer["probabilities"] == pytest.approx(row.values.tolist(), abs=1e-5)
    wanted, found = entities(row["ner_tags"] for row in rows), entities(tags)
    hits = len(wanted & found)
    assert hits > 0
    scores = {"precision": hits / len(found), "recall": hits / len(wanted), "A_number": len(wanted)}
    scores |= dict.fromkeys(["f1", "A_f1"], 2 * hits / (len(wanted) + len(found)))
    assert {name: job.results()["eval_" + name] for name in scores} == pytest.approx(scores)


def test_several_labels(tmp_path):
    model = model_with_tokenizer(
        tmp_path, "roberta", "multi_label", problem_type="multi_label_classification"
    )
    names = ["calm", "it's odd", "wet"]
    wanted = torch.tensor([[~i >> bit & 1 for bit in range(3)] for i in range(len(LINES))])
    rows = [
        {"text": line, "labels": [name for name, bit in zip(names, bits, strict=True) if bit]}
        for line, bits in zip(LINES, wanted, strict=True)
    ]
    job, answers = run_job(tmp_path, model, rows)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.output)
    features = [
        dict(tokenizer(line), labels=bits.float().tolist()) for line, bits in zip(LINES, wanted, strict=True)
    ]
    exported, output = assert_trained_alike(
        job, "multi_label", features, transformers.DataCollatorWithPadding(tokenizer)
    )
    assert exported.config.problem_type == "multi_label_classification"

    chosen = [[name for name, logit in zip(names, row, strict=True) if logit > 0] for row in output.logits]
    table = (job.output / "predict_results.txt").read_text().splitlines()
    assert table == ["index\tprediction", *(f"{i}\t{row}" for i, row in enumerate(chosen))]
    for answer, row, logits in zip(answers, chosen, output.logits, strict=True):
        assert answer["prediction"] == row
        assert answer["probabilities"] == pytest.approx(
            dict(zip(names, logits.sigmoid().tolist(), strict=True)), abs=1e-5
        )
    f1 = functional.f1_score(
        (output.logits > 0).long(), wanted, task="multilabel", num_labels=3, average="micro"
    )
    assert 0 < f1 < 1
    assert job.results()["eval_f1"] == pytest.approx(f1.item())
