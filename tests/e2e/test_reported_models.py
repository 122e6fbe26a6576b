"""The models and settings that people reported sharded training breaking on, against unsharded PyTorch."""

import io
import json
import random

import pytest
import torch
import transformers
from support import reference
from support.jobs import Job, shared, write_rows
from support.models import pretrained
from support.parity import TOLERANCE, Case, assert_follows
from support.recurrent import save_recurrent

STEPS = 8
BATCH = 12
# A large epsilon keeps Adam from blowing up the gradients that are only rounding.
EPSILON = 1e-3
# A unit for nearly every parameter, and room for little more than the one in use.
TIGHT = {
    "reduce_bucket_size": 100,
    "stage3_max_live_parameters": 800,
    "stage3_prefetch_bucket_size": 100,
    "stage3_param_persistence_threshold": 0,
}

pytestmark = pytest.mark.parametrize("ranks", [2, 3])


def job_on(folder, ranks, **keys):
    fixed = {"train_sampling_strategy": "sequential", "max_steps": STEPS, "save_strategy": "no"}
    return Job(folder, nproc_per_node=ranks, per_device_train_batch_size=BATCH // ranks, **fixed | keys)


def follow(job, model, optimizer, batches, clip):
    """A plain loop, at the job's rates, that passes over the steps whose fp16 gradients overflowed."""
    run = reference.Run(initial={name: value.detach().clone() for name, value in model.named_parameters()})
    assert sum(job.metrics("skipped")) <= STEPS // 2
    for step, batch in zip(job.metrics(), batches, strict=True):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        run.losses.append(loss.item())
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip).item()
        run.norms.append(step["grad_norm"] if step["skipped"] else norm)
        for group in optimizer.param_groups:
            group["lr"] = step["learning_rate"]
        if not step["skipped"]:
            optimizer.step()
    run.final = {name: value.detach() for name, value in model.named_parameters()}
    return run


def test_a_gru_in_fp16_with_both_offloads(tmp_path, ranks):
    model = save_recurrent(tmp_path / "model", "gru", "regression", input_size=16, hidden_size=16)
    features = torch.randn(STEPS * BATCH, 32, 16)
    targets = features[:, -4:].sum((1, 2)) / 8
    rows = [{"features": x.tolist(), "label": y.item()} for x, y in zip(features, targets, strict=True)]
    offload = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    job = job_on(
        tmp_path,
        ranks,
        task="regression",
        model_name_or_path=tmp_path / "model",
        train_file=write_rows(tmp_path / "rows.jsonl", rows),
        deepspeed={
            "fp16": {"enabled": True},
            "optimizer": {"type": "Adam", "params": {"lr": 1e-2, "eps": EPSILON}},
            "gradient_clipping": 1,
            "zero_optimization": {"stage": 3} | offload | TIGHT,
        },
    ).train()
    batches = [
        {"features": x, "labels": y} for x, y in zip(features.split(BATCH), targets.split(BATCH), strict=True)
    ]
    optimizer = torch.optim.Adam(model.parameters(), eps=EPSILON)
    assert_follows(job, follow(job, model, optimizer, batches, clip=1), TOLERANCE["fp16"])


class Paraphrases:
    """A folder like DeBERTa-v2's for MNLI, with spm.model and pytorch_model.bin, and rows like MRPC's."""

    def __init__(self, folder):
        sentencepiece = pytest.importorskip("sentencepiece")
        lines = [
            line
            for line in shared("data", "tinyshakespeare.txt").read_text().split("\n")[:900]
            if len(line) > 20
        ]
        self.model = folder / "model"
        classes = dict(enumerate(["CONTRADICTION", "NEUTRAL", "ENTAILMENT"]))
        fields = {"vocab_size": 300, "conv_kernel_size": 3, "conv_act": "gelu", "max_relative_positions": 30}
        model = pretrained(self.model, "deberta-v2", "classification", id2label=classes, **fields)
        (self.model / "model.safetensors").unlink()
        torch.save(model.state_dict(), self.model / "pytorch_model.bin")
        self.body = dict(model.deberta.named_parameters(prefix="deberta"))

        pieces = io.BytesIO()
        names = {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
        ids = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=pieces, vocab_size=290, minloglevel=2, **names, **ids
        )
        (self.model / "spm.model").write_bytes(pieces.getvalue())
        (self.model / "tokenizer_config.json").write_text('{"do_lower_case": false, "vocab_type": "spm"}')

        rng = random.Random(0)
        self.rows = [
            {"sentence1": rng.choice(lines), "sentence2": rng.choice(lines), "label": int(index % 4 > 0)}
            for index in range(STEPS * BATCH)
        ]
        self.keys = {
            "task": "classification",
            "model_name_or_path": self.model,
            "train_file": write_rows(folder / "rows.jsonl", self.rows),
            "ignore_mismatched_sizes": True,
        }
        # The new head's first values are shardrun's own draw.
        self.start = Job(
            folder / "start", nproc_per_node=1, max_steps=1, learning_rate=0, **self.keys
        ).train()

    def batches(self):
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        for first in range(0, len(self.rows), BATCH):
            columns = {key: [row[key] for row in self.rows[first : first + BATCH]] for key in self.rows[0]}
            tokens = tokenizer(columns["sentence1"], columns["sentence2"], padding=True, return_tensors="pt")
            yield {**tokens, "labels": torch.tensor(columns["label"])}


@pytest.fixture(scope="module")
def paraphrases(tmp_path_factory):
    return Paraphrases(tmp_path_factory.mktemp("deberta"))


@pytest.mark.parametrize("name", ["deberta_mrpc_zero3.json", "deberta_mrpc_accelerate.yaml"])
@pytest.mark.parametrize("tight", [False, True], ids=["as_it_is", "evicting"])
def test_deberta_in_fp16_with_a_new_head(paraphrases, tmp_path, ranks, name, tight):
    file = shared("configs", name)
    keys = {"deepspeed": file, "fp16": True} if name.endswith(".json") else {"accelerate_config": file}
    if tight:
        settings = json.loads(file.read_text()) if "deepspeed" in keys else {"gradient_clipping": "auto"}
        keys["deepspeed"] = settings | {"zero_optimization": settings.get("zero_optimization", {}) | TIGHT}
    keys |= {"learning_rate": 2e-3, "adam_epsilon": EPSILON, "warmup_steps": 2, "max_grad_norm": 1}
    job = job_on(tmp_path, ranks, **paraphrases.keys, **keys).train()
    assert "in fp16 at stage 3" in job.console and "classifier.weight ([3, 22] to [2, 22])" in job.console
    logs = "".join(path.read_text() for path in job.output.glob("logs/*"))
    assert "warn" not in (job.console + logs).lower() and len(job.console.splitlines()) <= 20

    model = reference.load(paraphrases.start.output, "classification").train()
    assert all(torch.equal(model.get_parameter(key), value) for key, value in paraphrases.body.items())
    optimizer = torch.optim.AdamW(model.parameters(), eps=EPSILON, weight_decay=0)
    assert_follows(job, follow(job, model, optimizer, paraphrases.batches(), clip=1), TOLERANCE["fp16"])
    assert reference.load(job.output, "classification").config.num_labels == 2


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_distilbert_in_bf16(tmp_path, ranks, stage):
    case = Case(tmp_path, "distilbert", "classification")
    # A ReLU within a rounding of zero passes all of its gradient or none, so keep the head's away from it.
    model = reference.load(case.model, "classification")
    model.pre_classifier.bias.data[::2] = 2.5
    model.pre_classifier.bias.data[1::2] = -2.5
    model.save_pretrained(case.model)
    job = case.job(
        tmp_path, stage, nproc_per_node=ranks, per_device_train_batch_size=BATCH // ranks, bf16=True
    )
    case.check(job, TOLERANCE["bf16"])
