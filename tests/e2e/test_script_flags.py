"""A line written for one of the Trainer's scripts does what it does there."""

import json
import shutil

import pytest
import torch
import transformers
from support.jobs import ROOT, Job, shardrun, write_config, write_rows
from support.models import load_export, pretrained

TEXTS = (ROOT / "configs/quickstart/text.txt").read_text().split(". ")[:40]


def with_tokenizer(folder):
    for name in ["vocab.json", "merges.txt"]:
        shutil.copy(ROOT / "configs/quickstart" / name, folder)
    return folder


def test_do_eval_alone_evaluates_the_held_out_rows_of_the_model_as_it_is(tmp_path):
    model = pretrained(tmp_path / "model", "gpt2", "causal_lm").eval()
    job = Job(
        tmp_path, model_name_or_path=tmp_path / "model", output_dir=tmp_path / "model", nproc_per_node=1
    )
    before = job.model_bytes()
    job.train("--do_eval", "--token", "made-up-secret")
    assert job.model_bytes() == before

    held_out = job.keys["train_file"].read_text().splitlines()[: round(0.05 * 48)]
    rows = [torch.tensor([json.loads(line)["input_ids"]]) for line in held_out]
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
    assert job.results()["eval_loss"] == pytest.approx(total / sum(ids.numel() - 1 for ids in rows), rel=1e-5)
    written = [path.read_bytes() for path in job.output.rglob("*") if path.is_file()]
    assert not any(b"made-up-secret" in content for content in [*written, job.console.encode()])


def test_run_clm_on_a_labelled_table_with_an_added_token(tmp_path):
    folder = tmp_path / "model"
    pretrained(folder, "gpt2", "causal_lm", vocab_size=512)
    tokenizer = transformers.AutoTokenizer.from_pretrained(with_tokenizer(folder))
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(folder)
    texts = [f"<tool>{text}" for text in TEXTS]
    table = write_rows(tmp_path / "a.jsonl", [{"text": text, "label": i % 2} for i, text in enumerate(texts)])
    keys = {"task": None, "model_name_or_path": folder, "train_file": table, "block_size": 16, "max_steps": 1}
    job = Job(
        tmp_path, **keys, zero_stage=3, global_batch_size=4, train_sampling_strategy="sequential"
    ).train()
    assert "task causal_lm" in job.console and 'the text is in ["text"]' in job.console

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(len(tokenizer))
    ids = torch.tensor([i for row in tokenizer(texts).input_ids for i in row][:64]).view(4, 16)
    assert job.metrics("loss") == pytest.approx([model(ids, labels=ids).loss.item()], rel=1e-5)
    assert load_export(job.output, "causal_lm").config.vocab_size == len(tokenizer) == 513


def test_code_of_the_models_own_is_refused_where_transformers_would_run_it(tmp_path):
    folder = write_config(tmp_path / "model", auto_map={"AutoModelForCausalLM": "own.Model"})
    job = Job(tmp_path, model_name_or_path=folder, nproc_per_node=1, max_steps=1)
    assert "own.Model" in job.train("--trust_remote_code", expect=2).console
    assert "is not run" in job.train().console
    assert "auto_map" not in json.loads((job.output / "config.json").read_text())

    write_config(folder, auto_map={"AutoModel": "own.Body"})
    shardrun("plan", job.file, "--trust_remote_code")
    (folder / "tokenizer_config.json").write_text('{"auto_map": ["own.Tokenizer", null]}')
    assert "own.Tokenizer" in shardrun("plan", job.file, "--trust_remote_code", expect=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pooling", "cls"], "pooling is for"),
        (["--mlm_probability", 0.3], "a gpt2 model cannot do"),
        (["--config_overrides", "foo=1,bar=2"], "'bar', which a gpt2 model does not have"),
    ],
)
def test_a_key_for_another_kind_of_model_is_refused(tmp_path, flags, message):
    assert message in shardrun("plan", Job(tmp_path).update(task=None).file, *flags, expect=2)


def test_a_token_classifiers_rows_train_no_language_model_unless_the_job_says_so(tmp_path):
    folder = write_config(tmp_path / "model", architectures=["GPT2ForTokenClassification"])
    rows = write_rows(tmp_path / "tags.jsonl", [{"input_ids": [5, 6, 7], "labels": [-100, 0, 1]}] * 8)
    job = Job(tmp_path, model_name_or_path=folder, train_file=rows, task=None)
    assert "2 classes, in this order" in shardrun("plan", job.file)
    shardrun("plan", job.file, "--task", "causal_lm")
