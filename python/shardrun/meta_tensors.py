"""Gives values to the tensors of a model that was built on the meta device, with its own initialisers."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from . import adapters, init_hooks
from ._native import InputError


def become(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Turns a meta tensor into `values` in place, so that ties and optimizers keep hold of it."""
    # torch.utils.swap_tensors would refuse an RNN's weights, to which their module has weak references.
    torch._C._swap_tensor_impl(tensor, values.detach().requires_grad_(tensor.requires_grad))


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _has_any(module: nn.Module, tensors: set[torch.Tensor]) -> bool:
    return not tensors.isdisjoint(named_tensors(module).values())


def _reset(module: nn.Module, wanted: set[torch.Tensor]) -> None:
    """Children first, as their constructors ran."""
    if not _has_any(module, wanted):
        return
    for child in module.children():
        _reset(child, wanted)
    if reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
        reset()


def _apply_init_weights(
    module: nn.Module, wanted: set[torch.Tensor], inherited: Callable[[nn.Module], None] | None = None
) -> None:
    """Follows transformers: each module goes to the nearest `_init_weights(module)` above it."""
    if not _has_any(module, wanted):
        return
    if adapters.is_adapted_layer(module):
        _apply_init_weights(module.get_submodule("base_layer"), wanted, inherited)
        return
    own = getattr(module, "_init_weights", None)
    initialise = own if callable(own) and len(inspect.signature(own).parameters) == 1 else inherited
    for child in module.children():
        _apply_init_weights(child, wanted, initialise)
    if initialise:
        initialise(module)


@contextmanager
def _showing_only(model: nn.Module, wanted: set[torch.Tensor]) -> Iterator[None]:
    """Puts stand-ins in place of the other tensors, so that the initialisers leave those alone.

    A tied parameter is left to its first owner: an embedding, not the head that borrows it.
    """
    unseen = set(wanted)
    hidden = []
    for module in model.modules():
        places: list[dict[str, torch.Tensor | None]] = [module._parameters, module._buffers]
        for place in places:
            for name, tensor in place.items():
                if tensor is None or tensor in unseen:
                    unseen.discard(tensor)
                    continue
                hidden.append((place, name, tensor))
                if place is module._buffers:
                    place[name] = tensor.clone()
                else:
                    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                    place[name] = nn.Parameter(empty, requires_grad=False)
    try:
        yield
    finally:
        for place, name, tensor in hidden:
            place[name] = tensor


def blank(like: torch.Tensor) -> torch.Tensor:
    """All its bits are set, which in a floating-point type is a NaN."""
    made = torch.empty(like.shape, dtype=like.dtype, device="cpu")
    made.view(-1).view(torch.uint8).fill_(1 if like.dtype == torch.bool else 255)
    return made


def is_unset(tensor: torch.Tensor, version: int | None) -> bool:
    if tensor.is_meta or tensor.is_floating_point() or tensor.is_complex():
        return tensor.is_meta or bool(tensor.isnan().any())
    return bool(tensor.numel() > 0 and tensor._version == version and tensor.equal(blank(tensor)))


def initialise(model: nn.Module, named: dict[str, torch.Tensor]) -> None:
    """Every rank calls it. The parameters among `named` are sharded meanwhile, as under zero.Init."""
    wanted = set(named.values())
    adapters.check_can_initialise(model, wanted)
    with init_hooks.sharding(), torch.no_grad():
        for name, tensor in named.items():
            become(tensor, blank(tensor))
            if isinstance(tensor, nn.Parameter):
                init_hooks.offer(tensor, name)
        versions = {tensor: tensor._version for tensor in wanted}
        with _showing_only(model, wanted):
            _reset(model, wanted)
            _apply_init_weights(model, wanted)
            adapters.initialise_lora(model)
        for name, tensor in named_tensors(model).items():
            if name in named and is_unset(tensor, versions.get(tensor)):
                # A second attempt must not take what is there now for values.
                for made in wanted:
                    become(made, torch.empty(made.shape, dtype=made.dtype, device="meta"))
                raise InputError(
                    f"{name} is on the meta device, and no reset_parameters or _init_weights sets all of it; "
                    "build the model inside shardrun.zero.Init(), or name a folder that has it in pretrained="
                )
