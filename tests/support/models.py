"""Tiny transformers models, and comparisons of ours with them."""

import json
import re

import pytest
import torch
import transformers
from support import jobs
from support.jobs import VOCABULARY

# The newest PyTorch lacks it, and transformers' DeBERTa decorates some plain functions with it.
if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function

DECODER = {
    "hidden_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "intermediate_size": 37,
    "max_position_embeddings": 23,
}
# As in the published DeBERTa-v3 models, but with buckets and a range that short rows exceed.
RELATIVE = {
    "relative_attention": True,
    "position_biased_input": False,
    "pos_att_type": "p2c|c2p",
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "position_buckets": 8,
    "max_relative_positions": 11,
}
TINY = jobs.TINY | {
    "roberta": jobs.TINY["bert"] | {"max_position_embeddings": 24},
    "deberta-v2": jobs.TINY["bert"] | RELATIVE,
    "llama": DECODER,
}
# These differ too little from one above to go through every test.
RELATIVES = {"xlm-roberta": "roberta", "mistral": "llama", "qwen2": "llama", "qwen3": "llama"}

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
    "roberta": ["hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"],
    "deberta-v2": ["hidden_dropout_prob", "attention_probs_dropout_prob", "pooler_dropout", "cls_dropout"],
    "llama": ["attention_dropout"],
}
LANGUAGE_MODELS = [
    ("bert", "masked_lm"),
    ("distilbert", "masked_lm"),
    ("gpt2", "causal_lm"),
    ("roberta", "masked_lm"),
    ("deberta-v2", "masked_lm"),
    ("llama", "causal_lm"),
]
EVERY_HEAD = LANGUAGE_MODELS + [(kind, task) for kind in TINY for task in ("classification", "regression")]
ROOMY = {
    "bert": {"hidden_size": 64, "intermediate_size": 256, "max_position_embeddings": 128},
    "distilbert": {"dim": 64, "hidden_dim": 256, "max_position_embeddings": 128},
    "gpt2": {"n_embd": 64, "n_inner": None, "n_positions": 128},
    "roberta": {"hidden_size": 64, "intermediate_size": 256, "max_position_embeddings": 132},
    "deberta-v2": {
        "hidden_size": 64,
        "intermediate_size": 256,
        "position_buckets": 64,
        "max_relative_positions": 128,
    },
    "llama": {"hidden_size": 64, "intermediate_size": 176, "max_position_embeddings": 128},
}
CLASSES = ["no", "maybe", "yes"]
# Drops nothing, but takes the path of attention with dropout.
HARDLY = 1e-12

QUERY_BIASES = {"key.bias": "query.bias", "k_lin.bias": "q_lin.bias", "key_proj.bias": "query_proj.bias"}
KEY_BIASES = re.compile("|".join(QUERY_BIASES))

torch.set_num_threads(1)


class Refused(Exception):
    pass


def auto_class(task):
    return getattr(transformers, AUTO_CLASSES[task])


def write_config(folder, kind="gpt2", **fields):
    """As jobs.write_config, for every architecture that transformers has."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": kind,
        "vocab_size": VOCABULARY,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 1,
    }
    (folder / "config.json").write_text(json.dumps(config | TINY[RELATIVES.get(kind, kind)] | fields))
    return folder


def pretrained(folder, kind, task, **fields):
    """Saves a tiny model, without dropout unless asked, whose biases and norms are random too."""
    labels = {"num_labels": 1 if task == "regression" else len(CLASSES)}
    write_config(folder, kind, **dict.fromkeys(DROPOUTS[RELATIVES.get(kind, kind)], 0) | labels | fields)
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
    if kind in ("bert", "roberta", "deberta-v2"):
        batch["token_type_ids"] = torch.randint(2, real.shape)
    batch["labels"] = {
        "classification": torch.arange(len(lengths)) % len(CLASSES),
        "regression": torch.randn(len(lengths)),
        "causal_lm": ids.where(real, -100),
        "masked_lm": torch.randint(words, real.shape).where(real & (torch.rand(real.shape) < 0.4), -100),
    }[task]
    return batch


def reference_pass(model, task, batch):
    """The summed loss, and the logits and label of each of its terms."""
    logits, labels = (output := model(**batch)).logits, batch["labels"]
    if task == "causal_lm":
        logits, labels = logits[:, :-1], labels[:, 1:]
    terms = labels != -100
    return output.loss * terms.sum(), logits[terms], labels[terms]


def assert_same_gradients(ours, model):
    theirs = {name: value.grad for name, value in model.named_parameters() if value.grad is not None}
    # A tied weight is saved under the embedding's name, which need not be the first that it has.
    if "lm_head.decoder.weight" in theirs.keys() - ours.keys():
        theirs["roberta.embeddings.word_embeddings.weight"] = theirs.pop("lm_head.decoder.weight")
    assert ours.keys() == theirs.keys()
    # Some gradients, such as the keys' bias's, are zero but for rounding.
    noise = 1e-6 * max(gradient.norm() for gradient in theirs.values())
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).norm() <= 2e-5 * gradient.norm() + noise, name


def assert_matches(probe, folder, model, task, batch):
    ours = probe(folder, task, batch, logits=True)
    loss, *_ = reference_pass(model.train(), task, batch)
    loss.backward()
    assert ours.loss == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradients(ours.gradients, model)
    loss, logits, labels = reference_pass(model.eval(), task, batch)
    assert ours.eval_loss == pytest.approx(loss.item(), rel=1e-5)
    assert (torch.tensor(ours.logits) - logits.flatten()).norm() <= 1e-5 * logits.norm()
    assert task == "regression" or ours.correct == (logits.argmax(1) == labels).sum()
    assert ours.notes == []
    return ours


def assert_near_fp32(probe, folder, task, batch, dtype):
    rounding = {"bf16": 2**-8, "fp16": 2**-11}[dtype]
    narrow = probe(folder, task, batch, dtype=dtype, piece=10**6)
    wide = probe(narrow.output, task, batch, piece=10**6)
    assert narrow.loss == pytest.approx(wide.loss, rel=2 * rounding)
    for name, gradient in wide.gradients.items():
        # The keys' bias has no effect, so its terms cancel; they are of the size of the queries' bias's.
        scale = wide.gradients[KEY_BIASES.sub(lambda found: QUERY_BIASES[found[0]], name)]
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
