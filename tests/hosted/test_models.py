"""Python's half of a model, without a worker, reads, draws and computes what transformers would."""

import json

import pytest
import torch
import transformers
from hosted.plain_loop import batch_of, load, rows_for
from safetensors.torch import load_file, save_file
from shardrun import InputError
from shardrun.meta_tensors import become
from shardrun.worker import costs
from shardrun.worker.model import Model
from shardrun.worker.passes import Passes
from shardrun.worker.source import Source
from support import tiny
from support.jobs import VOCABULARY
from torch.nn import functional

CPU = torch.device("cpu")
USUAL = {
    "causal_lm": "bloom gemma2 gemma3 glm4_moe gpt_neox granite mamba mixtral opt phi3 qwen3_next rwkv",
    "masked_lm": "albert modernbert mpnet",
    "seq2seq": "bart marian t5",
}


def source_of(folder, overrides=""):
    file = folder / "config.json"
    origin = {"repository": str(folder), "revision": "main", "cache_dir": ""}
    return Source("no reason", str(file), file.read_text(), overrides, attention="", trusted=False, **origin)


def model_of(folder, task, words=VOCABULARY, seed=1, dtype="Float"):
    source = source_of(folder)
    source.fit(task, source.describe()["config"], words)
    return Model(source, None, "cpu", dtype, False, str(folder), seed, [VOCABULARY, words])


def entries_of(model):
    return {entry["name"]: entry for entry in model.description()["parameters"]}


def values_of(model):
    """Each is read in three uneven parts, as ranks would."""
    values = {}
    for name in entries_of(model):
        like = model.description()[name]
        cuts = [0, like.numel() // 7, like.numel() // 2, like.numel()]
        parts = [
            model.read_weight(name, a, b - a)["values"] for a, b in zip(cuts, cuts[1:], strict=False) if a < b
        ]
        values[name] = torch.cat(parts).view(like.shape)
    return values


@pytest.mark.parametrize(
    ("task", "model_type"), [(task, name) for task, names in USUAL.items() for name in names.split()]
)
def test_weights_decay_and_loss_are_those_of_transformers(tmp_path, task, model_type):
    plain = load(tiny.save_tiny_model(tmp_path, model_type, task), task)
    model = model_of(tmp_path, task)
    assert source_of(tmp_path).describe()["saved_task"] == task
    assert model.check_weights(trains=False, given=[], ignore_mismatched_sizes=False)["notes"] == []
    values = values_of(model)
    torch.testing.assert_close(values, {name: plain.get_parameter(name) for name in values}, rtol=0, atol=0)
    assert len(values) == len(list(plain.parameters()))
    decaying = transformers.Trainer.get_decay_parameter_names(None, plain)
    assert [name for name, entry in entries_of(model).items() if entry["decays"] != (name in decaying)] == []

    for name, tensor in values.items():
        become(model.description()[name], tensor)
    passes = Passes(model._model.eval(), task)
    batch, _ = batch_of(task, rows_for(task, 3))
    labels = (
        functional.pad(batch["labels"][:, 1:], (0, 1), value=-100) if task == "causal_lm" else batch["labels"]
    )
    positions = labels.view(-1).ne(-100).nonzero()[:, 0]
    selects = passes.can_select(CPU, torch.float32)
    outputs = passes.run(selects, positions=positions, **batch)
    loss = outputs.get("loss") or functional.cross_entropy(outputs["logits"], labels.view(-1)[positions])
    torch.testing.assert_close(loss, plain(**batch).loss)
    assert selects == (task != "seq2seq")


def test_a_model_that_sees_later_tokens_is_noticed():
    for is_decoder in (False, True):
        config = tiny.tiny_config("electra", is_decoder=is_decoder, initializer_range=0.2)
        passes = Passes(tiny.CLASSES["causal_lm"].from_config(config).eval(), "causal_lm")
        assert passes.dependence(CPU, torch.float32) == (not is_decoder, False)


def test_a_model_that_is_causal_only_beside_padding_is_noticed():
    model = tiny.CLASSES["causal_lm"].from_config(tiny.tiny_config("gpt_neox", initializer_range=0.2)).eval()
    model.register_forward_pre_hook(
        lambda _, given, named: (given, named | {"is_causal": not named["attention_mask"].all()}),
        with_kwargs=True,
    )
    assert Passes(model, "causal_lm").dependence(CPU, torch.float32)[0]


@pytest.mark.parametrize(
    ("model_type", "pad"), [("gpt_neox", None), ("gpt_neox", -1), ("gpt_neox", VOCABULARY), ("xlnet", 0)]
)
def test_a_classifier_reads_the_last_real_token(model_type, pad):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    sizes |= {"d_head": 16} if model_type == "xlnet" else {}
    config = transformers.AutoConfig.for_model(model_type, pad_token_id=pad, **sizes)
    model = tiny.CLASSES["classification"].from_config(config).eval()
    rows = rows_for("classification", 4)
    batch, _ = batch_of("classification", rows)
    alone = torch.cat([model(torch.tensor([row["input_ids"]])).logits for row in rows])
    torch.testing.assert_close(Passes(model, "classification").run(False, **batch)["logits"], alone)
    assert model.config.pad_token_id == pad


def test_a_classifier_that_turns_its_own_cache_off_runs():
    part = tiny.tiny_config("gemma2").to_dict()
    config = transformers.T5GemmaConfig(encoder=part, decoder=part, vocab_size=VOCABULARY, num_labels=3)
    model = tiny.CLASSES["classification"].from_config(config).eval()
    batch, _ = batch_of("classification", rows_for("classification", 3))
    expected = model(**batch).logits
    torch.testing.assert_close(Passes(model, "classification").run(False, **batch)["logits"], expected)


def test_an_evaluation_leaves_the_weights_of_rwkv_alone(tmp_path):
    tiny.tiny_config("rwkv", rescale_every=1).save_pretrained(tmp_path)
    model = source_of(tmp_path).construct("causal_lm").eval()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model(torch.ones(1, 3, dtype=torch.long))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_routers_fixed_bias_is_not_rounded_to_16_bits(tmp_path):
    tiny.save_tiny_model(tmp_path, "ernie4_5_moe", "causal_lm")
    plain = tiny.CLASSES["causal_lm"].from_pretrained(tmp_path, dtype=torch.bfloat16).state_dict()
    biases = {name: tensor for name, tensor in plain.items() if name.endswith("e_score_correction_bias")}
    assert biases
    torch.testing.assert_close(
        model_of(tmp_path, "causal_lm", dtype="BFloat16").buffers(), biases, rtol=0, atol=0
    )


def test_the_trial_leaves_big_bird_sparse():
    model = tiny.CLASSES["masked_lm"].from_config(tiny.tiny_config("big_bird")).eval()
    Passes(model, "masked_lm").can_select(CPU, torch.float32)
    assert model.bert.attention_type == "block_sparse"


def test_new_weights_follow_the_models_initialiser_and_the_seed(tmp_path):
    config = tiny.tiny_config("mamba")
    config.save_pretrained(tmp_path)
    plain = tiny.CLASSES["causal_lm"].from_config(config)
    first, again, other = (values_of(model_of(tmp_path, "causal_lm", seed=seed)) for seed in (1, 1, 2))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    for name, expected in plain.named_parameters():
        if torch.equal(first[name], other[name]):
            torch.testing.assert_close(first[name], expected)
        else:
            assert first[name].norm().item() == pytest.approx(expected.norm().item(), rel=0.25), name
    assert not torch.equal(*(first[f"backbone.layers.{layer}.mixer.x_proj.weight"] for layer in (0, 1)))


def test_tied_weights_that_differ_in_the_files_stay_apart(tmp_path):
    file = tiny.save_tiny_model(tmp_path, "t5", "seq2seq") / "model.safetensors"
    assert "lm_head.weight" in entries_of(model_of(tmp_path, "seq2seq"))["shared.weight"]["tied_names"]
    head = torch.randn(VOCABULARY, 32)
    save_file(load_file(file) | {"lm_head.weight": head}, file, {"format": "pt"})
    assert torch.equal(values_of(model_of(tmp_path, "seq2seq"))["lm_head.weight"], head)


def test_added_words_start_as_the_mean_of_the_others(tmp_path):
    old = load(tiny.save_tiny_model(tmp_path, "gemma3", "causal_lm"), "causal_lm").lm_head.weight.detach()
    model = model_of(tmp_path, "causal_lm", words=VOCABULARY + 2)
    name = "model.language_model.embed_tokens.weight"
    torch.testing.assert_close(values_of(model)[name], torch.cat([old, old.mean(0).expand(2, -1)]))
    assert name not in model.stored_names()["names"]


def test_missing_and_reshaped_weights_are_never_passed_over(tmp_path):
    file = tiny.save_tiny_model(tmp_path, "phi3", "causal_lm") / "model.safetensors"
    weights = load_file(file)

    def check(changed, trains=True):
        save_file(changed, file, {"format": "pt"})
        return model_of(tmp_path, "causal_lm").check_weights(trains, [], ignore_mismatched_sizes=False)

    without_norm = {name: tensor for name, tensor in weights.items() if name != "model.norm.weight"}
    assert check(without_norm)["notes"] == [
        "Missing from the pretrained body, and so starting from scratch: model.norm.weight"
    ]
    with pytest.raises(InputError, match="its results would be random"):
        check(without_norm, trains=False)
    with pytest.raises(InputError, match="ignore_mismatched_sizes"):
        check(weights | {"model.norm.weight": torch.ones(5)})
    with pytest.raises(InputError, match="match only 0 of"):
        check({f"other.{name}": tensor for name, tensor in weights.items()})


@pytest.mark.parametrize(
    ("fields", "overrides", "message"),
    [
        ({"model_type": "phi33"}, "", 'has no model_type "phi33"'),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "", "set trust_remote_code"),
        ({"model_type": "phi3", "quantization_config": {"bits": 4}}, "", "a quantised model"),
        ({"model_type": "phi3", "hidden_size": "wide"}, "", "hidden_size"),
        ({"model_type": "phi3"}, "resid_drop=0.1", "did you mean 'resid_pdrop'"),
        ({"model_type": "vit"}, "", "for any task on text"),
    ],
)
def test_a_bad_configuration_is_refused(tmp_path, fields, overrides, message):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(InputError, match=message):
        source_of(tmp_path, overrides).describe()


def test_overrides_reach_sections_and_derived_fields(tmp_path):
    tiny.tiny_config("gemma3").save_pretrained(tmp_path)
    text = source_of(
        tmp_path, "text_config.num_hidden_layers=1,text_config.attention_dropout=.5"
    ).config.text_config
    assert (len(text.layer_types), text.attention_dropout) == (1, 0.5)


@pytest.mark.parametrize("model_type", ["gemma2", "bloom", "mixtral"])
def test_the_estimate_of_activations_is_near_what_autograd_keeps(tmp_path, model_type):
    tiny.tiny_config(model_type, num_hidden_layers=2, max_position_embeddings=256).save_pretrained(tmp_path)
    source = source_of(tmp_path)
    found = costs.footprints(source.skeleton("causal_lm"), "causal_lm", on_cpu=True)
    assert found["failure"] == ""
    estimate = found["training"]
    rows, length = 3, 200
    per_token = estimate["per_token"] + estimate["per_logit_row"] + length * estimate["per_token_pair"]

    model, kept = source.construct("causal_lm").train(), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(torch.ones(rows, length, dtype=torch.long), use_cache=False)
    assert 1 <= per_token * rows * length / sum(kept.values()) <= 3
