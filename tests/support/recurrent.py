"""The torch.nn module that a built-in GRU or LSTM stands for."""

import json
from types import SimpleNamespace

import torch
from safetensors.torch import save_model
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Recurrent(nn.Module):
    def __init__(self, config, task):
        super().__init__()
        self.task = task
        width, words = config["hidden_size"], config.get("vocab_size")
        inputs = config.get("input_size", width)
        if words:
            self.embedding = nn.Embedding(words, inputs, config.get("pad_token_id"))
        options = {
            key: config[key] for key in ("num_layers", "bias", "bidirectional", "dropout") if key in config
        }
        self.rnn = {"gru": nn.GRU, "lstm": nn.LSTM}[config["model_type"]](
            inputs, width, batch_first=True, **options
        )
        self.directions = 2 if self.rnn.bidirectional else 1
        self.head = nn.Linear(
            self.directions * width, {"classification": 3, "regression": 1}.get(task, words)
        )
        if config.get("tie_word_embeddings"):
            self.head.weight = self.embedding.weight

    def forward(self, input_ids=None, features=None, attention_mask=None, labels=None):
        """Takes and gives what a model of transformers does."""
        inputs = self.embedding(input_ids) if features is None else features
        real = torch.ones(inputs.shape[:2]) if attention_mask is None else attention_mask
        outputs, final = self.rnn(
            pack_padded_sequence(inputs, real.sum(1), batch_first=True, enforce_sorted=False)
        )
        if self.task.endswith("_lm"):
            logits = self.head(pad_packed_sequence(outputs, batch_first=True)[0])
        else:
            hidden = final[0] if isinstance(final, tuple) else final
            logits = self.head(torch.cat(list(hidden[-self.directions :]), 1))
        return SimpleNamespace(logits=logits, loss=None if labels is None else self.loss(logits, labels))

    def loss(self, logits, labels):
        if self.task == "regression":
            return functional.mse_loss(logits[:, 0], labels)
        if self.task == "causal_lm":
            logits, labels = logits[:, :-1], labels[:, 1:]
        return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def write_recurrent_config(folder, kind, **fields):
    config = {"model_type": kind, "hidden_size": 13} | fields
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return config


def save_recurrent(folder, kind, task, **fields):
    torch.manual_seed(0)
    model = Recurrent(write_recurrent_config(folder, kind, **fields), task)
    save_model(model, folder / "model.safetensors")
    return model
