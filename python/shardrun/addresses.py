"""What data_ptr() gives for a stage 3 parameter, whose memory moves and is used again by others.

Programs follow an address, or only compare it with others to find tied weights, and which they will do is not
known when they ask. So they get a real address, and the parameter is pinned. Addresses compare by parameter
and offset, as if nothing moved. A loop that compares them would pin the whole model, though. So once much is
pinned outside any scope, a line whose addresses have been compared gets ones that gather only when followed.
"""

import functools
import operator
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from . import _native, pointer_scopes, shards

PINNED_BYTES_FOR_COMPARING = 64 << 20

# Where in the program an address was asked for: a function's code, and an instruction of it.
Site = tuple[CodeType, int]

_comparing_sites: set[Site] = set()


class _Placed:
    """Compares by `place`, which is the storage and the offset in it."""

    place: tuple[int, int]
    # None for an address that was asked for inside a scope.
    site: Site | None

    def __index__(self) -> int:
        raise NotImplementedError

    def _note_comparison(self) -> None:
        if self.site is not None:
            _comparing_sites.add(self.site)

    def _compare(self, other: Any, test: Callable[[Any, Any], bool]) -> Any:
        if not isinstance(other, _Placed):
            # No address is null, so that test needs no gather.
            return test(self.__index__() if other else 1, other) if isinstance(other, int) else NotImplemented
        self._note_comparison()
        other._note_comparison()
        # A kernel's launcher compares an address with the one that it has kept, to learn whether it moved.
        if self.place == other.place and self.site is None and other.site is None:
            return test(self.__index__(), other.__index__())
        return test(self.place, other.place)

    __eq__ = functools.partialmethod(_compare, test=operator.eq)
    __ne__ = functools.partialmethod(_compare, test=operator.ne)
    __lt__ = functools.partialmethod(_compare, test=operator.lt)
    __le__ = functools.partialmethod(_compare, test=operator.le)
    __gt__ = functools.partialmethod(_compare, test=operator.gt)
    __ge__ = functools.partialmethod(_compare, test=operator.ge)

    def __hash__(self) -> int:
        self._note_comparison()
        return hash(self.place)

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (self.__index__(),)

    def _place_at(self, distance: int) -> tuple[int, int]:
        return self.place[0], self.place[1] + distance

    def _moved(self, distance: int) -> "_Placed":
        raise NotImplementedError

    def __add__(self, distance: Any) -> Any:
        return self._moved(distance) if isinstance(distance, int) else self.__index__() + distance

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        if not isinstance(other, _Placed):
            return self.__index__() - other
        same_storage = self.place[0] == other.place[0]
        return self.place[1] - other.place[1] if same_storage else self.__index__() - other.__index__()


class Address(_Placed, int):
    """The address of a pinned parameter."""

    __index__ = int.__index__

    def __new__(cls, value: int, place: tuple[int, int], site: Site | None) -> "Address":
        address = super().__new__(cls, value)
        address.place, address.site = place, site
        return address

    def _moved(self, distance: int) -> "Address":
        return Address(self.__index__() + distance, self._place_at(distance), self.site)


class UngatheredAddress(_Placed):
    """It is no int, so C code that would read it as one raises an error, and never follows a stale number."""

    def __init__(self, gather: Callable[[], int], place: tuple[int, int], site: Site | None) -> None:
        self._gather, self.place, self.site = gather, place, site

    def __index__(self) -> int:
        return self._gather()

    def __mod__(self, alignment: int) -> int:
        return self.place[1] % alignment

    def _moved(self, distance: int) -> "UngatheredAddress":
        return UngatheredAddress(lambda: self._gather() + distance, self._place_at(distance), self.site)


def address_of(
    tensor: torch.Tensor, data_ptr: Callable[[torch.Tensor], int], site: Site
) -> int | UngatheredAddress:
    """`data_ptr` is PyTorch's own, which needs the parameter to be gathered."""

    def gather() -> int:
        pointer_scopes.pin(tensor)
        return data_ptr(tensor)

    place, outside = shards.place_of(tensor), pointer_scopes.is_outside()
    if (
        outside
        and site in _comparing_sites
        and _native.pinned_bytes(pointer_scopes.OUTSIDE) > PINNED_BYTES_FOR_COMPARING
    ):
        return UngatheredAddress(gather, place, site)
    # A tensor without elements has a null address.
    return (value := gather()) and Address(value, place, site if outside else None)
