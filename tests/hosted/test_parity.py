"""Jobs on models that are not built in follow a plain loop over transformers and PEFT."""

import pytest
from hosted.plain_loop import Case, sweep
from support import simulated
from support.parity import TOLERANCE

PACKED, LORA, RECOMPUTED = {"packing": True}, {"use_peft": True}, {"gradient_checkpointing": True}
ROUTER_LOSS = {"changes": {"output_router_logits": True, "router_aux_loss_coef": 0.1}}
# At the usual rate some weights move so little that one rounding of fp32 is over 1e-4 of their update, and
# the plain loop differs that much from itself on reordered rows.
FASTER = {"learning_rate": 0.25}

QUICK = [
    ("mixtral", "causal_lm", 3, 2, ROUTER_LOSS | RECOMPUTED),
    ("qwen3_moe", "causal_lm", 3, 1, LORA | PACKED),
]
ARCHITECTURES = [
    ("mixtral", "causal_lm", {}),
    ("qwen3_moe", "causal_lm", LORA),
    ("gemma2", "causal_lm", {}),
    ("gemma3", "causal_lm", LORA | {"lora_target_modules": ["q_proj", "v_proj"]}),
    ("mamba", "causal_lm", {}),
    ("jamba", "causal_lm", RECOMPUTED),
    ("glm4_moe", "causal_lm", {}),
    ("gpt_oss", "causal_lm", {}),
    ("phi3", "causal_lm", LORA),
    ("gpt_neox", "classification", LORA),
    ("modernbert", "masked_lm", FASTER),
    ("electra", "regression", FASTER),
    ("t5", "seq2seq", {}),
    ("bart", "seq2seq", LORA | FASTER),
]
# Each runs at every stage and on one to three ranks, and a causal one both packed and not.
WIDE = [
    (
        name,
        task,
        stage,
        1 + (i + stage) % 3,
        keys | (PACKED if task == "causal_lm" and (i + stage) % 2 else {}),
    )
    for i, (name, task, keys) in enumerate(ARCHITECTURES)
    for stage in range(4)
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
