"""In 16 bits, inputs, targets and buffers keep their values unless they meet a weight."""

import copy
import warnings
from unittest import mock

import pytest
import torch
from python.training import TYPES, Unsharded, assert_same, mlp, square, start, train
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

pytestmark = pytest.mark.parametrize("world", [2])


class Using(nn.Module):
    """Gives `call` a 16-bit activation and the fp32 input, beside a parameter and a buffer."""

    def __init__(self, call, layer=None):
        super().__init__()
        self.call, self.layer, self.first = call, layer, mlp(1)
        self.weight = nn.Parameter(torch.randn(16, 16) / 4)
        self.register_buffer("table", torch.rand(16, 16))

    def forward(self, inputs):
        return self.call(self, self.first(inputs), inputs)


def layer_on_input(layer, shape=(8, 16)):
    return Using(lambda m, h, x: m.layer(x.view(shape)).view(8, 16) * h, layer)


def layer_on_hidden(layer, shape=(8, 16)):
    return Using(lambda m, h, x: m.layer(h.view(shape)).view(8, 16) * x, layer)


def pruned():
    layer = prune.l1_unstructured(nn.Linear(16, 16, bias=False), "weight", 0.5)
    # The reference is a deep copy, which the last product would prevent.
    layer.weight = None
    return layer


def with_a_codebook(model, hidden, _inputs):
    nearness = torch.cdist(hidden, model.weight).neg().softmax(-1)
    return nearness @ model.weight + torch.cdist(hidden, model.table).softmax(-1) @ model.table


def with_bags(model, _hidden, inputs):
    keys = torch.arange(24).view(8, 3) % 16
    return functional.embedding_bag(keys, model.weight, mode="sum", per_sample_weights=inputs[:, :3])


def with_averages(model, hidden, _inputs):
    model.table[0].lerp_(hidden.detach().mean(0), 0.1)
    model.table.index_add_(0, torch.arange(8), hidden.detach(), alpha=0.1)
    torch.mv(model.weight.detach(), model.table[1].clone(), out=model.table[2])
    return hidden * model.table[:8].clone()


def transformer():
    return nn.TransformerEncoderLayer(16, 2, 24, 0, "gelu", batch_first=True)


def causal():
    return nn.Transformer.generate_square_subsequent_mask(8)


MODELS = {
    "batch norm of the input": lambda: layer_on_input(nn.BatchNorm1d(16)),
    "batch norm": lambda: layer_on_hidden(nn.BatchNorm2d(2), (4, 2, 4, 4)),
    "frozen batch norm": lambda: layer_on_hidden(nn.BatchNorm1d(16).eval()),
    "synchronised batch norm": lambda: layer_on_hidden(nn.SyncBatchNorm(16).eval()),
    "instance norm": lambda: layer_on_hidden(nn.InstanceNorm1d(4, 1e-5, 0.1, True, True), (2, 4, 16)),
    "group norm": lambda: layer_on_input(nn.GroupNorm(2, 16)),
    "norm far from zero": lambda: Using(lambda m, h, x: m.layer(x + 1000) * h, nn.LayerNorm(16)),
    "rms norm": lambda: layer_on_input(nn.RMSNorm(16)),
    "prelu": lambda: layer_on_input(nn.PReLU()),
    "spectral norm": lambda: layer_on_input(parametrizations.spectral_norm(nn.Linear(16, 16))),
    "old spectral norm": lambda: layer_on_input(nn.utils.spectral_norm(nn.Linear(16, 16))),
    "weight norm": lambda: layer_on_input(parametrizations.weight_norm(nn.Linear(16, 16, bias=False))),
    "orthogonal": lambda: layer_on_input(
        parametrizations.orthogonal(nn.Linear(16, 16), orthogonal_map="cayley")
    ),
    "pruning": lambda: layer_on_input(pruned()),
    "attention": lambda: Using(
        lambda m, h, x: m.layer(x, h, h, attn_mask=causal())[0], nn.MultiheadAttention(16, 2, bias=False)
    ),
    "transformer": lambda: Using(lambda m, h, x: m.layer((h + x)[None], causal()) * x, transformer()),
    "lstm": lambda: Using(lambda m, h, x: m.layer(x)[0] + h, nn.LSTM(16, 16)),
    "gru cell": lambda: Using(lambda m, h, x: m.layer(h, x), nn.GRUCell(16, 16)),
    "bags": lambda: Using(with_bags),
    "codebook": lambda: Using(with_a_codebook),
    "moving averages": lambda: Using(with_averages),
    "grid_sample": lambda: Using(
        lambda m, h, x: functional.grid_sample(h[None, None], x.view(1, 8, 8, 2).tanh(), align_corners=True)
    ),
    "lerp": lambda: Using(lambda m, h, x: torch.lerp(h, x, m.weight[0])),
    "cross": lambda: Using(lambda m, h, x: torch.linalg.cross(h[:, :3], x[:, :3])),
    "where": lambda: Using(lambda m, h, x: torch.where(x > 0, h, m.table[:8]) @ m.weight),
    "lowest value": lambda: Using(lambda m, h, x: h.masked_fill(x > 0, torch.finfo(x.dtype).min).softmax(-1)),
    "time steps": lambda: Using(lambda m, h, x: (h + ((999 + x) * m.table[0]).sin()) @ m.weight),
    "solve": lambda: Using(lambda m, h, x: torch.linalg.solve(m.table + 4 * torch.eye(16), h.T)),
    "fourier": lambda: Using(lambda m, h, x: torch.fft.rfft(h).real * torch.polar(h, x).imag[:, :9]),
    "refused in backward": lambda: Using(lambda m, h, x: torch.addr(m.table, h[0], h[1])),
    "target": lambda: Using(lambda m, h, x: functional.huber_loss(h, x) + functional.mse_loss(x, h)),
}


def loss(model, at):
    """The reference makes the passes of all ranks, and each rank starts from the same buffers."""
    if not at.sharded:
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        return square(torch.func.functional_call(model, buffers, at.randn(8, 16)))
    return square(model(at.randn(8, 16)))


@pytest.mark.parametrize("stage,precision", [(2, "fp16"), (3, "bf16")])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_written_for_fp32_trains_as_it_does_in_fp32(world, name, stage, precision):
    model = MODELS[name]()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(TYPES[precision]).float()
    reference = Unsharded(model).train(loss, [0])
    reference.precision = precision
    reference.assert_matches(train(start(model, stage, precision), loss, [0]))
    assert {buffer.dtype for buffer in model.buffers()} <= {torch.float32, torch.int64}


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_running_statistics_move_in_steps_that_16_bits_would_lose(world, kind, dtype):
    model = kind(4, momentum=5e-5, affine=True, track_running_stats=True)
    plain = copy.deepcopy(model)
    engine = start(model, 3, "bf16")
    inputs = (3 * torch.randn(2, 4, 8)).to(dtype)
    for _ in range(3):
        assert engine(inputs).dtype == torch.bfloat16
        plain(inputs.float())
    assert not plain.running_var.bfloat16().ne(1).any()
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))
    torch.testing.assert_close(engine.eval()(inputs), plain.eval()(inputs.float()).bfloat16())


HEAVY = {
    "transposed": lambda m, x: x @ m.weight.T,
    "normalised": lambda m, x: x @ functional.normalize(m.weight).T,
    "joined": lambda m, x: torch.einsum("bi,oi->bo", x, torch.cat([m.weight, 2 * m.weight])),
    "low rank": lambda m, x: x @ (m.weight + m.weight[:, :2] @ m.weight[:2]),
    "masked": lambda m, x: functional.linear(x, m.weight * m.table),
    "masked kernel": lambda m, x: functional.conv1d(x.T, (m.weight * m.table)[..., None]),
    "masked product": lambda m, x: m.first(x) @ (m.table * m.weight),
}
EXACT = {
    "activations": lambda m, x: m.first(x) @ m.table,
    "scaled activations": lambda m, x: (m.first(x) * m.weight[0]) @ m.table,
    "fixed kernel": lambda m, x: functional.conv1d(m.first(x).T, m.table[..., None]),
    "widened on purpose": lambda m, x: functional.linear(x, m.weight.float()),
    "fresh state": lambda m, x: m.weight.new_ones(8, 16) @ m.table,
    "shifted coordinates": lambda m, x: (x + m.weight[:8]) @ m.table,
}


@pytest.mark.parametrize("grad", [True, False])
def test_only_a_matmul_with_a_weight_runs_in_16_bits(world, grad):
    model = Using(None)
    start(model, 3, "bf16")
    with torch.set_grad_enabled(grad):
        types = {name: call(model, torch.randn(8, 16)).dtype for name, call in (HEAVY | EXACT).items()}
    assert types == dict.fromkeys(HEAVY, torch.bfloat16) | dict.fromkeys(EXACT, torch.float32)


@pytest.mark.parametrize("padded", [False, True])
def test_the_transformers_fast_path_takes_fp32_inputs(world, padded):
    warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
    model = nn.TransformerEncoder(transformer(), 2).eval()
    inputs = torch.randn(2, 8, 16)
    padding = torch.arange(8) >= torch.tensor([[8], [5]]) if padded else None
    with torch.no_grad():
        expected = model(inputs, src_key_padding_mask=padding)
        actual = start(model, 3, "fp16")(inputs, src_key_padding_mask=padding)
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=1e-2)


@pytest.mark.parametrize("precision", TYPES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_a_model_and_its_inputs_may_come_in_any_type(world, precision, dtype):
    layers = nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 16), nn.LayerNorm(16), nn.GRU(16, 16)).to(dtype)
    inputs = torch.randn(8, 16).to(dtype)
    expected = copy.deepcopy(layers).float()(inputs.float())[0]
    with mock.patch("shardrun.initialization.note") as note:
        engine = start(layers, 3, precision)
    assert note.called == (dtype == torch.float64)
    actual = engine(inputs)[0]
    engine.backward(functional.mse_loss(actual, inputs))
    torch.testing.assert_close(actual, expected.to(TYPES[precision]), rtol=0, atol=3e-2)


def test_under_autocast_the_operators_that_it_passes_over_are_converted(world):
    model = MODELS["batch norm of the input"]()
    inputs = torch.randn(8, 16)
    expected = copy.deepcopy(model)(inputs)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(start(model, 3, "bf16")(inputs).float(), expected, rtol=0, atol=3e-2)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_model_converts_too(world, backend):
    names = ["batch norm", "weight norm", "time steps", "lerp", "grid_sample"]

    class Model(nn.ModuleList):
        def forward(self, inputs):
            return sum(part(inputs).flatten()[:64] for part in self)

    model = Model(MODELS[name]() for name in names).half().float()
    reference = Unsharded(model).train(loss, [0])
    reference.precision = "fp16"
    model.compile(backend=backend, fullgraph=True)
    reference.assert_matches(train(start(model, 2, "fp16"), loss, [0]))


def test_an_error_that_is_not_about_types_is_still_reported(world):
    model = Using(None)
    start(model, 3, "bf16")
    with pytest.raises(RuntimeError, match="size of tensor a .16. must match"):
        torch.heaviside(model.weight.detach(), torch.ones(3))


def test_buffers_are_saved_with_all_their_bits(world, tmp_path):
    model = Using(None)
    table = model.table.clone()
    engine = start(model, 3, "bf16")
    engine.save_checkpoint(tmp_path)
    model.table.zero_()
    engine.load_checkpoint(tmp_path)
    engine.save_16bit_model(tmp_path)
    saved = torch.load(tmp_path / "pytorch_model.bin")
    assert_same(saved["table"], table)
    assert saved["weight"].dtype == torch.bfloat16
