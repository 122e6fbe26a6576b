"""Estimates what a pass of a model takes in memory and in arithmetic.

Memory is measured in a pass over one short row on the meta device, which computes nothing. Each tensor's
shape then says what it grows with.
"""

import os
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .passes import TASKS_OF_ROWS, Passes
from .source import number, text_config

Footprint = dict[str, float]

# A prime, which no size of a real model is.
_TRIAL_LENGTH = 37
_KINDS = ("fixed", "per_token", "per_token_pair", "per_logit_row")
_aten = torch.ops.aten


class _FusedAttention(torch.autograd.Function):
    """Keeps what the real kernels keep. On the meta device, PyTorch's own would keep the scores."""

    @staticmethod
    def forward(context: Any, query: Any, key: Any, value: Any, mask: Any) -> Any:
        output = query.new_empty((*query.shape[:-1], value.shape[-1]))
        context.save_for_backward(query, key, value, output, mask)
        return output

    @staticmethod
    def backward(context: Any, _gradient: Any) -> Any:
        return (*map(torch.empty_like, context.saved_tensors[:3]), None)


@contextmanager
def _fused_attention(on_cpu: bool) -> Iterator[None]:
    plain = nn.functional.scaled_dot_product_attention

    def attend(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, **rest: Any
    ) -> Any:
        if on_cpu and (dropout_p > 0 or getattr(attn_mask, "requires_grad", False)):
            return plain(query, key, value, attn_mask, dropout_p, **rest)
        mask = attn_mask if attn_mask is None else attn_mask.to(query.dtype)
        return _FusedAttention.apply(query, key, value, mask)

    nn.functional.scaled_dot_product_attention = attend
    try:
        yield
    finally:
        nn.functional.scaled_dot_product_attention = plain


def _without_values(operator: Any, arguments: Any, options: Any) -> Any:
    """Stands in for the operators whose results depend on values."""
    first: Any = arguments[0] if arguments else None
    kind = operator.overloadpacket
    if not getattr(first, "is_meta", False):
        return operator(*arguments, **options)
    if kind in (_aten._local_scalar_dense, _aten.equal):
        return False if kind is _aten.equal or first.dtype == torch.bool else 0
    if kind is _aten.bincount:
        return first.new_empty(arguments[2] if len(arguments) > 2 else 1)
    if kind is _aten._grouped_mm:
        groups = (len(arguments[2]),) if arguments[1].dim() == 2 else ()
        return first.new_empty((*groups, first.shape[0], arguments[1].shape[-1]))
    return operator(*arguments, **options)


class _Peaks(TorchDispatchMode):
    """The most bytes of each kind that are alive at once."""

    def __init__(self, model: Any, length: int, words: int, in_chunks: bool) -> None:
        super().__init__()
        self._length, self._words, self._in_chunks = length, words, in_chunks
        self._weight_shapes = {
            tuple(sorted(weight.shape)) for weight in model.parameters() if weight.dim() > 1
        }
        self._known = {tensor.untyped_storage()._cdata for tensor in (*model.parameters(), *model.buffers())}
        self._live: Footprint = dict.fromkeys(_KINDS, 0)
        self.peaks = self._live.copy()

    def _kind(self, shape: torch.Size) -> tuple[str, int]:
        """What a tensor grows with, and how much of that it has now."""
        if self._length not in shape and tuple(sorted(shape)) in self._weight_shapes:
            return "fixed", 1
        if shape[-1:] == (self._words,):
            return "per_logit_row", self._length
        if shape.count(self._length) > 1 and not self._in_chunks:
            return "per_token_pair", self._length**2
        return "per_token", self._length

    def _free(self, key: int, kind: str, size: float) -> None:
        self._known.discard(key)
        self._live[kind] -= size

    def __torch_dispatch__(self, operator: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = _without_values(operator, arguments, options or {})
        for tensor in tree_leaves(result):
            if not isinstance(tensor, torch.Tensor) or tensor.untyped_storage()._cdata in self._known:
                continue
            storage = tensor.untyped_storage()
            kind, count = self._kind(tensor.shape)
            self._known.add(storage._cdata)
            # The plan counts the weights' gradients by itself.
            is_gradient = kind == "fixed" and torch._C._current_autograd_node() is not None
            size = 0 if is_gradient else storage.nbytes() / count
            weakref.finalize(storage, self._free, storage._cdata, kind, size)
            self._live[kind] += size
            self.peaks[kind] = max(self.peaks[kind], self._live[kind])
        return result


def _measured(model: Any, task: str, training: bool, on_cpu: bool) -> Footprint:
    text = text_config(model.config)
    # A state-space model pads its rows to whole chunks.
    chunk = number(text, "chunk_size", "mamba_chunk_size")
    length = chunk or min(_TRIAL_LENGTH, number(text, "max_position_embeddings") // 2 or _TRIAL_LENGTH)
    passes = Passes(model.train(training), task)
    ids = torch.zeros((1, length), dtype=torch.long, device="meta")
    labelled = {} if task in TASKS_OF_ROWS else {"labels": ids, "positions": ids[0]}
    peaks = _Peaks(model, length, number(text, "vocab_size"), chunk > 0)
    with _fused_attention(on_cpu), torch.set_grad_enabled(training), torch.random.fork_rng(devices=[]), peaks:
        result = next(iter(passes.run(selects=True, input_ids=ids, **labelled).values()))
        if training:
            # The worker's loss overwrites the logits with their gradient.
            result.backward(result.detach())
    return peaks.peaks


def _guessed(model: Any, task: str, training: bool) -> Footprint:
    """That of a usual transformer of these sizes."""
    text, size = text_config(model.config), model.dtype.itemsize
    width = number(text, "hidden_size") * size
    layers = number(text, "num_hidden_layers") * training
    kept = layers * width * (1 if model.is_gradient_checkpointing else 20)
    logits = number(text, "vocab_size") * size if task.endswith(("lm", "seq")) else 0
    return dict(zip(_KINDS, (0, kept + 20 * width, 0, logits), strict=True))


def _cause_of(error: Exception) -> str:
    """Names the innermost line that is the model's."""
    others = (str(Path(torch.__file__).parent) + os.sep, __file__)
    frames = traceback.extract_tb(error.__traceback__)
    place = next((frame for frame in reversed(frames) if not frame.filename.startswith(others)), frames[-1])
    return f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}"


def footprints(model: Any, task: str, on_cpu: bool) -> dict[str, Any]:
    """`model` is on the meta device. "failure" is empty unless the figures are a guess."""
    modes = {"training": True, "evaluation": False}
    try:
        return {name: _measured(model, task, mode, on_cpu) for name, mode in modes.items()} | {"failure": ""}
    except Exception as error:
        # The model's path depends on values, as with a loop over the experts that tokens have chosen.
        guesses = {name: _guessed(model, task, mode) for name, mode in modes.items()}
        return guesses | {"failure": _cause_of(error)}


def arithmetic(model: Any) -> dict[str, float]:
    """A weight takes part in two matmuls, and in a third if it trains. A token visits only some experts."""
    text = text_config(model.config)
    head = model.get_output_embeddings()
    experts = number(text, "num_local_experts", "num_experts", "n_routed_experts")
    counts = {"per_token": 0.0, "per_loss_term": 0.0}
    for module in model.modules():
        for weight in module.parameters(recurse=False) if not isinstance(module, nn.Embedding) else ():
            operations = (6.0 if weight.requires_grad else 4.0) * weight.numel() * (weight.dim() > 1)
            if weight.dim() == 3 and weight.shape[0] == experts:
                operations *= (number(text, "num_experts_per_tok") or 1) / experts
            counts["per_loss_term" if module is head else "per_token"] += operations
    attends = number(text, "num_attention_heads") > 0
    width = number(text, "num_hidden_layers") * number(text, "hidden_size") * attends
    return counts | {"per_token_pair": 12.0 * width}
