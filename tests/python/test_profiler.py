"""PyTorch's profiler around an engine."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from python.training import assert_same, mlp, sgd, square, start
from support.jobs import DEADLINE
from torch.profiler import profile

OPERATORS = {"aten::linear", "aten::addmm", "aten::mm", "aten::tanh_backward", "aten::_foreach_add"}


def passes(model):
    loss = square(model(torch.ones(3, 16)))
    loss.backward()
    with torch.no_grad():
        return loss.detach(), torch._foreach_add(list(model.parameters()), 1.0)


def operands(profiler, path):
    profiler.export_chrome_trace(str(path))
    events = [event for event in json.loads(path.read_text())["traceEvents"] if event["name"] in OPERATORS]
    keys = ("Input Dims", "Input Strides", "Input type")
    return [(event["name"], *(event["args"][key] for key in keys)) for event in events]


def flops(profiler):
    return sum(event.flops for event in profiler.events() if event.name in OPERATORS)


@pytest.mark.parametrize("world", [2])
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("more", [{}, {"profile_memory": True, "with_stack": True}], ids=["shapes", "all"])
def test_shapes_and_flops_are_those_of_the_plain_model(world, stage, more, tmp_path):
    options = {"record_shapes": True, "with_flops": True, "acc_events": True} | more
    model = mlp()
    plain = copy.deepcopy(model)
    with profile(**options) as reference:
        expected = passes(plain)
        sgd(plain).step()
    engine = start(model, stage)
    with profile(**options) as profiler:
        assert_same(passes(model), expected)
        engine.optimizer.step()
    path = tmp_path / f"{engine.global_rank}.json"
    assert operands(profiler, path) == operands(reference, path)
    assert flops(profiler) == flops(reference) > 0
    engine.destroy()


EARLY = """
import torch, shardrun
model = torch.nn.Linear(4, 5)
config = {"train_batch_size": 1, "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
with torch.profiler.profile(record_shapes=True, with_stack=True) as profiler:
    shardrun.initialize(model=model, config=config)
    model(torch.ones(3, 4))
print(next(event.input_shapes for event in profiler.events() if event.name == "aten::linear"))
"""


def test_it_may_start_before_the_engine():
    printed = subprocess.check_output([sys.executable, "-c", EARLY], text=True, timeout=DEADLINE)
    assert printed.splitlines()[-1] == "[[3, 4], [5, 4], [5]]"
