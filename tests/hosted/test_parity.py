"""Jobs on models that are not built in follow a plain loop over transformers and PEFT."""

import pytest
from hosted.plain_loop import Case, sweep
from support import simulated
from support.parity import TOLERANCE

PACKED, LORA, RECOMPUTED = {"packing": True}, {"use_peft": True}, {"gradient_checkpointing": True}
ROUTER_LOSS = {"changes": {"output_router_logits": True, "router_aux_loss_coef": 0.1}}

QUICK = [
    ("mixtral", "causal_lm", 3, 2, ROUTER_LOSS | RECOMPUTED),
    ("qwen3_moe", "causal_lm", 3, 1, LORA | PACKED),
]
WIDE = [
    ("gemma2", "causal_lm", 0, 3, PACKED),
    ("gemma3", "causal_lm", 3, 1, LORA | {"lora_target_modules": ["q_proj", "v_proj"]}),
    ("mamba", "causal_lm", 3, 2, PACKED),
    ("jamba", "causal_lm", 2, 1, PACKED | RECOMPUTED),
    ("glm4_moe", "causal_lm", 1, 2, {}),
    ("gpt_oss", "causal_lm", 2, 1, {}),
    ("phi3", "causal_lm", 1, 1, LORA),
    ("gpt_neox", "classification", 2, 1, LORA),
    ("modernbert", "masked_lm", 2, 2, {}),
    ("electra", "regression", 0, 1, {}),
    ("t5", "seq2seq", 3, 3, {}),
    ("bart", "seq2seq", 0, 1, LORA),
]


def named(cases, *marks):
    return [pytest.param(*case, id="-".join(map(str, (*case[:4], *case[4]))), marks=marks) for case in cases]


@pytest.mark.parametrize(("model_type", "task", "stage", "ranks", "keys"), named(QUICK) + named(WIDE, sweep))
def test_a_job_follows_the_plain_loop(tmp_path, model_type, task, stage, ranks, keys):
    Case(tmp_path, model_type, task, stage, ranks, **keys).check()


@sweep
def test_a_job_in_bf16_stays_near_the_plain_loop(tmp_path):
    Case(tmp_path, "gemma2", "causal_lm", stage=3, ranks=1, bf16=True, **PACKED).check(TOLERANCE["bf16"])


@sweep
def test_a_job_on_a_simulated_gpu_follows_the_plain_loop(tmp_path):
    case = Case(tmp_path, "gemma2", "causal_lm", stage=3, ranks=1, device="cuda", **PACKED | RECOMPUTED)
    case.check(env=simulated.environment(gpus=1))
