"""Builds tensors on the meta device while noting how, so that each can be computed later by itself."""

from __future__ import annotations

import gc
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

# A smaller tensor is made at once: constructors read such tensors, and keep them in any kind of place.
_SMALLEST_DEFERRED_NUMEL = 4096
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_OVERWRITES = {"aten::normal_", "aten::uniform_", "aten::fill_", "aten::zero_"}


@dataclass(eq=False)
class _Cell:
    """Stands for one meta storage."""

    nbytes: int
    last_write: _Call | None = None


_cells = WeakIdKeyDictionary()
_clock = itertools.count()


@dataclass(frozen=True)
class _View:
    """A meta tensor, as a place in a cell."""

    cell: _Cell
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: torch.Tensor) -> _View:
        with torch._C.DisableTorchFunctionSubclass():
            storage = tensor.untyped_storage()
            cell = _cells.setdefault(storage, _Cell(storage.nbytes()))
            return _View(cell, tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    def covers_cell(self) -> bool:
        return math.prod(self.shape) * self.dtype.itemsize == self.cell.nbytes and 0 not in self.stride

    def within(self, memory: dict[_Cell, torch.UntypedStorage]) -> torch.Tensor:
        if self.cell not in memory:
            # In every floating-point type these bytes are NaN, which shows what was never written.
            memory[self.cell] = torch.full([self.cell.nbytes], 255, dtype=torch.uint8).untyped_storage()
        return torch.empty(0, dtype=self.dtype).set_(memory[self.cell], self.offset, self.shape, self.stride)


@dataclass(eq=False)
class _Call:
    time: int
    operator: Any
    arguments: Any
    new_results: list[_View | None]
    seed: int | None
    needs: list[_Call]

    def run(self, memory: dict[_Cell, torch.UntypedStorage]) -> None:
        args, kwargs = tree_map_only(_View, lambda view: view.within(memory), self.arguments)
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        if self.seed is not None:
            torch.default_generator.manual_seed(self.seed)
        results = _tensors_in(self.operator(*args, **kwargs))
        for view, result in zip(self.new_results, results, strict=True):
            if view is None:
                continue
            layout = (result.dtype, result.stride(), result.storage_offset())
            if layout == (view.dtype, view.stride, view.offset):
                memory[view.cell] = result.untyped_storage()
            else:
                view.within(memory).copy_(result)


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    formals = operator._schema.arguments
    values = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
    return _tensors_in([values.get(formal.name) for formal in formals if formal.is_write])


def is_recorded(tensor: torch.Tensor) -> bool:
    """Whether anything is known of a meta tensor's values."""
    return tensor.numel() == 0 or _View.of(tensor).cell.last_write is not None


def recipe(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """What computes a meta tensor's values on the CPU, by running only the calls that lead to them."""
    return partial(_compute, _View.of(tensor))


def _compute(view: _View) -> torch.Tensor:
    calls: set[_Call] = set()
    pending = [view.cell.last_write]
    while pending:
        if (call := pending.pop()) is not None and call not in calls:
            calls.add(call)
            pending += call.needs
    memory: dict[_Cell, torch.UntypedStorage] = {}
    with torch.no_grad(), torch.device("cpu"), torch.random.fork_rng(devices=[]):
        for call in sorted(calls, key=lambda call: call.time):
            call.run(memory)
        return view.within(memory)


class _Recorder(TorchDispatchMode):
    """Makes large tensors on the meta device, and notes each operator that gives one its values.

    A write to a tensor in `kept` is dropped.
    """

    def __init__(self, kept: Iterable[torch.Tensor] = ()) -> None:
        super().__init__()
        self._kept = {tensor.untyped_storage() for tensor in kept}

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.is_view:
            return operator(*args, **kwargs)
        written = _written_by(operator, args, kwargs)
        if any(tensor.untyped_storage() in self._kept for tensor in written):
            return written[0]
        if self._defers(operator, args, kwargs, written):
            return self._record(operator, args, kwargs, written)
        args, kwargs = tree_map_only(torch.Tensor, lambda t: recipe(t)() if t.is_meta else t, (args, kwargs))
        return operator(*args, **kwargs)

    @staticmethod
    def _defers(operator: Any, args: Any, kwargs: dict[str, Any], written: list[torch.Tensor]) -> bool:
        if written:
            return all(tensor.is_meta for tensor in written)
        if _READS_VALUES.intersection(operator.tags):
            return False
        inputs = _tensors_in((args, kwargs))
        if any(tensor.is_meta for tensor in inputs) or kwargs.get("device") == torch.device("meta"):
            return True
        if inputs or "device" not in kwargs:
            return False
        made = operator(*args, **kwargs | {"device": torch.device("meta")})
        return bool(made.numel() >= _SMALLEST_DEFERRED_NUMEL)

    @staticmethod
    def _record(operator: Any, args: Any, kwargs: dict[str, Any], written: list[torch.Tensor]) -> Any:
        seed = None
        if torch.Tag.nondeterministic_seeded in operator.tags:
            seed = int(torch.randint(2**62, (), generator=kwargs.get("generator"), device="cpu"))
        if "generator" in kwargs:
            kwargs = kwargs | {"generator": None}
        if "device" in kwargs:
            kwargs = kwargs | {"device": torch.device("meta")}
        arguments = tree_map_only(
            torch.Tensor, lambda t: _View.of(t) if t.is_meta else t.clone(), (args, kwargs)
        )
        inputs = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, _View)]
        cells = {view.cell for view in inputs}
        needs = [cell.last_write for cell in cells if cell.last_write]
        if operator._schema.name in _OVERWRITES and len(inputs) == 1 and inputs[0].covers_cell():
            needs = []

        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        results = operator(*args, **kwargs)
        new = [None if view.cell in cells else view for view in map(_View.of, _tensors_in(results))]
        call = _Call(next(_clock), operator, arguments, new, seed, needs)
        for view in [*map(_View.of, written), *filter(None, new)]:
            view.cell.last_write = call
        return results


def _initializer_asks_if_meta(function: Any) -> bool:
    """Newer versions of torch.nn.init skip a meta tensor, whose values we would then never hear of."""
    if getattr(function, "__self__", None) is not torch.Tensor.is_meta:
        return False
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name in ("_initializer_asks_if_meta", "__torch_function__"):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == "torch.nn.init"


class _InitializersRun(TorchFunctionMode):
    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return False if _initializer_asks_if_meta(function) else function(*args, **kwargs or {})


@contextmanager
def recorder(kept: Iterable[torch.Tensor] = ()) -> Iterator[None]:
    """Does nothing inside another, which would have each call noted twice."""
    if is_recording():
        yield
    else:
        with _InitializersRun(), _Recorder(kept):
            yield


def is_recording() -> bool:
    return any(isinstance(mode, _Recorder) for mode in _get_current_dispatch_mode_stack())


class Deferred(torch.Tensor):
    """A tensor that outlives its recorder. What is done to it is still noted, and so is not lost."""

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _initializer_asks_if_meta(function):
            return False
        with torch._C.DisableTorchFunctionSubclass():
            with recorder():
                results = function(*args, **kwargs or {})
            for tensor in _tensors_in(results):
                _keep_recording(tensor)
        return results

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self))
        return copy


def _keep_recording(candidate: Any) -> None:
    if type(candidate) in (torch.Tensor, torch.nn.Parameter) and candidate.is_meta and is_recorded(candidate):
        # isinstance() takes a tensor with this flag for a Parameter.
        candidate._is_param = type(candidate) is torch.nn.Parameter
        candidate.__class__ = Deferred


@contextmanager
def recording() -> Iterator[None]:
    with recorder():
        yield
    # Nothing else knows the parameters of a module that was copied, or that is kept in a local variable.
    for candidate in gc.get_objects():
        _keep_recording(candidate)


def become(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Turns a meta tensor into `values` in place, so that ties and optimizers keep hold of it."""
    if type(tensor) is Deferred:
        tensor.__class__ = torch.nn.Parameter if tensor._is_param else torch.Tensor
        del tensor._is_param
    # torch.utils.swap_tensors would refuse an RNN's weights, to which their module has weak references.
    torch._C._swap_tensor_impl(tensor, values.detach().requires_grad_(tensor.requires_grad))
