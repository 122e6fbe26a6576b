"""DeBERTa-v2 at stage 3 in fp16, from unedited scripts, against a plain PyTorch loop in fp32."""

import json
from pathlib import Path

import pytest
import torch
from facade.deberta import EPSILON, RATE, ROWS, STEPS, load
from support.jobs import shardrun
from transformers import DebertaV2Config, DebertaV2ForSequenceClassification

SCRIPT = Path(__file__).with_name("deberta.py")
RANKS = 2
# Sixteen roundings of fp16, as in the other tests of 16-bit training.
TOLERANCE = 2**-7
DEEPSPEED = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16, "hysteresis": 2},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    **dict.fromkeys(("gradient_clipping", "train_batch_size", "train_micro_batch_size_per_gpu"), "auto"),
}
YAML = f"""\
compute_environment: LOCAL_MACHINE
deepspeed_config:
  gradient_accumulation_steps: 1
  gradient_clipping: 1.0
  zero_stage: 3
  zero3_save_16bit_model: true
distributed_type: DEEPSPEED
mixed_precision: fp16
num_processes: {RANKS}
use_cpu: false
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deberta")
    torch.manual_seed(0)
    config = DebertaV2Config(
        vocab_size=51,
        hidden_size=32,
        pooler_hidden_size=32,
        intermediate_size=37,
        num_hidden_layers=2,
        num_attention_heads=2,
        relative_attention=True,
        position_buckets=8,
        pos_att_type=["p2c", "c2p"],
        norm_rel_ebd="layer_norm",
        share_att_key=True,
        position_biased_input=False,
        conv_kernel_size=3,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    DebertaV2ForSequenceClassification(config).half().float().save_pretrained(folder / "model")
    rows = [
        {"input_ids": ids, "attention_mask": (torch.arange(12) < 5 + index % 8).long(), "labels": ids[0] % 2}
        for index, ids in enumerate(torch.randint(1, 51, (STEPS * ROWS * RANKS, 12)))
    ]
    torch.save(rows, folder / "rows.pt")
    (folder / "deepspeed.json").write_text(json.dumps(DEEPSPEED))
    (folder / "accelerate.yaml").write_text(YAML)
    return folder


def plain_weights(folder):
    model = load(folder / "model").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, eps=EPSILON, weight_decay=0)
    for batch in torch.utils.data.DataLoader(torch.load(folder / "rows.pt"), batch_size=ROWS * RANKS):
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def flat(weights):
    return torch.cat([weights[name].float().flatten() for name in sorted(weights)])


@pytest.mark.parametrize(
    ("line", "outputs"),
    [
        ([f"--num_processes={RANKS}", SCRIPT, "deepspeed.json"], ["trainer-json"]),
        (["--config_file=accelerate.yaml", SCRIPT], ["loop-yaml", "trainer-yaml"]),
    ],
    ids=["json", "yaml"],
)
def test_the_weights_change_as_in_plain_pytorch(line, outputs, folder):
    shardrun("run", *line, cwd=folder, env={"HF_HOME": str(folder), "CUDA_VISIBLE_DEVICES": ""})
    first, wanted = flat(load(folder / "model").state_dict()), flat(plain_weights(folder))
    for output in outputs:
        assert json.loads((folder / output / "facts.json").read_text()) == [RANKS, 3, True, 0]
        # The file has the weights in fp16, so the reference is rounded too.
        error = flat(load(folder / output).state_dict()) - wanted.half().float()
        assert error.norm() <= TOLERANCE * (wanted - first).norm(), output
