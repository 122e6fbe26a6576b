"""Writes the attachments from which `shardrun export` makes a Hugging Face model or a PEFT adapter.

The export runs without Python, so all that depends on the model's classes is decided here, at each save.
docs/internals/export.md describes the plan.
"""

import contextlib
import json
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import export_weights, saved_names
from ._native import InputError
from .export_weights import Weight, Weights, is_a, unwrap, without_peft

Entry = dict[str, Any]

_VERSION = 1
# These ways to start LoRA change the base weights. Loading the adapter repeats only the first two exactly.
_REPEATABLE_STARTS = ("pissa", "olora")
_STARTS_THAT_CHANGE_THE_BASE = (*_REPEATABLE_STARTS, "corda", "astra", "loftq", "lora_ga")
_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def _is_transformer(module: nn.Module) -> bool:
    return is_a(module, "transformers.modeling_utils", "PreTrainedModel")


def _has_adapters(module: nn.Module) -> bool:
    is_wrapper = is_a(module, "peft", "PeftModel") or is_a(module, "peft", "PeftMixedModel")
    return is_wrapper or bool(vars(module).get("peft_config"))


def _outermost(module: nn.Module, is_wanted: Callable[[nn.Module], bool]) -> Iterator[Any]:
    if is_wanted(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child, is_wanted)


def _the_trained_one(root: nn.Module, is_wanted: Callable[[nn.Module], bool]) -> list[Any]:
    """A frozen model beside a trained one, such as a teacher, is passed over."""
    found = list(dict.fromkeys(_outermost(root, is_wanted)))
    return [model for model in found if any(p.requires_grad for p in model.parameters())] or found


def _start_of(config: Any) -> str:
    return str(getattr(config, "init_lora_weights", "")).lower()


def _or_refusal(describe: Callable[..., Entry], *arguments: Any) -> Entry:
    """What cannot be exported must still be saved, so the error waits for the export."""
    try:
        return describe(*arguments)
    except InputError as error:
        return {"refusal": str(error)}
    except Exception as error:
        return {"refusal": f"the model could not be described when it was saved ({error!r})"}


@contextlib.contextmanager
def _wrappers_removed(model: nn.Module) -> Iterator[None]:
    """PEFT finds an adapter's tensors by the names of modules, and would miss those of a compiled block."""
    wrappers = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent._modules.items()
        if child is not None and unwrap(child) is not child
    ]
    try:
        for parent, name, child in wrappers:
            parent._modules[name] = unwrap(child)
        yield
    finally:
        for parent, name, child in wrappers:
            parent._modules[name] = child


def _adapter_state(host: Any, adapter: str) -> dict[str, torch.Tensor]:
    """PEFT's choice of tensors and names. The values are the model's own objects, unless it computes them."""
    from peft import get_peft_model_state_dict

    config = host.peft_config[adapter]
    encoder = host.prompt_encoder[adapter] if config.is_prompt_learning else nn.Identity()
    was_training = encoder.training
    tensors = {name: weight.source for name, weight in export_weights.plain_weights(host).items()}
    try:
        encoder.eval()
        with torch.no_grad(), _wrappers_removed(host), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            state = get_peft_model_state_dict(host, tensors, adapter, save_embedding_layers=False)
    finally:
        encoder.train(was_training)
    if [name for name, _ in encoder.named_parameters()] == ["embedding.weight"]:
        # PEFT's copy has been through the compute type.
        state["prompt_embeddings"] = encoder.embedding.weight
    return dict(state)


def _resized_embeddings(base: Any, name: str | None) -> list[torch.Tensor]:
    """Asks only the disk, which has the base model's configuration if the model was loaded from there."""
    if not name or not _is_transformer(base):
        return []
    size = getattr(base.config.get_text_config(), "vocab_size", None)
    try:
        revision = getattr(base.config, "_commit_hash", None)
        stored = type(base.config).from_pretrained(name, local_files_only=True, revision=revision)
    except (OSError, ValueError):
        return []
    if size == getattr(stored.get_text_config(), "vocab_size", None):
        return []
    # This finds an output layer's bias too, and embeddings that are copies of each other.
    tensors = (weight.source for weight in export_weights.plain_weights(base).values())
    return [tensor for tensor in tensors if tensor.shape[:1] == (size,)]


class _Plan:
    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.attachments: dict[str, bytes] = {}
        self._everything = export_weights.plain_weights(root)
        # The checkpoint has a tied parameter under its first name.
        self._sources = {id(weight.source): name for name, weight in reversed(self._everything.items())}
        self._computed: dict[str, torch.Tensor] = {}

    def describe(self) -> Entry:
        """Empty if the tensors are to be exported as they are."""
        hosts = _the_trained_one(self.root, _has_adapters)
        models = _the_trained_one(self.root, _is_transformer)
        config = getattr(self.root, "config", None)
        claims_a_config = hasattr(config, "to_json_string")
        if len(hosts) > 1 or (len(models) > 1 and (hosts or claims_a_config)):
            raise InputError(
                f"{type(unwrap(self.root)).__name__} holds several models, and a folder can hold only one. "
                "Call engine.destroy(), and then each model's save_pretrained"
            )
        if hosts:
            return self._with_adapters(hosts[0], models[0] if models else without_peft(hosts[0]))
        if len(models) == 1 and (claims_a_config or not self._outside(models[0])):
            return {"model": self._model(models[0], None)}
        if config is not None and claims_a_config:
            self.attachments["config.json"] = config.to_json_string().encode()
        return {}

    def _source(self, tensor: torch.Tensor) -> str:
        if id(tensor) not in self._sources:
            name = f"computed/{len(self._computed)}"
            self._computed[name] = tensor.detach().to("cpu", torch.float32, copy=True).contiguous()
            return name
        return self._sources[id(tensor)]

    def _entry(self, name: str, weight: Weight) -> Entry:
        entry: Entry = {"name": name, "source": self._source(weight.source), "shape": weight.source.shape}
        if not weight.source.is_floating_point():
            entry["integer"] = True
        if weight.edits:
            entry["edits"] = [
                edit | {"tensors": list(map(self._source, edit["tensors"]))} for edit in weight.edits
            ]
        return entry

    def _if_changed(self, weights: Weights, changed: set[int]) -> list[Entry]:
        """The manifest knows whether a parameter that is frozen now was trained earlier."""
        return [
            self._entry(name, weight)
            | {
                "if_trained": not weight.source.requires_grad
                and id(weight.source) not in changed
                and not name.endswith(_RUNNING_STATISTICS)
            }
            for name, weight in weights.items()
        ]

    def _outside(self, module: nn.Module) -> Weights:
        inside = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        return {name: weight for name, weight in self._everything.items() if id(weight.source) not in inside}

    def _model(self, model: Any, host: Any) -> Entry:
        weights = export_weights.merged_weights(model)
        entries = {name: self._entry(name, weight) for name, weight in weights.items()}
        if _is_transformer(model):
            if misread := saved_names.first_misread(model, entries):
                raise InputError(
                    f"transformers converts {misread} as it loads it, and shardrun cannot undo that. Call "
                    "engine.destroy(), and then the model's save_pretrained"
                )
            self._add_configuration(model, entries)
        if host is not None:
            self._add_base_names(model, host, weights, entries)
        others = self._if_changed(self._outside(model), set())
        return {"tensors": list(entries.values()), "others": others}

    def _add_configuration(self, model: Any, entries: dict[str, Entry]) -> None:
        """Also drops the entries that transformers ties to another, if they are still equal to it."""
        config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
        ties = getattr(model, "all_tied_weights_keys", None) or {}
        ties = {copy: first for copy, first in ties.items() if copy in entries and first in entries}
        if any(entries[copy] | {"name": first} != entries[first] for copy, first in ties.items()):
            # In T5 the key also scales the outputs. transformers 5 does not tie tensors that differ.
            for block in () if model.config.is_encoder_decoder else (config, config.get("text_config") or {}):
                block["tie_word_embeddings"] = False
        elif getattr(model.config, "tie_word_embeddings", False):
            for copy in ties:
                del entries[copy]
        self.attachments["config.json"] = json.dumps(config, indent=2).encode()
        if generation := getattr(model, "generation_config", None):
            self.attachments["generation_config.json"] = generation.to_json_string().encode()

    def _add_base_names(self, model: Any, host: Any, weights: Weights, entries: dict[str, Entry]) -> None:
        """Says where the base model's files have each frozen weight, in case the checkpoint leaves it out."""
        configs = host.peft_config.values()
        if not _is_transformer(model) or any(
            _start_of(config).startswith(_STARTS_THAT_CHANGE_THE_BASE)
            or getattr(config, "layer_replication", None)
            for config in configs
        ):
            return
        names = saved_names.SavedNames(model)
        spellings: dict[int, list[list[str]]] = {}
        for name, weight in weights.items():
            if weight.is_as_in_base and not weight.source.requires_grad:
                # Tied weights share a list, because the files have only one of their names.
                shared = spellings.setdefault(id(weight.source), [])
                shared += [
                    found for found in names.spellings(name, weight.source.shape) if found not in shared
                ]
                if name in entries:
                    entries[name]["base"] = shared

    def _with_adapters(self, host: Any, model: Any) -> Entry:
        layer = next(filter(export_weights.is_adapter_layer, host.modules()), None)
        active = list((host if layer is None else layer).active_adapters)
        names = sorted(host.peft_config, key=lambda name: name not in active)
        base = without_peft(host)
        base_name = host.peft_config[names[0]].base_model_name_or_path or getattr(base, "name_or_path", None)

        def merged() -> Entry:
            for name in active:
                export_weights.check_mergeable(host.peft_config[name])
            return self._model(model, host)

        adapters = [
            {
                "name": name,
                "active": name in active,
                "config": f"adapter_config{f'.{index}' if index else ''}.json",
            }
            for index, name in enumerate(names)
        ]
        for adapter in adapters:
            adapter |= _or_refusal(self._adapter, host, adapter["name"], adapter["config"], base_name or None)
        plan = {"adapters": adapters, "model": _or_refusal(merged)}
        if self._computed:
            from safetensors.torch import save

            self.attachments["adapter_computed.safetensors"] = save(self._computed)
        return plan | {"base": _locate(model, base_name if model is base else model.name_or_path)}

    def _adapter(self, host: Any, name: str, config_file: str, base_name: str | None) -> Entry:
        """Has more than PEFT would save, if the base model itself has changed. PEFT loads that too."""
        config, base = host.peft_config[name], without_peft(host)
        # The adapter of a model that PEFT has not wrapped is saved as if it had.
        wrapped = "base_model." if config.is_prompt_learning else "base_model.model."
        prefix = "" if is_a(host, "peft", "PeftModel") or is_a(host, "peft", "PeftMixedModel") else wrapped
        entries = {
            prefix + key: self._entry(prefix + key, Weight(tensor))
            for key, tensor in _adapter_state(host, name).items()
        }
        settings = config.to_dict() | {"inference_mode": True}
        settings["base_model_name_or_path"] = config.base_model_name_or_path or base_name
        if config.task_type is None:
            kind = type(base)
            settings["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}

        weights = {wrapped + key: weight for key, weight in export_weights.base_weights(base, name).items()}
        changed = set(map(id, _resized_embeddings(base, base_name)))
        start = _start_of(config)
        if start.startswith(_STARTS_THAT_CHANGE_THE_BASE) and start not in _REPEATABLE_STARTS:
            settings["init_lora_weights"] = True
            changed |= {id(weight.source) for key, weight in weights.items() if ".base_layer." in key}
        self.attachments[config_file] = json.dumps(
            settings, indent=2, sort_keys=True, default=sorted
        ).encode()
        extra = self._if_changed(
            {key: weight for key, weight in weights.items() if key not in entries}, changed
        )
        return {
            "tensors": [*entries.values(), *extra],
            "others": self._if_changed(self._outside(host), set()),
        }


def _locate(model: Any, name: str | None) -> dict[str, str]:
    found = {"name": name, "revision": getattr(getattr(model, "config", None), "_commit_hash", None)}
    if name and Path(name).is_dir():
        found["folder"] = str(Path(name).resolve())
    return {key: str(value) for key, value in found.items() if value}


def attachments(model: nn.Module) -> dict[str, bytes]:
    """Reads no weight, except where PEFT computes a tensor to save, as for a prompt's encoder."""
    plan = _Plan(model)
    if described := _or_refusal(plan.describe):
        plan.attachments["export_plan.json"] = json.dumps(described | {"version": _VERSION}).encode()
    return plan.attachments
