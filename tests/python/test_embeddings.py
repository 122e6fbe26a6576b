"""Embeddings, of which only the rows in use are gathered and reduced."""

import pytest
import torch
from python.training import Unsharded, check, every_precision, every_stage, mlp, square, start, train
from torch import nn
from torch.utils.checkpoint import checkpoint

ROWS = 301


class Embedded(nn.Module):
    """A shard of its embedding ends inside a row."""

    def __init__(self, width=12, **options):
        super().__init__()
        self.embedding = nn.Embedding(ROWS, width, **options)
        self.body = nn.Sequential(nn.Linear(width, 16), mlp(2), nn.Linear(16, width))

    def forward(self, ids):
        return self.body(self.embedding(ids))


def ids(count=12):
    """With repeats, and with the rows on either side of every shard's end."""
    edges = torch.tensor([0, 106, 106, 159, 160, 213, ROWS - 1])
    return torch.cat([torch.randint(ROWS, (count,)), edges[torch.rand(7) < 0.7]])


def plain(model, _at):
    return square(model(ids()))


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, weight_decay=0.1)


@every_stage
@every_precision
@pytest.mark.parametrize("accumulation", [1, 3])
def test_rows_train_as_the_whole_embedding_does(world, stage, precision, accumulation):
    check(
        Embedded(padding_idx=106), plain, stage, precision, accumulation=accumulation, gradient_clipping=0.05
    )


def many_or_few(model, at):
    """Whole gradients and rows, in either order within a step, across steps and across ranks."""
    return square(model(ids(2000 if (at.step + 2 * at.index + at.rank) % 5 == 0 else 3)))


def some_ranks_only(model, at):
    uses = (at.step + at.rank) % 3 == 0 and at.step != 1
    return square(model(ids()) if uses else model.body(at.randn(4, 12)))


def twice_and_tied(model, _at):
    hidden = model(ids()).mean(0) + model.embedding(ids(4).int().view(-1, 1))
    return square(hidden @ model.embedding.weight.T)


def recomputed(model, _at):
    return square(checkpoint(model, ids(), use_reentrant=False))


def scaled_in_place(model, _at):
    return square(model.body(model.embedding(ids()).mul_(3)))


def no_rows(model, at):
    return model.embedding(torch.zeros(0, 3, dtype=torch.long)).sum() + square(model.body(at.randn(4, 12)))


def gradient_penalty(model, _at):
    loss = square(model(ids()))
    (gradient,) = torch.autograd.grad(loss, model.embedding.weight, create_graph=True)
    return loss + 100 * gradient.square().sum()


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    "name",
    [
        "many_or_few",
        "some_ranks_only",
        "twice_and_tied",
        "recomputed",
        "scaled_in_place",
        "no_rows",
        "gradient_penalty",
    ],
)
def test_any_use_of_an_embedding(world, stage, name):
    check(Embedded(), globals()[name], stage, steps=6, accumulation=2, gradient_clipping=0.05)


@pytest.mark.parametrize(
    "options",
    [{"max_norm": 1.0}, {"scale_grad_by_freq": True}, {"width": 7}, {"width": 256}, {"padding_idx": -1}],
    ids=str,
)
def test_options_of_an_embedding(world, options):
    def same_rows(model, _at):
        return square(model(torch.tensor([[3, 3, 200], [ROWS - 1, 160, 3]])))

    check(Embedded(**options), same_rows, 3)


@pytest.mark.parametrize("device", ["cpu", "nvme"])
def test_offloaded_rows(world, device, tmp_path):
    offload = dict.fromkeys(
        ["offload_optimizer", "offload_param"], {"device": device, "nvme_path": str(tmp_path)}
    )
    check(Embedded(), many_or_few, 3, "bf16", adam, steps=6, accumulation=2, zero=offload)


def test_rows_wait_for_the_whole_gradient_of_another_rank(world, tmp_path):
    def many_on_one_rank(model, at):
        return square(model(ids(2000 if at.rank == 0 else 3)))

    offload = {"offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path)}}
    check(Embedded(), many_on_one_rank, 2, zero=offload)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_hook_sees_and_changes_the_whole_gradient(world, stage):
    def only_new_words(gradient):
        return gradient * (torch.arange(ROWS) >= 150)[:, None]

    model = Embedded()
    reference = Unsharded(model)
    for embedding in (model.embedding, reference.masters.embedding):
        embedding.weight.register_hook(only_new_words)
    reference.train(plain).assert_matches(train(start(model, stage), plain))


def test_a_frozen_embedding(world):
    model = Embedded()
    model.embedding.requires_grad_(False)
    check(model, plain, 3)


def test_a_key_outside_the_embedding_is_pytorchs_error(world):
    engine = start(Embedded(), 3)
    with pytest.raises(IndexError):
        engine(torch.tensor([1, ROWS]))
