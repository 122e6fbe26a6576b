"""TRL's trainers on two ranks, unedited, against the same script in one process without DeepSpeed.

All runs share their processes. With SHARDRUN_TEST_ALL_TRL=1 there are more of them, at every stage.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.jobs import DEADLINE, shardrun
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    PreTrainedTokenizerFast,
)

pytestmark = [
    pytest.mark.skipif(not find_spec("trl") or not find_spec("peft"), reason="needs trl and peft"),
    pytest.mark.xdist_group("trl"),
    pytest.mark.no_asan("plain Python cannot load the module"),
]

SCRIPT = Path(__file__).with_name("trl_runs.py")
SYNC = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.5}
PRECOMPUTE = {"precompute_ref_log_probs": True}
REENTRANT = {"gradient_checkpointing_kwargs": {"use_reentrant": True}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
QUICK = {
    "sft-lora": {"kind": "SFT", "lora": {"modules_to_save": ["norm"]}},
    "dpo-synced": {"kind": "DPO", "reference": True, "args": SYNC},
    "dpo-lora-precomputed": {"kind": "DPO", "lora": {}, "args": PRECOMPUTE},
    "grpo-reward-model": {"kind": "GRPO", "reward_model": True, "args": {"beta": 0.1}},
    # Its checkpoint comes before the last of the three steps that share a batch of completions.
    "grpo-synced": {
        "kind": "GRPO",
        "args": SYNC | {"beta": 0.1, "num_iterations": 3, "max_completion_length": 24},
    },
}
MORE = {
    "sft": {"kind": "SFT", "by_name": True, "args": REENTRANT},
    "sft-dora": {"kind": "SFT", "lora": {"use_dora": True}},
    "dpo-precomputed": {"kind": "DPO", "args": PRECOMPUTE},
    "dpo-lora": {"kind": "DPO", "lora": {}, "args": REENTRANT},
    "dpo-offloaded": {"kind": "DPO", "by_name": True, "zero": OFFLOAD},
    "grpo-lora-ungathered": {
        "kind": "GRPO",
        "lora": {},
        "args": {"beta": 0.1, "ds3_gather_for_generation": False},
    },
}


def choose_runs(everything):
    """A run that is `like` another has that one's plain run for its reference."""
    runs = {}
    for name, run in (QUICK | MORE if everything else QUICK).items():
        runs[name] = run | {"stage": 3}
        if everything or name == "sft-lora" or "synced" in name:
            runs[f"{name}-resumed"] = run | {"stage": 3, "like": name, "resume": name}
        for stage in range("zero" in run, 3) if everything else ():
            runs[f"{name}-stage{stage}"] = run | {"stage": stage, "like": name}
    return runs


RUNS = choose_runs(bool(os.environ.get("SHARDRUN_TEST_ALL_TRL")))


def write_models(folder):
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(24)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")
    config = LlamaConfig(
        vocab_size=24,
        hidden_size=32,
        intermediate_size=37,
        num_hidden_layers=2,
        num_attention_heads=2,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
        initializer_range=0.2,
        num_labels=1,
    )
    torch.manual_seed(0)
    for name in ("policy", "reference", "reward"):
        kind = LlamaForSequenceClassification if name == "reward" else LlamaForCausalLM
        kind(config).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    write_models(folder)
    (folder / "runs.json").write_text(json.dumps(RUNS))
    plain = [sys.executable, SCRIPT, folder, "plain"]
    subprocess.run(plain, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, timeout=DEADLINE)
    shardrun("run", "--engine", "shardrun", "--nproc_per_node", 2, SCRIPT, folder, "sharded", cwd=folder)
    return folder


def results(folder):
    (weights,) = folder.glob("*model.safetensors")
    return json.loads((folder / "facts.json").read_text()), load_file(weights)


@pytest.mark.parametrize("name", RUNS)
def test_a_trainer_ends_with_the_weights_of_its_plain_run(name, folder):
    run = RUNS[name]
    facts, weights = results(folder / "sharded" / name)
    wanted_facts, wanted = results(folder / "plain" / run.get("like", name))
    first, second = facts["draws"]
    assert (facts["stage"], len(first)) == (run["stage"], 2 if "resume" in run else 4)
    assert run["kind"] != "GRPO" or first != second, "the ranks should generate different lengths"
    assert facts["lengths"] == wanted_facts["lengths"]
    assert min(facts["norms"]) > 0.01
    for key in ("losses", "norms"):
        assert facts[key] == pytest.approx(wanted_facts[key], rel=1e-4, abs=1e-5)
    torch.testing.assert_close(weights, wanted, rtol=0, atol=2e-5)
