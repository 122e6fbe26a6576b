"""A tensor of a parameter's whole shape, whose values stay in the shards.

`p.grad` is one, as is an optimizer's state, and inside an optimizer's step a parameter. An element-wise
operator works on each rank's own piece, and a gradient's norm is summed from the ranks' parts. Any other
operator gathers its arguments, so every result is the one that PyTorch would give.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ._native import Error, Turn
from .sources import GRADIENT, Source, flat_parts

if TYPE_CHECKING:
    from .shards import Shards

# The types whose values a slot, which is fp32, holds exactly.
SLOT_TYPES = {
    *(torch.float32, torch.bfloat16, torch.float16, torch.complex64),
    *(torch.bool, torch.int8, torch.uint8, torch.int16),
}
# These work element by element, but PyTorch does not tag them so.
_ELEMENT_WISE = {
    *("_to_copy", "copy_", "fill_", "zero_", "masked_fill_"),
    *("empty_like", "full_like", "ones_like", "zeros_like"),
}
# Random operators are tagged as element-wise, and so is equal(), whose one answer is about all elements.
_NOT_LOCAL = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output}
_FOREACH_REDUCTIONS = {"_foreach_norm", "_foreach_max", "_foreach_powsum"}
_NORMS = {"linalg_vector_norm", "norm", "_foreach_norm"}
# Views that a shape and strides do not describe.
_COPIED_VIEWS = {torch.ops.aten._conj.default, torch.ops.aten._neg_view.default, torch.ops.aten.view.dtype}
# The schemas of c10d's operators do not say that these write to their first argument.
_WRITING_COLLECTIVES = {"allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "recv_"}


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """For an operator's arguments and results. It is several times as fast as PyTorch's tree_map."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(function, member) for member in value])
    if type(value) is dict:
        return {key: map_tensors(function, member) for key, member in value.items()}
    return value


def _tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(found.append, value)
    return found


class ShardedTensor(torch.Tensor):
    source: Source
    # A tensor on the meta device, which says where in the source the elements are.
    geometry: torch.Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: type[ShardedTensor], source: Source, geometry: torch.Tensor) -> ShardedTensor:
        with torch._C.DisableTorchFunction():
            tensor: ShardedTensor = torch.Tensor._make_wrapper_subclass(
                cls,
                geometry.shape,
                geometry.stride(),
                geometry.storage_offset(),
                dtype=geometry.dtype,
                device=source.shards.device,
            )
            # A kernel in C++ would otherwise follow a null pointer.
            torch._C._set_throw_on_mutable_data_ptr(tensor)
        tensor.source, tensor.geometry = source, geometry
        return tensor

    @staticmethod
    def of_slot(
        shards: Shards, parameter: torch.Tensor, slot: str, dtype: torch.dtype | None = None
    ) -> ShardedTensor:
        with torch._C.DisableTorchFunction():
            dtype = dtype or (torch.complex64 if parameter.is_complex() else torch.float32)
            geometry = torch.empty(parameter.shape, dtype=dtype, device="meta")
        return ShardedTensor(Source.of_slot(shards, parameter, slot, dtype.to_real()), geometry)

    def covers_source(self) -> bool:
        """Whether it has all of the source's elements, in their order, and those are still in the shards."""
        geometry = self.geometry
        whole = geometry.numel() * geometry.element_size() == geometry.untyped_storage().nbytes()
        return whole and geometry.is_contiguous() and self.source.whole is None

    def _in_own_type(self, flat: torch.Tensor) -> torch.Tensor:
        return torch.view_as_complex(flat.view(-1, 2)) if self.geometry.is_complex() else flat

    def _within(self, whole: torch.Tensor) -> torch.Tensor:
        geometry = self.geometry
        return self._in_own_type(whole).as_strided(
            geometry.shape, geometry.stride(), geometry.storage_offset()
        )

    def gathered(self) -> torch.Tensor:
        """An ordinary tensor with the same values."""
        with Turn():
            values = self._within(self.source.gather())
        return values if self.source.whole is None else values.clone()

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        """In PyTorch this gives the tensor other memory, and so parts it from its views."""
        if values.shape != self.shape:
            raise Error(f"a sharded tensor of shape {list(self.shape)} cannot become {list(values.shape)}")
        source = self.source
        shared = isinstance(values, ShardedTensor) and values.source is source
        if shared and (values.stride(), values.storage_offset()) == (self.stride(), self.storage_offset()):
            return
        with Turn():
            if parted := [self] if id(self) in source.views else list(source.views.values()):
                copy = source.copy()
                for view in parted:
                    view.source = copy
                    copy.views[id(view)] = source.views.pop(id(view))
            self.detach().copy_(values.detach())

    def _view(self, geometry: torch.Tensor) -> ShardedTensor:
        view = ShardedTensor(self.source, geometry)
        self.source.views[id(view)] = view
        return view

    def tolist(self) -> Any:
        return self.gathered().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, since a write would reach only the copy."""
        array = self.gathered().numpy(force=force)
        array.flags.writeable = False
        return array

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.gathered().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.gathered()

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return repr(self.gathered())

    def __format__(self, specification: str) -> str:
        return format(self.gathered(), specification)

    def data_ptr(self) -> int:
        raise Error(
            "a gradient, a master or an optimizer's state is sharded, and has no memory to point to; use "
            "PyTorch's operators on it, or a clone()"
        )

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.is_view and operator not in _COPIED_VIEWS:
            # Those that may copy, such as reshape, come here whole only in inference mode.
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            views = operator(args[0].geometry, *args[1:], **kwargs)
            return map_tensors(args[0]._view, views)
        if torch.Tag.inplace_view in operator.tags and isinstance(args[0], cls):
            raise Error(f"{operator} would reshape a sharded tensor in place; use a view of it instead")
        call = _Call(operator, args, kwargs)
        # An operator works differently inside an optimizer's step, so it waits for another thread's.
        with Turn():
            if "foreach" not in call.name:
                return _run([call])[0]
            results = _run(call.split())
        return [result for part in results for result in part] if operator._schema.returns else None


class _Call(NamedTuple):
    operator: Any
    args: Any
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.operator._opname)

    def named_arguments(self) -> dict[str, Any]:
        names = (formal.name for formal in self.operator._schema.arguments)
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    def tensors(self) -> list[torch.Tensor]:
        return _tensors_in((self.args, self.kwargs))

    def written(self) -> list[torch.Tensor]:
        if self.operator.namespace == "c10d":
            return _tensors_in(self.args[0]) if self.name in _WRITING_COLLECTIVES else []
        if not self.operator._schema.is_mutable:
            return []
        values = self.named_arguments()
        return _tensors_in([values.get(a.name) for a in self.operator._schema.arguments if a.is_write])

    def split(self) -> list[_Call]:
        """A foreach operator's call as one for each element, so that no more is gathered at once."""

        def element(value: Any, index: int, name: str) -> Any:
            return value[index : index + 1] if isinstance(value, list | tuple) or name == "scalars" else value

        named = list(zip(self.args, self.named_arguments(), strict=False))
        return [
            self._replace(args=[element(value, index, name) for value, name in named])
            for index in range(len(self.args[0]))
        ]


def _run(calls: list[_Call]) -> list[Any]:
    firsts = [_first_if_local(call) for call in calls]
    # Outside an optimizer's step, the ranks must first agree on what they change.
    edits = [(call, first) for call, first in zip(calls, firsts, strict=True) if first is not None]
    for shards in dict.fromkeys(first.source.shards for _, first in edits):
        if not shards.updating and not _agree(shards, edits):
            firsts = [None] * len(calls)
    results = []
    for call, first in zip(calls, firsts, strict=True):
        result = _norm(call) if first is None else _on_pieces(call, first)
        results.append(_on_whole(call) if result is NotImplemented else result)
    return results


def _is_element_wise(call: _Call) -> bool:
    if call.name.startswith("_foreach_"):
        return call.name not in _FOREACH_REDUCTIONS and "scalars" not in call.named_arguments()
    tags = call.operator.tags
    return call.name in _ELEMENT_WISE or (torch.Tag.pointwise in tags and _NOT_LOCAL.isdisjoint(tags))


def _first_if_local(call: _Call) -> ShardedTensor | None:
    """The first sharded argument, if each rank can compute its piece of the result by itself."""
    tensors, written = call.tensors(), call.written()
    first = next((tensor for tensor in tensors if isinstance(tensor, ShardedTensor)), None)
    if first is None or not _is_element_wise(call):
        return None
    together = first.source.shards.updating
    if not (together or written) or not all(isinstance(tensor, ShardedTensor) for tensor in written):
        return None
    if call.kwargs.get("device") not in (None, first.device):
        return None

    def fits(tensor: torch.Tensor) -> bool:
        if isinstance(tensor, ShardedTensor):
            same_cut = tensor.source.parameter is first.source.parameter and tensor.shape == first.shape
            return same_cut and tensor.covers_source()
        sizes = zip(reversed(tensor.shape), reversed(first.shape), strict=False)
        broadcasts = tensor.dim() <= first.dim() and all(size in (1, whole) for size, whole in sizes)
        return broadcasts and (together or tensor.numel() == 1) and tensor.layout == torch.strided

    return first if all(map(fits, tensors)) else None


def _agree(shards: Shards, edits: list[tuple[_Call, ShardedTensor]]) -> bool:
    """Whether all ranks have the same numbers among the arguments."""
    subject = [(call.name, shards.names.get(first.source.parameter)) for call, first in edits]
    values = map_tensors(
        lambda tensor: None if isinstance(tensor, ShardedTensor) else tensor.item(),
        [(call.args, call.kwargs) for call, _ in edits],
    )
    return shards.state.begin_edit(zlib.crc32(repr(subject).encode()), zlib.crc32(repr(values).encode()))


def _on_pieces(call: _Call, first: ShardedTensor) -> Any:
    written = [tensor for tensor in call.written() if isinstance(tensor, ShardedTensor)]
    leader = written[0].source if written else first.source
    pieces = {leader: leader.piece()}
    device = pieces[leader].device
    begin, end = (index // (2 if first.is_complex() else 1) for index in leader.place())

    def piece_of(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, ShardedTensor):
            if tensor.source not in pieces:
                pieces[tensor.source] = tensor.source.piece().to(device)
            return tensor._in_own_type(pieces[tensor.source])
        if tensor.dim() == 0:
            return tensor if tensor.is_cpu else tensor.to(device)
        flat = tensor.reshape(1) if tensor.numel() == 1 else tensor.expand(first.shape).reshape(-1)[begin:end]
        return flat.to(device)

    kwargs = {key: value for key, value in call.kwargs.items() if key not in ("device", "memory_format")}
    results = call.operator(*map_tensors(piece_of, call.args), **map_tensors(piece_of, kwargs))
    for tensor in written:
        tensor.source.store(pieces[tensor.source])
    if written:
        return None if results is None else written[0]
    if any(r.dtype not in SLOT_TYPES or r.is_complex() != first.is_complex() for r in _tensors_in(results)):
        return NotImplemented

    def sharded(result: torch.Tensor) -> ShardedTensor:
        source = Source(leader.shards, leader.parameter, result.dtype.to_real(), local=flat_parts(result))
        return ShardedTensor(source, torch.empty(first.shape, dtype=result.dtype, device="meta"))

    return map_tensors(sharded, results)


def _norm(call: _Call) -> Any:
    """The norm of a whole gradient."""
    if call.name not in _NORMS:
        return NotImplemented
    named = call.named_arguments()
    tensor, *others = call.tensors()
    order = named.get("ord", named.get("p", 2))
    if others or not isinstance(tensor, ShardedTensor) or named.get("dim") or named.get("keepdim"):
        return NotImplemented
    source = tensor.source
    known = order == 2 or (order in (1, math.inf) and not tensor.is_complex())
    if not known or source.slot != GRADIENT or source.shards.updating or not tensor.covers_source():
        return NotImplemented
    value = source.shards.state.gradient_norm(source.parameter, order)
    norm = torch.full((), value, dtype=torch.float64, device=tensor.device).to(
        named.get("dtype") or torch.float32
    )
    return [norm] if call.name == "_foreach_norm" else norm


def _on_whole(call: _Call) -> Any:
    wholes: dict[Source, torch.Tensor] = {}
    originals: dict[int, torch.Tensor] = {}

    def whole_of(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, ShardedTensor):
            return tensor
        if tensor.source not in wholes:
            wholes[tensor.source] = tensor.source.gather()
        values = tensor._within(wholes[tensor.source])
        originals[id(values)] = tensor
        return values

    args, kwargs = map_tensors(whole_of, (call.args, call.kwargs))
    results = call.operator(*args, **kwargs)
    if call.operator.namespace == "c10d":
        work = results[-1] if isinstance(results, tuple) else results
        if work := torch.distributed.Work.unbox(work):
            work.wait()
    written = [tensor for tensor in call.written() if isinstance(tensor, ShardedTensor)]
    for source in dict.fromkeys(tensor.source for tensor in written):
        source.assign(wholes[source])
    return map_tensors(lambda result: originals.get(id(result), result), results) if written else results
