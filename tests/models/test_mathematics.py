"""The built-in models against transformers itself: loss, gradients, dropout and memory."""

import math

import pytest
import torch
from safetensors.torch import save_file
from support.models import (
    DROPOUTS,
    EVERY_HEAD,
    HARDLY,
    LANGUAGE_MODELS,
    RELATIVES,
    ROOMY,
    Refused,
    assert_matches,
    assert_near_fp32,
    assert_same_bits,
    assert_same_gradients,
    load_export,
    make_batch,
    pretrained,
    write_config,
)


@pytest.mark.parametrize(("kind", "task"), EVERY_HEAD)
@pytest.mark.parametrize("lengths", [(13, 5, 1, 9), (23, 23)], ids=["ragged", "full"])
@pytest.mark.parametrize("dropout", [0, HARDLY])
def test_loss_and_gradients_match(probe, tmp_path, kind, task, lengths, dropout):
    model = pretrained(tmp_path, kind, task, **dict.fromkeys(DROPOUTS[kind], dropout))
    assert_matches(probe, tmp_path, model, task, make_batch(kind, task, lengths))


DEBERTA_SWITCHES = [
    {"share_att_key": False},
    {"share_att_key": False, "pos_att_type": ["c2p"]},
    {"share_att_key": False, "pos_att_type": "P2C", "norm_rel_ebd": "none"},
    {"pos_att_type": ["p2c"], "norm_rel_ebd": "none"},
    {"pos_att_type": "c2p"},
    {"pos_att_type": None},
    {"pos_att_type": ["none"]},
    {"relative_attention": False, "position_biased_input": True},
    {"position_buckets": -1, "max_relative_positions": 5},
    {"position_buckets": -1, "max_relative_positions": -1},
    {"position_buckets": 5, "max_relative_positions": -1},
    {"position_buckets": 8, "max_relative_positions": 33},  # Distance 8 is on the edge of a bucket.
    {"position_biased_input": True, "type_vocab_size": 2, "embedding_size": 9},
    {"conv_kernel_size": 3},
    {"conv_kernel_size": 5, "conv_groups": 2, "conv_act": "gelu", "layer_norm_eps": 0.1},
    {"conv_kernel_size": 3, "num_hidden_layers": 1},
    {"max_position_embeddings": 4},
]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
ROTATIONS = [
    {"rope_theta": 50},
    {"rope_parameters": {"rope_type": "default", "rope_theta": 50}},
    {"rope_scaling": {"type": "linear", "factor": 2.5}, "rope_theta": 500},
    {"rope_scaling": {"type": "dynamic", "factor": 3.0}},
    {"rope_scaling": {"rope_type": "dynamic", "factor": 3.0}, "max_position_embeddings": 5},
    {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 40}, "max_position_embeddings": 320},
    {"rope_parameters": LLAMA3 | {"rope_theta": 100.0}},
    {"rope_scaling": YARN},
    {"rope_scaling": YARN | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False, "attention_factor": 0.8}},
    {
        "rope_scaling": YARN | {"factor": None, "mscale": 2.0, "mscale_all_dim": 0.5},
        "max_position_embeddings": 512,
    },
    {"rope_parameters": YARN, "original_max_position_embeddings": 900},
]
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
    ("roberta", "causal_lm", {"is_decoder": True}),
    ("roberta", "masked_lm", {"pad_token_id": 7, "hidden_act": "relu", "layer_norm_eps": 0.1}),
    ("xlm-roberta", "masked_lm", {}),
    ("xlm-roberta", "classification", {"pad_token_id": 1}),
    *[("deberta-v2", "masked_lm", fields) for fields in DEBERTA_SWITCHES],
    (
        "deberta-v2",
        "classification",
        {"pooler_hidden_act": "tanh", "pooler_hidden_size": 22, "embedding_size": 9},
    ),
    ("deberta-v2", "classification", {"conv_kernel_size": 3, "conv_act": "gelu", "attention_head_size": 11}),
    ("llama", "causal_lm", {"tie_word_embeddings": True, "num_key_value_heads": None, "rms_norm_eps": 0.1}),
    ("llama", "causal_lm", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    ("llama", "causal_lm", {"hidden_act": "relu"}),
    ("llama", "causal_lm", {"head_dim": 10, "num_key_value_heads": 1, "pad_token_id": None}),
    *[("llama", "causal_lm", {"head_dim": 16} | fields) for fields in ROTATIONS],
    ("mistral", "causal_lm", {"sliding_window": 4, "head_dim": 8}),
    ("mistral", "causal_lm", {"sliding_window": 1, "attention_dropout": HARDLY}),
    ("mistral", "classification", {"sliding_window": None}),
    ("qwen3", "causal_lm", {"tie_word_embeddings": True}),
    ("qwen3", "classification", {"head_dim": 10, "attention_bias": True, "rms_norm_eps": 0.1}),
    ("qwen3", "causal_lm", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    ("qwen2", "classification", {"sliding_window": 4, "max_window_layers": 0}),
    ("qwen2", "causal_lm", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    (
        "qwen2",
        "causal_lm",
        {
            "use_sliding_window": True,
            "sliding_window": 12,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
]


@pytest.mark.parametrize(("kind", "task", "fields"), VARIATIONS, ids=str)
def test_config_fields_are_honoured(probe, tmp_path, kind, task, fields):
    model = pretrained(tmp_path, kind, task, **fields)
    ours = assert_matches(probe, tmp_path, model, task, make_batch(kind, task))
    assert_same_bits(load_export(ours.output, task).state_dict(), model.state_dict())


def test_debertas_newer_head_projects_with_the_word_embedding(probe, tmp_path):
    model = pretrained(tmp_path, "deberta-v2", "masked_lm", legacy=False, tie_word_embeddings=False)
    ours = assert_matches(probe, tmp_path, model, "masked_lm", make_batch("deberta-v2", "masked_lm"))
    assert_same_bits(load_export(ours.output, "masked_lm").state_dict(), model.state_dict())


def test_debertas_published_buckets_over_long_rows(probe, tmp_path):
    fields = {"position_buckets": 256, "max_relative_positions": -1, "max_position_embeddings": 512}
    model = pretrained(tmp_path, "deberta-v2", "masked_lm", num_hidden_layers=1, **fields)
    assert_matches(probe, tmp_path, model, "masked_lm", make_batch("deberta-v2", "masked_lm", (600, 200)))


@pytest.mark.parametrize(("kind", "task"), LANGUAGE_MODELS)
def test_rows_of_one_token(probe, tmp_path, kind, task):
    batch = {key: value[..., :1] for key, value in make_batch(kind, task, (3, 3)).items()}
    batch["labels"] = torch.tensor([2, 0])
    assert_matches(probe, tmp_path, pretrained(tmp_path, kind, "classification"), "classification", batch)


@pytest.mark.parametrize(("kind", "task"), LANGUAGE_MODELS)
@pytest.mark.parametrize("recompute", [False, True])
def test_one_layer_trains_when_all_else_is_frozen(probe, tmp_path, kind, task, recompute):
    write_config(tmp_path, kind)
    whole = probe(tmp_path, task, make_batch(kind, task)).gradients
    part = probe(tmp_path, task, make_batch(kind, task), trained=".0.", recompute=recompute).gradients
    assert_same_bits(part, {name: gradient for name, gradient in whole.items() if ".0." in name})


def test_every_activation_on_offer_matches(probe, tmp_path):
    with pytest.raises(Refused, match="use one of") as refusal:
        probe(write_config(tmp_path, activation_function="prelu"))
    names = str(refusal.value).split("use one of ")[1].split(", ")
    assert {"gelu", "gelu_new", "relu", "silu"} < set(names)
    for name in names:
        model = pretrained(tmp_path, "gpt2", "causal_lm", activation_function=name, n_layer=1)
        assert_matches(probe, tmp_path, model, "causal_lm", make_batch("gpt2", "causal_lm"))


@pytest.mark.parametrize(
    ("kind", "task"), [*LANGUAGE_MODELS, ("gpt2", "classification"), ("deberta-v2", "classification")]
)
@pytest.mark.parametrize("dropout", [0, HARDLY])
def test_padding_on_the_left_or_inside_a_row(probe, tmp_path, kind, task, dropout):
    model = pretrained(tmp_path, kind, task, **dict.fromkeys(DROPOUTS[kind], dropout))
    batch = {key: value.flip(-1) for key, value in make_batch(kind, task).items()}
    batch["attention_mask"][0, 4] = 0
    if kind not in ("gpt2", "llama"):
        batch["attention_mask"][2] = 0
    assert_matches(probe, tmp_path, model, task, batch)


@pytest.mark.parametrize(
    ("kind", "task", "fields"),
    [
        ("gpt2", "causal_lm", {}),
        ("mistral", "causal_lm", {"sliding_window": 3}),
        ("deberta-v2", "masked_lm", {"conv_kernel_size": 3}),
    ],
)
def test_labels_on_padding_are_predicted_as_transformers_does(probe, tmp_path, kind, task, fields):
    batch = make_batch(kind, task)
    batch["labels"] = batch["input_ids"]
    assert_matches(probe, tmp_path, pretrained(tmp_path, kind, task, **fields), task, batch)


@pytest.mark.parametrize(
    ("kind", "task", "fields"),
    [
        ("bert", "masked_lm", {}),
        ("gpt2", "causal_lm", {}),
        ("mistral", "causal_lm", {"sliding_window": 70}),
    ],
)
@pytest.mark.parametrize("dropout", [0, HARDLY])
@pytest.mark.parametrize("side", ["right", "left"])
def test_long_rows(probe, tmp_path, kind, task, fields, dropout, side):
    """Without dropout they go to LibTorch's attention, as on a GPU."""
    dropouts = dict.fromkeys(DROPOUTS[RELATIVES.get(kind, kind)], dropout)
    model = pretrained(tmp_path, kind, task, max_position_embeddings=520, **fields, **dropouts)
    batch = make_batch(kind, task, (520, 3, 130))
    if side == "left":
        batch = {key: value.flip(-1) for key, value in batch.items()}
    assert_matches(probe, tmp_path, model, task, batch)


@pytest.mark.parametrize(("kind", "task"), [("bert", "masked_lm"), ("mistral", "causal_lm")])
def test_a_long_row_does_not_pad_the_short_ones(probe, tmp_path, kind, task):
    window = {"sliding_window": 540} if kind == "mistral" else {}
    model = pretrained(tmp_path, kind, task, max_position_embeddings=800, **window)
    assert_matches(probe, tmp_path, model, task, make_batch(kind, task, (3, 530, 800, 40, 700)))
    alone, beside = (
        probe(tmp_path, task, make_batch(kind, task, lengths), measure=True, piece=10**6).peak_bytes
        for lengths in ([800], [800] + [4] * 20)
    )
    assert beside < 1.5 * alone


@pytest.mark.parametrize(("kind", "task"), LANGUAGE_MODELS)
def test_padding_takes_no_memory(probe, tmp_path, kind, task):
    write_config(tmp_path, kind, **ROOMY[kind])
    full, ragged = (
        probe(tmp_path, task, make_batch(kind, task, lengths), measure=True, piece=10**6).peak_bytes
        for lengths in ([128] * 16, [128] + [8] * 15)
    )
    assert ragged < full / 4


@pytest.mark.parametrize("kind", ["bert", "distilbert"])
@pytest.mark.parametrize("task", ["classification", "masked_lm"])
@pytest.mark.parametrize("layers", [0, 1])
def test_an_encoder_of_hardly_any_layers_picks_its_tokens(probe, tmp_path, kind, task, layers):
    model = pretrained(tmp_path, kind, task, num_hidden_layers=layers)
    assert_matches(probe, tmp_path, model, task, make_batch(kind, task))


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
    positions = {"n_positions" if kind == "gpt2" else "max_position_embeddings": 129}
    write_config(tmp_path, kind, initializer_range=0.1, **positions, **dict.fromkeys(DROPOUTS[kind], dropout))
    # Few words, so that rows repeat, and the terms of each sum agree instead of cancelling.
    batch = make_batch(kind, task, [128, 100] * 32, words=4)
    if task == "regression":
        batch["labels"] += 3
    assert_near_fp32(probe, tmp_path, task, batch, dtype)


@pytest.mark.parametrize(("kind", "task"), LANGUAGE_MODELS[1:3])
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


@pytest.mark.parametrize(("kind", "task"), [LANGUAGE_MODELS[i] for i in (1, 2, 4, 5)])
def test_gradients_under_dropout_are_those_of_the_loss(probe, tmp_path, kind, task):
    pretrained(tmp_path, kind, task, **dict.fromkeys(DROPOUTS[kind], 0.3))
    batch = make_batch(kind, task)
    middle = probe(tmp_path, task, batch)
    slope = math.hypot(*(gradient.norm() for gradient in middle.gradients.values()))
    losses = []
    for step in (-0.002, 0.002):
        moved = {
            name: value + step / slope * middle.gradients[name] for name, value in middle.weights.items()
        }
        save_file(moved, tmp_path / "model.safetensors")
        losses.append(probe(tmp_path, task, batch).loss)
    assert (losses[1] - losses[0]) / 0.004 == pytest.approx(slope, rel=2e-3)


@pytest.mark.parametrize(("kind", "task"), LANGUAGE_MODELS)
@pytest.mark.parametrize(("dtype", "threads"), [("fp32", 1), ("fp32", 2), ("bf16", 2), ("fp16", 1)])
@pytest.mark.parametrize("attention_dropout", [0, 0.1])
def test_reruns_and_recomputation_give_the_same_bits(
    probe, tmp_path, kind, task, dtype, threads, attention_dropout
):
    (field,) = (name for name in DROPOUTS[kind] if name.startswith(("attention", "attn")))
    branch = {"conv_kernel_size": 3, "share_att_key": attention_dropout > 0} if kind == "deberta-v2" else {}
    write_config(tmp_path, kind, **{field: attention_dropout}, **branch)
    # Enough tokens for operators to split their work between threads.
    batch = make_batch(kind, task, [23, 17] * (1 if threads == 1 else 40))
    first, again, recomputed, reseeded = (
        probe(tmp_path, task, batch, dtype=dtype, threads=threads, **change)
        for change in ({}, {}, {"recompute": True}, {"dropout_seed": 1})
    )
    for other in (again, recomputed):
        assert (other.loss, other.next_random) == (first.loss, first.next_random)
        assert_same_bits(other.gradients, first.gradients)
    assert (reseeded.loss != first.loss) == (kind != "llama" or attention_dropout > 0)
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
def test_a_tied_embedding_has_one_gradient_at_a_time(probe, tmp_path, kind, task):
    words = 20_000
    write_config(tmp_path, kind, vocab_size=words, tie_word_embeddings=True, **ROOMY[kind])
    ours = probe(tmp_path, task, make_batch(kind, task, [8]), measure=True, piece=10**6)
    assert 1 < ours.peak_bytes / (4 * words * 64) < 1.3
