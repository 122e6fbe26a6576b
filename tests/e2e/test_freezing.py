"""freeze_parameters on a built-in model."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.jobs import Job, shardrun


@pytest.mark.parametrize("stage", [1, 3])
def test_the_frozen_set_may_change_when_a_run_continues(tmp_path, stage):
    job = Job(tmp_path, zero_stage=stage, lr_scheduler_type="constant", weight_decay=0.1)

    def train(steps, *patterns):
        job.update(max_steps=steps, freeze_parameters=list(patterns)).train()
        return load_file(job.output / "model.safetensors")

    def unchanged(before, after):
        return {name for name in before if np.array_equal(before[name], after[name])}

    first = train(2, "h.0")
    second = train(4, "lm_head", "h.1.*.bias")
    assert "continuing from" in job.console
    biases = {name for name in first if ".h.1." in name and name.endswith("bias")}
    assert unchanged(first, second) == {"transformer.wte.weight"} | biases
    assert f"agree for all {len(first) - 7} parameters" in shardrun("verify", job.file, "--bf16")
    assert not unchanged(second, train(6))
