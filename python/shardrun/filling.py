"""Gives a model the first values that it lacks: from a folder, or from its own initialisers."""

import torch
from torch import nn

from . import _native, init_hooks, meta_tensors
from .missing_weights import some_of
from .pretrained import Pretrained
from .world import note


class Filling:
    """Make it before the engine, which then finds placeholders for the parameters that a folder will fill."""

    def __init__(self, model: nn.Module, device: torch.device, pretrained: Pretrained | None) -> None:
        self._pretrained = pretrained
        loaded = pretrained.targets if pretrained else set()
        named = meta_tensors.named_tensors(model)
        if unknown := {name: t for name, t in named.items() if t.is_meta and t not in loaded}:
            meta_tensors.initialise(model, unknown)
        for tensor in named.values():
            if tensor.is_meta and tensor in loaded and _is_for_engine(tensor):
                meta_tensors.become(tensor, _native.placeholder(tensor.shape, tensor.dtype, device))
            elif tensor.is_meta and tensor in loaded:
                meta_tensors.become(tensor, torch.zeros_like(tensor, device="cpu"))
        for buffer in model.buffers():
            if _native.is_init_sharded(buffer):
                buffer.data = buffer.detach().clone()

    def finish(self, engine: _native.Engine) -> None:
        """Every rank calls it."""
        init_hooks.unhook_if_done()
        if self._pretrained is None:
            return
        for targets, values in self._pretrained.read():
            for target in targets:
                if _is_for_engine(target):
                    engine.write(target, values, "master")
                else:
                    target.detach().copy_(values)
            # The next tensor is read before the loop would drop this one.
            del values
        if new := self._pretrained.new:
            note(f"not from {self._pretrained.folder}, but newly initialised: {some_of(new)}")


def _is_for_engine(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
