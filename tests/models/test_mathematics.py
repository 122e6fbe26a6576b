"""The built-in models against transformers itself: loss, gradients, dropout and memory."""

import math

import pytest
import torch
from safetensors.torch import save_file
from support.jobs import write_config
from support.models import (
    DROPOUTS,
    EVERY_HEAD,
    HARDLY,
    LANGUAGE_MODELS,
    ROOMY,
    Refused,
    assert_matches,
    assert_near_fp32,
    assert_same_bits,
    assert_same_gradients,
    load_export,
    make_batch,
    pretrained,
)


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
