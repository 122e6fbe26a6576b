"""The built-in models against transformers itself, through the program model_probe."""

import json
import math
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.jobs import TINY, VOCABULARY, write_config

AUTO_CLASSES = {
    "classification": "AutoModelForSequenceClassification",
    "regression": "AutoModelForSequenceClassification",
    "masked_lm": "AutoModelForMaskedLM",
    "causal_lm": "AutoModelForCausalLM",
}
DROPOUTS = {
    "bert": ["hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"],
    "distilbert": ["dropout", "attention_dropout", "seq_classif_dropout"],
    "gpt2": ["resid_pdrop", "attn_pdrop", "embd_pdrop"],
}
LANGUAGE_MODELS = [("bert", "masked_lm"), ("distilbert", "masked_lm"), ("gpt2", "causal_lm")]
EVERY_HEAD = LANGUAGE_MODELS + [(kind, task) for kind in TINY for task in ("classification", "regression")]
ROOMY = {
    "bert": {"hidden_size": 64, "intermediate_size": 256, "max_position_embeddings": 128},
    "distilbert": {"dim": 64, "hidden_dim": 256, "max_position_embeddings": 128},
    "gpt2": {"n_embd": 64, "n_inner": None, "n_positions": 128},
}
CLASSES = ["no", "maybe", "yes"]
# Drops nothing, but takes the path of attention with dropout.
HARDLY = 1e-12

torch.set_num_threads(1)


class Refused(Exception):
    pass


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    program = shutil.which("model_probe")
    assert program, "model_probe is not on PATH; run the tests through scripts/test"
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(folder, task=None, batch=None, **request):
            output = tmp_path_factory.mktemp("export")
            request = {"folder": str(folder), "output": str(output), "label_names": CLASSES} | request
            if task:
                request["task"] = task
            if batch:
                names = {"labels": "targets"} if task == "regression" else {}
                request["batch"] = {names.get(key, key): batch[key].flatten().tolist() for key in batch}
                request["batch"] |= dict(zip(("rows", "length"), batch["input_ids"].shape, strict=True))
            print(json.dumps(request), file=process.stdin, flush=True)
            reply = json.loads(process.stdout.readline())
            assert "failure" not in reply, reply["failure"]
            if "input_error" in reply:
                raise Refused(reply["input_error"])
            if task:
                reply["weights"] = load_file(output / "model.safetensors")
            if batch:
                reply["gradients"] = load_file(output / "gradients")
            return SimpleNamespace(output=output, **reply)

        yield ask


def auto_class(task):
    return getattr(transformers, AUTO_CLASSES[task])


def pretrained(folder, kind, task, **fields):
    """Saves a tiny model, without dropout unless asked, whose biases and norms are random too."""
    labels = {"num_labels": 1 if task == "regression" else len(CLASSES)}
    write_config(folder, kind, **dict.fromkeys(DROPOUTS[kind], 0) | labels | fields)
    torch.manual_seed(0)
    model = auto_class(task).from_config(transformers.AutoConfig.from_pretrained(folder))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    written = (folder / "config.json").read_text()
    model.save_pretrained(folder)
    # Without the defaults filled in, so that ours are tested too.
    (folder / "config.json").write_text(written)
    return model


def make_batch(kind, task, lengths=(13, 5, 1, 9), words=VOCABULARY):
    torch.manual_seed(1)
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(1, words, real.shape) * real
    ids[0, 2] = 0  # The padding id as a real token.
    batch = {"input_ids": ids}
    if not real.all():
        batch["attention_mask"] = real.long()
    if kind == "bert":
        batch["token_type_ids"] = torch.randint(2, real.shape)
    batch["labels"] = {
        "classification": torch.arange(len(lengths)) % len(CLASSES),
        "regression": torch.randn(len(lengths)),
        "causal_lm": ids.where(real, -100),
        "masked_lm": torch.randint(words, real.shape).where(real & (torch.rand(real.shape) < 0.4), -100),
    }[task]
    return batch


def reference_pass(model, task, batch):
    """The summed loss and the number of right answers."""
    logits, labels = (output := model(**batch)).logits, batch["labels"]
    if task == "causal_lm":
        logits, labels = logits[:, :-1], labels[:, 1:]
    return output.loss * (labels != -100).sum(), (logits.argmax(-1) == labels).sum().item()


def assert_same_gradients(ours, model):
    theirs = {name: value.grad for name, value in model.named_parameters() if value.grad is not None}
    assert ours.keys() == theirs.keys()
    # Some gradients, such as the keys' bias's, are zero but for rounding.
    noise = 1e-6 * max(gradient.norm() for gradient in theirs.values())
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).norm() <= 2e-5 * gradient.norm() + noise, name


def assert_matches(probe, folder, model, task, batch):
    ours = probe(folder, task, batch)
    loss, _ = reference_pass(model.train(), task, batch)
    loss.backward()
    assert ours.loss == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradients(ours.gradients, model)
    loss, correct = reference_pass(model.eval(), task, batch)
    assert ours.eval_loss == pytest.approx(loss.item(), rel=1e-5)
    assert task == "regression" or ours.correct == correct
    assert ours.notes == []
    return ours


def assert_near_fp32(probe, folder, task, batch, dtype):
    rounding = {"bf16": 2**-8, "fp16": 2**-11}[dtype]
    narrow = probe(folder, task, batch, dtype=dtype, piece=10**6)
    wide = probe(narrow.output, task, batch, piece=10**6)
    assert narrow.loss == pytest.approx(wide.loss, rel=2 * rounding)
    for name, gradient in wide.gradients.items():
        # The keys' bias has no effect, so its terms cancel; they are of the size of the queries' bias's.
        scale = wide.gradients[name.replace("key.bias", "query.bias").replace("k_lin.bias", "q_lin.bias")]
        # A gradient passes through some dozens of roundings, whose errors add as a random walk.
        assert (narrow.gradients[name] - gradient).norm() <= 8 * rounding * scale.norm(), name


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def load_export(folder, task):
    model, report = auto_class(task).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert model.config.architectures == [type(model).__name__]
    return model


# The mathematics


@pytest.mark.parametrize(("kind", "task"), EVERY_HEAD)
@pytest.mark.parametrize("lengths", [(13, 5, 1, 9), (23, 23)], ids=["ragged", "full"])
@pytest.mark.parametrize("dropout", [0, HARDLY])
def test_loss_and_gradients_match(probe, tmp_path, kind, task, lengths, dropout):
    model = pretrained(tmp_path, kind, task, **dict.fromkeys(DROPOUTS[kind], dropout))
    assert_matches(probe, tmp_path, model, task, make_batch(kind, task, lengths))


VARIATIONS = [
    *[(kind, task, {"tie_word_embeddings": False}) for kind, task in LANGUAGE_MODELS],
    ("bert", "causal_lm", {"is_decoder": True}),
    ("bert", "classification", {"is_decoder": True}),
    ("bert", "masked_lm", {"layer_norm_eps": 0.1, "hidden_act": "relu", "type_vocab_size": 5}),
    ("bert", "classification", {"pad_token_id": None}),
    ("bert", "classification", {"pad_token_id": -3}),
    ("distilbert", "masked_lm", {"sinusoidal_pos_embds": True, "activation": "silu"}),
    ("distilbert", "classification", {"num_attention_heads": 11}),
    ("gpt2", "causal_lm", {"n_inner": None, "layer_norm_epsilon": 0.1}),
    ("gpt2", "causal_lm", {"scale_attn_weights": False}),
    ("gpt2", "causal_lm", {"scale_attn_by_inverse_layer_idx": True}),
    ("gpt2", "causal_lm", {"reorder_and_upcast_attn": True, "attn_pdrop": HARDLY}),
    ("gpt2", "causal_lm", {"num_hidden_layers": 3}),
]


@pytest.mark.parametrize(("kind", "task", "fields"), VARIATIONS, ids=str)
def test_config_fields_are_honoured(probe, tmp_path, kind, task, fields):
    model = pretrained(tmp_path, kind, task, **fields)
    ours = assert_matches(probe, tmp_path, model, task, make_batch(kind, task))
    assert_same_bits(load_export(ours.output, task).state_dict(), model.state_dict())


def test_every_activation_on_offer_matches(probe, tmp_path):
    with pytest.raises(Refused, match="use one of") as refusal:
        probe(write_config(tmp_path, activation_function="prelu"))
    names = str(refusal.value).split("use one of ")[1].split(", ")
    assert {"gelu", "gelu_new", "relu", "silu"} < set(names)
    for name in names:
        model = pretrained(tmp_path, "gpt2", "causal_lm", activation_function=name, n_layer=1)
        assert_matches(probe, tmp_path, model, "causal_lm", make_batch("gpt2", "causal_lm"))


@pytest.mark.parametrize(("kind", "task"), [*LANGUAGE_MODELS, ("gpt2", "classification")])
@pytest.mark.parametrize("dropout", [0, HARDLY])
def test_padding_on_the_left_or_inside_a_row(probe, tmp_path, kind, task, dropout):
    model = pretrained(tmp_path, kind, task, **dict.fromkeys(DROPOUTS[kind], dropout))
    batch = {key: value.flip(-1) for key, value in make_batch(kind, task).items()}
    batch["attention_mask"][0, 4] = 0
    if kind != "gpt2":
        batch["attention_mask"][2] = 0
    assert_matches(probe, tmp_path, model, task, batch)


def test_labels_on_padding_are_predicted_as_transformers_does(probe, tmp_path):
    batch = make_batch("gpt2", "causal_lm")
    batch["labels"] = batch["input_ids"]
    assert_matches(probe, tmp_path, pretrained(tmp_path, "gpt2", "causal_lm"), "causal_lm", batch)


@pytest.mark.parametrize("pad_token_id", [None, 7])
def test_gpt2_classifies_each_row_as_if_it_were_alone(probe, tmp_path, pad_token_id):
    model = pretrained(tmp_path, "gpt2", "classification", pad_token_id=pad_token_id)
    batch = make_batch("gpt2", "classification")
    batch["input_ids"][1, 3:5] = 7
    for ids, real, label in zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True):
        model(input_ids=ids[None, : real.sum()], labels=label[None]).loss.backward()
    assert_same_gradients(probe(tmp_path, "classification", batch).gradients, model)


@pytest.mark.parametrize(("kind", "task"), LANGUAGE_MODELS)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_batch_without_labels_gives_zeros(probe, tmp_path, kind, task, dtype):
    batch = make_batch(kind, task)
    batch["labels"][:] = -100
    ours = probe(write_config(tmp_path, kind), task, batch, dtype=dtype)
    assert (ours.loss, ours.correct) == (0, 0)
    assert ours.gradients.keys() == ours.weights.keys()
    assert not any(gradient.any() for gradient in ours.gradients.values())


@pytest.mark.parametrize(("kind", "task"), EVERY_HEAD)
@pytest.mark.parametrize("recompute", [False, True])
def test_gradients_arrive_once_contiguous_and_in_reverse(probe, tmp_path, kind, task, recompute):
    ours = probe(write_config(tmp_path, kind), task, make_batch(kind, task), recompute=recompute)
    assert all(arrival["contiguous"] for arrival in ours.arrivals)
    names = [arrival["name"] for arrival in reversed(ours.arrivals)]
    assert sorted(names) == sorted(ours.parameters)
    owners = [[name.rpartition(".")[0] for name in order] for order in (names, ours.parameters)]
    assert owners[0] == owners[1]


@pytest.mark.parametrize(("kind", "task"), [*LANGUAGE_MODELS, ("bert", "regression")])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("dropout", [0, HARDLY])
def test_16_bit_gradients_stay_close_over_many_tokens(probe, tmp_path, kind, task, dtype, dropout):
    positions = {"n_positions" if kind == "gpt2" else "max_position_embeddings": 128}
    write_config(tmp_path, kind, initializer_range=0.1, **positions, **dict.fromkeys(DROPOUTS[kind], dropout))
    # Few words, so that rows repeat, and the terms of each sum agree instead of cancelling.
    batch = make_batch(kind, task, [128, 100] * 32, words=4)
    if task == "regression":
        batch["labels"] += 3
    assert_near_fp32(probe, tmp_path, task, batch, dtype)


@pytest.mark.parametrize(("kind", "task"), LANGUAGE_MODELS[1:])
def test_16_bit_matrices_larger_than_a_widened_band(probe, tmp_path, kind, task):
    inner = {"n_inner": 17_000} if kind == "gpt2" else {}
    pretrained(tmp_path, kind, task, vocab_size=17_000, num_hidden_layers=1, **ROOMY[kind] | inner)
    assert_near_fp32(probe, tmp_path, task, make_batch(kind, task, words=17_000), "fp16")


# Dropout and recomputation


@pytest.mark.parametrize(("kind", "field"), [(kind, field) for kind in DROPOUTS for field in DROPOUTS[kind]])
def test_each_dropout_is_where_transformers_has_it(probe, tmp_path, kind, field):
    model = pretrained(tmp_path, kind, "classification", **{field: 1})
    assert_matches(probe, tmp_path, model, "classification", make_batch(kind, "classification"))


def test_dropout_keeps_its_share_and_scales_it_up(probe, tmp_path):
    """With no layers, the gradient of a position's row shows the mask, and that of the head the input."""
    width, length, chance = 1001, 23, 0.25
    write_config(tmp_path, n_layer=0, n_embd=width, n_head=1, embd_pdrop=chance)
    dropped = probe(tmp_path, "causal_lm", make_batch("gpt2", "causal_lm", [length]))
    mask = (dropped.gradients["transformer.wpe.weight"][:-1] == 0).flatten().float()
    assert mask.mean().item() == pytest.approx(chance, abs=4 * math.sqrt(chance / len(mask)))
    assert (mask[1:] * mask[:-1]).mean().item() == pytest.approx(chance**2, abs=4 * chance / len(mask) ** 0.5)

    write_config(tmp_path, "bert", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    batch, inputs = make_batch("bert", "regression", [5]), []
    for rate in (0, chance):
        gradients = probe(tmp_path, "regression", batch, overrides=f"classifier_dropout={rate}").gradients
        inputs.append(gradients["classifier.weight"] / gradients["classifier.bias"])
    assert {round(ratio, 3) for ratio in (inputs[1] / inputs[0]).flatten().tolist()} == {0, 1.333}


def test_gradients_under_dropout_are_those_of_the_loss(probe, tmp_path):
    pretrained(tmp_path, "gpt2", "causal_lm", **dict.fromkeys(DROPOUTS["gpt2"], 0.3))
    batch = make_batch("gpt2", "causal_lm")
    middle = probe(tmp_path, "causal_lm", batch)
    slope = math.hypot(*(gradient.norm() for gradient in middle.gradients.values()))
    losses = []
    for step in (-0.01, 0.01):
        moved = {
            name: value + step / slope * middle.gradients[name] for name, value in middle.weights.items()
        }
        save_file(moved, tmp_path / "model.safetensors")
        losses.append(probe(tmp_path, "causal_lm", batch).loss)
    assert (losses[1] - losses[0]) / 0.02 == pytest.approx(slope, rel=2e-3)


@pytest.mark.parametrize(("kind", "task"), LANGUAGE_MODELS)
@pytest.mark.parametrize(("dtype", "threads"), [("fp32", 1), ("fp32", 2), ("bf16", 2), ("fp16", 1)])
@pytest.mark.parametrize("attention_dropout", [0, 0.1])
def test_reruns_and_recomputation_give_the_same_bits(
    probe, tmp_path, kind, task, dtype, threads, attention_dropout
):
    write_config(tmp_path, kind, **{DROPOUTS[kind][1]: attention_dropout})
    # Enough tokens for operators to split their work between threads.
    batch = make_batch(kind, task, [23, 17] * (1 if threads == 1 else 40))
    first, again, recomputed, reseeded = (
        probe(tmp_path, task, batch, dtype=dtype, threads=threads, **change)
        for change in ({}, {}, {"recompute": True}, {"dropout_seed": 1})
    )
    for other in (again, recomputed):
        assert (other.loss, other.next_random) == (first.loss, first.next_random)
        assert_same_bits(other.gradients, first.gradients)
    assert reseeded.loss != first.loss
    assert reseeded.eval_loss == first.eval_loss


# Memory


@pytest.mark.parametrize(("kind", "task"), [*LANGUAGE_MODELS, ("bert", "classification")])
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("dropout", "words"), [(0, 101), (0.1, 101), (0.1, 2000)])
def test_the_estimate_is_near_the_peak(probe, tmp_path, kind, task, dtype, recompute, dropout, words):
    write_config(tmp_path, kind, vocab_size=words, **ROOMY[kind], **dict.fromkeys(DROPOUTS[kind], dropout))
    batch = make_batch(kind, task, [128] * 12)
    if task == "masked_lm":
        batch["labels"] = batch["input_ids"].where(torch.rand(12, 128) < 0.15, -100)
    ours = probe(tmp_path, task, batch, dtype=dtype, recompute=recompute, measure=True, piece=10**6)
    assert ours.estimated_bytes == pytest.approx(ours.peak_bytes, rel=0.1)
    assert ours.leaked_bytes == 0


@pytest.mark.parametrize(("kind", "task"), LANGUAGE_MODELS)
def test_a_tied_table_has_one_gradient_at_a_time(probe, tmp_path, kind, task):
    words = 20_000
    write_config(tmp_path, kind, vocab_size=words, **ROOMY[kind])
    ours = probe(tmp_path, task, make_batch(kind, task, [8]), measure=True, piece=10**6)
    assert 1 < ours.peak_bytes / (4 * words * 64) < 1.3


# config.json


@pytest.mark.parametrize(("kind", "task"), EVERY_HEAD)
def test_the_export_loads_whole_and_keeps_what_it_does_not_know(probe, tmp_path, kind, task):
    stale = {"torch_dtype": "float16", "num_labels": 7, "architectures": ["Other"]}
    ours = probe(write_config(tmp_path, kind, custom={"a": [1]}, **stale), task)
    model = load_export(ours.output, task)
    assert_same_bits(dict(model.named_parameters()), ours.weights)
    assert (model.dtype, model.config.custom) == (torch.float32, {"a": [1]})
    if task == "classification":
        assert model.config.id2label == dict(enumerate(CLASSES))
        assert model.config.label2id == {name: index for index, name in enumerate(CLASSES)}
    problems = {"classification": "single_label_classification", "regression": "regression"}
    assert model.config.problem_type == problems.get(task)
    assert probe(ours.output).facts["saved_task"] == task
    norms = {name for name, module in model.named_modules() if isinstance(module, torch.nn.LayerNorm)}
    decayed = {name for name in ours.weights if "bias" not in name and name.rpartition(".")[0] not in norms}
    assert set(ours.decayed) == decayed


@pytest.mark.parametrize("kind", TINY)
def test_absent_fields_take_the_defaults_of_transformers(probe, tmp_path, kind):
    batch = make_batch(kind, "classification")
    sparse = probe(write_config(tmp_path, kind), "classification", batch)
    (tmp_path / "config.json").write_text(
        transformers.AutoConfig.from_pretrained(tmp_path).to_json_string(use_diff=False)
    )
    assert_same_bits(probe(tmp_path, "classification", batch).gradients, sparse.gradients)


@pytest.mark.parametrize("kind", TINY)
def test_absent_sizes_take_the_defaults_of_transformers(probe, tmp_path, kind):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    config = transformers.AutoConfig.for_model(kind)
    assert probe(tmp_path).facts == {
        "vocab_size": config.vocab_size,
        "max_positions": config.max_position_embeddings,
        "type_vocab_size": getattr(config, "type_vocab_size", 0),
        "pad_token_id": config.pad_token_id,
        "tasks": ["classification", "regression", dict(LANGUAGE_MODELS)[kind]],
        "saved_task": None,
        "label2id": {},
        "num_labels": None,
    }


@pytest.mark.parametrize(
    "fields", [{}, {"label2id": None}, {"label2id": {"bad": "0", "good": "1"}}, {"num_labels": 5}], ids=str
)
def test_labels_are_read(probe, tmp_path, fields):
    facts = probe(write_config(tmp_path, id2label={"0": "bad", "1": "good"}, **fields)).facts
    assert (facts["label2id"], facts["num_labels"]) == ({"bad": 0, "good": 1}, 2)


def test_overrides_change_fields_by_either_name(probe, tmp_path):
    overrides = (
        "num_hidden_layers=1, resid_pdrop=.5,scale_attn_weights=False,activation_function=relu,n_inner=None"
    )
    ours = probe(write_config(tmp_path), "causal_lm", overrides=overrides)
    config = load_export(ours.output, "causal_lm").config
    assert (config.n_layer, config.resid_pdrop, config.scale_attn_weights) == (1, 0.5, False)
    assert (config.activation_function, config.n_inner) == ("relu", None)


BAD_FIELDS = [
    ("bert", {"num_attention_heads": 5}, "num_attention_heads is 5.*divides hidden_size, which is 22"),
    ("bert", {"hidden_size": "22"}, 'hidden_size is "22".*whole number'),
    ("bert", {"intermediate_size": -1}, "intermediate_size is -1"),
    ("bert", {"classifier_dropout": 1.5}, "classifier_dropout is 1.5.*from 0 to 1"),
    ("bert", {"position_embedding_type": "relative_key"}, 'position_embedding_type is "relative_key"'),
    ("bert", {"pad_token_id": 101}, "pad_token_id is 101.*to 100"),
    ("bert", {"pruned_heads": {"0": [1]}}, "pruned_heads is"),
    ("bert", {"is_decoder": "yes"}, "is_decoder is .*true or false"),
    ("bert", {"id2label": ["a"]}, "id2label is"),
    ("bert", {"label2id": {"a": -1}}, "label2id is"),
    ("bert", {"problem_type": "ranking"}, 'problem_type is "ranking"'),
    ("bert", {"problem_type": "multi_label_classification"}, "problem_type is .*config_overrides"),
    ("distilbert", {"n_heads": 0}, "n_heads is 0"),
    ("distilbert", {"activation": None}, "activation is null"),
    ("distilbert", {"n_layers": 2**63}, "n_layers is 9223372036854775808"),
    ("gpt2", {"add_cross_attention": True}, "add_cross_attention is true"),
    ("gpt2", {"layer_norm_epsilon": -1}, "layer_norm_epsilon is -1"),
    ("gpt2", {"n_embd": 22.5}, "n_embd is 22.5"),
    ("gpt2", {"is_causal": False}, "is_causal is false"),
    ("gpt2", {"quantization_config": {"bits": 4}}, "quantization_config is"),
]


@pytest.mark.parametrize(("kind", "fields", "message"), BAD_FIELDS)
def test_a_bad_field_is_named(probe, tmp_path, kind, fields, message):
    with pytest.raises(Refused, match=message):
        probe(write_config(tmp_path, kind, **fields), "classification")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model_type": "t5"}', 'model_type is "t5".*bert, distilbert, gpt2'),
        ("{}", "model_type is missing"),
        ("[]", "must be an object"),
        ('{"model_type": ', "config.json is not valid JSON"),
    ],
)
def test_a_bad_file_is_named(probe, tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(Refused, match=message):
        probe(tmp_path)


@pytest.mark.parametrize(
    ("kind", "task", "request_fields", "message"),
    [
        ("gpt2", "causal_lm", {"overrides": "n_layers=1"}, "'n_layers'.*did you mean 'n_layer'"),
        ("gpt2", "causal_lm", {"overrides": "n_layer"}, "key=value"),
        ("gpt2", "causal_lm", {"overrides": "n_layer=two"}, 'config_overrides: n_layer is "two"'),
        ("gpt2", "masked_lm", {}, "masked_lm, which a gpt2 model cannot do"),
        ("bert", "causal_lm", {}, "is_decoder=true"),
        ("bert", "classification", {"label_names": ["only"]}, "two classes"),
    ],
)
def test_a_bad_request_is_named(probe, tmp_path, kind, task, request_fields, message):
    with pytest.raises(Refused, match=message):
        probe(write_config(tmp_path, kind), task, **request_fields)


# Initial weights


def rewrite(folder, change):
    """Replaces the folder's tensors with `change(tensors)`, and returns the old ones."""
    tensors = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    save_file(change(dict(tensors)), folder / "model.safetensors")
    return tensors


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_sharded_weights_of_any_float_type(probe, tmp_path, dtype):
    model = pretrained(tmp_path, "bert", "masked_lm").to(dtype)
    model.save_pretrained(tmp_path / "sharded", max_shard_size="5KB")
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 2
    ours = probe(tmp_path / "sharded", "masked_lm", piece=97)
    assert_same_bits(ours.weights, dict(model.float().named_parameters()))


def old_bert_name(name):
    return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")


def decoder_name(name):
    name = name.replace("bert.embeddings.word_embeddings", "cls.predictions.decoder")
    return name.replace("predictions.bias", "predictions.decoder.bias")


@pytest.mark.parametrize(
    ("kind", "task", "rename"),
    [
        ("bert", "masked_lm", old_bert_name),
        ("bert", "masked_lm", decoder_name),
        ("distilbert", "classification", lambda name: name.removeprefix("distilbert.")),
        ("gpt2", "causal_lm", lambda name: name.removeprefix("transformer.")),
        ("gpt2", "causal_lm", lambda name: name.replace("transformer.wte", "lm_head")),
    ],
)
def test_other_spellings_and_old_buffers(probe, tmp_path, kind, task, rename):
    pretrained(tmp_path, kind, task)
    buffers = {"h.0.attn.bias": torch.ones(2, dtype=torch.bool), "embeddings.position_ids": torch.arange(3)}
    expected = rewrite(tmp_path, lambda tensors: {rename(name): tensors[name] for name in tensors} | buffers)
    ours = probe(tmp_path, task)
    assert_same_bits(ours.weights, expected)
    assert ours.notes == []


def test_tied_weights_stored_twice_must_agree(probe, tmp_path):
    words = pretrained(tmp_path, "gpt2", "causal_lm").lm_head.weight.detach()
    rewrite(tmp_path, lambda tensors: tensors | {"lm_head.weight": words})
    assert probe(tmp_path, "causal_lm").notes == []
    rewrite(tmp_path, lambda tensors: tensors | {"lm_head.weight": words + 1})
    with pytest.raises(Refused, match="tie_word_embeddings=false"):
        probe(tmp_path, "causal_lm")


def test_an_untied_bert_takes_the_only_bias_that_was_saved(probe, tmp_path):
    pretrained(tmp_path, "bert", "masked_lm", tie_word_embeddings=False)
    saved = rewrite(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if "decoder.bias" not in k})
    ours = probe(tmp_path, "masked_lm")
    assert torch.equal(ours.weights["cls.predictions.decoder.bias"], saved["cls.predictions.bias"])


def test_a_new_head_and_the_old_one_get_a_line_each(probe, tmp_path):
    body = pretrained(tmp_path, "bert", "masked_lm").bert.named_parameters(prefix="bert")
    ours = probe(tmp_path, "classification")
    assert all(torch.equal(ours.weights[name], value) for name, value in body)
    new, unused = ours.notes
    assert "New head" in new and "bert.pooler.dense.weight" in new and "classifier.bias" in new
    assert "not used" in unused and "cls.predictions.bias" in unused


def test_a_head_of_another_shape_needs_consent(probe, tmp_path):
    model = pretrained(tmp_path, "distilbert", "classification")
    with pytest.raises(Refused, match=r"classifier.weight has shape \[3, 22\].*\[2, 22\].*ignore_mismatched"):
        probe(tmp_path, "classification", label_names=["a", "b"])
    ours = probe(tmp_path, "classification", label_names=["a", "b"], ignore_mismatched_sizes=True)
    assert torch.equal(ours.weights["pre_classifier.weight"], model.pre_classifier.weight)
    assert ours.weights["classifier.bias"].tolist() == [0, 0]
    (note,) = ours.notes
    assert "classifier.weight ([3, 22] to [2, 22])" in note


def test_a_body_with_a_gap_is_reported(probe, tmp_path):
    pretrained(tmp_path, "gpt2", "causal_lm")
    (note,) = probe(tmp_path, "causal_lm", overrides="n_layer=3").notes
    assert "Missing from the pretrained body" in note and "transformer.h.2.ln_1.weight" in note


def test_weights_that_do_not_fit_are_never_dropped_in_silence(probe, tmp_path):
    pretrained(tmp_path, "gpt2", "causal_lm")
    with pytest.raises(Refused, match="match only 2 of the 28"):
        probe(tmp_path, "causal_lm", overrides="n_embd=24", ignore_mismatched_sizes=True)
    rewrite(tmp_path, lambda tensors: {name: value.to(torch.int8) for name, value in tensors.items()})
    with pytest.raises(Refused, match="has type I8"):
        probe(tmp_path, "causal_lm")
    rewrite(tmp_path, lambda tensors: {"module." + name: value for name, value in tensors.items()})
    with pytest.raises(
        Refused, match="match only 0 of the 28.*lack transformer.wte.*hold module.transformer"
    ):
        probe(tmp_path, "causal_lm")


@pytest.mark.parametrize("name", ["pytorch_model.bin", "tf_model.h5", "model-00001-of-00002.safetensors"])
def test_weights_that_cannot_be_read_are_refused(probe, tmp_path, name):
    (write_config(tmp_path) / name).write_bytes(b"weights")
    with pytest.raises(Refused, match=f"has {name}, but only model.safetensors"):
        probe(tmp_path, "causal_lm")


@pytest.mark.parametrize(("kind", "task"), LANGUAGE_MODELS)
def test_fresh_weights_are_drawn_as_transformers_draws_them(probe, tmp_path, kind, task):
    fields = ROOMY[kind] | {"initializer_range": 0.05, "pad_token_id": 3, "sinusoidal_pos_embds": True}
    (write_config(tmp_path, kind, **fields) / "training_args.bin").touch()
    ours = probe(tmp_path, task)
    assert ours.notes == [f"{tmp_path} has no weights: training from scratch"]
    torch.manual_seed(0)
    model = auto_class(task).from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    for name, theirs in model.named_parameters():
        value = ours.weights[name]
        if theirs.dim() == 1 or name == "distilbert.embeddings.position_embeddings.weight":
            torch.testing.assert_close(value, theirs, rtol=0, atol=1e-7)
        else:
            assert value.std().item() == pytest.approx(theirs.std().item(), rel=4 / value.numel() ** 0.5), (
                name
            )
            assert torch.equal(value.any(1), theirs.any(1)), name


def test_fresh_weights_are_normal_and_depend_on_seed_and_name_alone(probe, tmp_path):
    write_config(tmp_path, vocab_size=20_000, initializer_range=1, tie_word_embeddings=False)
    weights = probe(tmp_path, "causal_lm", piece=10**6).weights
    assert_same_bits(probe(tmp_path, "causal_lm", piece=997).weights, weights)
    words = weights["transformer.wte.weight"].flatten().double()
    assert torch.equal(
        probe(tmp_path, "regression").weights["transformer.wte.weight"].flatten(), words.float()
    )

    chance = 1 / math.sqrt(len(words))
    # Kolmogorov and Smirnov's statistic, at a significance of 0.001.
    assert (
        torch.special.ndtr(words.sort().values) - torch.linspace(0, 1, len(words))
    ).abs().max() < 2 * chance
    assert words.pow(4).mean().item() == pytest.approx(3, abs=40 * chance)
    reseeded = probe(tmp_path, "causal_lm", seed=1).weights["transformer.wte.weight"]
    for other in (words.roll(1), weights["lm_head.weight"], reseeded):
        assert (words * other.flatten()).mean().abs() < 4 * chance
