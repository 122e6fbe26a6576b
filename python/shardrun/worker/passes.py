"""Calls a model on a batch. The worker computes the loss, unless the model's own has more terms."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from .._native import InputError
from . import quirks
from .source import number, text_config

Tensors = dict[str, torch.Tensor]

TASKS_OF_ROWS = ("classification", "regression", "multi_label")
_PROBE_LENGTH = 12


def _has_auxiliary_loss(config: Any) -> bool:
    fields = config.to_dict()
    return any(fields[key] for key in fields if key == "output_router_logits" or key.startswith("z_loss"))


def _differ(one: torch.Tensor, other: torch.Tensor, dtype: torch.dtype) -> bool:
    """For rows of logits. It takes the median, since rounding may send a token to another expert."""
    errors = (one.float() - other.float()).norm(dim=-1) / one.float().norm(dim=-1)
    return bool(errors.median() > (1e-4 if dtype == torch.float32 else 0.1))


def _padded_on_the_left(inputs: Tensors) -> Tensors:
    order = inputs["attention_mask"].argsort(dim=1, stable=True)
    return {name: matrix.gather(1, order) for name, matrix in inputs.items()}


class Passes:
    def __init__(self, model: Any, task: str, balances_routers: bool = False) -> None:
        self._model, self._task, self._balances_routers = model, task, balances_routers
        self._arguments = inspect.signature(model.forward).parameters
        self._text = text_config(model.config)
        self._no_cache = {"use_cache": False} if "use_cache" in self._arguments else {}
        # A class without that argument may pass its own to its body, beside all those that it does not know.
        if not self._no_cache and hasattr(self._text, "use_cache"):
            self._text.use_cache = False
        predicts_words = task in ("causal_lm", "masked_lm", "seq2seq")
        self._head: Any = model.get_output_embeddings() if predicts_words else None
        self.has_own_loss = task == "seq2seq" or (task == "causal_lm" and _has_auxiliary_loss(self._text))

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

    def _outputs(self, inputs: dict[str, Any]) -> Any:
        return self._model(**inputs, return_dict=True, **self._no_cache)

    def run(
        self,
        selects: bool,
        labels: torch.Tensor | None = None,
        positions: torch.Tensor | None = None,
        **batch: torch.Tensor,
    ) -> Tensors:
        """Gives a row of `logits` for each row or each of `positions`, and perhaps the mean `loss`.

        `selects` is what can_select() has found.
        """
        inputs = self.inputs(**batch)
        if positions is None:
            if quirks.reads_last_column(self._text):
                inputs = _padded_on_the_left(inputs)
            with self._padding_marked(inputs):
                return {"logits": self._outputs(inputs).logits}
        if self.has_own_loss:
            return self._with_own_loss(inputs | {"labels": labels}, positions)
        if selects and isinstance(self._head, nn.Module):
            return {"logits": self._selected_logits(inputs, positions)}
        return {"logits": self._outputs(inputs).logits.flatten(0, 1)[positions]}

    def _with_own_loss(self, inputs: dict[str, Any], positions: torch.Tensor) -> Tensors:
        shift = getattr(self._model, "prepare_decoder_input_ids_from_labels", None)
        if shift is not None and self._task == "seq2seq":
            inputs["decoder_input_ids"] = shift(labels=inputs["labels"])
        if self._balances_routers:
            # A model of images and text goes by this argument, and not by its configuration.
            inputs["output_router_logits"] = True
        with ExitStack() as stack:
            if isinstance(self._head, nn.Module):
                # Some models would compute the loss in 16 bits.
                stack.enter_context(self._head.register_forward_hook(lambda _head, _inputs, out: out.float()))
            outputs = self._outputs(inputs)
        if self._balances_routers and outputs.get("aux_loss") is None:
            raise InputError(
                f"{type(self._model).__name__} has no load-balancing loss; remove router_aux_loss_coef"
            )
        if self._model.training:
            return {"loss": outputs.loss}
        return {"loss": outputs.loss, "logits": outputs.logits.flatten(0, 1)[positions]}

    def _selected_logits(self, inputs: dict[str, Any], positions: torch.Tensor) -> torch.Tensor:
        """Gives the output layer only the labelled tokens. The model still caps or scales its logits."""

        def select(_head: nn.Module, arguments: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            return (arguments[0].flatten(0, 1).index_select(0, positions).unsqueeze(0), *arguments[1:])

        with self._head.register_forward_pre_hook(select):
            logits: torch.Tensor = self._outputs(inputs).logits
        return logits.squeeze(0)

    def _probe_rows(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Three rows that agree in their first half. The last one's second half is padding."""
        half = min(_PROBE_LENGTH, number(self._text, "max_position_embeddings") or _PROBE_LENGTH) // 2
        # Special tokens are at either end of a vocabulary.
        words = number(self._text, "vocab_size")
        ids = (torch.arange(6 * half, device=device).view(3, -1) + words // 3) % words
        ids[:, :half] = ids[0, :half].clone()
        mask = torch.ones_like(ids)
        mask[2, half:] = 0
        return ids, mask

    def can_select(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether the model gives the same logits if its output layer gets only some of the tokens."""
        if (
            self.has_own_loss
            or quirks.changes_on_short_rows(self._text)
            or not isinstance(self._head, nn.Module)
        ):
            return False
        inputs = self.inputs(*self._probe_rows(device))
        shapes: list[torch.Size] = []
        with self._head.register_forward_pre_hook(
            lambda _head, given: shapes.extend(one.shape for one in given)
        ):
            whole = self._outputs(inputs).logits.flatten(0, 1)
        if [shape[:-1] for shape in shapes] != [inputs["input_ids"].shape]:
            return False
        positions = torch.arange(1, len(whole), 2, device=device)
        try:
            selected = self._selected_logits(inputs, positions)
        except RuntimeError as error:
            if "shape" not in str(error) and "size" not in str(error):
                raise
            return False
        return selected.shape == whole[positions].shape and not _differ(whole[positions], selected, dtype)

    def dependence(self, device: torch.device, dtype: torch.dtype) -> tuple[bool, bool]:
        """For a causal model: whether a token's logits depend on later tokens, and on its row's padding."""
        ids, mask = self._probe_rows(device)
        half = ids.shape[1] // 2
        together = self._outputs(self.inputs(ids, mask)).logits[:, :half]
        alone = self._outputs(self.inputs(ids[:1, :half])).logits[0]
        # transformers makes no mask for a batch without padding, and some models then lose their causality.
        unpadded = self._outputs(self.inputs(ids[:2])).logits[:, :half]
        sees_ahead = any(_differ(logits[0], logits[1], dtype) for logits in (together, unpadded))
        return sees_ahead, _differ(together[2], alone, dtype)

    @contextmanager
    def _padding_marked(self, inputs: dict[str, Any]) -> Iterator[None]:
        """A decoder's classifier finds a row's last token by pad_token_id, and a batch needs a real one."""
        stated = getattr(self._text, "pad_token_id", 0)
        if stated is not None and 0 <= stated < (number(self._text, "vocab_size") or stated + 1):
            yield
            return
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        last = ids.gather(1, mask.cumsum(1).argmax(1, keepdim=True))
        used = set() if ids.is_meta else set(last.view(-1).tolist())
        self._text.pad_token_id = min(set(range(len(used) + 1)) - used)
        inputs["input_ids"] = ids.masked_fill(mask == 0, self._text.pad_token_id)
        try:
            yield
        finally:
            self._text.pad_token_id = stated
