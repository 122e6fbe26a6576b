"""Tells a weight that a checkpoint should have had from one that is new, such as a task's head."""

import re
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ._native import InputError

# These belong to a backbone in transformers, but only some tasks have them.
_OPTIONAL = ("pooler.*", "*.pooler.*", "*masked_spec_embed", "*mask_token")


def patterns_of(allow_missing: str | Iterable[str]) -> list[str]:
    patterns = [allow_missing] if isinstance(allow_missing, str) else allow_missing
    if isinstance(patterns, Iterable):
        patterns = list(patterns)
        if all(isinstance(pattern, str) for pattern in patterns):
            return patterns
    raise InputError(f"allow_missing is {allow_missing!r}, but must be patterns of names, such as ['head.*']")


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def is_from_transformers(model: nn.Module) -> bool:
    return hasattr(type(model), "base_model_prefix")


def new_in_transformers(model: Any, missing: Collection[str], saved_classes: Collection[str]) -> set[str]:
    """Those of `missing` that may be: a head, unless the checkpoint is of this very class."""
    kind = type(model).__name__
    has_head = model.base_model is not model or "For" in kind
    backbone = tuple(
        f"{name}."
        for name, module in model.named_modules(remove_duplicate=False)
        if module is not model and (module is model.base_model or is_from_transformers(module))
    )
    new_head = has_head and backbone and kind not in saved_classes
    ignored = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    return {
        name
        for name in missing
        if (new_head and not name.startswith(backbone))
        or any(fnmatchcase(name, pattern) for pattern in _OPTIONAL)
        or any(re.search(pattern, name) for pattern in ignored)
    }


def new_in_any_model(names: Sequence[str], missing: Collection[str]) -> set[str]:
    """Those of `missing` that may be: all of the model's last children, if nothing of these was found."""
    found = {name.partition(".")[0] for name in names if name not in missing}
    new = set()
    for name in reversed(names):
        if name.partition(".")[0] in found:
            break
        new.add(name)
    return new


def refuse_missing(names: Iterable[str], source: Any, allow_missing: Sequence[str]) -> None:
    refused = [name for name in names if not any(fnmatchcase(name, pattern) for pattern in allow_missing)]
    if refused:
        raise InputError(
            f"{source} lacks {some_of(sorted(refused))}, so the model would train from random values there; "
            f"if that is meant, pass allow_missing={[min(refused)]}, in which * stands for any text"
        )
