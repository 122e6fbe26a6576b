"""The loss of a long batch, whose logits are made a chunk at a time."""

import pytest
from support.models import LANGUAGE_MODELS, ROOMY, assert_matches, assert_near_fp32, make_batch, pretrained


def long_batch(kind, task, **options):
    """More than two chunks of labelled tokens, and a short last one."""
    return make_batch(kind, task, (21, 17) * (90 if task == "masked_lm" else 35), **options)


@pytest.mark.parametrize(("kind", "task"), LANGUAGE_MODELS)
@pytest.mark.parametrize("tied", [True, False])
def test_loss_and_gradients_match(probe, tmp_path, kind, task, tied):
    model = pretrained(tmp_path, kind, task, tie_word_embeddings=tied)
    assert_matches(probe, tmp_path, model, task, long_batch(kind, task))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_16_bits_stay_near_fp32(probe, tmp_path, dtype):
    pretrained(tmp_path, "gpt2", "causal_lm")
    assert_near_fp32(probe, tmp_path, "causal_lm", long_batch("gpt2", "causal_lm"), dtype)


def test_the_whole_logits_never_exist(probe, tmp_path):
    words = 20_000
    pretrained(tmp_path, "gpt2", "causal_lm", vocab_size=words, num_hidden_layers=1, **ROOMY["gpt2"])
    batch = make_batch("gpt2", "causal_lm", (23,) * 200, words=words)
    reply = probe(tmp_path, "causal_lm", batch, measure=True, piece=10**6)
    assert reply.peak_bytes < 0.3 * 4 * words * 22 * 200
    assert reply.estimated_bytes == pytest.approx(reply.peak_bytes, rel=0.15)
