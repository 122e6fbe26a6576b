"""deepspeed.get_accelerator(): one spelling for calls that concern a GPU or the CPU."""

import contextlib
import functools
import os
from typing import Any

import torch

from .refusals import refusal

# torch.cuda's functions of these names serve on a GPU. On the CPU they have nothing to do, or to count.
_ACTIONS = {
    *("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"),
    *("reset_max_memory_allocated", "reset_max_memory_cached"),
}
_COUNTERS = {"memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"}
_RANDOM = {"manual_seed", "initial_seed", "get_rng_state", "set_rng_state"}
_STREAMS = {"Stream", "Event", "stream", "current_stream"}
_FORMER_NAMES = {"memory_cached": "memory_reserved", "max_memory_cached": "max_memory_reserved"}


class DeepSpeedAccelerator:
    def __init__(self) -> None:
        self._gpu = torch.cuda.is_available()
        self._name = "cuda" if self._gpu else "cpu"

    def __getattr__(self, name: str) -> Any:
        name = _FORMER_NAMES.get(name, name)
        if not name.startswith("_") and self._gpu and hasattr(torch.cuda, name):
            return getattr(torch.cuda, name)
        if name in _ACTIONS | _COUNTERS:
            return lambda *_args, **_kwargs: 0 if name in _COUNTERS else None
        if name in _RANDOM or name == "manual_seed_all":
            return getattr(torch, name.removesuffix("_all"))
        if name in _STREAMS or name == "default_stream":
            return getattr(torch.cpu, name.replace("default", "current"))
        if name.endswith("Tensor") and hasattr(torch, name):
            return getattr(torch, name)
        raise AttributeError(refusal(f"get_accelerator().{name}"))

    def is_available(self) -> bool:
        return True

    def is_synchronized_device(self) -> bool:
        return not self._gpu

    def communication_backend_name(self) -> str:
        return "nccl" if self._gpu else "gloo"

    def device_name(self, device_index: int | None = None) -> str:
        return f"cuda:{device_index}" if self._gpu and device_index is not None else self._name

    def device(self, device_index: int | None = None) -> Any:
        return torch.cuda.device(device_index) if self._gpu else contextlib.nullcontext()

    def current_device(self) -> int:
        return int(torch.cuda.current_device() if self._gpu else os.environ.get("LOCAL_RANK", 0))

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def device_count(self) -> int:
        return int(torch.cuda.device_count() if self._gpu else os.environ.get("LOCAL_WORLD_SIZE", 1))

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return bool(tensor.device.type == self._name)

    def is_bf16_supported(self) -> bool:
        return not self._gpu or bool(torch.cuda.is_bf16_supported())

    def is_fp16_supported(self) -> bool:
        return True

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16] + [torch.bfloat16] * self.is_bf16_supported()

    def total_memory(self, device_index: int | None = None) -> int:
        return self._memory(device_index)[1]

    def available_memory(self, device_index: int | None = None) -> int:
        return self._memory(device_index)[0]

    def _memory(self, device_index: int | None) -> list[int]:
        if self._gpu:
            return list(torch.cuda.mem_get_info(device_index))
        return [
            os.sysconf(pages) * os.sysconf("SC_PAGE_SIZE") for pages in ("SC_AVPHYS_PAGES", "SC_PHYS_PAGES")
        ]

    def memory_stats(self, device_index: int | None = None) -> dict[str, Any]:
        return dict(torch.cuda.memory_stats(device_index)) if self._gpu else {}

    def pin_memory(self, tensor: torch.Tensor, align_bytes: int = 1) -> torch.Tensor:
        return tensor.pin_memory() if self._gpu else tensor

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return bool(tensor.is_pinned())

    def range_push(self, msg: str) -> None:
        if self._gpu:
            torch.cuda.nvtx.range_push(msg)

    def range_pop(self) -> None:
        if self._gpu:
            torch.cuda.nvtx.range_pop()


@functools.cache
def get_accelerator() -> DeepSpeedAccelerator:
    return DeepSpeedAccelerator()
