"""Runs an optimizer's own step() on the shards of the fp32 masters."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from ._native import Error, PeerError
from .sharded_tensor import ShardedTensor, map_tensors
from .shards import Shards
from .sources import MASTER

_PROPERTIES = torch._C.TensorBase.__dict__
# A parameter answers these itself.
_ABOUT_AUTOGRAD = [_PROPERTIES[name] for name in ("requires_grad", "is_leaf", "grad_fn", "grad")]


class _SkippedError(Exception):
    """Leaves an optimizer's step, whose gradient is not finite."""


class OnMasters(TorchFunctionMode):
    """Puts each parameter's master in its place in every call, so an optimizer's code need not change."""

    def __init__(self, shards: Shards) -> None:
        super().__init__()
        self.shards = shards
        self.active = True
        self._masters: dict[int, ShardedTensor] = {}

    def master_of(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor not in self.shards.names:
            return tensor
        if id(tensor) not in self._masters:
            self._masters[id(tensor)] = ShardedTensor.of_slot(self.shards, tensor, MASTER)
        return self._masters[id(tensor)]

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, attribute = kwargs or {}, getattr(function, "__self__", None)
        if not self.active or any(attribute is other for other in _ABOUT_AUTOGRAD):
            return function(*args, **kwargs)
        args, kwargs = map_tensors(self.master_of, (args, kwargs))
        if attribute is _PROPERTIES["data"] and function.__name__ == "__set__":
            args[0].data = args[1]
            return None
        if getattr(function, "__name__", "") == "data_ptr" and isinstance(args[0], ShardedTensor):
            return args[0].data_ptr()
        return function(*args, **kwargs)


@contextmanager
def one_tensor_at_a_time(optimizer: Optimizer) -> Iterator[None]:
    """PyTorch's foreach and fused forms sort tensors in C++, where no parameter passes for its master."""
    groups = optimizer.param_groups
    chosen = [(group, key, group[key]) for group in groups for key in ("foreach", "fused") if key in group]
    for group, key, _ in chosen:
        group[key] = False
    try:
        yield
    finally:
        for group, key, value in chosen:
            group[key] = value


class OwnUpdate(OnMasters):
    """One call of an optimizer's step. All ranks make it, and each computes on its own pieces."""

    def __init__(self, shards: Shards, parameters: list[torch.Tensor]) -> None:
        super().__init__(shards)
        self.parameters = parameters
        self._norm = 0.0
        self.result: Any = None

    def master_of(self, tensor: torch.Tensor) -> torch.Tensor:
        if not math.isfinite(self._norm) and tensor in self.shards.names:
            raise _SkippedError
        return super().master_of(tensor)

    def run(
        self, step: Callable[..., Any], args: Any, kwargs: dict[str, Any], after: Callable[[], None]
    ) -> float:
        """Returns the gradient's norm. If that is not finite, nothing has changed."""
        kwargs = dict(kwargs)
        if callable(kwargs.get("closure")):
            kwargs["closure"] = self._outside(kwargs["closure"])
        elif args and callable(args[0]):
            args = (self._outside(args[0]), *args[1:])
        self._begin()
        try:
            # A closure may yet replace the gradient.
            if math.isfinite(self._norm) or any(map(callable, (*args, *kwargs.values()))):
                with self:
                    self.result = step(*args, **kwargs)
                after()
        except _SkippedError:
            pass
        except Exception as error:
            # As in PyTorch, the model shows whatever the optimizer did before it failed.
            if self._masters and self.shards.updating and not isinstance(error, PeerError):
                with suppress(Error):
                    self.shards.state.publish_update()
            raise
        finally:
            self.shards.updating = False
        self.shards.state.publish_update()
        return self._norm

    def _begin(self) -> None:
        self.shards.assigned.follow_all(self.shards)
        self._norm = self.shards.state.prepare_update(self.parameters)
        self.shards.updating = self.active = True

    def _outside(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """The closure sees the model as other code does, with the weights as the optimizer left them."""

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            self.shards.updating = self.active = False
            self.shards.state.publish_update()
            self.result = closure(*args, **kwargs)
            self._begin()
            if math.isfinite(self._norm):
                return self.result
            if self._masters:
                raise Error(
                    "the closure gave a gradient that is not finite, after the optimizer had begun its update"
                )
            raise _SkippedError

        return evaluate
