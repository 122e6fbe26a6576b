"""A configuration's Muon against torch.optim.Muon, on the same gradients."""

import pytest
import shardrun
import torch
from torch import nn, optim

MATRICES = {
    "tall": (67, 19),
    "wide": (19, 67),
    "square": (33, 33),
    "row": (1, 40),
    "lora_A": (4, 33),
    "idle": (20, 20),
}
OTHERS = {
    "embed_tokens": (50, 8),
    "lm_head": (50, 8),
    "bias": (33,),
    "conv": (6, 5, 3),
    "experts_bias": (5, 12),
}
SHAPES = MATRICES | OTHERS | {"experts": (5, 18, 21)}


def values(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def gradients(step):
    return {name: value for name, value in values(step).items() if name != "idle" or step == 2}


def plain_run(steps):
    weights = values(0)
    split = weights | dict(enumerate(weights["experts"]))
    muon = optim.Muon([split[key] for key in [*MATRICES, *range(5)]], 0.02, weight_decay=0.1)
    adam = optim.AdamW([weights[name] for name in OTHERS], 3e-4, (0.9, 0.95), 1e-10, 0.1)
    for step in steps:
        given = gradients(step)
        given |= dict(enumerate(given.pop("experts")))
        for key, weight in split.items():
            weight.grad = given.get(key)
        muon.step()
        adam.step()
    return weights


def sharded(stage):
    model = nn.ParameterDict(values(0))
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "optimizer": {"type": "Muon", "params": {"weight_decay": 0.1}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1500},
    }
    return shardrun.initialize(model=model, config=config)[0]


def train(engine, steps):
    for step in steps:
        engine.backward(sum((engine.module[name] * value).sum() for name, value in gradients(step).items()))
        engine.step()


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_matches_pytorch_across_a_checkpoint(world, stage, tmp_path):
    first = sharded(stage)
    train(first, [1, 2])
    first.save_checkpoint(tmp_path)
    second = sharded(3 - stage)
    second.load_checkpoint(tmp_path)
    train(second, [3])
    assert list(second.optimizer.state[second.module["tall"]]) == ["momentum_buffer"]
    initial = values(0)
    for name, weight in plain_run([1, 2, 3]).items():
        found = shardrun.utils.safe_get_full_fp32_param(second.module[name])
        error = (found - weight).norm() / (weight - initial[name]).norm()
        # Most matrices agree to the last bits, but one other rounding to bf16 can grow to a part in 64.
        assert error < (1e-4 if name in OTHERS else 2e-2), (name, error)
