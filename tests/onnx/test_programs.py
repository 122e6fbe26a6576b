"""What becomes of a graph's nodes and tensors: fusion, control flow, and which tensors are trained."""

import huggingface_hub
import numpy as np
import onnx
import pytest
import torch
import transformers
from support import graphs
from support.graphs import Transformer

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.normal(size=shape).astype("f4")


def compare_with_runtime(probe, graph, inputs):
    """Returns the number of instructions of each operator."""
    reply = probe.run(graph, list(inputs.values()))
    for actual, expected in zip(reply["outputs"], graphs.run(graph, inputs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=1e-4)
    return reply["steps"]


@pytest.mark.parametrize(
    ("kind", "task", "attention", "expected"),
    [
        ("distilbert", "classification", "eager", {"shardrun:Norm": 5, "Gelu": 2, "shardrun:Linear": 12}),
        ("bert", "masked_lm", "sdpa", {"shardrun:Norm": 6, "Gelu": 3, "shardrun:Linear": 14}),
        ("gpt2", "causal_lm", "eager", {"shardrun:Norm": 5, "Gelu": 2, "shardrun:Linear": 1}),
        ("llama", "causal_lm", "sdpa", {"shardrun:Norm": 5, "Swish": 2, "shardrun:Linear": 15}),
    ],
)
def test_exported_layers_are_fused_and_all_parameters_found(probe, tmp_path, kind, task, attention, expected):
    model = Transformer(kind, task, attention)
    graph = graphs.export(model, tmp_path / "net.onnx", opset_version=14)
    reply = probe.describe(graph)
    steps = reply["steps"]
    assert steps.items() >= (expected | {"shardrun:Attend": 2, "shardrun:Visibility": 1}).items()
    assert not steps.keys() & {"Softmax", "Erf", "ReduceMean", "Sigmoid"}
    assert reply["recomputes"]
    assert reply["parameters"] == {
        name: {"numel": value.numel(), "decays": value.dim() > 1} for name, value in model.named_parameters()
    }
    compare_with_runtime(probe, graph, graphs.token_inputs(model, rows=3, length=9))


def test_cloned_layers_stay_apart_and_buffers_are_left_alone(probe, tmp_path):
    class Clones(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words = torch.nn.Embedding(101, 8)
            self.register_buffer("pe", (torch.arange(30)[:, None] * 0.5 ** torch.arange(8)).sin()[None])
            self.register_buffer("keep", torch.tensor([1.0, 0] * 4))
            self.gain = torch.nn.Parameter(torch.rand(8))
            self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(3))
            for layer in self.layers:
                layer.load_state_dict(self.layers[0].state_dict())
            self.norm = torch.nn.BatchNorm1d(8)
            self.norm.running_mean.normal_()

        def forward(self, input_ids):
            states = self.words(input_ids) * 8**0.5 + self.pe[:, : input_ids.shape[1]]
            for layer in [*self.layers, self.layers[0]]:
                states = layer(states * self.keep).tanh() * self.gain
            return self.norm(states.mean(1))

    model = Clones()
    found = probe.describe(graphs.export(model, tmp_path / "net.onnx"))["parameters"]
    assert found.keys() == dict(model.named_parameters()).keys()


def test_weights_without_telling_names(probe, tmp_path):
    text = """net (float[N, L, 4] x) => (float[N, L, 4] y) {
        centred = Sub(x, a)  projected = MatMul(centred, b)  shifted = Add(projected, c)
        scaled = Mul(shifted, d)  masked = Add(scaled, e)  y = Mul(masked, f) }"""
    weights = {"a": floats(4), "b": floats(4, 4), "c": np.zeros(4, "f4"), "d": floats(1)}
    weights |= {"e": np.array([0, 0, -1e9, 0], "f4"), "f": np.full(4, 0.125, "f4")}
    graph = graphs.write(tmp_path / "net.onnx", text, **weights)
    assert probe.describe(graph)["parameters"].keys() == {"b", "c"}

    model = onnx.load(graph)
    nodes = [onnx.helper.make_node("Constant", [], [one.name], value=one) for one in model.graph.initializer]
    graph_of_constants = onnx.helper.make_graph(
        [*nodes, *model.graph.node], "net", model.graph.input, model.graph.output
    )
    model.graph.CopyFrom(graph_of_constants)
    onnx.save(model, graph)
    assert probe.describe(graph)["parameters"].keys() == {"b", "c"}


@pytest.mark.parametrize(("divisor", "fused"), [(2**0.5, True), (1.4, False)])
def test_only_the_true_gelu_is_fused(probe, tmp_path, divisor, fused):
    text = """net (float[N] x) => (float[N] y) {
        a = Div(x, root)  b = Erf(a)  c = Add(b, one)  d = Mul(x, c)  y = Mul(d, half) }"""
    numbers = {"root": divisor, "one": 1, "half": 0.5}
    graph = graphs.write(
        tmp_path / "net.onnx", text, **{name: np.array(one, "f4") for name, one in numbers.items()}
    )
    assert ("Gelu" in compare_with_runtime(probe, graph, {"x": floats(9)})) == fused


ATTENTION = """net (float[2, 2, 5, 4] q, float[2, 2, 4, 5] k, float[2, 2, 5, 4] v, bool[2, 1, 5, 5] seen)
    => (float[2, 2, 5, 4] y) {
    scores = MatMul(q, k)  masked = Where(seen, scores, fill)  weights = Softmax<axis = %d>(masked)
    y = MatMul(weights, v) }"""


@pytest.mark.parametrize(
    ("fill", "axis", "blind"),
    [(-3.4e38, -1, False), (-3.4e38, -1, True), (-2.0, -1, False), (-3.4e38, 2, False)],
)
def test_attention_that_the_fused_kernel_would_get_wrong(probe, tmp_path, fill, axis, blind):
    """Also in 16 bits, where the mask's constant must stay finite."""
    graph = graphs.write(tmp_path / "net.onnx", ATTENTION % axis, fill=np.array(fill, "f4"))
    seen = np.tril(np.ones((2, 1, 5, 5), bool), -1 if blind else 0)
    inputs = {"q": floats(2, 2, 5, 4), "k": floats(2, 2, 4, 5), "v": floats(2, 2, 5, 4), "seen": seen}
    compare_with_runtime(probe, graph, inputs)
    for narrow in ("bf16", "fp16"):
        actual = probe.run(graph, list(inputs.values()), narrow=narrow, narrowed=[0, 1, 2])["outputs"][0]
        np.testing.assert_allclose(actual, graphs.run(graph, inputs)[0], atol=0.1)


@pytest.mark.parametrize("sign", [1, -1])
def test_functions_branches_and_split_sequences(probe, tmp_path, sign):
    text = """net (float[N, 4] x) => (float[N, 2] y) {
        total = ReduceSum<keepdims = 0>(x)  positive = Greater(total, zero)
        z = If(positive) <then_branch = a () => (float[N, 4] t) { t = other.leaky<slope = 0.3>(x) },
                          else_branch = b () => (float[N, 4] e) { e = MatMul(x, w) }>
        parts = SplitToSequence<axis = 1>(z, two)  y = SequenceAt(parts, last) }
        <domain: "other", opset_import: ["": 17]>
        leaky <slope> (v) => (r) { n = Neg(v)  r = LeakyRelu<alpha: float = @slope>(n) }"""
    constants = {"zero": np.array(0, "f4"), "two": np.array(2), "last": np.array(-1), "w": floats(4, 4)}
    graph = graphs.write(tmp_path / "net.onnx", text, **constants)
    compare_with_runtime(probe, graph, {"x": sign * np.abs(floats(3, 4))})


def test_a_published_graph_gives_the_runtimes_outputs(probe):
    name = "Xenova/all-MiniLM-L6-v2"
    try:
        graph = huggingface_hub.hf_hub_download(name, "onnx/model.onnx")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"needs {name} from the hub: {error}")
    encoded = tokenizer(
        ["Where is my card?", "The transfer never arrived, and I was charged twice."], padding=True
    )
    compare_with_runtime(
        probe,
        graph,
        {key: np.array(encoded[key]) for key in ("input_ids", "attention_mask", "token_type_ids")},
    )
    reply = probe.describe(graph)
    assert reply["steps"].items() >= {"shardrun:Attend": 6, "shardrun:Norm": 13, "Gelu": 6}.items()
    assert len(reply["parameters"]) == 5 + 6 * 16
    assert "encoder.layer.5.output.dense.weight" in reply["parameters"]
