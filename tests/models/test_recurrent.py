"""The built-in GRU and LSTM against torch.nn's."""

import pytest
import torch
from support.jobs import VOCABULARY
from support.models import Refused, assert_matches, assert_near_fp32, assert_same_bits, make_batch
from support.recurrent import Recurrent, save_recurrent, write_recurrent_config

pytestmark = pytest.mark.parametrize("kind", ["gru", "lstm"])

TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0}
DEEP = {"num_layers": 3, "bidirectional": True}


def batch_for(fields, task, lengths):
    batch = make_batch("rnn", task, lengths)
    if "vocab_size" not in fields:
        batch["features"] = torch.randn(*batch.pop("input_ids").shape, fields["input_size"])
    return batch


@pytest.mark.parametrize(
    ("task", "fields"),
    [
        ("regression", {"input_size": 5}),
        ("classification", {"input_size": 1, "bias": False, "num_layers": 2}),
        ("classification", {"input_size": 5} | DEEP),
        ("classification", TOKENS | {"num_layers": 2, "dropout": 1}),
        ("regression", TOKENS | DEEP),
        ("causal_lm", TOKENS | {"input_size": 7, "num_layers": 2}),
        ("causal_lm", TOKENS | {"tie_word_embeddings": True}),
        ("masked_lm", TOKENS | DEEP),
    ],
    ids=str,
)
@pytest.mark.parametrize("lengths", [(5, 13, 1, 9), (23, 23)], ids=["ragged", "full"])
def test_logits_and_gradients_match(probe, tmp_path, kind, task, fields, lengths):
    model = save_recurrent(tmp_path, kind, task, **fields)
    ours = assert_matches(probe, tmp_path, model, task, batch_for(fields, task, lengths))
    assert_same_bits(ours.weights, dict(model.named_parameters()))
    assert ours.facts["features"] == (0 if "vocab_size" in fields else fields["input_size"])
    assert probe(ours.output).facts["saved_task"] == task


def test_padding_anywhere_is_passed_over(probe, tmp_path, kind):
    fields = {"input_size": 5} | DEEP
    save_recurrent(tmp_path, kind, "regression", **fields)
    batch = batch_for(fields, "regression", (9, 4))
    order = torch.tensor([8, 0, 1, 7, 6, 2, 3, 5, 4])
    moved = {key: value.clone() for key, value in batch.items()}
    for key in ("features", "attention_mask"):
        moved[key][1] = batch[key][1, order]
    plain, scattered = (probe(tmp_path, "regression", rows).gradients for rows in (batch, moved))
    torch.testing.assert_close(scattered, plain)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_16_bit_gradients_stay_close_over_many_steps(probe, tmp_path, kind, dtype):
    write_recurrent_config(tmp_path, kind, num_layers=2, **TOKENS)
    assert_near_fp32(
        probe, tmp_path, "causal_lm", make_batch(kind, "causal_lm", [300, 200] * 4, words=4), dtype
    )


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_recomputation_gives_the_same_bits(probe, tmp_path, kind, dtype):
    fields = write_recurrent_config(tmp_path, kind, input_size=5, dropout=0.3, **DEEP)
    batch = batch_for(fields, "regression", (9, 4))
    first, recomputed, reseeded = (
        probe(tmp_path, "regression", batch, dtype=dtype, **change)
        for change in ({}, {"recompute": True}, {"dropout_seed": 1})
    )
    assert_same_bits(recomputed.gradients, first.gradients)
    assert recomputed.loss == first.loss != reseeded.loss
    owners = [arrival["name"].replace("bias", "weight") for arrival in reversed(first.arrivals)]
    assert owners == [name.replace("bias", "weight") for name in first.parameters]


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("fields", [{}, DEEP], ids=["plain", "deep"])
@pytest.mark.parametrize("recompute", [False, True])
def test_the_estimate_is_near_the_peak(probe, tmp_path, kind, dtype, fields, recompute):
    fields = write_recurrent_config(tmp_path, kind, input_size=32, hidden_size=64, **fields)
    batch = batch_for(fields, "classification", [48] * 32)
    ours = probe(
        tmp_path, "classification", batch, dtype=dtype, recompute=recompute, measure=True, piece=10**6
    )
    assert ours.estimated_bytes == pytest.approx(ours.peak_bytes, rel=0.1)
    assert ours.leaked_bytes == 0


def test_fresh_weights_are_drawn_as_torch_draws_them(probe, tmp_path, kind):
    config = write_recurrent_config(tmp_path, kind, hidden_size=64, **TOKENS, **DEEP)
    weights = probe(tmp_path, "masked_lm", piece=10**6).weights
    torch.manual_seed(0)
    for name, theirs in Recurrent(config, "masked_lm").named_parameters():
        noise = 4 / theirs.numel() ** 0.5
        assert weights[name].std().item() == pytest.approx(theirs.std().item(), rel=noise), name
        assert weights[name].mean().abs() < noise * theirs.std(), name
        if name != "embedding.weight":
            assert weights[name].abs().max().item() == pytest.approx(theirs.abs().max().item(), rel=noise), (
                name
            )


@pytest.mark.parametrize(
    ("task", "fields", "message"),
    [
        ("regression", {}, "input_size is null.*vocab_size"),
        ("regression", {"input_size": 3, "proj_size": 2}, "proj_size is 2"),
        ("regression", {"input_size": 3, "num_layers": 0}, "num_layers is 0"),
        ("causal_lm", {"input_size": 3}, "feature vectors can only do classification or regression"),
        ("causal_lm", TOKENS | DEEP, "bidirectional=false"),
        ("masked_lm", TOKENS, "bidirectional=true"),
        ("causal_lm", TOKENS | {"input_size": 3, "tie_word_embeddings": True}, "input_size of 13"),
    ],
)
def test_a_bad_field_is_named(probe, tmp_path, kind, task, fields, message):
    write_recurrent_config(tmp_path, kind, **fields)
    with pytest.raises(Refused, match=message):
        probe(tmp_path, task)
