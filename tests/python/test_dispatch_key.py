"""The parts of PyTorch that read dispatch keys by themselves work beside the interceptor's."""

import warnings

import pytest
import torch
from python.training import assert_same, mlp, start
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

pytestmark = [pytest.mark.parametrize("world", [2]), pytest.mark.parametrize("stage", [0, 3])]


def test_the_old_constructors_take_a_parameters_type(world, stage):
    model = mlp()
    start(model, stage, "bf16")
    weight = model[0].weight
    assert_same(weight.data.new(2, 3).zero_(), torch.zeros(2, 3, dtype=torch.bfloat16))
    assert_same(weight.new_tensor([1, 2]), torch.tensor([1, 2], dtype=torch.bfloat16))
    assert weight.type() == "torch.BFloat16Tensor"


def test_higher_order_operators_run(world, stage):
    warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
    engine = start(mlp(), stage)
    with torch.no_grad():
        heads = engine(torch.randn(3, 1, 2, 4, 16)).unbind()
        torch.testing.assert_close(flex_attention(*heads), scaled_dot_product_attention(*heads))
        assert_same(torch.cond(heads[0].isfinite().all(), torch.sin, torch.cos, heads[:1]), heads[0].sin())
