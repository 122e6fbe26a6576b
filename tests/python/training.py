"""Trains one model under the engine and in plain PyTorch, and compares the final weights."""

import copy
from dataclasses import dataclass

import pytest
import shardrun
import torch
import torch.distributed as dist
from torch import nn

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LOSS_SCALE = 256
# Of the distance that a parameter moved. The two sides add in different orders, and in 16 bits a master that
# differs in its last bit may round to another weight: a few units of the type's precision.
TOLERANCE = {"fp32": 2e-4, "bf16": 4e-2, "fp16": 1e-2}

every_stage = pytest.mark.parametrize("stage", [0, 1, 2, 3], ids="stage{}".format)
every_precision = pytest.mark.parametrize("precision", TYPES)


def config(stage, precision="fp32", zero=None, **keys):
    """At stage 3 the budget is about two of the tests' layers, so every pass evicts."""
    budget = {
        "reduce_bucket_size": 400,
        "stage3_max_live_parameters": 800,
        "stage3_prefetch_bucket_size": 400,
        "stage3_param_persistence_threshold": 0,
    }
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0,
        "fp16": {"enabled": precision == "fp16", "loss_scale": LOSS_SCALE},
        "bf16": {"enabled": precision == "bf16"},
        "zero_optimization": {"stage": stage} | budget | (zero or {}),
    } | keys


def sgd(model):
    """Adam would hide a gradient of the wrong size. The decay shows an update that should not be."""
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)


def mlp(layers=4):
    return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(16, 16), nn.Tanh())))


def square(outputs):
    return (outputs.float() - 0.5).square().mean()


def mlp_loss(model, at):
    return square(model(at.randn(4, 16)))


@dataclass
class Pass:
    """One rank's micro-batch. Making it seeds PyTorch, so data and dropout follow from it alone."""

    step: int
    rank: int
    index: int = 0
    sharded: bool = True
    dtype: torch.dtype = torch.float32

    def __post_init__(self):
        torch.manual_seed(10_000 * self.step + 100 * self.rank + self.index)

    def randn(self, *shape):
        """In fp32 for the engine, which converts it where it meets a weight."""
        return torch.randn(shape).to(self.dtype)


def start(model, stage, precision="fp32", optimizer=sgd, **keys):
    return shardrun.initialize(
        model=model, optimizer=optimizer(model), config=config(stage, precision, **keys)
    )[0]


def train(engine, loss=mlp_loss, steps=range(3)):
    for step in steps:
        for index in range(engine.gradient_accumulation_steps()):
            engine.backward(loss(engine, Pass(step, engine.global_rank, index)))
            engine.step()
    return engine


class Unsharded:
    """One process that makes every rank's passes: fp32 masters, and a copy in the compute type."""

    def __init__(self, model, precision="fp32", optimizer=sgd, scheduler=None, clip=0, accumulation=1):
        self.masters = copy.deepcopy(model)
        self.initial = copy.deepcopy(model.state_dict())
        self.precision = precision
        self.optimizer = optimizer(self.masters)
        self.scheduler = scheduler and scheduler(self.optimizer)
        self.clip = clip
        self.accumulation = accumulation

    def train(self, loss=mlp_loss, steps=range(3), passes=None):
        """`passes` gives each rank's number of micro-batches, if not the accumulation steps."""
        for step in steps:
            self.backward(loss, step, passes)
            self.norm = nn.utils.clip_grad_norm_(self.masters.parameters(), self.clip or torch.inf).item()
            self.optimizer.step()
            self.optimizer.zero_grad()
            if self.scheduler:
                self.scheduler.step()
        return self

    def backward(self, loss, step, passes=None):
        dtype, world = TYPES[self.precision], dist.get_world_size()
        model = self.masters if dtype == torch.float32 else copy.deepcopy(self.masters).to(dtype)
        for name, buffer in model.named_buffers():
            # Buffers keep their values, but PyTorch refuses fp32 running statistics beside 16-bit weights.
            if not hasattr(model.get_submodule(name.rpartition(".")[0]), "track_running_stats"):
                buffer.data = self.masters.get_buffer(name)
        scale = LOSS_SCALE if dtype == torch.float16 else 1
        for rank in range(world):
            for index in range(passes[rank] if passes else self.accumulation):
                value = loss(model, Pass(step, rank, index, sharded=False, dtype=dtype))
                (value.float() * (scale / self.accumulation)).backward()
                if model is not self.masters:
                    self._take_gradients(model, scale)
        # Only now, since a third would round in a pass that runs in 16 bits.
        for master in self.masters.parameters():
            if master.grad is not None:
                master.grad /= world

    def _take_gradients(self, model, scale):
        for master, parameter in zip(self.masters.parameters(), model.parameters(), strict=True):
            if parameter.grad is not None:
                master.grad = parameter.grad.float() / scale + (0 if master.grad is None else master.grad)
                parameter.grad = None

    def assert_matches(self, weights):
        """Takes an engine or a state dict."""
        weights = weights.full_state_dict() if isinstance(weights, shardrun.Engine) else weights
        assert weights.keys() == self.initial.keys(), weights.keys() ^ self.initial.keys()
        expected = dict(self.masters.named_parameters(remove_duplicate=False))
        moved = {name: (expected[name] - self.initial[name]).norm().item() for name in expected}
        assert max(moved.values()) > 0, "nothing was trained"
        for name, parameter in expected.items():
            if not parameter.requires_grad:
                # The engine keeps a frozen parameter in the compute type alone.
                dtype = TYPES[self.precision]
                assert weights[name].to(dtype).equal(parameter.to(dtype)), f"the frozen {name} changed"
                continue
            assert weights[name].dtype == torch.float32 and weights[name].shape == parameter.shape, name
            error = (weights[name] - parameter).norm().item()
            rounding = 4 * torch.finfo().eps * parameter.norm().item() + 1e-8
            allowed = TOLERANCE[self.precision] * moved[name] + rounding
            assert error <= allowed, f"{name} moved by {moved[name]:.3g}, and is off by {error:.3g}"


def check(model, loss, stage, precision="fp32", optimizer=sgd, steps=3, accumulation=1, **keys):
    """Returns the trained engine."""
    reference = Unsharded(model, precision, optimizer, None, keys.get("gradient_clipping", 0), accumulation)
    reference.train(loss, range(steps))
    engine = start(model, stage, precision, optimizer, gradient_accumulation_steps=accumulation, **keys)
    reference.assert_matches(train(engine, loss, range(steps)))
    return engine


def assert_same(actual, expected):
    """Bit for bit."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
