"""What transformers makes of a config.json: the tasks that the model can do, and its class for each."""

import contextlib
import copy
import difflib
import inspect
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import dynamic_module_utils, initialization

from .._native import InputError
from . import quirks

Fields = dict[str, Any]

# The first that has the model's type counts. Many models of images or sound have no class for text alone.
_AUTO_CLASSES = {
    "classification": ("AutoModelForSequenceClassification",),
    "regression": ("AutoModelForSequenceClassification",),
    "multi_label": ("AutoModelForSequenceClassification",),
    "token_classification": ("AutoModelForTokenClassification",),
    "seq2seq": ("AutoModelForSeq2SeqLM",),
    "causal_lm": ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForSeq2SeqLM"),
    "masked_lm": ("AutoModelForMaskedLM",),
}
_UNSUPPORTED_HEADS = ("QuestionAnswering", "MultipleChoice", "NextSentencePrediction")
_HEAD_FIELDS = ("id2label", "label2id", "problem_type")


def _parsed(text: str, old: Any) -> Any:
    """Spelled as in Python or in JSON."""
    word = text.lower()
    if isinstance(old, bool) and word in ("true", "1", "y", "yes", "false", "0", "n", "no"):
        return word in ("true", "1", "y", "yes")
    if word == "none":
        return None
    if not isinstance(old, str):
        with contextlib.suppress(ValueError):
            return json.loads(word if word in ("true", "false") else "0" * text.startswith(".") + text)
    return text


def _override(fields: Fields, config: Any, key: str, text: str) -> None:
    """A key with dots reaches into a section, as in text_config.attention_dropout."""
    section, dot, rest = key.partition(".")
    if dot and section in config.sub_configs and getattr(config, section) is not None:
        _override(fields.setdefault(section, {}), getattr(config, section), rest, text)
        return
    key = config.attribute_map.get(key, key)
    known = config.to_dict() | {"num_labels": None}
    known |= {"rope_theta": None} if "rope_theta" in (known.get("rope_parameters") or ()) else {}
    if key == "model_type" or key not in known:
        meant = difflib.get_close_matches(key, known, n=1)
        advice = f"did you mean '{meant[0]}'?" if meant else "remove it"
        raise InputError(
            f"config_overrides sets '{key}', which a {config.model_type} model does not have; {advice}"
        )
    fields[key] = _parsed(text, known[key])
    # transformers saves fields that it derives from others, and then goes by those.
    if key == "rope_theta" and "rope_theta" in (fields.get("rope_parameters") or ()):
        fields["rope_parameters"]["rope_theta"] = fields.pop(key)
    if key == config.attribute_map.get("num_hidden_layers", "num_hidden_layers"):
        for name, value in fields.items():
            if "layer" in name and isinstance(value, list) and len(value) == known[key]:
                fields[name] = value[: fields[key]]
    if key == "num_labels":
        fields.pop("id2label", None)
        fields.pop("label2id", None)


def _portable(value: Any) -> Any:
    """Without the types in which it was saved, and with infinities tagged as transformers tags them."""
    if isinstance(value, dict):
        return {key: _portable(one) for key, one in value.items() if key not in ("dtype", "torch_dtype")}
    if isinstance(value, list | tuple):
        return [_portable(one) for one in value]
    if isinstance(value, float) and (text := json.dumps(value)) in ("Infinity", "-Infinity", "NaN"):
        return {"__float__": text}
    return value


def _with_floats(fields: Fields) -> Fields:
    def untag(found: Fields) -> Any:
        return float(found["__float__"]) if found.keys() == {"__float__"} else found

    return dict(json.loads(json.dumps(fields), object_hook=untag))


def text_config(config: Any) -> Any:
    """That of an encoder-decoder as it is, and otherwise the section for text, if there is one."""
    if config.is_encoder_decoder and not config.sub_configs:
        return config
    return config.get_text_config(decoder=True)


def number(config: Any, *names: str) -> int:
    """The first of these fields that is a positive integer, or 0."""
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), 0)


class Source:
    def __init__(
        self,
        reason: str,
        file: str,
        text: str,
        overrides: str,
        attention: str,
        trusted: bool,
        router_weight: float | None = None,
        **origin: str,
    ) -> None:
        transformers.logging.set_verbosity_error()
        self._reason, self._file, self._trusted, self._origin = reason, Path(file), trusted, origin
        self._kernels = {"attn_implementation": attention} if attention else {}
        self._classes: dict[str, Any] = {}
        self._overridden: list[str] = []
        self.task = ""
        # The job's router_aux_loss_coef. It changes the loss, and not the configuration that is exported.
        self.router_weight = router_weight
        # Whether the output layer may get only the labelled tokens. It holds for each model that is built.
        self.selects = False
        try:
            self._fields = json.loads(text)
        except ValueError as error:
            raise InputError(f"{file} is not valid JSON: {error}") from error
        if not isinstance(self._fields, dict):
            raise InputError(f"{file} must hold a JSON object")
        self._own_code = self._fields.get("auto_map") or {}
        self._config_class = self._find_config_class()
        self.config = self._read(self._fields)
        for item in filter(None, overrides.split(",")):
            key, equals, value = (part.strip() for part in item.partition("="))
            if not equals:
                raise InputError(f"config_overrides has '{item}'; write it as key=value,key=value")
            _override(self._fields, self.config, key, value)
            self._overridden.append(key)
        self.config = self._read(self._fields)
        if any(getattr(one, "quantization_config", None) for one in (self.config, text_config(self.config))):
            raise InputError(
                f"{file} has a quantization_config; a quantised model cannot be trained, so use the "
                "original one"
            )
        if router_weight and not hasattr(text_config(self.config), "router_aux_loss_coef"):
            raise InputError(f"a {self.config.model_type} model has no router_aux_loss_coef; remove it")

    def _remote(self, auto_class: str) -> Any:
        """None unless the model has such a class of its own, and may run it."""
        if not self._trusted or auto_class not in self._own_code:
            return None
        repository, reference = self._origin["repository"], self._own_code[auto_class]
        try:
            return dynamic_module_utils.get_class_from_dynamic_module(
                reference,
                str(self._file.parent) if Path(repository).exists() else repository,
                cache_dir=self._origin["cache_dir"] or None,
                revision=self._origin["revision"],
            )
        except (ImportError, OSError, AttributeError, SyntaxError, ValueError) as error:
            raise InputError(f"cannot load {reference}, which {self._file} names: {error}") from error

    def _find_config_class(self) -> Any:
        model_type = self._fields.get("model_type")
        if own := self._remote("AutoConfig"):
            return own
        if isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING:
            return transformers.CONFIG_MAPPING[model_type]
        advice = "correct model_type, or install a later transformers"
        if "AutoConfig" in self._own_code:
            advice = "the model has code of its own, so read that and set trust_remote_code"
        raise InputError(
            f"the model is not built in ({self._reason}), and transformers {transformers.__version__} has no "
            f"model_type {json.dumps(model_type)}; {advice}"
        )

    def _read(self, fields: Fields) -> Any:
        try:
            return self._config_class.from_dict(_with_floats(fields))
        except Exception as error:
            raise InputError(f"transformers refuses {self._file}: {' '.join(str(error).split())}") from error

    def _class_for(self, task: str) -> Any:
        """None if there is none."""
        for name in _AUTO_CLASSES[task]:
            if name not in self._classes:
                mapping = getattr(transformers, name)._model_mapping
                found = self._remote(name) or mapping.get(type(self.config), None)
                self._classes[name] = found[0] if isinstance(found, tuple | list) else found
            if self._classes[name] is not None:
                return self._classes[name]
        return None

    def _is_decoder(self) -> bool:
        """An encoder such as BERT has a causal class too, which would see its answers unless it is told."""
        text = text_config(self.config)
        if self.config.is_encoder_decoder or self._class_for("causal_lm") is None:
            return False
        if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
            return False
        switches = [getattr(text, key) for key in ("is_decoder", "causal") if hasattr(text, key)]
        if self._class_for("masked_lm") is not None or text.model_type == "bert-generation":
            return any(switches)
        return bool(getattr(text, "is_causal", True))

    def _tasks(self) -> list[str]:
        is_decoder = self._is_decoder()
        fits = {
            "causal_lm": is_decoder,
            "masked_lm": not is_decoder and not self.config.is_encoder_decoder,
            "seq2seq": self.config.is_encoder_decoder,
        }
        return [task for task in _AUTO_CLASSES if fits.get(task, True) and self._class_for(task) is not None]

    def _saved_task(self, tasks: list[str]) -> str | None:
        saved = self._fields.get("architectures") or ()
        found = next((task for task in tasks if self._class_for(task).__name__ in saved), None)
        if found is None and "causal_lm" in tasks and any(name.endswith("Generation") for name in saved):
            return "causal_lm"
        problem = self.config.problem_type
        if found == "classification" and problem == "multi_label_classification":
            return "multi_label"
        if found == "classification" and (problem or self.config.num_labels) in ("regression", 1):
            return "regression"
        return found

    def _max_positions(self, task: str) -> int:
        text = text_config(self.config)
        limit = number(text, "max_position_embeddings", "max_seq_len")
        rope = getattr(text, "rope_parameters", None)
        if rope is not None:
            stretches = rope.get("rope_type") in ("linear", "yarn")
            base = rope.get("original_max_position_embeddings") or limit
            return max(limit, round(base * (rope.get("factor") or 1))) if stretches else limit
        # RoBERTa's relatives count positions from after the pad token's id.
        for name, module in self.skeleton(task).named_modules() if limit else ():
            if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
                return min(limit, len(module.weight) - int(module.padding_idx) - 1)
        return limit

    def describe(self) -> Fields:
        tasks = [self.task] if self.task else self._tasks()
        if not tasks:
            raise InputError(
                f"transformers has no class of a {self.config.model_type} model for any task on text; "
                "train it in a program of your own, with shardrun.initialize"
            )
        text = text_config(self.config)
        vocab_size, pad = number(text, "vocab_size"), getattr(text, "pad_token_id", None)
        saved = self._fields.get("architectures") or ()
        return {
            "model_type": self.config.model_type,
            "config": _portable(self._fields),
            "overridden": self._overridden,
            "hidden_size": number(text, "hidden_size"),
            "vocab_size": vocab_size,
            "may_grow": not any(key.endswith("vocab_size") for key in self._overridden),
            "max_positions": self._max_positions(tasks[0]),
            "type_vocab_size": number(text, "type_vocab_size"),
            "pad_token_id": pad if isinstance(pad, int) and 0 <= pad < vocab_size else None,
            "tasks": tasks,
            "saved_task": self._saved_task(tasks),
            "unsupported_class": next((name for name in saved if name.endswith(_UNSUPPORTED_HEADS)), ""),
        }

    def check_task(self, task: str) -> None:
        tasks = self._tasks()
        if task in tasks:
            return
        advice = f"use {', '.join(tasks)} or another model"
        if task == "causal_lm" and "masked_lm" in tasks and hasattr(self.config, "is_decoder"):
            advice = 'set config_overrides to "is_decoder=true"'
        raise InputError(f"task is {task}, which this {self.config.model_type} model cannot do; {advice}")

    def fit(self, task: str, fields: Fields, vocab_size: int) -> Fields:
        """`fields` have the task's labels. From now on, the configuration is the one to export."""
        is_decoder, kind = self._is_decoder(), self._class_for(task)
        if kind.config_class is self.config.sub_configs.get("text_config") is not None:
            # As in AutoModel, this class is of the text's part alone.
            section = json.loads(self.config.get_text_config().to_json_string())
            fields = section | {key: fields[key] for key in _HEAD_FIELDS if key in fields}
            self._config_class = kind.config_class
        config = self._read(fields)
        if vocab_size > (old_size := number(text_config(config), "vocab_size")):
            fields["vocab_size"] = vocab_size
            for name in config.sub_configs:
                if getattr(getattr(config, name), "vocab_size", None) == old_size:
                    fields.setdefault(name, {})["vocab_size"] = vocab_size
        fields["architectures"] = [kind.__name__]
        files = self._export_code(fields, task)
        if "text_config" in self._config_class.sub_configs:
            files |= {
                file.name: file.read_text() for file in self._file.parent.glob("*processor_config.json")
            }
        self.task, self._fields, self.config = task, fields, self._read(fields)
        last_column = quirks.reads_last_column(text_config(self.config))
        return self.describe() | {"is_decoder": is_decoder, "reads_last_column": last_column, "files": files}

    def _export_code(self, fields: Fields, task: str) -> dict[str, str]:
        """Returns the files of the model's own classes, and leaves only those in the auto_map."""
        fields.pop("custom_pipelines", None)
        fields.pop("auto_map", None)
        files: list[str] = []
        for name in ("AutoConfig", *_AUTO_CLASSES[task]):
            if own := self._remote(name):
                fields.setdefault("auto_map", {})[name] = self._own_code[name].rpartition("--")[2]
                files += [
                    inspect.getfile(own),
                    *dynamic_module_utils.get_relative_import_files(inspect.getfile(own)),
                ]
        return {Path(file).name: Path(file).read_text() for file in files}

    def generation_fields(self) -> Fields:
        """Before there was a generation_config.json, config.json held them."""
        known = transformers.GenerationConfig().to_dict()
        fields = self.config.to_dict() | self._fields
        return {key: fields[key] for key in known if fields.get(key) is not None}

    def skeleton(self, task: str = "", dtype: torch.dtype = torch.float32) -> Any:
        """The model on the meta device, as from_pretrained builds it."""
        with torch.device("meta"), initialization.meta_device_safe_creation_ops():
            return self.construct(task, dtype)

    def construct(self, task: str = "", dtype: torch.dtype = torch.float32) -> Any:
        kind, config = self._class_for(task or self.task), copy.deepcopy(self.config)
        if kind.config_class is config.sub_configs.get("text_config") is not None:
            config = config.get_text_config()
        quirks.keep_weights_in_evaluation(config)
        if self.router_weight is not None:
            text = text_config(config)
            text.output_router_logits = self.router_weight > 0
            text.router_aux_loss_coef = self.router_weight
        return kind._from_config(config, dtype=dtype, **self._kernels)
