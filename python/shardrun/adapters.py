"""What filling a model must know of the adapters that PEFT has put into it. It does not import PEFT."""

import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from ._native import InputError

_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_INDEPENDENT_OF_WEIGHTS = (True, False, "gaussian", "orthogonal")


def _configs(model: nn.Module) -> dict[str, Any]:
    found = (vars(module).get("peft_config") or {} for module in model.modules())
    return {name: config for configs in found for name, config in configs.items()}


def base_model(model: Any) -> Any:
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def is_adapted_layer(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names") and "base_layer" in module._modules


def _own_parameters(layer: Any) -> Iterator[nn.Parameter]:
    return (p for name, p in layer.named_parameters() if not name.startswith("base_layer."))


def tensors_by_plain_name(model: nn.Module) -> dict[str, list[torch.Tensor]]:
    """The tensors of the base model, by the names that they had before it was adapted.

    A name has several if `modules_to_save` has copied its tensor, unless the copy has changed since.
    """
    base = base_model(model)
    added = {p for layer in base.modules() if is_adapted_layer(layer) for p in _own_parameters(layer)}
    adapted = bool(_configs(model))
    tensors: dict[str, list[torch.Tensor]] = {}
    # Tied names have one list between them.
    with_copies: dict[torch.Tensor, list[torch.Tensor]] = {}
    for name, tensor in base.state_dict(keep_vars=True).items():
        if not isinstance(tensor, torch.Tensor) or tensor in added:
            continue
        plain = _WRAPPERS.sub("", name) if adapted else name
        if plain not in tensors:
            tensors[plain] = with_copies.setdefault(tensor, [tensor])
        elif tensor.is_meta or _equal(tensor, tensors[plain][0]):
            tensors[plain].append(tensor)
    return tensors


def _equal(copy: torch.Tensor, original: torch.Tensor) -> bool:
    return not original.is_meta and torch.equal(copy.to(original.dtype), original)


def check_independent_of_weights(model: nn.Module) -> None:
    """Some adapters start from the base model's weights, which pretrained= would give too late."""
    for name, config in _configs(model).items():
        settings = [key for key in ("use_dora", "trainable_token_indices") if getattr(config, key, None)]
        if getattr(config, "init_lora_weights", True) not in _INDEPENDENT_OF_WEIGHTS:
            settings.append("init_lora_weights")
        if settings or config.peft_type in ("LN_TUNING", "TRAINABLE_TOKENS"):
            raise InputError(
                f"the adapter {name} ({', '.join(settings) or config.peft_type.value}) was computed from "
                "weights that pretrained= would replace; call from_pretrained inside shardrun.zero.Init(), "
                "and add the adapter after that"
            )


def check_can_initialise(model: nn.Module, tensors: Collection[torch.Tensor]) -> None:
    """On the meta device an adapter has lost the values that PEFT gave it, and only LoRA's are known here."""
    for name, layer in model.named_modules():
        if not is_adapted_layer(layer) or type(layer).__module__.startswith("peft.tuners.lora."):
            continue
        if any(parameter in tensors for parameter in _own_parameters(layer)):
            raise InputError(
                f"the adapter of {name} is on the meta device; build the model inside shardrun.zero.Init()"
            )


def initialise_lora(model: nn.Module) -> None:
    configs = _configs(model)
    layers: list[Any] = [layer for layer in model.modules() if is_adapted_layer(layer)]
    for layer in layers:
        for name in layer.r if hasattr(layer, "reset_lora_parameters") else ():
            layer.reset_lora_parameters(name, getattr(configs.get(name), "init_lora_weights", True))
