"""Puts LoRA into a model with PEFT, and gives the parameters their names without PEFT's wrappers."""

import math
import re
from typing import Any

import torch
from torch import nn

from .._native import InputError
from .initial_values import seeded

_TASK_TYPES = {
    "causal_lm": "CAUSAL_LM",
    "seq2seq": "SEQ_2_SEQ_LM",
    "classification": "SEQ_CLS",
    "regression": "SEQ_CLS",
    "multi_label": "SEQ_CLS",
    "token_classification": "TOKEN_CLS",
}
_FACTOR = re.compile(r"\.(lora_(?:embedding_)?[AB])\.default\b")
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save\.default)(?=\.)")


def inject(model: Any, task: str, settings: dict[str, Any]) -> Any:
    """Returns the configuration as PEFT has completed it."""
    import peft

    targets = settings["target_modules"]
    # As in TRL, one item may be all-linear or a regular expression.
    is_pattern = len(targets) == 1 and not re.fullmatch(r"[\w.]+", targets[0])
    settings = settings | {
        "target_modules": targets[0] if is_pattern else targets or None,
        "modules_to_save": settings["modules_to_save"] or None,
    }
    try:
        with torch.device("meta"):
            config = peft.LoraConfig(task_type=_TASK_TYPES.get(task), **settings)
            return peft.get_peft_model(model, config, autocast_adapter_dtype=False).peft_config["default"]
    except ValueError as error:
        advice = "Set lora_target_modules to the ends of its linear layers' names"
        advice += "" if targets == ["all-linear"] else ", or to all-linear"
        if "lora_dropout" in str(error):
            advice = "Set lora_dropout to 0, or leave the experts out of lora_target_modules"
        cause = str(error).splitlines()[0][:300].rstrip(".")
        raise InputError(
            f"PEFT cannot adapt this {model.config.model_type} model: {cause}. {advice}"
        ) from error


def adapted_parameters(model: Any, config: Any) -> dict[str, Any]:
    """As hosted::Model::adapted_parameters."""
    edits = {}
    for path, layer in model.named_modules():
        if type(layer).__name__ != "ParamWrapper":
            continue
        edit = {
            "kind": "lora",
            "tensors": [f"{path}.lora_A.weight", f"{path}.lora_B.weight"],
            "scale": layer.scaling["default"],
            "experts": layer.num_experts,
            "transposed": layer.num_experts > 1 and not getattr(layer, "_did_swap_in_out_features", False),
        }
        edits[plain_name(f"{path}.{layer.parameter_name}")] = [edit]
    if not edits:
        return {"config": {}, "edits": {}}
    targets = {key: sorted(getattr(config, key)) for key in ("target_modules", "target_parameters")}
    patterns = {key: getattr(config, key) for key in ("rank_pattern", "alpha_pattern")}
    return {"config": targets | patterns, "edits": edits}


def plain_name(name: str) -> str | None:
    """None for the original of a module to save, which PEFT keeps but does not run."""
    if ".original_module." in name:
        return None
    # The factors of a second parameter of the same module lie within the first one's base_layer.
    return _FACTOR.sub(r".\1", name) if _FACTOR.search(name) else _WRAPPER.sub("", name)


def is_factor(name: str) -> bool:
    return re.search(r"\.lora_(embedding_[AB]|[AB]\.weight)$", name) is not None


def initial_factor(name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    values = torch.zeros(shape)
    with seeded(seed, name):
        if name.endswith("lora_A.weight"):
            nn.init.kaiming_uniform_(values, a=math.sqrt(5))
        elif name.endswith("lora_embedding_B"):
            values.normal_()
    return values
