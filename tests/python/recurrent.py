"""The reported GRU: 16 features, a hidden size of 16, sequences of 32, a linear head and MSE."""

import torch
from torch import nn


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(16, 16, batch_first=True)
        self.head = nn.Linear(16, 1)

    def forward(self, sequences):
        return self.head(self.gru(sequences)[0][:, -1])


def forecast_batch(at):
    return at.randn(4, 32, 16), at.randn(4, 1).half().float()


def forecast_loss(model, at):
    """Under the engine nothing is cast by hand."""
    sequences, targets = forecast_batch(at)
    return nn.functional.mse_loss(model(sequences) if at.sharded else model(sequences).float(), targets)


def adam(model):
    """With this epsilon the size of the gradient matters."""
    return torch.optim.Adam(model.parameters(), lr=1e-2, eps=1e-2)
