"""The independent reference: a plain, unsharded PyTorch loop over the transformers model."""

from dataclasses import dataclass, field

import torch
import transformers
from safetensors.torch import load_file
from support.models import write_config
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

torch.set_num_threads(1)
transformers.utils.logging.disable_progress_bar()

CLASSES = {
    "causal_lm": transformers.AutoModelForCausalLM,
    "masked_lm": transformers.AutoModelForMaskedLM,
    "classification": transformers.AutoModelForSequenceClassification,
    "regression": transformers.AutoModelForSequenceClassification,
}


def save_random_model(folder, model_type, task, **fields):
    """A tiny model without dropout, whose biases and norms are random too."""
    config = transformers.AutoConfig.from_pretrained(write_config(folder, model_type, **fields))
    for name in config.to_dict():
        if "drop" in name:
            setattr(config, name, 0.0)
    if task in ("classification", "regression"):
        config.num_labels = 3 if task == "classification" else 1
    torch.manual_seed(0)
    model = CLASSES[task].from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(folder)
    return folder


def load(folder, task):
    model, report = CLASSES[task].from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def padded(rows, key, value):
    return pad_sequence([torch.tensor(row[key]) for row in rows], batch_first=True, padding_value=value)


def predictions_and_labels(model, task, rows):
    """One row of each per term of the loss."""
    ids = padded(rows, "input_ids", 0)
    logits = model(input_ids=ids, attention_mask=(ids != 0).long()).logits.float()
    if task == "causal_lm":
        key = "labels" if "labels" in rows[0] else "input_ids"
        logits, labels = logits[:, :-1], padded(rows, key, -100)[:, 1:]
    elif task == "masked_lm":
        labels = padded(rows, "labels", -100)
    else:
        labels = torch.tensor([row["label"] for row in rows])
    return logits[labels != -100], labels[labels != -100]


def mean_loss(model, task, rows):
    logits, labels = predictions_and_labels(model, task, rows)
    if task == "regression":
        return functional.mse_loss(logits[:, 0], labels)
    return functional.cross_entropy(logits, labels)


@dataclass
class Run:
    initial: dict
    final: dict = field(default_factory=dict)
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)


def train(folder, task, *arguments, **options):
    return train_model(load(folder, task), task, *arguments, **options)


def train_model(model, task, rows, batch, steps, make_optimizer, clip=0.0, make_schedule=None):
    """Step k takes rows [(k-1) batch, k batch) of its epoch, as one batch."""
    model.train()
    run = Run(initial={name: value.detach().clone() for name, value in model.named_parameters()})
    optimizer = make_optimizer(model)
    schedule = make_schedule(optimizer) if make_schedule else None
    starts = range(0, len(rows), batch)
    for step in range(steps):
        start = starts[step % len(starts)]
        optimizer.zero_grad()
        loss = mean_loss(model, task, rows[start : start + batch])
        loss.backward()
        run.losses.append(loss.item())
        run.norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf")).item())
        optimizer.step()
        if schedule:
            schedule.step()
    run.final = {name: value.detach() for name, value in model.named_parameters()}
    return run


def update_errors(job, run):
    return errors_of(load_file(job.output / "model.safetensors"), run)


def errors_of(weights, run):
    """By parameter, how far its change to `weights` is from the run's, relative to the run's.

    Some gradients, such as that of the keys' bias, are zero but for rounding; a change below a
    hundredth of the mean one is measured against that hundredth.
    """
    assert weights.keys() == run.final.keys(), weights.keys() ^ run.final.keys()
    sizes = {name: (run.final[name] - run.initial[name]).norm().item() for name in weights}
    floor = sum(sizes.values()) / len(sizes) / 100
    return {
        name: (weights[name] - run.final[name]).norm().item() / max(sizes[name], floor) for name in weights
    }
