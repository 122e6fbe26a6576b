"""One program run twice: on an engine, and in plain PyTorch on every rank's rows."""

import copy

import shardrun
import torch
import torch.distributed as dist
from python.training import config, mlp, sgd, square


def rows(step, rank):
    return torch.randn(4, 16, generator=torch.Generator().manual_seed(100 * step + rank))


def mean_square(model, inputs):
    return square(model(inputs))


class Plain:
    """A program gets this, or its subclass, and must not be able to tell them apart."""

    def __init__(self, model, optimizer):
        self.model = model
        self.optimizer = optimizer(model)

    def backward(self, step, loss=mean_square):
        world = dist.get_world_size()
        total = sum(loss(self.model, rows(step, rank)) for rank in range(world)) / world
        total.backward()
        return total.detach()

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, steps, loss=mean_square):
        for step in steps:
            self.backward(step, loss)
            self.step()

    def weights(self):
        return copy.deepcopy(self.model.state_dict())


class Sharded(Plain):
    """`loop` says whose calls it makes: the engine's, or PyTorch's."""

    def __init__(self, model, optimizer, stage, loop="engine", **keys):
        super().__init__(model, optimizer)
        self.loop = loop
        self.engine = shardrun.initialize(
            model=model, optimizer=self.optimizer, config=config(stage, **keys)
        )[0]

    def backward(self, step, loss=mean_square):
        own = loss(self.engine if self.loop == "engine" else self.model, rows(step, dist.get_rank()))
        self.engine.backward(own) if self.loop == "engine" else own.backward()
        total = own.detach().clone()
        dist.all_reduce(total)
        return total / dist.get_world_size()

    def step(self):
        self.engine.step() if self.loop == "engine" else super().step()

    def weights(self):
        return self.engine.full_state_dict()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-6)


def compare(program, stage, model=mlp, optimizer=sgd, **keys):
    """What the program returns, and the weights that it leaves, must be the same. Returns the sharded run."""
    start = model()
    results = []
    for run in (Plain(copy.deepcopy(start), optimizer), Sharded(start, optimizer, stage, **keys)):
        torch.manual_seed(1)
        results.append({"result": program(run), "weights": run.weights()})
    assert_close(results[1], results[0])
    return run
