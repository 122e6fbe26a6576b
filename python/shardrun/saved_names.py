"""How the names of a transformers model's tensors relate to those in its saved files."""

from collections.abc import Collection
from typing import Any

import torch


def _transforms(model: Any, as_loaded: bool) -> list[Any]:
    """transformers' table of renamings and conversions. There is none before version 5."""
    try:
        from transformers import conversion_mapping
    except ImportError:
        return []
    used = getattr(model, "_weight_conversions", None) if as_loaded else None
    return list(
        conversion_mapping.get_model_conversion_mapping(model, add_legacy=False) if used is None else used
    )


def _rename(name: str, transforms: list[Any], **options: bool) -> tuple[str, Any]:
    """Returns the new name, and the transform that converts the values, if any."""
    if not transforms:
        return name, None
    from transformers.core_model_loading import WeightConverter, rename_source_key

    converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
    renamings = [entry for entry in transforms if not isinstance(entry, WeightConverter)]
    renamed, pattern = rename_source_key(name, renamings, converters, **options)
    return renamed, next((entry for entry in converters if pattern in entry.source_patterns), None)


def first_misread(model: Any, names: Collection[str]) -> str | None:
    """A name that from_pretrained would take for one of the saved form, and so convert a second time."""
    transforms = _transforms(model, as_loaded=False)
    for name in names if transforms else ():
        renamed, converter = _rename(name, transforms)
        # A transposition that looks at the shapes first leaves the model's own form alone.
        converts = converter and not all(getattr(step, "check_dims", False) for step in converter.operations)
        if renamed in names and (converts or renamed != name):
            return name
    return None


class SavedNames:
    """Finds a tensor in the files that `model` was loaded from."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._reversed = [entry.reverse_transform() for entry in reversed(_transforms(model, as_loaded=True))]

    def spellings(self, name: str, shape: torch.Size) -> list[list[str]]:
        """The likeliest comes first. Each is a list of saved tensors that, end to end, are this one."""
        saved, converter = _rename(name, self._reversed, reverse=True) if self._reversed else (name, None)
        found = [[saved], [name]] if converter is None else self._unfused(name, shape)
        if name.endswith(("LayerNorm.weight", "LayerNorm.bias")):
            found.append([name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")])
        # The files may be of the model with a head, or without one.
        prefix = f"{self._model.base_model_prefix}."
        return found + [
            [piece.removeprefix(prefix) if piece.startswith(prefix) else prefix + piece for piece in pieces]
            for pieces in found
        ]

    def _unfused(self, name: str, shape: torch.Size) -> list[list[str]]:
        """Converts a small stack of numbered experts, to see whether the conversion only cuts it up."""
        from transformers.core_model_loading import revert_weight_conversion

        if len(shape) != 3:
            return []
        numbers = torch.arange(shape[0] * 12, device="cpu")
        try:
            pieces = revert_weight_conversion(self._model, {name: numbers.view(-1, 4, 3)})
        except Exception:
            # A conversion that needs the real shape does more than cut.
            return []
        names = sorted(pieces, key=lambda piece: int(pieces[piece].min()))
        only_cuts = torch.equal(torch.cat([pieces[piece].flatten() for piece in names]), numbers)
        return [names] if only_cuts else []
