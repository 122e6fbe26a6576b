"""The onnx package's own node cases, for each operator and type that we take."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto as T
from support.jobs import ROOT

FLOATS = {T.FLOAT, T.FLOAT16, T.BFLOAT16, T.DOUBLE}
TYPES = FLOATS | {T.BOOL, T.UINT8, T.INT8, T.INT16, T.INT32, T.INT64}
OLDEST_OPSET = 7
# The first two are the tolerances of ONNX's own runner, which also allows bf16 results 2^-6.
RELATIVE, ABSOLUTE = 1e-3, 1e-7
# These expect the very mask that NumPy's generator draws.
RANDOM = {f"test_training_dropout{kind}" for kind in ("", "_mask", "_default", "_default_mask")}


@dataclass
class Case:
    folder: Path
    model: onnx.ModelProto
    graph: Path

    def files(self, kind):
        count = len(getattr(self.model.graph, kind))
        return [self.folder / "test_data_set_0" / f"{kind}_{place}.pb" for place in range(count)]

    def ask(self, probe, **request):
        return probe.ask(graph=self.graph, inputs=self.files("input"), **request)

    def float_inputs(self):
        inputs = self.model.graph.input
        return [place for place, one in enumerate(inputs) if one.type.tensor_type.elem_type in FLOATS]


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def read_case(folder, scratch):
    """A case has the opset that last changed its operator, which for Not is the first."""
    graph = folder / "model.onnx"
    model = onnx.load(graph)
    if model.graph.node[0].op_type == "Not" and model.opset_import[0].version < OLDEST_OPSET:
        model.opset_import[0].version = OLDEST_OPSET
        onnx.save(model, graph := scratch / f"{folder.name}.onnx")
    return Case(folder, model, graph)


def is_for_us(model, operators):
    nodes = list(nodes_of(model.graph))
    types = {value.type.tensor_type.elem_type for value in [*model.graph.input, *model.graph.output]}
    types |= {one.i for node in nodes if node.op_type == "Cast" for one in node.attribute if one.name == "to"}
    known = all(node.op_type in operators and not node.domain for node in nodes)
    return known and types <= TYPES and model.opset_import[0].version >= OLDEST_OPSET


@pytest.fixture(scope="module")
def operators(probe):
    return probe.ask(operators=True)["operators"]


@pytest.fixture(scope="module")
def cases(operators, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("cases")
    folders = sorted((Path(onnx.__file__).parent / "backend/test/data/node").iterdir())
    cases = [read_case(folder, scratch) for folder in folders if folder.name not in RANDOM]
    return [case for case in cases if is_for_us(case.model, set(operators))]


def compare(case, reply):
    assert "outputs" in reply, reply
    for actual, file in zip(reply["outputs"], case.files("output"), strict=True):
        tensor = onnx.load_tensor(file)
        expected = onnx.numpy_helper.to_array(tensor)
        if tensor.data_type not in FLOATS:
            np.testing.assert_array_equal(actual, expected, strict=True)
            continue
        # Every float is fp32 here, so it takes the expected type only now.
        rounded = actual.astype(expected.dtype).astype(np.float32)
        relative = 2**-6 if tensor.data_type == T.BFLOAT16 else RELATIVE
        np.testing.assert_allclose(rounded, expected.astype(np.float32), relative, ABSOLUTE, strict=True)


def failures_among(cases, check):
    failures = {}
    for case in cases:
        try:
            check(case)
        except AssertionError as error:
            failures[case.folder.name] = " ".join(str(error).split())[:300]
    return "".join(f"\n{name}: {error}" for name, error in failures.items())


@pytest.mark.filterwarnings("ignore:overflow")
def test_node_cases(probe, cases):
    failures = failures_among(cases, lambda case: compare(case, case.ask(probe)))
    assert not failures, failures


@pytest.mark.parametrize("narrow", ["bf16", "fp16"])
def test_any_mix_of_16_and_32_bits_runs_forwards_and_backwards(probe, cases, narrow):
    def check(case):
        places = case.float_inputs()
        for narrowed in {tuple(places), tuple(places[:1]), tuple(places[1:])} - {()}:
            reply = case.ask(probe, narrow=narrow, narrowed=narrowed)
            assert "outputs" in reply, (narrowed, reply)

    failures = failures_among([case for case in cases if len(case.model.graph.node) == 1], check)
    assert not failures, failures


def test_the_manual_lists_the_operators_and_each_has_a_case(operators, cases):
    section = (ROOT / "docs/onnx.md").read_text().partition("## Operators")[2].partition("\n## ")[0]
    rows = [line.split("|")[2] for line in section.splitlines() if line.startswith("|")][2:]
    assert sorted(re.findall(r"\w+", " ".join(rows))) == operators
    alone = Counter(case.model.graph.node[0].op_type for case in cases if len(case.model.graph.node) == 1)
    assert sorted(alone) == operators
