"""A job on chats trains as transformers does, packed or not, and its export answers and stops."""

import json
import os
from datetime import UTC, datetime, timedelta

import pytest
import torch
from hub.mock_hub import MockHub
from support import parity, reference
from support.chats import CHATS, labelled, save_tokenizer, template_file
from support.jobs import Job, write_config, write_rows
from transformers import AutoTokenizer, Gemma3ForCausalLM, Gemma3TextConfig, GenerationConfig

ROOMY = {"vocab_size": 420, "n_positions": 256}


def chat_job(folder, model, **keys):
    rows = write_rows(model.parent / "chats.jsonl", [{"messages": messages} for messages in CHATS * 2])
    usual = {
        "train_file": rows,
        "task": None,
        "assistant_only_loss": True,
        "data_cache_dir": model.parent / "cache",
    }
    return Job(folder, model_name_or_path=model, **(usual | keys))


def save_gemma(folder):
    """It is not built in, and its window is shorter than the rows."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "head_dim": 8, "num_attention_heads": 2}
    config = Gemma3TextConfig(
        vocab_size=420, num_hidden_layers=2, num_key_value_heads=1, sliding_window=9, **sizes
    )
    torch.manual_seed(0)
    Gemma3ForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("family", "packing"), [("smollm2", False), ("smollm2", True), ("gemma3", True)])
def test_updates_are_those_of_transformers_on_separate_rows(tmp_path, family, packing):
    if family == "gemma3":
        model = save_gemma(tmp_path / "model")
    else:
        model = reference.save_random_model(tmp_path / "model", "gpt2", "causal_lm", **ROOMY)
    tokenizer = save_tokenizer(model, template_file(family).read_text())
    marked = template_file(family + "_training").read_text()
    made = [labelled(tokenizer, messages, chat_template=marked) for messages in CHATS * 2]
    rows = [{"input_ids": ids, "labels": labels} for ids, labels in made]
    keys = {
        "global_batch_size": 8,
        "max_steps": 3,
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
    }
    job = chat_job(tmp_path, model, packing=packing, max_length=256, zero_stage=3, **keys).train()
    assert ("8 rows are packed into" in job.console) == packing
    assert "\\n⟦The keeper.<" in job.console

    run = reference.train(
        model, "causal_lm", rows, 8, 3, lambda trained: torch.optim.SGD(trained.parameters(), lr=0.1)
    )
    parity.assert_follows(job, run, 1e-4)


def test_packed_texts_have_the_loss_of_unpacked_ones(tmp_path):
    model = reference.save_random_model(tmp_path / "model", "gpt2", "causal_lm", **ROOMY)
    save_tokenizer(model, None)
    texts = write_rows(tmp_path / "texts.jsonl", [{"text": "the sea " * count} for count in range(1, 9)])
    keys = {
        "train_file": texts,
        "assistant_only_loss": None,
        "max_length": 32,
        "global_batch_size": 8,
        "max_steps": 2,
    }
    plain, packed = (
        chat_job(tmp_path / str(packing), model, packing=packing, nproc_per_node=1, **keys).train()
        for packing in (None, True)
    )
    assert packed.results()["train_samples"] < plain.results()["train_samples"] == 8
    assert packed.metrics("loss") == pytest.approx(plain.metrics("loss"), rel=1e-5)


def test_the_export_has_the_template_of_training_and_stops_at_the_end_of_a_turn(tmp_path):
    model = write_config(tmp_path / "model", **ROOMY)
    template = template_file("gemma3")
    save_tokenizer(model, None, more_special=["<start_of_turn>", "<end_of_turn>", "<|done|>"])
    settings = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": "old"}))
    job = chat_job(tmp_path, model, chat_template_path=template, eos_token="<|done|>", max_steps=1).train()
    tokenizer = AutoTokenizer.from_pretrained(job.output)
    assert (tokenizer.chat_template, tokenizer.eos_token) == (template.read_text(), "<|done|>")
    stops = GenerationConfig.from_pretrained(job.output).eos_token_id
    assert {"<|done|>", "<end_of_turn>"} <= set(tokenizer.convert_ids_to_tokens(stops))


def test_a_template_from_the_hub_brings_its_end_token_and_keeps_its_commit(tmp_path):
    source = template_file("smollm2").read_text()
    lender = save_tokenizer(tmp_path / "lender", source)
    lender.eos_token = "<|im_end|>"
    lender.save_pretrained(tmp_path / "lender")
    hub = MockHub({file.name: file.read_bytes() for file in (tmp_path / "lender").iterdir()})
    env = hub.variables(tmp_path / "hub")
    model = write_config(tmp_path / "model", **ROOMY)
    save_tokenizer(model, None, more_special=["<|im_start|>", "<|im_end|>"])
    try:
        job = chat_job(tmp_path, model, chat_template_path="owner/model", max_steps=2, save_steps=1)
        job.train(env=env)
        hub.commit, hub.files["chat_template.jinja"] = "c1" * 20, b"changed" + source.encode()
        assert "continuing from" in job.update(max_steps=3).train(env=env).console
    finally:
        hub.close()
    tokenizer = AutoTokenizer.from_pretrained(job.output)
    assert (tokenizer.chat_template, tokenizer.eos_token) == (source, "<|im_end|>")


def test_a_run_keeps_its_date_when_it_resumes_on_another_day(tmp_path):
    model = write_config(tmp_path / "model", **ROOMY)
    save_tokenizer(model, "{{ strftime_now('%F') }}" + template_file("smollm2").read_text())
    # These zones are 25 hours apart, so they never have the same date.
    east, west = {"TZ": "EAST-13"}, {"TZ": "WEST+12"}
    whole = chat_job(tmp_path / "whole", model, packing=True, save_steps=3, max_length=256).train(env=east)
    now = datetime.now(UTC) + timedelta(hours=13)
    assert any(f"{day:%F}<|im_start|>" in whole.console for day in (now, now - timedelta(hours=1)))
    rest = chat_job(tmp_path / "rest", model, packing=True, max_length=256, data_cache_dir=tmp_path / "other")
    rest.train("--resume_from_checkpoint", whole.output / "checkpoint-3", env=west)
    assert rest.metrics("loss")[-3:] == whole.metrics("loss")[-3:]
    assert rest.model_bytes() == whole.model_bytes()


def test_rendering_loads_neither_pytorch_nor_transformers(tmp_path):
    model = write_config(tmp_path / "model", **ROOMY)
    save_tokenizer(model, template_file("smollm2").read_text())
    for name in ("torch", "transformers"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(1)")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    job = chat_job(tmp_path, model, max_steps=1, nproc_per_node=1).train(env={"PYTHONPATH": path})
    assert len(job.metrics()) == 1
