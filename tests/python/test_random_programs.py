"""Seeded random programs of reads, writes, gradient edits, freezes, saves and loads match plain PyTorch.

SHARDRUN_TEST_PROGRAMS sets how many run for each stage and number of ranks.
"""

import copy
import math
import os
import random

import torch
import torch.distributed as dist
from python.training import every_stage, square
from python.twins import Plain, Sharded, assert_close
from torch import nn, optim

PROGRAMS = int(os.environ.get("SHARDRUN_TEST_PROGRAMS", "5"))
LENGTH = 50
# A large eps keeps the last bit of a tiny gradient from deciding an update.
OPTIMIZERS = [
    lambda parameters: optim.SGD(parameters, 0.05, momentum=0.9, weight_decay=0.01),
    lambda parameters: optim.AdamW(parameters, 0.01, eps=1e-2),
    lambda parameters: optim.RMSprop(parameters, 0.001, eps=1e-2, momentum=0.5),
    lambda parameters: optim.Adam(parameters, 0.01, eps=1e-2, amsgrad=True),
]


class Model(nn.Module):
    """It has an embedding whose rows move alone, a tied weight, and layers that a pass may leave out."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(96, 16)
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))
        self.layers[3].weight = self.layers[1].weight
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, inputs, layers):
        hidden = inputs + self.embedding((inputs[:, 0].abs() * 1000).long() % 96)
        for index in layers:
            hidden = self.layers[index](hidden).tanh()
        return hidden * self.scale


class Program:
    """Each operation returns what it has seen. The same seed makes the same choices on every run and rank."""

    def __init__(self, run, seed, folder):
        self.run, self.model, self.folder = run, run.model, folder
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.saved = None

    def parameter(self):
        return self.random.choice(list(self.model.parameters()))

    def some_parameters(self):
        parameters = list(self.model.parameters())
        return self.random.sample(parameters, self.random.randint(1, len(parameters)))

    def noise(self, like):
        return 0.1 * torch.randn(like.shape, generator=self.generator)

    def on_one_rank_or_all(self, read):
        rank = self.random.choice([None, *range(dist.get_world_size())])
        return read() if rank in (None, dist.get_rank()) else None

    def backward(self):
        choices = [self.random.choices(range(4), k=3) for _ in range(8)]

        def loss(model, inputs):
            # The ranks take different paths.
            return square(model(inputs, choices[int(inputs[0, 0].abs() * 1000) % 8]))

        return self.run.backward(self.random.randrange(1000), loss)

    def step(self):
        self.run.step()
        self.model.zero_grad()

    def train(self):
        return [self.backward(), self.step()]

    def zero_grad(self):
        target = self.random.choice(
            [self.model, self.run.optimizer, self.model.layers[1], self.model.embedding]
        )
        target.zero_grad(set_to_none=self.random.random() < 0.7)

    def read_weight(self):
        parameter = self.parameter()
        return self.on_one_rank_or_all(lambda: parameter.detach().clone())

    def read_gradient(self):
        parameter = self.parameter()
        read = self.random.choice([torch.clone, torch.norm, torch.sum, lambda g: g.norm(math.inf)])
        return self.on_one_rank_or_all(lambda: None if parameter.grad is None else read(parameter.grad))

    def read_state(self):
        parameter = self.parameter()
        return self.on_one_rank_or_all(lambda: copy.deepcopy(self.run.optimizer.state.get(parameter) or {}))

    def write_weight(self):
        parameter = self.parameter()
        noise = self.noise(parameter)
        writes = [
            lambda: parameter.mul_(0.9),
            lambda: parameter.data.add_(noise),
            lambda: parameter.view(-1)[::3].fill_(0.25),
            lambda: parameter.clamp_(-0.2, 0.2),
        ]
        with torch.no_grad():
            self.random.choice(writes)()

    def swap_weights(self):
        kept = copy.deepcopy(self.model.state_dict())
        self.model.load_state_dict({name: values * 0.5 for name, values in kept.items()})
        with torch.no_grad():
            seen = self.model(self.noise(torch.empty(2, 16)), [0, 3])
        self.model.load_state_dict(kept)
        return seen

    def edit_gradient(self):
        parameter = self.parameter()
        noise = self.noise(parameter)
        edit = self.random.choice(
            [
                lambda gradient: gradient.mul_(2),
                lambda gradient: gradient.add_(noise),
                lambda gradient: gradient.view(-1)[1::2].zero_(),
                lambda gradient: gradient.add_(parameter.detach(), alpha=0.1),
            ]
        )
        if parameter.grad is not None:
            edit(parameter.grad)

    def set_gradient(self):
        parameter = self.parameter()
        parameter.grad = self.random.choice([None, self.noise(parameter)])

    def clip(self):
        if self.random.random() < 0.3:
            with_gradients = [p for p in self.some_parameters() if p.grad is not None]
            return nn.utils.clip_grad_value_(with_gradients, 0.01) if with_gradients else None
        return nn.utils.clip_grad_norm_(self.some_parameters(), 0.05, self.random.choice([1, 2, 3, math.inf]))

    def freeze_or_unfreeze(self):
        parameter = self.parameter()
        parameter.requires_grad_(parameter is self.model.scale or not parameter.requires_grad)

    def regroup(self):
        """A checkpoint fits only as many groups as it had, so a parameter moves between the two."""
        source, target = self.random.sample(self.run.optimizer.param_groups, 2)
        if len(source["params"]) > 1:
            target["params"].append(source["params"].pop(self.random.randrange(len(source["params"]))))

    def reset_state(self):
        self.run.optimizer.state.pop(self.parameter(), None)

    def save(self):
        state = self.run.optimizer.state
        self.saved = (
            self.run.weights(),
            {p: copy.deepcopy(state[p]) for p in self.model.parameters() if p in state},
        )
        if isinstance(self.run, Sharded):
            self.folder /= "next"
            self.run.engine.save_checkpoint(self.folder)

    def load(self):
        self.model.zero_grad()
        if self.saved is None:
            return
        if isinstance(self.run, Sharded):
            self.run.engine.load_checkpoint(self.folder)
            return
        self.model.load_state_dict(self.saved[0])
        self.run.optimizer.state.clear()
        self.run.optimizer.state.update({p: copy.deepcopy(entry) for p, entry in self.saved[1].items()})


WEIGHTS = {
    **dict.fromkeys(["backward", "train", "read_gradient", "edit_gradient", "freeze_or_unfreeze"], 3),
    **dict.fromkeys(["step", "clip", "write_weight", "set_gradient"], 2),
    **dict.fromkeys(["zero_grad", "read_weight", "read_state", "swap_weights"], 1),
    **dict.fromkeys(["regroup", "reset_state", "save", "load"], 1),
}


def check(seed, stage, folder):
    choose = random.Random(seed)
    kind, loop = choose.choice(OPTIMIZERS), choose.choice(["engine", "plain"])
    operations = choose.choices(list(WEIGHTS), list(WEIGHTS.values()), k=LENGTH)
    torch.manual_seed(seed)
    model = Model()
    for parameter in list(model.parameters())[1:]:
        parameter.requires_grad_(choose.random() < 0.7)

    def optimizer(model):
        parameters = list(model.parameters())
        return kind([{"params": parameters[:4]}, {"params": parameters[4:], "lr": 0.002}])

    plain = Program(Plain(copy.deepcopy(model), optimizer), seed, folder)
    sharded = Program(Sharded(model, optimizer, stage, loop), seed, folder)
    for index, name in enumerate([*operations, "train"]):
        try:
            assert_close(getattr(sharded, name)(), getattr(plain, name)())
        except Exception as error:
            raise AssertionError(
                f"seed {seed}, with the {loop} loop, after {operations[: index + 1]}"
            ) from error
    assert_close({seed: sharded.run.weights()}, {seed: plain.run.weights()})
    sharded.run.engine.destroy(keep_weights=False)


@every_stage
def test_random_programs(world, stage, tmp_path):
    for index in range(PROGRAMS):
        seed = 100 * index + 10 * world + stage
        check(seed, stage, tmp_path / str(seed))
