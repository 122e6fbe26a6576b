"""Decides how long a stage 3 parameter stays gathered after a program has asked for its address.

That is until the innermost of these ends: a `Scope`, a module's call, or an autograd node. Outside all of
them, it is until an engine's next forward pass or update. Note [Raw pointers] in
runtime/zero/dispatch/raw_pointers.h has the engine's part.

Hooks on every module would slow down the programs that take no pointers. So a module's call is found on
Python's stack, and that it has returned is seen only at the next request, or when the forward pass ends.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from . import _native

OUTSIDE = 0

_MODULE_CALL = nn.Module._call_impl.__code__

# By the id of the frame that holds the `with` statement.
_entered: dict[int, "Scope"] = {}
# The scopes that have pins and do not end themselves. Each has a test of whether it is over, which is given
# the scopes on the caller's stack.
_unfinished: dict[int, Callable[[list[int]], bool]] = {}


class Scope:
    """A block of code with pins of its own. Without `may_write`, no write through a pointer is looked for."""

    def __init__(self, may_write: bool = True) -> None:
        self.may_write = may_write
        self._number = OUTSIDE
        self._has_pins = False

    def __enter__(self) -> "Scope":
        self._number = id(sys._getframe(1))
        _entered[self._number] = self
        return self

    def __exit__(self, *_exception: Any) -> None:
        del _entered[self._number]
        if self._has_pins:
            _native.end_pointer_scope(self._number)

    def pin(self, tensor: torch.Tensor, may_write: bool = False) -> None:
        self._has_pins = True
        _native.use_pointer(tensor, self._number, may_write or self.may_write)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _enclosing() -> list[int]:
    """The innermost comes first. The next module's frame often gets the same id, so the module counts too."""
    scopes = [
        id(frame) if id(frame) in _entered else hash((id(frame), id(frame.f_locals["self"])))
        for frame in _frames()
        if frame.f_code is _MODULE_CALL or id(frame) in _entered
    ]
    node = torch._C._current_autograd_node()
    if node is not None:
        # The nodes that accumulate gradients all have the same number.
        scopes.append(hash((node._sequence_nr(), id(getattr(node, "variable", None)))))
    return scopes


def _end_finished(enclosing: list[int]) -> None:
    for number in [number for number, is_over in list(_unfinished.items()) if is_over(enclosing)]:
        _unfinished.pop(number, None)
        _native.end_pointer_scope(number)


def _pin_for_compiler(tensor: torch.Tensor) -> bool:
    """The compiler looks at the address and the storage's size of every parameter, but follows no pointer."""
    if torch._guards.CompileContext.try_get() is None:
        return False
    with Scope(may_write=False) as scope:
        scope.pin(tensor)
    return True


def is_outside() -> bool:
    return not _enclosing()


def pin(tensor: torch.Tensor) -> None:
    """Keeps the tensor's address valid for the innermost scope."""
    if _pin_for_compiler(tensor):
        return
    enclosing = _enclosing()
    _end_finished(enclosing)
    number = enclosing[0] if enclosing else OUTSIDE
    if number in _entered:
        _entered[number].pin(tensor)
        return
    _native.use_pointer(tensor, number, True)
    # Another thread, such as that of a GPU's backward pass, does not see this one's stack.
    thread = threading.get_ident()
    _unfinished[number] = lambda now: number not in (OUTSIDE, *now) and threading.get_ident() == thread


def _reference_counter(storage: torch.UntypedStorage) -> Callable[[], int]:
    return lambda: sys.getrefcount(storage)


def _references_when_unused() -> int:
    tensor = torch.empty(1, device="cpu")
    count = _reference_counter(tensor.untyped_storage())
    return count()


_UNUSED = _references_when_unused()


def pin_while_referenced(tensor: torch.Tensor, storage: torch.UntypedStorage) -> None:
    """Keeps the tensor's storage filled while the program holds it.

    A finalizer cannot tell when that ends, since PyTorch keeps the Python object for the storage's life.
    """
    if _pin_for_compiler(tensor):
        return
    _end_finished(_enclosing())
    _native.use_pointer(tensor, id(storage), False)
    count = _reference_counter(storage)
    _unfinished[id(storage)] = lambda _now: count() <= _UNUSED


def end_at_engine_call() -> None:
    """Releases the pins from outside any scope, and those of the scopes that are over."""
    if not _unfinished:
        return
    if _unfinished.pop(OUTSIDE, None):
        _native.end_pointer_scope(OUTSIDE)
    _end_finished(_enclosing())
