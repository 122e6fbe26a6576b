"""Reads what torch.save wrote, without running code that the file chooses.

torch.load(weights_only=True) cannot fill a defaultdict or a deque, whatever is added to its safe globals, and
it calls the constructor of any class that is added. This reader takes what that one takes, and:

- the containers and values of `_LIBRARY`, whose constructors only hold their arguments;
- dataclasses, named tuples and enums of modules that are imported already. They are filled in without their
  constructors, and the classes themselves never become values that something else could call.
"""

import _compat_pickle
import collections
import dataclasses
import enum
import importlib
import inspect
import io
import math
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy
import torch
from torch import _weights_only_unpickler

_LIBRARY = {
    "builtins": "bool bytes dict Ellipsis float frozenset int list range slice str tuple",
    "argparse": "Namespace",
    "collections": "defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "pathlib": "Path PosixPath PurePosixPath PureWindowsPath",
    "random": "Random",
    "types": "SimpleNamespace",
    "uuid": "UUID",
    "zoneinfo": "ZoneInfo",
    "numpy": "dtype " + " ".join(kind.__name__ for kind in numpy.sctypeDict.values()),
    "numpy.random._mt19937": "MT19937",
    "numpy.random._pcg64": "PCG64 PCG64DXSM",
    "numpy.random._philox": "Philox",
    "numpy.random._sfc64": "SFC64",
    "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
    "numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",
    "torch._C": "Generator",
    "torch.torch_version": "TorchVersion",
    "lightning.fabric.utilities.data": "AttributeDict",
    "lightning_fabric.utilities.data": "AttributeDict",
}
_BLANK_ARRAY = numpy.empty(0).__reduce__()[0]
# NumPy 2 moved these two, and a file may come from either side of the move.
_NUMPY_BUILDERS = {
    f"numpy.{core}.multiarray.{builder.__name__}": builder
    for core in ("core", "_core")
    for builder in (_BLANK_ARRAY, numpy.float64(0).__reduce__()[0])
}
_RANDOM_GENERATORS = (numpy.random.RandomState, numpy.random.Generator)
# A load calls none of these special methods, except that the key of a dict is hashed and compared.
_PASSIVE_METHODS = {
    f"__{name}__"
    for name in (
        *("init", "post_init", "new", "init_subclass", "class_getitem", "subclasshook", "annotate_func"),
        *("repr", "str", "format", "hash", "eq", "ne", "lt", "le", "gt", "ge", "add", "radd", "iadd"),
        *("setattr", "delattr", "getstate", "getnewargs", "replace", "copy", "deepcopy", "annotate"),
    )
}


class UnsafeObject(pickle.UnpicklingError):
    """The message names the object."""


def _name_of(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


class Named:
    """Stands for a class of the program, or for getattr. It cannot be called, nor changed by the file."""

    def __init__(self, target: Any) -> None:
        self.target = target


def _is_record(kind: type) -> bool:
    """A dataclass or named tuple that has no special method which a load could set off, such as __del__."""
    if not dataclasses.is_dataclass(kind) and not (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return False
    return all(
        name in _PASSIVE_METHODS or getattr(member, "__module__", None) == "dataclasses"
        for base in kind.__mro__
        if base not in (object, tuple)
        for name, member in vars(base).items()
        if name.startswith("__") and name.endswith("__") and inspect.isroutine(member)
    )


def _enum_member(kind: type[enum.Enum], value: Any) -> enum.Enum:
    for member in kind.__members__.values():
        if member._value_ == value:
            return member
    if issubclass(kind, enum.Flag) and type(value) is int:
        return kind(value)
    raise UnsafeObject(f"a {_name_of(kind)} of the unknown value {value!r}")


def _finished_dtype(blank: Any, state: tuple[Any, ...]) -> Any:
    """NumPy's own __setstate__ believes the state's flags, and so can be made to take bytes for pointers."""
    _, order, subarray, names, fields, size, *_ = state
    if subarray is not None:
        return numpy.dtype(subarray)
    if names is not None:
        formats, offsets = ([fields[name][part] for name in names] for part in (0, 1))
        return numpy.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    if blank.kind in "mM":
        unit, count = state[8][1][:2]
        blank = numpy.dtype(f"{blank.kind}8[{count}{unit.decode()}]")
    return blank.newbyteorder(order)


def _fill_array(array: Any, state: tuple[Any, ...]) -> None:
    """NumPy would free values that a view still uses, and some versions read past the end of a short list."""
    _, shape, _, _, values = state
    if array.size or (isinstance(values, list) and len(values) != math.prod(shape)):
        raise UnsafeObject("a malformed numpy.ndarray")
    array.__setstate__(state)


def _set_fields(instance: Any, state: Any) -> None:
    """As pickle does for an object without __setstate__, but past any property or __setattr__."""
    kind = type(instance)
    if isinstance(state, list):
        # A frozen dataclass with slots saves its values in the order of its fields.
        state = None, dict(zip((field.name for field in dataclasses.fields(kind)), state, strict=True))
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        vars(instance).update(attributes)
    for name, value in (slots or {}).items():
        slot = inspect.getattr_static(kind, name, None)
        if not isinstance(slot, types.MemberDescriptorType):
            raise UnsafeObject(f"a {_name_of(kind)} with the unknown field {name}")
        slot.__set__(instance, value)


class Unpickler(pickle._Unpickler):
    """The unpickler that is written in Python, since the one in C has no hook for calls and changes."""

    stack: list[Any]
    metastack: list[list[Any]]
    memo: dict[int, Any]

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, encoding="utf-8")
        self._known = _weights_only_unpickler._get_allowed_globals() | _NUMPY_BUILDERS
        for entry in torch.serialization.get_safe_globals():
            target, name = entry if isinstance(entry, tuple) else (entry, _name_of(entry))
            self._known[name] = target
        # By id, because comparing an object from the file could run its code.
        self._trusted = {id(target): target for target in (*self._known.values(), *_RANDOM_GENERATORS)}
        self._named: weakref.WeakSet[Named] = weakref.WeakSet()

    def load(self) -> Any:
        result = super().load()
        self.memo.clear()
        # A stand-in that is still alive is somewhere in the result.
        self._refuse_classes(self._named)
        return result

    def _refuse_classes(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, Named):
                raise UnsafeObject(f"the class {_name_of(value.target)} itself")

    def find_class(self, module: str, name: str) -> Any:
        module, name = _compat_pickle.NAME_MAPPING.get((module, name), (module, name))
        module = _compat_pickle.IMPORT_MAPPING.get(module, module).replace("pathlib._local", "pathlib")
        if (known := self._known.get(f"{module}.{name}")) is not None:
            return known
        if name in _LIBRARY.get(module, "").split():
            return self._trust(getattr(importlib.import_module(module), name))
        if module not in sys.modules:
            raise UnsafeObject(f"{module}.{name}, whose module has not been imported")
        # A module's __getattr__ could import another.
        return self._admit(vars(sys.modules[module]).get(name), f"{module}.{name}")

    def _trust(self, target: Any) -> Any:
        return self._trusted.setdefault(id(target), target)

    def _admit(self, target: Any, name: str) -> Any:
        if id(target) in self._trusted:
            return target
        if not isinstance(target, type) and target is not getattr:
            raise UnsafeObject(name)
        named = Named(target)
        self._named.add(named)
        return named

    def _member(self, owner: Any, name: str) -> Any:
        """Pickle uses getattr for a class inside a class, and in some versions for the member of an enum."""
        kind = owner.target if isinstance(owner, Named) else owner
        if not isinstance(kind, type):
            raise UnsafeObject(f"the method {name} of a {_name_of(type(kind))}")
        if issubclass(kind, enum.Enum) and name in kind.__members__:
            return kind.__members__[name]
        if (_name_of(kind), name) == ("zoneinfo.ZoneInfo", "_unpickle"):
            return self._trust(getattr(kind, name))
        return self._admit(vars(kind).get(name), f"{_name_of(kind)}.{name}")

    def _refuse(self, thing: Any) -> UnsafeObject:
        return UnsafeObject(_name_of(thing.target if isinstance(thing, Named) else type(thing)))

    def _call(self) -> None:
        arguments, callee = self.stack.pop(), self.stack.pop()
        target = callee.target if isinstance(callee, Named) else None
        if (
            callee is _BLANK_ARRAY
            and isinstance(arguments[0], Named)
            and arguments[0].target is numpy.ndarray
        ):
            # The class stays out of the file's reach, since its constructor can take bytes for pointers.
            self.stack.append(numpy.empty(0))
        elif id(callee) in self._trusted:
            self._refuse_classes(arguments)
            self.stack.append(callee(*arguments))
        elif target is getattr:
            self.stack.append(self._member(*arguments))
        elif target is not None and issubclass(target, enum.Enum):
            self.stack.append(_enum_member(target, *arguments))
        else:
            raise self._refuse(callee)

    def _create(self) -> None:
        arguments, kind = self.stack.pop(), self.stack.pop()
        if id(kind) in self._trusted:
            self.stack.append(kind.__new__(kind, *arguments))
        elif not isinstance(kind, Named) or kind.target is getattr or not _is_record(kind.target):
            raise self._refuse(kind)
        elif not issubclass(kind.target, tuple):
            self.stack.append(object.__new__(kind.target))
        elif len(arguments) == len(kind.target._fields):
            self.stack.append(tuple.__new__(kind.target, arguments))
        else:
            raise UnsafeObject(f"a {_name_of(kind.target)} with other fields than it has now")

    def _set_state(self) -> None:
        state, instance = self.stack.pop(), self.stack[-1]
        kind = type(instance)
        is_trusted = id(kind) in self._trusted or isinstance(instance, numpy.random.BitGenerator)
        if isinstance(instance, numpy.dtype):
            self.stack[-1] = finished = _finished_dtype(instance, state)
            self.memo.update({key: finished for key, value in self.memo.items() if value is instance})
        elif kind is numpy.ndarray:
            _fill_array(instance, state)
        elif is_trusted and hasattr(kind, "__setstate__"):
            kind.__setstate__(instance, state)
        elif is_trusted or _is_record(kind):
            _set_fields(instance, state)
        else:
            raise self._refuse(instance)

    def _fill(self, items: list[Any], in_pairs: bool) -> None:
        container = self.stack[-1]
        if in_pairs and isinstance(container, dict):
            for key, value in zip(items[::2], items[1::2], strict=True):
                container[key] = value
        elif not in_pairs and isinstance(container, list | collections.deque):
            container.extend(items)
        else:
            raise self._refuse(container)

    def _take(self, count: int | None) -> list[Any]:
        """The last `count` items of the stack, or all since the mark."""
        if count is None:
            items: list[Any] = self.pop_mark()  # type: ignore[attr-defined]
            return items
        return [self.stack.pop() for _ in range(count)][::-1]

    def _refuse_operation(self) -> None:
        raise UnsafeObject("a pickle operation that torch.save does not use")

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **pickle._Unpickler.dispatch,
        **dict.fromkeys(pickle.INST + pickle.OBJ + pickle.NEWOBJ_EX + pickle.ADDITEMS, _refuse_operation),
        **dict.fromkeys(pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _refuse_operation),
        pickle.REDUCE[0]: _call,
        pickle.NEWOBJ[0]: _create,
        pickle.BUILD[0]: _set_state,
        pickle.APPEND[0]: lambda self: self._fill(self._take(1), False),
        pickle.APPENDS[0]: lambda self: self._fill(self._take(None), False),
        pickle.SETITEM[0]: lambda self: self._fill(self._take(2), True),
        pickle.SETITEMS[0]: lambda self: self._fill(self._take(None), True),
    }


def load(content: bytes) -> Any:
    """Tensors come on the CPU. Raises UnsafeObject, or for a damaged file any error."""
    archive = torch._C.PyTorchFileReader(io.BytesIO(content))
    # torch.load itself would hand an archive that looks like TorchScript to torch.jit.load, which runs it.
    return torch.serialization._load(archive, "cpu", types.SimpleNamespace(Unpickler=Unpickler))
