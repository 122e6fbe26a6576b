"""Jobs on models that are not built in follow a plain loop over transformers and PEFT.

Each rank spends seconds on importing transformers, so the wide sweep runs only under SHARDRUN_SWEEP=1.
"""

import os

import pytest
from hosted.plain_loop import Case

sweep = pytest.mark.skipif(not os.environ.get("SHARDRUN_SWEEP"), reason="set SHARDRUN_SWEEP=1")
PACKED, LORA, RECOMPUTED = {"packing": True}, {"use_peft": True}, {"gradient_checkpointing": True}
ROUTER_LOSS = {"changes": {"output_router_logits": True, "router_aux_loss_coef": 0.1}}

QUICK = [
    ("mixtral", "causal_lm", 3, 2, ROUTER_LOSS | RECOMPUTED),
]
WIDE = [
    ("gemma2", "causal_lm", 0, 1, {}),
    ("mamba", "causal_lm", 3, 2, {}),
    ("modernbert", "masked_lm", 2, 2, {}),
    ("gemma3", "causal_lm", 3, 1, {}),
]


def named(cases, *marks):
    return [pytest.param(*case, id="-".join(map(str, (*case[:4], *case[4]))), marks=marks) for case in cases]


@pytest.mark.parametrize(("model_type", "task", "stage", "ranks", "keys"), named(QUICK) + named(WIDE, sweep))
def test_a_job_follows_the_plain_loop(tmp_path, model_type, task, stage, ranks, keys):
    Case(tmp_path, model_type, task, stage, ranks, **keys).check()
