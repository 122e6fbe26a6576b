"""Weights in pytorch_model.bin, against what torch.save was given."""

import json
import os
import random
import zipfile
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.models import Refused, assert_same_bits, pretrained

FILE = "pytorch_model.bin"
FLOATS = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.float64: "F64"}
TYPES = FLOATS | {torch.int64: "I64", torch.bool: "BOOL", torch.uint8: "U8"}
either_format = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def save(content, path, zipped=True, **options):
    torch.save(content, path, _use_new_zipfile_serialization=zipped, **options)
    return path


def assert_reads(probe, folder, tensors, largest=10**8, **request):
    reply = probe(folder, tensors=largest, **request)
    ours = load_file(reply.output / "tensors")
    ordered = [tensors[name] for name in sorted(tensors)]
    assert reply.types == [TYPES[tensor.dtype] for tensor in ordered]
    expected = {
        str(index): tensor.detach().float() if tensor.numel() else torch.empty(0)
        for index, tensor in enumerate(ordered)
        if tensor.dtype in FLOATS and tensor.numel() <= largest
    }
    assert_same_bits(ours, expected)


def random_view(rng, storage):
    """Any shape, strides and offset that fit: gaps, overlaps, scalars and empty tensors too."""
    while True:
        shape = [rng.choice([0, *[1, 2, 3, 5, 8, 13] * 4]) for _ in range(rng.randint(0, 4))]
        strides = [rng.choice([0, 1, 1, 2, 5, 13, 64, 700]) for _ in shape]
        reach = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        if reach < len(storage):
            return storage.as_strided(shape, strides, rng.randrange(len(storage) - reach))


def random_state(rng):
    storages = [(100 * torch.randn(rng.choice([1, 50, 9000]))).to(dtype) for dtype in TYPES]
    state = rng.choice([dict, OrderedDict])()
    for index in range(rng.randint(1, 20)):
        storage = rng.choice(storages)
        tensor = storage if rng.random() < 0.2 else random_view(rng, storage)
        if rng.random() < 0.3:
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        if rng.random() < 0.2:
            tensor.note = {"any": [1.5, b"attribute"]}
        state[f"layer.{index}.wéight"] = tensor
    return state


@either_format
def test_any_view_of_any_storage_in_any_pieces(probe, tmp_path, zipped):
    for seed in range(60):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        state = random_state(rng)
        save(state, tmp_path / FILE, zipped, pickle_protocol=rng.choice([2, 2, 3, 4, 5]))
        assert_reads(probe, tmp_path, state, piece=rng.choice([1, 7, 40, 10**6]))


def test_large_transposed_and_sliced_matrices(probe, tmp_path):
    matrix = torch.randn(700, 1100).half()
    state = {
        "transposed": matrix.t(),
        "columns": matrix[:, 3:9],
        "permuted": matrix.view(70, 10, -1).permute(1, 2, 0),
    }
    save(state, tmp_path / FILE)
    assert_reads(probe, tmp_path, state, piece=300_001)


@either_format
@pytest.mark.parametrize(("kind", "task"), [("deberta-v2", "masked_lm"), ("llama", "causal_lm")])
@pytest.mark.parametrize("shards", [1, 3])
def test_a_models_state_dict_whole_or_in_shards(probe, tmp_path, zipped, kind, task, shards):
    model = pretrained(tmp_path, kind, task).bfloat16()
    (tmp_path / "model.safetensors").unlink()
    state = model.state_dict()
    if shards == 1:
        save(state, tmp_path / FILE, zipped)
    else:
        places = {name: f"pytorch_model-{index % shards}.bin" for index, name in enumerate(state)}
        for file in set(places.values()):
            save({name: state[name] for name in state if places[name] == file}, tmp_path / file, zipped)
        (tmp_path / f"{FILE}.index.json").write_text(json.dumps({"weight_map": places}))
    ours = probe(tmp_path, task, piece=97)
    assert_same_bits(ours.weights, dict(model.float().named_parameters()))
    assert ours.notes == []


def test_safetensors_come_first(probe, tmp_path):
    pretrained(tmp_path, "gpt2", "causal_lm")
    (tmp_path / FILE).write_bytes(b"never opened")
    assert probe(tmp_path, "causal_lm").notes == []


@either_format
def test_only_the_ranges_that_are_asked_for_are_read(probe, tmp_path, zipped):
    def bytes_read():
        return int(Path(f"/proc/{probe.pid}/io").read_text().split()[1])

    large = torch.randn(2000, 2000)
    state = {"large": large, "row": large[1000], "corner": large[:9, :9].t()}
    save(state, tmp_path / FILE, zipped)
    before = bytes_read()
    assert_reads(probe, tmp_path, state, largest=2000)
    assert bytes_read() - before < large.nbytes / 50


def repack(path, change=lambda name, content: content, **options):
    with zipfile.ZipFile(path) as archive:
        records = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", **options) as archive:
        for name, content in records.items():
            if content is not None:
                archive.writestr(name, content)


@pytest.mark.parametrize("limit", [0, zipfile.ZIP64_LIMIT], ids=["zip64", "zip32"])
def test_archives_with_wide_and_narrow_offsets(probe, tmp_path, monkeypatch, limit):
    state = {"a": torch.randn(5), "b": torch.randn(3, 3)}
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", limit)
    repack(save(state | {"version": 3}, tmp_path / FILE))
    assert_reads(probe, tmp_path, state)


def test_a_pickle_as_python_2_wrote_it(probe, tmp_path):
    storage = b"(U\x07storagectorch.cuda\nFloatStorage\nU\x010U\x06cuda:0\x8a\x01\x04NtQ"
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"K\x01K\x03\x85K\x01\x85tR"
    pickle = b"\x80\x02ccollections\nOrderedDict\n]](U\x01a" + tensor + b"ea\x85R."
    path = save({"a": torch.arange(4.0)}, tmp_path / FILE)
    repack(path, lambda name, content: pickle if name.endswith("data.pkl") else content)
    assert_reads(probe, tmp_path, {"a": torch.arange(1.0, 4.0)})


@either_format
def test_code_in_a_file_is_named_and_not_run(probe, tmp_path, zipped):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    save({"a": torch.ones(2), "b": Maker()}, tmp_path / FILE, zipped)
    with pytest.raises(Refused, match='more than plain weights.*"posix.mkdir"'):
        probe(tmp_path, tensors=10)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.nn.Linear(2, 2), "torch.nn.modules.linear.Linear"),
        ({"model": {"a": torch.ones(2)}, "epoch": 3}, r'has the keys \["model", "epoch"\].*state_dict'),
        (torch.ones(2), "not a dictionary"),
        ({"a": torch.ones(2).to_sparse()}, "_rebuild_sparse_tensor"),
        ({"a": torch.ones(2, device="meta")}, "_rebuild_meta_tensor"),
        ({"a": torch._neg_view(torch.ones(2))}, "negative or conjugate"),
    ],
    ids=["module", "nested", "tensor", "sparse", "meta", "negative"],
)
def test_what_is_not_a_state_dict_is_refused(probe, tmp_path, content, message):
    save(content, tmp_path / FILE)
    with pytest.raises(Refused, match=message):
        probe(tmp_path, tensors=10)


@pytest.mark.parametrize(
    ("record", "content", "message"),
    [
        ("data.pkl", None, "without data.pkl"),
        ("data/0", None, 'the tensor "a" is in the storage "0", which is missing'),
        ("data/0", bytes(7), "reaches past the end of its storage"),
        ("byteorder", b"big", "big-endian"),
        ("data.pkl", b"(" * 100, "nested more than 64 deep"),
        ("data.pkl", b"N" + b"\x85" * 200_000 + b".", "not a dictionary"),
        ("data.pkl", b"}q\x00(U\x01ah\x00u.", "not a dictionary"),
        ("data.pkl", b"Nq\x00" + b"h\x00" * 5_000_000, "longer than"),
        ("data.pkl", b"X\xff\xff\xff\x7f", "longer than"),
        ("data.pkl", b"h\x05.", "has not made"),
        ("data.pkl", b"I1\n.", "operation 0x49"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_refused(probe, tmp_path, record, content, message):
    path = save({"a": torch.ones(2)}, tmp_path / FILE)
    repack(path, lambda name, old: content if name.endswith("/" + record) else old)
    with pytest.raises(Refused, match=message):
        probe(tmp_path, tensors=10)


def test_other_files_under_that_name_are_recognised(probe, tmp_path):
    path = save({"a": torch.ones(2)}, tmp_path / FILE)
    repack(path, compression=zipfile.ZIP_DEFLATED)
    for content, message in [
        (path.read_bytes(), "compressed"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\x80\x02}.", "not one that torch.save wrote"),
        (b"weights", "does not begin with a PyTorch header"),
    ]:
        path.write_bytes(content)
        with pytest.raises(Refused, match=f"{FILE} .*{message}"):
            probe(tmp_path, tensors=10)


@either_format
def test_a_damaged_file_is_read_or_refused_and_a_short_one_always_refused(probe, tmp_path, zipped):
    """The fixture fails on any other error, and on a crash."""
    rng = random.Random(0)
    values = torch.arange(12.0)
    state = OrderedDict(a=values, b=torch.nn.Parameter(values.view(3, 4).t()), c=values.half()[2:])
    whole = save(state, tmp_path / FILE, zipped).read_bytes()
    refusals = 0
    for _ in range(600):
        damaged = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(len(whole))] = rng.choice([0, 255, rng.randrange(256), rng.choice(whole)])
        (tmp_path / FILE).write_bytes(damaged)
        try:
            probe(tmp_path, tensors=10**5, output=tmp_path)
        except Refused as refusal:
            assert FILE in str(refusal)
            refusals += 1
    assert 100 < refusals < 600
    for size in rng.sample(range(len(whole)), 100):
        (tmp_path / FILE).write_bytes(whole[:size])
        with pytest.raises(Refused, match=FILE):
            probe(tmp_path, tensors=10**5, output=tmp_path)
