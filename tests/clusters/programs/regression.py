"""The model and the data of the scripts in this folder, none of which knows about shardrun."""

import torch

BATCH = 12


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


def loss_at(model, step, rank=0, world_size=1):
    inputs = torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(step))[rank::world_size]
    return torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True).sin())


def train_alone(steps):
    model = make_model()
    optimizer = make_optimizer(model)
    for step in range(steps):
        optimizer.zero_grad()
        loss_at(model, step).backward()
        optimizer.step()
    return model.state_dict()
