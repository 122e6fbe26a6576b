"""Models from transformers train as they are."""

import pytest
import torch
from python.architectures import ARCHITECTURES, build, tokens
from python.training import Pass, Unsharded, check, every_stage, start, train

# A layer's weights are several units, and the budget holds less than one layer.
BUDGET = {"reduce_bucket_size": 700, "stage3_max_live_parameters": 1400}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture_at_stage_3(world, name):
    check(*build(name), stage=3, steps=2, zero=BUDGET)


@pytest.mark.parametrize("world", [2])
@pytest.mark.parametrize("stage,precision", [(1, "fp32"), (2, "fp16"), (3, "bf16")])
@pytest.mark.parametrize("name", ["llava", "mixtral", "resnet", "t5", "vit", "whisper"])
def test_other_stages_and_precisions(world, name, stage, precision):
    check(*build(name), stage, precision, steps=1, zero=BUDGET)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(world, reentrant):
    model, loss = build("llama", use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check(model, loss, stage=3, steps=2, zero=BUDGET)


@every_stage
def test_generation_of_a_different_length_on_each_rank(world, stage):
    model, loss = build("llama")
    reference = Unsharded(model).train(loss, [0])
    engine = train(start(model, stage), loss, [0]).eval()
    Pass(0, engine.global_rank)
    prompt, length = tokens(3), [2, 9, 0][engine.global_rank]
    if length:
        options = {
            "min_new_tokens": length,
            "max_new_tokens": length,
            "attention_mask": torch.ones_like(prompt),
        }
        assert engine.generate(prompt, **options).equal(reference.masters.generate(prompt, **options))
    reference.train(loss, [1]).assert_matches(train(engine.train(), loss, [1]))
