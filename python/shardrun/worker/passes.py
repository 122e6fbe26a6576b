"""Calls a model on a batch. The worker computes the loss, unless the model's own has more terms."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from .source import number, text_config

Tensors = dict[str, torch.Tensor]

TASKS_OF_ROWS = ("classification", "regression", "multi_label")
_PROBE_LENGTH = 12


def _has_auxiliary_loss(config: Any) -> bool:
    fields = config.to_dict()
    return any(fields[key] for key in fields if key == "output_router_logits" or key.startswith("z_loss"))


class Passes:
    def __init__(self, model: Any, task: str) -> None:
        self._model, self._task = model, task
        self._arguments = inspect.signature(model.forward).parameters
        self._text = text_config(model.config)
        self.head = model.get_output_embeddings() if task in ("causal_lm", "masked_lm", "seq2seq") else None
        self.has_own_loss = task == "seq2seq" or (task == "causal_lm" and _has_auxiliary_loss(self._text))
        self._selects = isinstance(self.head, nn.Module)

    def inputs(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        token_type_ids: torch.Tensor | None = None,
    ) -> dict[str, Any]:
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        inputs: dict[str, Any] = {"input_ids": input_ids, "attention_mask": mask}
        # A model of images and text may insist on being told that all tokens are text.
        if token_type_ids is None and self._text is not self._model.config:
            token_type_ids = torch.zeros_like(input_ids)
        if token_type_ids is not None and "token_type_ids" in self._arguments:
            inputs["token_type_ids"] = token_type_ids
        return inputs

    def _arguments_for(self, *tensors: torch.Tensor, **named: torch.Tensor) -> dict[str, Any]:
        caches = "use_cache" in self._arguments or hasattr(self._text, "use_cache")
        return self.inputs(*tensors, **named) | {"return_dict": True} | ({"use_cache": False} if caches else {})

    def run(
        self, labels: torch.Tensor | None = None, positions: torch.Tensor | None = None, **batch: torch.Tensor
    ) -> Tensors:
        """Gives a row of `logits` for each row or each of `positions`, and perhaps the mean `loss`."""
        inputs = self._arguments_for(**batch)
        if positions is None:
            with self._padding_marked(inputs):
                return {"logits": self._model(**inputs).logits}
        if self.has_own_loss:
            return self._with_own_loss(inputs | {"labels": labels}, positions)
        logits = self._selected_logits(inputs, positions) if self._selects else None
        return {"logits": self._model(**inputs).logits.flatten(0, 1)[positions] if logits is None else logits}

    def probe(self, device: torch.device, tolerance: float) -> tuple[bool, bool]:
        """For a causal model: whether a token's logits depend on later tokens, and on its row's padding."""
        half = min(_PROBE_LENGTH, number(self._text, "max_position_embeddings") or _PROBE_LENGTH) // 2
        # Special tokens are at either end of a vocabulary.
        words = number(self._text, "vocab_size")
        ids = (torch.arange(6 * half, device=device).view(3, -1) + words // 3) % words
        ids[:, :half] = ids[0, :half].clone()
        mask = torch.ones_like(ids)
        mask[2, half:] = 0
        together = self._model(**self._arguments_for(ids, mask)).logits[:, :half].float()
        alone = self._model(**self._arguments_for(ids[:1, :half])).logits[0].float()

        def differ(one: torch.Tensor, other: torch.Tensor) -> bool:
            # The median, since rounding may send a token to another expert.
            return bool(((one - other).norm(dim=-1) / one.norm(dim=-1)).median() > tolerance)

        return differ(together[0], together[1]), differ(together[2], alone)

    def _with_own_loss(self, inputs: dict[str, Any], positions: torch.Tensor) -> Tensors:
        shift = getattr(self._model, "prepare_decoder_input_ids_from_labels", None)
        if shift is not None and self._task == "seq2seq":
            inputs["decoder_input_ids"] = shift(labels=inputs["labels"])
        with ExitStack() as stack:
            if isinstance(self.head, nn.Module):
                # Some models would compute the loss in 16 bits.
                stack.enter_context(self.head.register_forward_hook(lambda _head, _inputs, out: out.float()))
            outputs = self._model(**inputs)
        if self._model.training:
            return {"loss": outputs.loss}
        return {"loss": outputs.loss, "logits": outputs.logits.flatten(0, 1)[positions]}

    def _selected_logits(self, inputs: dict[str, Any], positions: torch.Tensor) -> torch.Tensor | None:
        """Gives the output layer only the labelled tokens, as one row. The model still caps or scales them.

        None if the model goes on to do something that needs the batch's shape.
        """
        shape, device = inputs["input_ids"].shape, positions.device
        selections = 0

        def select(_head: nn.Module, arguments: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...] | None:
            nonlocal selections
            if len(arguments) != 1 or arguments[0].shape[:-1] != shape:
                return None
            selections += 1
            return (arguments[0].flatten(0, 1).index_select(0, positions).unsqueeze(0),)

        generators = torch.get_device_module(device) if device.type == "cuda" else torch
        state = generators.get_rng_state()
        try:
            with self.head.register_forward_pre_hook(select):
                logits: torch.Tensor = self._model(**inputs).logits
            if selections == 0:
                return logits.flatten(0, 1)[positions]
            if selections == 1 and logits.shape[:-1] == (1, len(positions)):
                return logits.squeeze(0)
        except RuntimeError as error:
            if selections == 0 or not any(word in str(error) for word in ("shape", "size")):
                raise
        self._selects = False
        generators.set_rng_state(state)
        return None

    @contextmanager
    def _padding_marked(self, inputs: dict[str, Any]) -> Iterator[None]:
        """A decoder's classifier finds a row's last token by pad_token_id, and refuses a batch without one."""
        if self._task not in TASKS_OF_ROWS or getattr(self._text, "pad_token_id", 0) is not None:
            yield
            return
        ids = inputs["input_ids"]
        used = {0} if ids.is_meta else set(ids.gather(1, _last_tokens(inputs["attention_mask"])).view(-1).tolist())
        self._text.pad_token_id = min(set(range(len(used) + 1)) - used)
        inputs["input_ids"] = ids.masked_fill(inputs["attention_mask"] == 0, self._text.pad_token_id)
        try:
            yield
        finally:
            self._text.pad_token_id = None


def _last_tokens(mask: torch.Tensor) -> torch.Tensor:
    return mask.cumsum(1).argmax(1, keepdim=True)
