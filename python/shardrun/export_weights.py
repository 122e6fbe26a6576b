"""A model's tensors as an export names them, without wrappers, and with PEFT's layers merged or unwrapped."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ._native import InputError


@dataclass
class Weight:
    source: torch.Tensor
    # The steps that merge adapters into it, as docs/internals/export.md lists them.
    edits: list[dict[str, Any]] = field(default_factory=list)
    # False if the base model's files have other values under this name.
    is_as_in_base: bool = True


Weights = dict[str, Weight]


def is_a(module: Any, package: str, name: str) -> bool:
    """isinstance, without importing a package that the program does not use."""
    return isinstance(module, getattr(sys.modules.get(package), name, ()))


def is_adapter_layer(module: nn.Module) -> bool:
    return is_a(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def unwrap(module: Any) -> Any:
    """Takes off the wrappers of torch.compile and of PyTorch's activation checkpointing."""
    for name in ("_orig_mod", "_checkpoint_wrapped_module"):
        if name in module._modules:
            return unwrap(module._modules[name])
    return module


def without_peft(module: Any) -> Any:
    """The model inside any wrappers, PEFT's included."""
    module = unwrap(module)
    if is_a(module, "peft", "PeftModel") or is_a(module, "peft", "PeftMixedModel"):
        return without_peft(module.base_model)
    is_tuner = type(module).__module__.startswith("peft.tuners.") and "model" in module._modules
    return without_peft(module.model) if is_tuner and hasattr(module, "peft_config") else module


def _prefixed(prefix: str, weights: Weights) -> Weights:
    return {f"{prefix}.{name}": weight for name, weight in weights.items()}


def _collect(module: Any, of_child: Callable[[Any], Weights]) -> Weights:
    own = module._parameters | module._buffers
    weights = {
        name: Weight(tensor)
        for name, tensor in own.items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    }
    for name, child in module._modules.items():
        if child is not None:
            weights |= _prefixed(name, of_child(child))
    return weights


def plain_weights(module: nn.Module) -> Weights:
    return _collect(unwrap(module), plain_weights)


def _has_adapter(layer: Any, adapter: str) -> bool:
    tables = (nn.ModuleDict, nn.ParameterDict)
    return any(isinstance(child, tables) and adapter in child for child in layer.children())


def base_weights(module: Any, adapter: str) -> Weights:
    """The base model's tensors, under the names that they have once this adapter alone has been loaded."""
    module = unwrap(module)
    if is_a(module, "peft.utils.other", "ModulesToSaveWrapper"):
        return {} if adapter in module.modules_to_save else base_weights(module.original_module, adapter)
    if is_a(module, "peft.utils.other", "TrainableTokensWrapper"):
        weights = base_weights(module.token_adapter, adapter)
        return _prefixed("token_adapter", weights) if _has_adapter(module.token_adapter, adapter) else weights
    if is_adapter_layer(module):
        weights = base_weights(module.base_layer, adapter)
        return _prefixed("base_layer", weights) if _has_adapter(module, adapter) else weights
    return _collect(module, lambda child: base_weights(child, adapter))


def _edit(kind: str, *tensors: torch.Tensor, **settings: Any) -> dict[str, Any]:
    return {"kind": kind, "tensors": tensors, **settings}


Edits = Iterator[tuple[str, dict[str, Any]]]


def _cannot_merge(what: str) -> InputError:
    return InputError(f"shardrun cannot merge {what}. Export the adapter without --merge")


def _lora_edits(layer: Any, adapter: str) -> Edits:
    kind, base = type(layer).__name__, layer.get_base_layer()
    variant = type(getattr(layer, "lora_variant", {}).get(adapter)).__name__
    if variant != "NoneType" and not variant.startswith("Dora"):
        raise _cannot_merge(f"LoRA's variant {variant}")
    target = "weight"
    settings = {"scale": layer.scaling[adapter], "transposed": bool(getattr(layer, "fan_in_fan_out", False))}
    if kind == "Embedding":
        factors = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
        settings["transposed"] = True
    else:
        down, up = layer.lora_A[adapter], layer.lora_B[adapter]
        factors = down.weight, up.weight
        if up.bias is not None:
            yield "bias", _edit("add", up.bias, scale=settings["scale"])
        for setting in ("groups", "dilation", "padding_mode") if kind.startswith("Conv") else ():
            # The adapter's convolution is then of another form than the layer's.
            if getattr(down, setting) != getattr(base, setting):
                raise _cannot_merge(f"LoRA into a {kind} with {setting}={getattr(base, setting)}")
    if kind == "ParamWrapper":
        target, settings["experts"] = layer.parameter_name, layer.num_experts
        if layer.num_experts > 1:
            settings["transposed"] = not getattr(layer, "_did_swap_in_out_features", False)
    if adapter in layer.lora_magnitude_vector:
        yield target, _edit("dora", *factors, layer.lora_magnitude_vector[adapter].weight, **settings)
    else:
        yield target, _edit("lora", *factors, **settings)


def _ia3_edits(layer: Any, adapter: str) -> Edits:
    factors = layer.ia3_l[adapter]
    yield "weight", _edit("multiply", factors, by_column=layer.is_feedforward != layer.fan_in_fan_out)
    if not layer.is_feedforward and layer.get_base_layer().bias is not None:
        yield "bias", _edit("multiply", factors, by_column=False)


def _token_edits(layer: Any, adapter: str) -> Edits:
    rows = [int(row) for row in layer.token_indices[adapter]]
    yield "weight", _edit("replace_rows", layer.trainable_tokens_delta[adapter], rows=rows)


# By exact class, since a subclass, such as one for quantized weights, computes something else.
# MultiheadAttention is absent because PEFT's forward pass changes and replaces its base weights.
_MERGES: dict[str, Callable[[Any, str], Edits]] = {
    **{
        f"peft.tuners.lora.layer.{kind}": _lora_edits
        for kind in ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d", "ParamWrapper")
    },
    "peft.tuners.ia3.layer.Linear": _ia3_edits,
    "peft.tuners.trainable_tokens.layer.TrainableTokensLayer": _token_edits,
}


def check_mergeable(config: Any) -> None:
    if (method := getattr(config.peft_type, "value", config.peft_type)) not in (
        "LORA",
        "IA3",
        "TRAINABLE_TOKENS",
    ):
        raise _cannot_merge(f"an adapter of the type {method}")


def _merged_layer(layer: Any) -> Weights:
    weights = merged_weights(layer.base_layer)
    kind = f"{type(layer).__module__}.{type(layer).__name__}"
    for weight in weights.values() if layer.merged_adapters else ():
        weight.is_as_in_base = False
    # A layer that has merged any adapter computes with its weight alone.
    for adapter in () if layer.merged_adapters else layer.active_adapters:
        if not _has_adapter(layer, adapter):
            continue
        if kind not in _MERGES:
            raise _cannot_merge(f"a {kind}")
        for target, edit in _MERGES[kind](layer, adapter):
            if target not in weights or not weights[target].source.is_floating_point():
                base = type(layer.get_base_layer()).__name__
                raise _cannot_merge(f"into the {target} of a {base}, which has no such plain parameter")
            weights[target].edits.append(edit)
    return weights


def merged_weights(module: Any) -> Weights:
    """The tensors of the model without PEFT, with the active adapters merged in."""
    module = without_peft(module)
    if is_a(module, "peft.utils.other", "ModulesToSaveWrapper"):
        copies = [
            module.modules_to_save[name] for name in module.active_adapters if name in module.modules_to_save
        ]
        weights = merged_weights(copies[0] if copies else module.original_module)
        for weight in weights.values() if copies else ():
            weight.is_as_in_base = False
        return weights
    if is_a(module, "peft.utils.other", "TrainableTokensWrapper"):
        return merged_weights(module.token_adapter)
    return _merged_layer(module) if is_adapter_layer(module) else _collect(module, merged_weights)
