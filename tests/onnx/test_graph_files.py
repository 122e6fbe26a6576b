"""Graphs that cannot be trained are refused, with the cause."""

import random

import numpy as np
import onnx
import pytest
import torch
from support import graphs
from support.jobs import VOCABULARY, Job, shardrun, write_rows

INPUT = "int64[N, L] input_ids"
POOL = "states = Gather(table, input_ids)  pooled = ReduceMean<axes = [1], keepdims = 0>(states)"


def write(
    folder, inputs=INPUT, body=POOL + " logits = MatMul(pooled, head)", output="float[N, 3] logits", **more
):
    rng = np.random.default_rng(0)
    weights = {
        "table": rng.normal(size=(VOCABULARY, 12)).astype("f4"),
        "head": rng.normal(size=(12, 3)).astype("f4"),
    }
    return graphs.write(
        folder / "model" / "net.onnx", f"net ({inputs}) => ({output}) {{ {body} }}", **weights | more
    )


def refusal(probe, graph):
    reply = probe.ask(graph=graph)
    assert "refused" in reply, reply
    assert str(graph) in reply["refused"]
    return reply["refused"]


def test_all_missing_operators_are_listed_together(tmp_path):
    body = POOL + " a = Hardmax(pooled)  b = other.Fancy(a)  c = Bernoulli(b)  logits = MatMul(c, head)"
    job = Job(tmp_path, task="classification", model_name_or_path=write(tmp_path, body=body))
    assert "the operators Bernoulli, Hardmax, other.Fancy" in job.train(expect=2).console


def test_a_row_beyond_the_graphs_positions_is_refused_before_training(tmp_path):
    body = """shape = Shape(input_ids)  length = Gather(shape, one)  steps = Range(zero, length, one)
        places = Gather(few, steps)  words = Gather(table, input_ids)  logits = Add(words, places)"""
    numbers = {"zero": np.array(0), "one": np.array(1), "few": np.full((12, 12), 0.5, "f4")}
    graph = write(tmp_path, body=body, output="float[N, L, 12] logits", **numbers)
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1] * 13, "label": label} for label in (0, 1)])
    job = Job(tmp_path, task="classification", model_name_or_path=graph, train_file=rows)
    assert "looks up entry 12 of a tensor that has 12" in shardrun("plan", job.file, expect=2)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"body": POOL + " logits = MatMul(pooled, lost)"}, "needs the value lost"),
        ({"body": POOL + " logits = MatMul(pooled, table)"}, "the MatMul node that makes logits failed"),
        ({"body": POOL + " logits = ArgMax<axis = 1>(pooled)"}, "its output is of integers"),
        ({"body": POOL + " logits = Transpose(pooled)"}, "it must be [batch, classes]"),
        ({"body": "logits = Cast<to = 1>(input_ids)"}, "it has no weights"),
        (
            {"body": POOL + " logits = MatMul(pooled, head)", "head": np.ones((12, 3), "u2")},
            "the types uint16",
        ),
        ({"inputs": "int64[L, batch] input_ids"}, "batch on its second axis"),
        (
            {"inputs": INPUT + ", float[N, 12] noise", "body": POOL + " logits = Add(pooled, noise)"},
            'nothing for its input "noise"',
        ),
    ],
)
def test_graphs_that_make_no_model(probe, tmp_path, parts, message):
    assert message in refusal(probe, write(tmp_path, **parts))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda whole: b"", "it is empty"),
        (lambda whole: whole[:3000], "cut short"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda whole: b"<!DOCTYPE html><html></html>", "no ONNX file"),
    ],
)
def test_files_that_are_no_graph(probe, tmp_path, change, message):
    graph = write(tmp_path)
    graph.write_bytes(change(graph.read_bytes()))
    assert message in refusal(probe, graph)


def test_damage_anywhere_is_refused_or_harmless(probe, tmp_path):
    graph = graphs.export(graphs.Recurrent(features=2), tmp_path / "net.onnx", {"x": torch.zeros(2, 3, 2)})
    whole = graph.read_bytes()
    rng = random.Random(0)
    for _ in range(500):
        damaged = bytearray(whole)
        # The nodes come first and the signature last; between them are the weights' values.
        damaged[rng.randrange(-300, 3000)] = rng.randrange(256)
        graph.write_bytes(damaged)
        reply = probe.ask(graph=graph)
        assert "failure" not in reply, reply


def with_external_data(folder, **entries):
    graph = write(folder)
    onnx.save(onnx.load(graph), graph, save_as_external_data=True, location="values.bin")
    model = onnx.load(graph, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    graph.write_bytes(model.SerializeToString())
    (folder / "values.bin").write_bytes((graph.parent / "values.bin").read_bytes())
    return graph


@pytest.mark.parametrize(
    "location", ["../values.bin", "a/../../values.bin", "{folder}/values.bin", "link.bin"]
)
def test_external_data_outside_the_folder(probe, tmp_path, location):
    graph = with_external_data(tmp_path, location=location.format(folder=tmp_path))
    (graph.parent / "link.bin").symlink_to(tmp_path / "values.bin")
    assert "outside the model's folder" in refusal(probe, graph)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "gone.bin"}, "which is not beside it"),
        ({"offset": 8}, "is cut short"),
        ({"offset": -8}, 'has the offset "-8"'),
        ({"length": 8}, "has 8 bytes, where its shape"),
    ],
)
def test_external_data_that_does_not_fit(probe, tmp_path, entries, message):
    assert message in refusal(probe, with_external_data(tmp_path, **entries))


def test_weights_keep_their_type_and_other_outputs_their_nodes(tmp_path):
    body = f"""{POOL}  logits = MatMul(pooled, head)
        best = ArgMax<axis = 1, keepdims = 0>(logits)  name = Gather(names, best)"""
    weights = {name: value.astype("f2") for name, value in graphs.weights_of(write(tmp_path)).items()}
    names = np.array(["ant", "bee", "cat"], object)
    graph = write(tmp_path, body=body, output="string[N] name, float16[N, 3] logits", names=names, **weights)
    exported = Job(tmp_path, task="classification", model_name_or_path=graph).train().output / "model.onnx"
    head = graphs.weights_of(exported)["head"]
    assert head.dtype == np.float16 and not np.array_equal(head, weights["head"])
    name, logits = graphs.run(exported, {"input_ids": np.array([[1, 2, 3]])})
    assert name[0] == names[logits.argmax()]
