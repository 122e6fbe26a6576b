"""Brings the tensors that an engine does not shard to the device."""

import torch


def place_buffers(model: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Every buffer keeps its values. `dtype` is the compute type."""
    for buffer in model.buffers():
        # Running statistics in another 16-bit type would drag their layer down to it.
        widen = buffer.dtype in (torch.float16, torch.bfloat16) and buffer.dtype != dtype
        buffer.data = buffer.to(device, torch.float32 if widen else buffer.dtype)
    for parameter in model.parameters():
        if not parameter.is_floating_point() and not parameter.is_complex():
            parameter.data = parameter.to(device)
