"""The reports of sharded training breaking on ordinary models, which the project began from."""

import dataclasses
import json
from typing import NamedTuple

import pytest
import shardrun
import torch
from python.architectures import build
from python.recurrent import Forecaster, adam, forecast_loss
from python.training import LOSS_SCALE, Unsharded, check, every_precision, every_stage, mlp, square, train
from support.jobs import shared
from torch import nn


def test_gru_in_fp16_at_stage_3_with_offload_and_the_users_adam(world):
    offload = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    check(Forecaster(), forecast_loss, 3, "fp16", adam, zero=offload)


@every_stage
@every_precision
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_recurrent_layers_with_a_hidden_state_of_the_users(world, stage, precision, kind):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = kind(16, 8, num_layers=2, bidirectional=True)

        def forward(self, inputs, state_type):
            self.rnn.flatten_parameters()
            state = torch.ones(4, 2, 8, dtype=state_type)
            return self.rnn(inputs.to(state_type), state if kind is nn.GRU else (state, state))[0]

    check(Model(), lambda model, at: square(model(at.randn(3, 2, 16), at.dtype)), stage, precision, steps=2)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_models_own_fp32_tensors_meet_16_bit_ones(world, stage, precision):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.expert, self.head = mlp(1), mlp(1), nn.Linear(16, 3)

        def forward(self, inputs, wide, narrow):
            hidden = self.first(inputs)
            attention = (hidden @ hidden.T + torch.full((4, 4), -9.0).triu(1)).softmax(-1)
            mixed, routed, rows = attention @ wide(hidden), torch.zeros(4, 16), torch.tensor([0, 2])
            routed[rows] = wide(self.expert(hidden[rows]))
            return self.head(narrow(mixed + routed))

    def loss(model, at):
        # Only the reference gets the casts that PyTorch asks for.
        wide, narrow = [nn.Identity()] * 2 if at.sharded else [torch.Tensor.float, lambda x: x.to(at.dtype)]
        logits = model(at.randn(4, 16), wide, narrow)
        return nn.functional.cross_entropy(wide(logits), torch.randint(3, (4,)), torch.tensor([1.0, 2, 3]))

    check(Model(), loss, stage, precision)


class Named(NamedTuple):
    values: torch.Tensor
    label: str


@dataclasses.dataclass(frozen=True)
class Record:
    values: torch.Tensor
    label: str


class Opaque:
    def __init__(self, values, label):
        self.values, self.label = values, label


class Boxed(nn.Module):
    """Takes a box and returns one."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, box):
        return type(box)(self.linear(box.values).tanh(), box.label)


@every_stage
@every_precision
@pytest.mark.parametrize("box", [Named, Record, Opaque])
def test_tensors_travel_between_layers_in_any_object(world, stage, precision, box):
    def loss(model, at):
        result = model(box(at.randn(4, 16), "text"))
        assert type(result) is box and result.label == "text"
        return square(result.values)

    check(nn.Sequential(*(Boxed() for _ in range(4))), loss, stage, precision)


@every_stage
def test_a_batch_carries_arbitrary_objects(world, stage):
    extras = {
        "object": object(),
        "names": ["a", None, b"b"],
        "type": Record,
        "ids": torch.arange(3),
        "set": {1},
    }
    extras["cycle"] = extras

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = mlp()

        def forward(self, batch):
            assert batch["extras"] is extras
            values = [batch["rows"][0], batch["named"].values, batch["record"].values]
            assert {value.dtype for value in values} == {batch["dtype"]}
            return self.layers(sum(values))

    def loss(model, at):
        rows = [at.randn(4, 16)]
        batch = {"rows": rows, "named": Named(rows[0], ""), "record": Record(rows[0], ""), "extras": extras}
        outputs = model(batch | {"dtype": at.dtype})
        assert rows[0].dtype == at.dtype, "the caller's batch was changed"
        return square(outputs)

    check(Model(), loss, stage, "bf16")


@every_stage
@every_precision
def test_a_module_returns_its_own_parameter(world, stage, precision):
    class Lender(nn.Linear):
        def forward(self, inputs):
            return inputs @ self.weight.T, self.bias

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.lender, self.layers = Lender(16, 16), mlp()

        def forward(self, inputs):
            hidden, bias = self.lender(inputs)
            return self.layers(hidden) + bias, self.lender.weight

    def loss(model, at):
        outputs, weight = model(at.randn(4, 16))
        return square(outputs) + square(weight)

    check(Model(), loss, stage, precision)


def test_deberta_in_fp16_with_a_new_head_under_its_reported_configuration(world, tmp_path):
    config = json.loads(shared("configs", "deberta_mrpc_zero3.json").read_text())
    # What the Trainer would put in place of "auto". The sizes stay "auto".
    config["fp16"] |= {"enabled": True, "initial_scale_power": LOSS_SCALE.bit_length() - 1}
    config["optimizer"]["params"] |= {"lr": 1e-3, "eps": 1e-4}
    config["scheduler"]["params"] = {"warmup_max_lr": 1e-3, "warmup_num_steps": 2, "total_num_steps": 6}
    config["zero_optimization"]["stage3_max_live_parameters"] = 800

    source, loss = build("deberta-v2", num_labels=3)
    source.save_pretrained(tmp_path)
    shardrun.barrier()
    model = type(source).from_pretrained(tmp_path, num_labels=2, ignore_mismatched_sizes=True).train()
    rates = [0, 0, 1, 1, 0.75]
    reference = Unsharded(
        model,
        "fp16",
        lambda model: torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-4, weight_decay=0),
        lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, rates.__getitem__),
        clip=1,
    )
    engine = train(shardrun.initialize(model=model, config=config)[0], loss, range(4))
    assert engine.skipped_steps == 0
    reference.train(loss, range(4)).assert_matches(engine)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_distilbert_in_bf16(world, stage):
    check(*build("distilbert"), stage, "bf16", steps=2)
