"""LoRA on the built-in models, against PEFT: training, checkpoints, exports and stored adapters."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import reference
from support.adapters import (
    adapter_of,
    assert_same_logits,
    assert_trains_as_peft,
    load_adapter,
    new_adapter,
    state_of,
)
from support.jobs import Job, random_rows, shardrun, write_rows
from support.parity import TOLERANCE, Case
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LORA = {"use_peft": True, "lora_r": 3, "lora_alpha": 5, "lora_dropout": 0}
TIED = {"tie_word_embeddings": True}
EMBEDDINGS = ["embed_tokens", "lm_head"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return Case(tmp_path_factory.mktemp("llama"), "llama", "causal_lm", **TIED)


def files_in(folder, like):
    return {path.name: (folder / path.name).read_bytes() for path in like.iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("kind", "task", "fields", "settings", "stage", "ranks"),
    [
        ("llama", "causal_lm", {}, {}, 0, 2),
        ("qwen3", "causal_lm", {"head_dim": 10}, {"target_modules": "all-linear", "use_rslora": True}, 3, 3),
        ("llama", "causal_lm", TIED, {"target_modules": [*EMBEDDINGS, "up_proj"]}, 3, 2),
        ("llama", "causal_lm", TIED, {"modules_to_save": [*EMBEDDINGS, "norm"]}, 1, 2),
        (
            "mistral",
            "causal_lm",
            TIED,
            {"target_modules": r".*\.1\..*_proj", "modules_to_save": ["lm_head"]},
            2,
            1,
        ),
        ("gpt2", "causal_lm", {}, {"target_modules": ["c_proj", "wpe"], "modules_to_save": ["wte"]}, 2, 3),
        ("gpt2", "regression", {}, {}, 1, 1),
        ("bert", "classification", {}, {"target_modules": "all-linear"}, 3, 1),
        ("roberta", "masked_lm", {}, {"modules_to_save": ["lm_head"]}, 2, 2),
        ("deberta-v2", "masked_lm", {}, {"target_modules": "all-linear"}, 3, 2),
    ],
    ids=str,
)
def test_a_new_adapter_trains_and_merges_as_in_peft(tmp_path, kind, task, fields, settings, stage, ranks):
    case = Case(tmp_path, kind, task, **fields)
    keys = LORA | {
        name if name.startswith("use_") else f"lora_{name}": value for name, value in settings.items()
    }
    start = case.job(tmp_path / "start", 0, nproc_per_node=1, learning_rate=0, max_steps=1, **keys).train()
    shapes = {name: value.shape for name, value in state_of(new_adapter(case, **settings)).items()}
    assert {name: value.shape for name, value in adapter_of(start.output).items()} == shapes
    labels = {} if task.endswith("_lm") else {"num_labels": 1 if task == "regression" else 3}
    model = load_adapter(start.output, task, is_trainable=True, **labels)
    assert_same_logits(case, model, reference.load(case.model, task))

    keys |= {"nproc_per_node": ranks, "gradient_accumulation_steps": 2, "gradient_checkpointing": ranks == 2}
    job = case.job(tmp_path / "job", stage, save_strategy="steps", **keys).train()
    assert_trains_as_peft(case, job, model)
    (checkpoint,) = job.output.glob("checkpoint-*")
    shardrun("export", checkpoint, tmp_path / "adapter")
    assert files_in(job.output, like=tmp_path / "adapter") == files_in(
        tmp_path / "adapter", tmp_path / "adapter"
    )
    shardrun("export", checkpoint, tmp_path / "merged", "--merge")
    assert_same_logits(case, reference.load(tmp_path / "merged", task), model)
    shutil.rmtree(checkpoint)
    shardrun("export", job.output, tmp_path / "finished", "--merge")
    assert files_in(tmp_path / "finished", tmp_path / "merged") == files_in(*[tmp_path / "merged"] * 2)


def test_new_factors_have_pefts_distributions(tmp_path):
    case = Case(tmp_path, "llama", "causal_lm")
    keys = LORA | {"lora_r": 64, "lora_target_modules": ["embed_tokens", "down_proj"], "nproc_per_node": 1}
    ours = adapter_of(case.job(tmp_path, 0, learning_rate=0, max_steps=1, **keys).train().output)
    settings = peft.LoraConfig(r=64, target_modules=keys["lora_target_modules"])
    for name, value in state_of(peft.get_peft_model(reference.load(case.model, case.task), settings)).items():
        assert ours[name].std().item() == pytest.approx(value.std().item(), rel=0.1), name


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_adapter_of_peft_is_continued(tmp_path, precision):
    """The batch is long enough for the logits to be made in chunks."""
    case = Case(tmp_path, "llama", "causal_lm", **TIED)
    case.rows = random_rows(64)
    model = new_adapter(case, target_modules=[*EMBEDDINGS, "v_proj"], exclude_modules=["0.self_attn.v_proj"])
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    keys = {"nproc_per_node": 1, "per_device_train_batch_size": 64, "bf16": precision == "bf16"}
    keys |= {
        "model_name_or_path": tmp_path / "adapter",
        "train_file": write_rows(tmp_path / "rows.jsonl", case.rows),
    }
    job = case.job(tmp_path, 0, **keys)
    job.update(deepspeed=None).train()
    assert_trains_as_peft(case, job, model, TOLERANCE.get(precision, 1e-4))
    load_adapter(job.output, "causal_lm")


def test_an_adapter_that_was_saved_with_its_embeddings_keeps_them(tmp_path):
    case = Case(tmp_path, "llama", "causal_lm")
    model = new_adapter(case, target_modules=["embed_tokens"])
    model.get_input_embeddings().base_layer.weight.data *= 2
    model.save_pretrained(tmp_path / "adapter", safe_serialization=False)
    job = case.job(
        tmp_path, 3, model_name_or_path=tmp_path / "adapter", learning_rate=0, save_strategy="steps"
    )
    job.train()
    assert_same_logits(case, peft.AutoPeftModelForCausalLM.from_pretrained(job.output), model)
    shardrun("export", job.output, tmp_path / "merged", "--merge")
    assert_same_logits(case, reference.load(tmp_path / "merged", "causal_lm"), model)


def test_gradients_under_dropout_are_those_of_the_loss(llama, tmp_path):
    new_adapter(llama, target_modules="all-linear", lora_dropout=0.4).save_pretrained(tmp_path / "adapter")
    middle = adapter_of(tmp_path / "adapter")

    def step(name, **keys):
        keys |= {"model_name_or_path": tmp_path / "adapter", "nproc_per_node": 1, "max_steps": 1}
        return llama.job(tmp_path / name, 0, learning_rate=1, gradient_checkpointing=True, **keys).train()

    first = step("first")
    assert first.metrics("loss") != step("undropped", use_peft=True, lora_dropout=0).metrics("loss")
    (slope,), moved, losses = first.metrics("grad_norm"), adapter_of(first.output), []
    for distance in (-0.01, 0.01):
        weights = {name: value + distance / slope * (value - moved[name]) for name, value in middle.items()}
        save_file(weights, tmp_path / "adapter/adapter_model.safetensors")
        losses += step(str(distance)).metrics("loss")
    assert (losses[1] - losses[0]) / 0.02 == pytest.approx(slope, rel=2e-3)


def test_a_new_head_is_saved_whole_with_its_labels_and_tokenizer(tmp_path):
    base = reference.save_random_model(tmp_path / "base", "distilbert", "masked_lm")
    (base / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad"]))
    rows = [
        {"text": "Good " * (1 + i % 3) + "bad" * (i % 2), "label": ["up", "down"][i % 2]} for i in range(8)
    ]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    keys = {"task": "classification", "validation_file": file}
    job = Job(tmp_path, model_name_or_path=base, train_file=file, use_peft=True, **keys).train()
    assert "train whole and are saved in the adapter: pre_classifier" in job.console

    config = transformers.AutoConfig.from_pretrained(job.output / "adapter_base_config.json")
    model = load_adapter(job.output, "classification", id2label=config.id2label)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.output)
    batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    labels = torch.tensor([config.label2id[row["label"]] for row in rows])
    assert model(**batch, labels=labels).loss.item() == pytest.approx(job.results()["eval_loss"], rel=1e-5)

    again = Job(tmp_path / "again", model_name_or_path=job.output, **keys).update(train_file=None).train()
    assert again.results()["eval_loss"] == pytest.approx(job.results()["eval_loss"], rel=1e-6)


def test_added_tokens_train_the_embedding_and_the_output_layer(tmp_path):
    base = reference.save_random_model(tmp_path / "base", "llama", "causal_lm", vocab_size=4, **TIED)
    words = Tokenizer(WordLevel({"<pad>": 0, "</s>": 1, "a": 2, "b": 3}, "<pad>"))
    words.pre_tokenizer = WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    tokenizer.add_tokens(["new"])
    tokenizer.save_pretrained(base)
    texts = ["a new b new", "new new a b"]
    rows = [{"input_ids": ids} for ids in tokenizer(texts)["input_ids"]]
    file = write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in texts])
    keys = {"validation_file": file, "block_size": 4}
    job = Job(tmp_path, model_name_or_path=base, train_file=file, use_peft=True, **keys).train()
    assert "saved in the adapter: lm_head, model.embed_tokens" in job.console
    shardrun("export", job.output, tmp_path / "merged", "--merge")
    for model in (load_adapter(job.output, "causal_lm"), reference.load(tmp_path / "merged", "causal_lm")):
        loss = reference.mean_loss(model, "causal_lm", rows).item()
        assert loss == pytest.approx(job.results()["eval_loss"], rel=1e-5)
    again = Job(tmp_path / "again", model_name_or_path=job.output, **keys).update(train_file=None)
    assert again.train().results()["eval_loss"] == pytest.approx(loss, rel=1e-5)


def test_an_adapter_and_its_base_may_both_be_on_the_hub(llama, tmp_path):
    model = new_adapter(llama)
    model.peft_config["default"].base_model_name_or_path = "owner/base"
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    for name, folder, commit in (("base", llama.model, 40 * "a"), ("tuned", tmp_path / "adapter", 40 * "b")):
        repository = tmp_path / "cache" / f"models--owner--{name}"
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
    job = llama.job(tmp_path, 3, model_name_or_path="owner/tuned", cache_dir=tmp_path / "cache")
    assert_trains_as_peft(llama, job.train(env={"HF_HUB_OFFLINE": "1"}), model)
    assert peft.PeftConfig.from_pretrained(job.output).base_model_name_or_path == "owner/base"
    assert not list(job.output.glob("checkpoint-*"))
    shardrun("export", job.output, tmp_path / "merged", "--merge")
    assert_same_logits(llama, reference.load(tmp_path / "merged", "causal_lm"), model)
    assert "merge_and_unload" in shardrun("export", tmp_path / "adapter", tmp_path / "x", "--merge", expect=2)


@pytest.mark.parametrize("zero", [{"stage": 1}, {"stage": 3, "offload_param": {"device": "cpu"}}], ids=str)
def test_checkpoints_lack_the_base_and_recovery_is_exact(llama, tmp_path, zero):
    keys = {"model_name_or_path": llama.model, "deepspeed": {"zero_optimization": zero}, "bf16": True}
    keys |= {"use_peft": True, "save_steps": 2, "freeze_parameters": ["layers.0"]}
    keys["deepspeed"]["bf16"] = {"enabled": True}
    whole = Job(tmp_path / "whole", **keys).train()
    broken = Job(tmp_path / "broken", **keys).train(
        env={"SHARDRUN_INJECT": "kill:rank=1,step=5,generation=0"}
    )
    assert "continuing from" in broken.console
    assert broken.metrics("loss") == whole.metrics("loss")
    torch.testing.assert_close(adapter_of(broken.output), adapter_of(whole.output), rtol=0, atol=0)
    saved = [name for file in whole.output.glob("checkpoint-6/*.safetensors") for name in load_file(file)]
    assert saved
    assert all(".lora_" in name for name in saved)
    load_adapter(whole.output, "causal_lm")


def test_the_best_adapter_is_exported(llama, tmp_path):
    keys = {"validation_file": llama.train_file, "eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    keys |= {"load_best_model_at_end": True, "greater_is_better": True, "save_strategy": "steps"}
    job = llama.job(tmp_path, 3, **LORA, **keys).train()
    losses = [
        json.loads(line)["eval_loss"] for line in (job.output / "evaluations.jsonl").read_text().splitlines()
    ]
    assert job.results()["eval_loss"] == max(losses) > losses[3]
    model = load_adapter(job.output, "causal_lm")
    assert reference.mean_loss(model, "causal_lm", llama.rows).item() == pytest.approx(max(losses), rel=1e-5)
    shardrun("export", job.output, tmp_path / "merged", "--merge")
    assert_same_logits(llama, reference.load(tmp_path / "merged", "causal_lm"), model)


def test_a_changed_base_or_adapter_is_refused(llama, tmp_path):
    base = shutil.copytree(llama.model, tmp_path / "base")
    job = Job(tmp_path, model_name_or_path=base, use_peft=True, max_steps=2, nproc_per_node=1).train()
    job.update(max_steps=3)
    assert "lora_alpha 32" in job.train("--lora_alpha", 8, expect=2).console
    assert "[none] here" in job.train("--use_peft", "false", expect=2).console
    weights = load_file(base / "model.safetensors")
    weights["model.embed_tokens.weight"][30, 5] += 1
    save_file(weights, base / "model.safetensors")
    assert "have changed since" in job.train(expect=2).console
    merge = ["export", job.output, tmp_path / "merged", "--merge"]
    assert "model.embed_tokens.weight has other values" in shardrun(*merge, expect=2)
    shutil.rmtree(base)
    shardrun("export", job.output, tmp_path / "adapter")
    assert "--base_model_name_or_path" in shardrun(*merge, expect=2)
    shardrun(*merge, "--base_model_name_or_path", llama.model)
    assert "continuing from" in job.update(model_name_or_path=llama.model, nproc_per_node=3).train().console


def test_plan_and_verify(llama, tmp_path):
    job = llama.job(tmp_path, 3, use_peft=True, lora_target_modules=["q_proj", "qkv"])
    assert "without effect in this model: qkv" in shardrun("plan", job.file)
    assert "agree for all 4 parameters" in shardrun("verify", job.file)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lora_target_modules", "query"], "which in this model are down_proj, embed_tokens"),
        (["--lora_target_modules", "mlp"], "model.layers.0.mlp, which is no linear layer"),
        (["--lora_target_modules", "(q_proj"], "nor a regular expression"),
        (["--load_in_4bit"], "not quantised"),
        (["--use_dora"], "plain LoRA"),
        (["--output_dir", "MODEL"], "would replace its own base"),
    ],
)
def test_bad_settings_are_named(llama, tmp_path, flags, message):
    flags = [llama.model if flag == "MODEL" else flag for flag in flags]
    assert message in shardrun("plan", llama.job(tmp_path, 2, use_peft=True).file, *flags, expect=2)


@pytest.mark.parametrize(
    ("fields", "flags", "message"),
    [
        ({"use_dora": True}, [], "use_dora is true"),
        ({"alpha_pattern": {"q_proj": 1}}, [], "alpha_pattern is"),
        ({"init_lora_weights": "pissa"}, [], "init_lora_weights is"),
        ({"base_model_name_or_path": "/no/such/folder"}, [], "base_model_name_or_path is"),
        ({"r": 4}, [], "check the adapter's base and its r"),
        ({}, ["--use_peft", "--lora_r", "8"], "lora_r differs from the adapter"),
    ],
)
def test_a_stored_adapter_that_would_compute_otherwise_is_refused(llama, tmp_path, fields, flags, message):
    new_adapter(llama).save_pretrained(tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    job = llama.job(tmp_path, 2, model_name_or_path=tmp_path / "adapter")
    assert message in shardrun("plan", job.file, *flags, expect=2)
