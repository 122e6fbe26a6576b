"""Python's half of hosted::Model: a model of transformers whose parameters have no values of their own."""

import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.modeling_utils import PreTrainedModel

from .. import _native, pointer_scopes, raw_access
from .._native import InputError
from ..dispatch_key import hide_dispatch_key
from ..meta_tensors import become
from . import costs, lora
from .passes import Passes
from .source import Source, number, text_config
from .weights import Weights

_DTYPES = {"Float": torch.float32, "BFloat16": torch.bfloat16, "Half": torch.float16}
# The Trainer's rule, which also exempts the parameters of every nn.LayerNorm.
_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|\.)norm($|\.)|_norm($|\.)")
# fp32, the type of a checkpoint, holds every integer up to this.
_EXACT_INTEGERS = 1 << 24


def _freeze_other_media(model: Any) -> None:
    """No row reaches the encoders of images and sound, so they need no optimizer's state."""
    config = model.config
    if "text_config" not in config.sub_configs:
        return
    sections = [getattr(config, name) for name in config.sub_configs if name.startswith(("vis", "audio"))]
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and any(module.config is section for section in sections):
            module.requires_grad_(False)


def _kept_in_fp32(model: Any, dtype: torch.dtype) -> Iterator[tuple[nn.Module, list[str]]]:
    """Each module with parameters that transformers keeps in fp32 beside this type, and their names."""
    patterns = "|".join(pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype))
    for path, module in model.named_modules() if patterns else ():
        leaves = [leaf for leaf, _ in module.named_parameters(recurse=False)]
        if kept := [leaf for leaf in leaves if re.search(patterns, f"{path}.{leaf}")]:
            yield module, kept


def _make_constants_buffers(model: Any) -> None:
    """A frozen parameter has no master, and a router's bias chooses other experts once it is rounded."""
    # The list for fp16 includes that for bf16, and a checkpoint must suit a job in any type.
    for module, leaves in _kept_in_fp32(model, torch.float16):
        for leaf in leaves:
            if not module._parameters[leaf].requires_grad:
                module.register_buffer(leaf, module._parameters.pop(leaf).detach())


def _compute_in_fp32(model: Any, dtype: torch.dtype) -> None:
    """transformers keeps some parameters in fp32. The engine has one type, so each use gets an fp32 copy."""

    def widened(leaf: str) -> property:
        return property(lambda module: module._parameters[leaf].float())

    for module, leaves in _kept_in_fp32(model, dtype):
        properties = {leaf: widened(leaf) for leaf in leaves}
        module.__class__ = type(type(module).__name__, (type(module),), properties)


def _separable_length(model: Any) -> int:
    """Beyond this, the longest row of a batch changes the rotation of all."""
    text = text_config(model.config)
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return sys.maxsize
    return int(rope.get("original_max_position_embeddings") or number(text, "max_position_embeddings"))


class Model:
    def __init__(
        self,
        source: Source,
        adapter: dict[str, Any] | None,
        device: str,
        dtype: str,
        gradient_checkpointing: bool,
        folder: str,
        seed: int,
        grown: list[int],
    ) -> None:
        self._source, self._adapter, self._seed, self._folder = source, adapter, seed, Path(folder)
        self._device, self._dtype = torch.device(device), _DTYPES[dtype]
        self._recomputes, self._adapter_config = gradient_checkpointing, None
        # Until Python has used a GPU, recomputation does not restore its random state.
        torch.empty(0, device=self._device)
        self._model = model = source.skeleton(dtype=self._dtype)
        _make_constants_buffers(model)
        self._weights = Weights(model, source, self._folder, seed, grown)
        self._adapt(model)
        self._parameters = self._named_parameters()
        self._buffers: dict[str, str] = {}
        self._fill_buffers()
        for parameter in self._parameters.values() if self._device.type != "meta" else ():
            become(parameter, _native.placeholder(parameter.shape, self._dtype, self._device))
        self._passes = Passes(model, source.task, balances_routers=bool(source.router_weight))
        self._mode: bool | None = None

    def _adapt(self, model: Any) -> None:
        _freeze_other_media(model)
        if self._adapter is not None:
            self._adapter_config = lora.inject(model, self._source.task, self._adapter)
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.to(self._dtype)
        _compute_in_fp32(model, self._dtype)
        if self._recomputes:
            if not model.supports_gradient_checkpointing:
                raise InputError(f"{type(model).__name__} has no gradient_checkpointing; remove that key")
            model.gradient_checkpointing_enable({"use_reentrant": False})
            model.disable_input_require_grads()

    def _named_parameters(self) -> dict[str, nn.Parameter]:
        """A tied one is under the name that transformers saves, if it still has that."""
        names: dict[nn.Parameter, list[str]] = {}
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            if (plain := lora.plain_name(name)) and parameter.is_floating_point():
                names.setdefault(parameter, []).append(plain)
        for same in names.values():
            same.sort(key=lambda name: name != self._weights.names.get(name, [name])[0])
        self._tied_names = {same[0]: same[1:] for same in names.values()}
        return {same[0]: parameter for parameter, same in names.items()}

    def _fill_buffers(self) -> None:
        """A parameter of integers counts as one. Those in the state_dict stay in fp32."""
        saved = self._model.state_dict(keep_vars=True)
        integers = [item for item in self._model.named_parameters() if not item[1].is_floating_point()]
        for name, buffer in (*self._model.named_buffers(), *integers):
            plain = lora.plain_name(name)
            if plain is None:
                continue
            values = self._weights.read(plain, 0, buffer.numel()).reshape(buffer.shape)
            is_float = buffer.is_floating_point()
            values = values.to(torch.float32 if is_float and name in saved else buffer.dtype, copy=True)
            if name in saved and buffer.numel() > 0:
                if not is_float and values.double().abs().max() > _EXACT_INTEGERS:
                    self._check_constant(plain, values)
                else:
                    self._buffers[plain] = name
            become(buffer, values.to(self._device))
        self._weights.forget()

    def _check_constant(self, name: str, values: torch.Tensor) -> None:
        """The export leaves it out, so from_pretrained must be able to compute it."""
        if not torch.equal(self._weights.initial.draw(name), values):
            raise InputError(f"{name} holds integers above 2^24, which a checkpoint cannot keep")

    def _untied_from(self, name: str) -> str:
        """PEFT's copy of a module to save is tied to nothing."""
        others = (one for one in self._weights.names.get(name, ()) if one != name and one in self._parameters)
        return next(others, "")

    def description(self) -> dict[str, Any]:
        norms = (module for module in self._model.modules() if isinstance(module, nn.LayerNorm))
        of_norms = {parameter for module in norms for parameter in module.parameters()}
        convolutions = (one for one in self._model.modules() if isinstance(one, transformers.Conv1D))
        transposed = {module._parameters["weight"] for module in convolutions}
        entries = [
            {
                "name": name,
                "decays": parameter not in of_norms and not _NO_DECAY.search(name.lower()),
                "tied_names": self._tied_names[name],
                "untied_from": self._untied_from(name),
                "in_body": name not in self._weights.heads,
                "transposed": parameter in transposed,
            }
            for name, parameter in self._parameters.items()
        ]
        return self._parameters | {
            "parameters": entries,
            "base_prefix": f"{self._model.base_model_prefix}.",
        }

    def check_weights(self, trains: bool, given: list[str], ignore_mismatched_sizes: bool) -> dict[str, Any]:
        return {"notes": self._weights.check(trains, set(given), ignore_mismatched_sizes)}

    def stored_names(self) -> dict[str, Any]:
        found = {
            name: self._weights.stored_names(name) for name in self._parameters if not lora.is_factor(name)
        }
        return {"names": {name: pieces for name, pieces in found.items() if pieces is not None}}

    def read_weight(self, name: str, begin: int, numel: int) -> dict[str, Any]:
        if lora.is_factor(name):
            whole = lora.initial_factor(name, self._parameters[name].shape, self._seed)
            return {"values": whole.view(-1)[begin : begin + numel]}
        values = self._weights.read(name, begin, begin + numel)
        if not values.is_floating_point() or values.element_size() < 2:
            raise InputError(
                f"{name} in {self._folder} has type {values.dtype}; use weights of a floating-point type, "
                "not quantised ones"
            )
        return {"values": values.float().contiguous()}

    def adapted_parameters(self) -> dict[str, Any]:
        return lora.adapted_parameters(self._model, self._adapter_config)

    def buffers(self) -> dict[str, Any]:
        """They are looked up each time, since a module may put a new tensor in a buffer's place."""
        return {
            plain: self._model.get_parameter_or_buffer(name).detach() for plain, name in self._buffers.items()
        }

    def _begin_pass(self, training: bool) -> None:
        if self._mode is None:
            self._weights.forget()
            # The interceptor also converts mixed types, and routes a CPU's matmuls to the faster kernel.
            _native.guard_this_thread()
            raw_access.guard_pointers()
            raw_access.guard_paged_tensors()
            hide_dispatch_key()
        if self._mode != training:
            self._model.train(training)
            self._mode = training
        pointer_scopes.end_at_engine_call()

    def probe(self) -> dict[str, Any]:
        self._begin_pass(training=False)
        sees_ahead = sees_padding = False
        with torch.no_grad():
            self._source.selects = self._passes.can_select(self._device, self._dtype)
            if self._source.task == "causal_lm":
                sees_ahead, sees_padding = self._passes.dependence(self._device, self._dtype)
        pointer_scopes.end_at_engine_call()
        # An auxiliary loss is no sum over rows.
        whole = sees_ahead or sees_padding or self._passes.has_own_loss
        return {"sees_ahead": sees_ahead, "separable_length": 0 if whole else _separable_length(self._model)}

    def forward(self, training: bool, **batch: torch.Tensor) -> dict[str, Any]:
        self._begin_pass(training)
        outputs = self._passes.run(self._source.selects, **batch)
        pointer_scopes.end_at_engine_call()
        return outputs

    @functools.cached_property
    def _generation_config(self) -> Any:
        if (self._folder / "generation_config.json").exists():
            return transformers.GenerationConfig.from_pretrained(self._folder)
        return transformers.GenerationConfig.from_dict(self._source.generation_fields())

    def generate(self, settings: dict[str, int], **batch: torch.Tensor) -> dict[str, Any]:
        self._begin_pass(training=False)
        self._model.generation_config = self._generation_config
        fixed = {"num_return_sequences": 1, "return_dict_in_generate": False}
        if "max_length" in settings:
            self._model.generation_config.max_new_tokens = None
        ids = self._model.generate(**self._passes.inputs(**batch), **settings, **fixed)
        pointer_scopes.end_at_engine_call()
        return {"ids": ids.tolist()}

    def footprints(self) -> dict[str, Any]:
        twin = self._source.skeleton(dtype=self._dtype)
        self._adapt(twin)
        for name, parameter in twin.named_parameters():
            if (own := self._parameters.get(lora.plain_name(name) or "")) is not None:
                parameter.requires_grad_(own.requires_grad)
        return costs.footprints(twin, self._source.task, on_cpu=self._device.type == "cpu")

    def arithmetic(self) -> dict[str, Any]:
        return costs.arithmetic(self._model)
