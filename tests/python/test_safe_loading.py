"""A checkpoint's Python state loads without running code from it."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import io
import pickle
import random
import sys
import types
import typing
import uuid
import warnings
import zipfile
from pathlib import Path

import numpy
import pytest
import shardrun
import torch
from python.training import assert_same, mlp, start, train
from shardrun.checkpoints import pack, unpack
from torch import nn
from torch.optim import lr_scheduler, swa_utils

calls = []


class Phase(enum.Enum):
    WARM = "warm"


class Rights(enum.IntFlag):
    READ = 1
    WRITE = 2


class Best(typing.NamedTuple):
    loss: float
    step: int


@dataclasses.dataclass
class Progress:
    @dataclasses.dataclass(frozen=True, slots=True)
    class Place:
        epoch: int

    place: Place
    history: list

    def __post_init__(self):
        calls.append("constructor")


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int


@dataclasses.dataclass
class Temporary:
    name: str

    def __del__(self):
        calls.append("destructor")


class Meter:
    total = 0


class Reduces:
    """Pickles as any call, with any state."""

    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    """pytest does not always leave a test's module where pickle looks for it."""
    module = types.ModuleType(__name__)
    vars(module).update(globals())
    monkeypatch.setitem(sys.modules, __name__, module)
    monkeypatch.setitem(sys.modules, __name__.partition(".")[0], sys.modules.get("python", module))


def saved(value):
    file = io.BytesIO()
    torch.save({"client_state": value}, file)
    return {"python_state.pt": file.getvalue()}


def round_trip(value):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return unpack(pack(nn.Identity(), {"client_state": value}), True)["client_state"]


PLAIN = [
    [1, 2**80, 0.5, 1j, None, True, "é", b"", b"\xff", bytearray(b"a"), (), range(3), slice(1, None), ...],
    [{1, 2}, frozenset("a"), collections.Counter("aab"), collections.OrderedDict(a=1)],
    collections.defaultdict(list, a=[1], b=[2]),
    collections.defaultdict(int, a=1),
    collections.deque([1, 2, 3], maxlen=3),
    [Path("a/b"), uuid.UUID(int=5), decimal.Decimal("0.1"), fractions.Fraction(1, 3)],
    [datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), datetime.date(2020, 1, 2), datetime.timedelta(1)],
    [argparse.Namespace(lr=0.1, out=Path("out")), types.SimpleNamespace(a=1)],
    [torch.bfloat16, torch.device("cpu"), torch.Size([2]), torch.__version__],
    [numpy.float32(1), numpy.int64(2), numpy.True_, numpy.str_("a"), numpy.float16, numpy.dtype(">i2")],
    [Phase.WARM, Rights.READ | Rights.WRITE, Best(0.5, 3), Slotted(1), {Progress.Place(1): 2}],
    random.Random(0).getstate(),
]


@pytest.mark.parametrize("value", PLAIN, ids=lambda value: repr(value)[:30])
def test_ordinary_values_come_back(value):
    loaded = round_trip(value)
    assert loaded == value and type(loaded) is type(value)
    if isinstance(value, list):
        assert list(map(type, loaded)) == list(map(type, value))


def test_arrays_and_tensors_come_back():
    arrays = [numpy.arange(6.0).reshape(2, 3).T, numpy.array(["ab", "c"]), numpy.array([{"a": 1}, None])]
    arrays += [numpy.ones(2, [("a", ">i4"), ("b", "f2", (2,))]), numpy.array(["2020-01-02"], "M8[D]")]
    arrays += [numpy.arange(3, dtype=">u2"), numpy.arange(3, dtype=">u2"), numpy.array([5], "m8[10ms]")]
    # Pickle itself gives an array the host's byte order.
    for loaded, array in zip(round_trip(arrays), pickle.loads(pickle.dumps(arrays, 2)), strict=True):
        numpy.testing.assert_array_equal(loaded, array, strict=True)
    tensors = [
        torch.randn(3).bfloat16(),
        nn.Parameter(torch.ones(2)),
        torch.eye(2).to_sparse(),
        torch.empty(0),
    ]
    torch.testing.assert_close(round_trip(tensors), tensors, rtol=0, atol=0)


def test_random_generators_go_on_where_they_were():
    def draw(python, legacy, state, modern, philox, generator):
        restored = numpy.random.RandomState()
        restored.set_state(state)
        sources = python, legacy, restored, modern, philox
        return [source.random() for source in sources], torch.rand(1, generator=generator).item()

    sources = [random.Random(1), numpy.random.RandomState(2), numpy.random.get_state()]
    sources += [numpy.random.default_rng(3), numpy.random.Generator(numpy.random.Philox(4))]
    sources += [torch.Generator().manual_seed(5)]
    assert draw(*round_trip(sources)) == draw(*sources)


def test_every_scheduler_of_pytorch():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1, momentum=0.9)
    arguments = {"StepLR": [2], "MultiStepLR": [[1, 2]]}
    arguments |= {"ExponentialLR": [0.5], "CosineAnnealingLR": [5], "CosineAnnealingWarmRestarts": [5]}
    arguments |= {"CyclicLR": [0.1, 0.2], "OneCycleLR": [0.1, 9], "ReduceLROnPlateau": []}
    arguments |= {"LambdaLR": [lambda _: 1], "MultiplicativeLR": [lambda _: 1]}
    arguments |= {name: [] for name in ("ConstantLR", "LinearLR", "PolynomialLR")}
    made = [getattr(lr_scheduler, name)(optimizer, *values) for name, values in arguments.items()]
    made += [lr_scheduler.SequentialLR(optimizer, made[2:4], [2]), lr_scheduler.ChainedScheduler(made[2:4])]
    states = [scheduler.state_dict() for scheduler in (*made, swa_utils.SWALR(optimizer, 0.1))]
    assert round_trip(states) == states


def test_a_dataclass_is_filled_without_its_constructor():
    progress = Progress(Progress.Place(3), [])
    progress.history.append(progress)
    calls.clear()
    loaded = round_trip(progress)
    assert (loaded.place, calls) == (Progress.Place(3), []) and loaded.history[0] is loaded


def test_a_call_is_made_only_on_request(tmp_path):
    attachments = saved(Reduces(Path.touch, (tmp_path / "ran",)))
    with pytest.raises(shardrun.InputError, match=r"Path\.touch.*weights_only=False"):
        unpack(attachments, True)
    assert not (tmp_path / "ran").exists()
    unpack(attachments, False)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("world", [2])
def test_an_engine_refuses_before_it_changes_a_weight(world, tmp_path):
    warnings.simplefilter("ignore")
    state = {"payload": Reduces(Path.touch, (tmp_path / "ran",))}
    train(start(mlp(), 3)).save_checkpoint(tmp_path / "out", client_state=state)
    engine = start(mlp(), 3)
    before = engine.full_state_dict()
    with pytest.raises(shardrun.InputError, match=r"Path\.touch.*weights_only=False"):
        engine.load_checkpoint(tmp_path / "out")
    assert not (tmp_path / "ran").exists()
    assert_same(engine.full_state_dict(), before)
    engine.load_checkpoint(tmp_path / "out", weights_only=False)
    assert (tmp_path / "ran").exists() and engine.global_steps == 3


def test_indirect_calls_are_refused(tmp_path):
    marker = tmp_path / "ran"
    rebuild = torch._tensor._rebuild_from_type_v2
    attempts = {
        "open": Reduces(open, (str(marker), "w")),
        "FileIO": Reduces(io.FileIO, (str(marker), "w")),
        "method touch": Reduces(getattr, (marker, "touch")),
        "Progress": Reduces(Progress, (None, [])),
        "Progress itself": Reduces(rebuild, (Progress, torch.Tensor, (None, []), {})),
        "Slotted itself": collections.defaultdict(Slotted),
        "numpy.ndarray": Reduces(numpy.ndarray, ((1,), "O", bytes(8))),
        "malformed": Reduces(*numpy.empty(0).__reduce__()[:2], (1, (9,), numpy.dtype("O"), False, [])),
        "Meter itself": [Meter],
        "Phase": Reduces(Phase, ("warm",), {"_value_": "changed"}),
        "builtins.type": Reduces(type, (1,)),
        "Temporary": Temporary("kept alive by this table"),
    }
    calls.clear()
    for name, attempt in attempts.items():
        with pytest.raises(shardrun.InputError, match=name):
            unpack(saved(attempt), True)
    assert not marker.exists() and not calls and Phase.WARM.value == "warm"


def with_pickle(content):
    """An archive as torch.save writes it, around any pickle."""
    original, changed = zipfile.ZipFile(io.BytesIO(saved(1)["python_state.pt"])), io.BytesIO()
    with zipfile.ZipFile(changed, "w") as archive:
        for name in original.namelist():
            archive.writestr(name, content if name.endswith("data.pkl") else original.read(name))
    return {"python_state.pt": changed.getvalue()}


def test_no_module_is_imported_and_no_class_is_changed(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("open(__file__ + '.ran', 'w').close()\nclass Thing: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(shardrun.InputError, match="planted.Thing, whose module has not been imported"):
        unpack(with_pickle(b"\x80\x02cplanted\nThing\n)\x81."), True)
    with pytest.raises(shardrun.InputError, match="operation"):
        unpack(with_pickle(b"(iplanted\nThing\n."), True)
    with pytest.raises(shardrun.InputError, match="builtins.type"):
        unpack(with_pickle(b"\x80\x02cargparse\nNamespace\nN}Vadded\nK\x01s\x86b."), True)
    assert not list(tmp_path.glob("*.ran")) and not hasattr(argparse.Namespace, "added")


def test_a_bare_pickle_is_refused(tmp_path):
    content = pickle.dumps(Reduces(open, (str(tmp_path / "ran"), "w")))
    with pytest.raises(shardrun.InputError, match="cannot be read"):
        unpack({"python_state.pt": content}, True)
    assert not (tmp_path / "ran").exists()


def test_a_save_warns_unless_the_class_is_allowed():
    meter = Meter()
    meter.total = 4
    with pytest.warns(UserWarning, match="will not load by default.*Meter.*weights_only=False"):
        attachments = pack(nn.Identity(), {"client_state": meter})
    assert unpack(attachments, False)["client_state"].total == 4
    with torch.serialization.safe_globals([Meter]):
        assert round_trip(meter).total == 4
