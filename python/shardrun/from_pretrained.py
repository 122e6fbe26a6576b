"""Inside zero.Init, has transformers read one tensor at a time, and refuses a checkpoint that lacks some."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from . import init_hooks
from .missing_weights import new_in_transformers, refuse_missing
from .weight_files import stored_tensors

_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"

# The `allow_missing` of each open block.
_allowed: list[list[str]] = []


def _load(
    original: Callable[..., Any],
    model: Any,
    state_dict: Any,
    checkpoint_files: Any,
    load_config: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    from transformers.integrations import is_deepspeed_zero3_enabled

    # With any of these, the loader asks more of a stored tensor than its values.
    special = is_deepspeed_zero3_enabled() or any(
        getattr(load_config, name, None) for name in ("hf_quantizer", "device_mesh", "disable_mmap")
    )
    if state_dict is None and checkpoint_files and not special:
        state_dict = stored_tensors(checkpoint_files, load_config.weights_only)
    # Its threads would read the whole checkpoint ahead of the sharding.
    former = os.environ.get(_NO_THREADS)
    os.environ[_NO_THREADS] = "1"
    try:
        return original(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
    finally:
        del os.environ[_NO_THREADS]
        if former is not None:
            os.environ[_NO_THREADS] = former


def _finalize(original: Callable[..., Any], model: Any, load_config: Any, *args: Any, **kwargs: Any) -> Any:
    report = original(model, load_config, *args, **kwargs)
    tensors = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
    missing = {name for name in report.missing_keys if name in tensors and tensors[name].is_floating_point()}
    refuse_missing(
        missing - new_in_transformers(model, missing, model.config.architectures or ()),
        load_config.pretrained_model_name_or_path or "the state_dict",
        [pattern for patterns in _allowed for pattern in patterns],
    )
    return report


def _wrap_in_blocks(owner: type, name: str, guard: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return guard(original, *args, **kwargs) if init_hooks.in_block() else original(*args, **kwargs)

    setattr(owner, name, staticmethod(guarded))


@functools.cache
def _hook_transformers(base: type) -> None:
    if hasattr(base, "_finalize_model_loading"):
        _wrap_in_blocks(base, "_load_pretrained_model", _load)
        _wrap_in_blocks(base, "_finalize_model_loading", _finalize)


def _hook_if_imported(*_registration: Any) -> None:
    if base := getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None):
        _hook_transformers(base)


@contextmanager
def watched(allow_missing: list[str]) -> Iterator[None]:
    # transformers imports its loader on first use, which may be in the block. It builds before it loads.
    hook = nn.modules.module.register_module_parameter_registration_hook(_hook_if_imported)
    _allowed.append(allow_missing)
    try:
        yield
    finally:
        _allowed.pop()
        hook.remove()
