"""Models that are built without memory, and filled one tensor at a time."""

import contextlib
import io
import math
from pathlib import Path

import pytest
import shardrun
import torch
from python.architectures import ARCHITECTURES, build
from python.training import Unsharded, assert_same, config, every_stage, mlp, mlp_loss, start, train
from shardrun import zero
from shardrun._native import is_init_sharded
from torch import nn

two_ranks = pytest.mark.parametrize("world", [2])


def on_meta():
    return torch.device("meta")


def assert_like(weights, model):
    """Random tensors in their mean and spread, and all others exactly."""
    twin = model.state_dict()
    assert weights.keys() == twin.keys()
    for name, expected in twin.items():
        if expected.unique().numel() == 1:
            assert_same(weights[name], expected)
        elif expected.numel() >= 64:
            slack = 8 * expected.std().item() / math.sqrt(expected.numel())
            assert abs(weights[name].mean() - expected.mean()) < slack, name
            assert abs(weights[name].std() - expected.std()) < slack, name


@two_ranks
@pytest.mark.parametrize("context", [on_meta, zero.Init])
@pytest.mark.parametrize(
    "name", ["gpt2", "llama", "llava", "mixtral", "modernbert", "resnet", "t5", "vit", "whisper"]
)
def test_a_transformers_model_gets_its_own_initial_values_and_trains(world, name, context):
    changes = {"vocab_size": 301} if "vocab_size" in ARCHITECTURES[name][1] else {}
    with context():
        model, loss = build(name, **changes)
    engine = start(model, 3)
    whole, weights = build(name, **changes)[0], engine.full_state_dict()
    assert_like(weights, whole)
    assert_same(dict(model.named_buffers()), dict(whole.named_buffers()))
    whole.load_state_dict(weights)
    Unsharded(whole).train(loss, [0]).assert_matches(train(engine, loss, [0]))


class Handmade(nn.Module):
    """Its initial values are nowhere but in its constructor."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.arange(6400.0).view(80, 80).sin())
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(80, 2, 64), 2, enable_nested_tensor=False
        )
        self.rnn = nn.GRU(80, 80)
        self.head, self.tied = nn.Linear(80, 80), nn.Linear(80, 80)
        self.tied.weight = self.head.weight
        nn.init.orthogonal_(self.head.weight, gain=3)
        self.head.weight.data[0] = 0
        self.head.bias.data.fill_(self.table.max().item())
        self.register_buffer("mask", torch.ones(80, 80).tril(), persistent=False)
        self.window = torch.hann_window(6400)


@pytest.mark.parametrize("late", [False, True])
def test_zero_init_runs_initializers_in_and_after_the_block(world, late):
    def initialize(model):
        nn.init.trunc_normal_(model[0].weight, std=3, a=-4, b=4)
        nn.init.orthogonal_(model[1].weight)
        nn.init.sparse_(model[2].weight, sparsity=0.5, std=2)
        nn.init.dirac_(model[3].weight)
        return model

    def layers():
        return nn.Sequential(
            *(nn.Linear(80, 80, bias=False) for _ in range(3)), nn.Conv1d(40, 40, 3, bias=False)
        )

    with zero.Init():
        model = layers() if late else initialize(layers())
    if late:
        initialize(model)
    assert all(map(is_init_sharded, model.parameters()))
    weights, whole = start(model, 3).full_state_dict(), initialize(layers())
    assert_like(weights, whole)
    assert weights["0.weight"].abs().max() <= 4
    torch.testing.assert_close(weights["1.weight"] @ weights["1.weight"].T, torch.eye(80))
    assert (weights["2.weight"] == 0).sum(0).tolist() == [40] * 80
    assert_same(weights["3.weight"], whole[3].weight.detach())


@every_stage
def test_zero_init_keeps_what_a_constructor_and_later_code_do(world, stage):
    with zero.Init():
        model = Handmade()
    assert is_init_sharded(model.table) and is_init_sharded(model.head.weight)
    assert isinstance(model.table, nn.Parameter)
    whole = Handmade()
    for late in (model, whole):
        nn.init.constant_(late.rnn.weight_hh_l0, 0.25)
        late.table.data.mul_(2)
    weights = start(model, stage).full_state_dict()
    assert_like(weights, whole)
    assert_same([weights["table"], model.mask, model.window], [whole.table, whole.mask, whole.window])
    torch.testing.assert_close(weights["head.weight"][1:] @ weights["head.weight"][1:].T / 9, torch.eye(79))
    assert_same(weights["encoder.layers.0.linear1.weight"], weights["encoder.layers.1.linear1.weight"])
    assert model.tied.weight is model.head.weight and type(model.table) is nn.Parameter
    model.rnn(torch.ones(2, 80))


def test_only_the_part_on_the_meta_device_is_initialised(world):
    model = mlp()
    expected = model[0].weight.detach().clone()
    model[6] = nn.Linear(16, 16, device="meta")
    engine = start(model, 3)
    assert_same(engine.full_state_dict()["0.weight"], expected)
    train(engine, mlp_loss)


@two_ranks
def test_a_tensor_without_an_initialiser_is_named(world):
    with on_meta():
        model = mlp()
        model.scale = nn.Parameter(torch.ones(3))
    with pytest.raises(shardrun.InputError, match="scale is on the meta device.*zero.Init"):
        start(model, 3)


@two_ranks
@pytest.mark.parametrize("name", ["bert", "llama", "llava", "mixtral", "resnet", "t5"])
def test_weights_come_from_a_hugging_face_folder(world, name, tmp_path):
    source, loss = build(name)
    source.save_pretrained(tmp_path, max_shard_size="10KB")
    shardrun.barrier()
    with on_meta():
        model = build(name)[0]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)
    engine = shardrun.initialize(model=model, optimizer=optimizer, config=config(3), pretrained=tmp_path)[0]
    assert_same(engine.full_state_dict(), dict(source.state_dict()))
    Unsharded(source).train(loss, [0]).assert_matches(train(engine, loss, [0]))


@two_ranks
def test_a_new_head_needs_leave_and_is_reported(world, tmp_path):
    source = build("deberta-v2", num_labels=3)[0]
    if torch.distributed.get_rank() == 0:
        torch.save(source.state_dict(), tmp_path / "pytorch_model.bin")
    shardrun.barrier()

    def load(**options):
        with on_meta():
            model = build("deberta-v2", num_labels=2)[0]
        return shardrun.initialize(model=model, config=config(3), pretrained=tmp_path, **options)[0]

    with pytest.raises(shardrun.InputError, match=r"classifier.\w+ is \[3.*ignore_mismatched_sizes"):
        load()
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        weights = load(ignore_mismatched_sizes=True).full_state_dict()
    assert ("initialised: classifier.weight" in printed.getvalue()) == (torch.distributed.get_rank() == 0)
    assert_same(weights["pooler.dense.weight"], source.pooler.dense.weight)
    assert 0 < weights["classifier.weight"].std() < 0.05


@two_ranks
def test_from_pretrained_works_inside_zero_init(world, tmp_path):
    source, loss = build("bert", vocab_size=301)
    if torch.distributed.get_rank() == 0:
        source.bert.save_pretrained(tmp_path)
    shardrun.barrier()
    with zero.Init():
        model = type(source).from_pretrained(tmp_path).train()
    engine = start(model, 3)
    weights = engine.full_state_dict()
    assert_like(weights, source)
    assert_same(
        {name: weights[f"bert.{name}"] for name in source.bert.state_dict()}, dict(source.bert.state_dict())
    )
    source.load_state_dict(weights)
    Unsharded(source).train(loss, [0]).assert_matches(train(engine, loss, [0]))


def resident_bytes(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


@pytest.mark.no_asan("it holds on to freed memory")
@pytest.mark.parametrize("world", [3])
@pytest.mark.parametrize("context", [on_meta, zero.Init])
def test_no_rank_holds_the_whole_model(world, context):
    def initialize(layers):
        with context():
            model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(layers)))
        return shardrun.initialize(model=model, config=config(3))

    initialize(1)
    Path("/proc/self/clear_refs").write_text("5")
    before, whole = resident_bytes("VmRSS"), 48 * 4 * 2**20
    initialize(48)
    # A third is this rank's shard, and the rest a few layers.
    assert resident_bytes("VmHWM") - before < 0.6 * whole
