"""PEFT as the reference for LoRA jobs."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file
from support import reference
from support.parity import FP32_TOLERANCE, RATE, STEPS

TASK_TYPES = {
    "causal_lm": "CAUSAL_LM",
    "classification": "SEQ_CLS",
    "regression": "SEQ_CLS",
    "masked_lm": None,
}
AUTO_CLASSES = {
    "CAUSAL_LM": peft.AutoPeftModelForCausalLM,
    "SEQ_CLS": peft.AutoPeftModelForSequenceClassification,
    None: peft.AutoPeftModel,
}


def adapter_of(folder):
    return load_file(folder / "adapter_model.safetensors")


def state_of(model):
    return copy.deepcopy(peft.get_peft_model_state_dict(model, save_embedding_layers=False))


def new_adapter(case, **settings):
    """The case's model under an adapter of PEFT's making, in which no factor is zero."""
    settings = {"r": 3, "lora_alpha": 5, "task_type": TASK_TYPES[case.task]} | settings
    torch.manual_seed(1)
    model = peft.get_peft_model(reference.load(case.model, case.task), peft.LoraConfig(**settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.normal_(std=0.1)
    return model


def load_adapter(folder, task, **options):
    """Fails unless PEFT takes exactly the file's tensors."""
    model = AUTO_CLASSES[TASK_TYPES[task]].from_pretrained(folder, **options)
    torch.testing.assert_close(state_of(model), adapter_of(folder), rtol=0, atol=0)
    return model


def assert_trains_as_peft(case, job, model, tolerance=FP32_TOLERANCE):
    """`model` has the adapter that the finished job began with, and is trained in place."""
    keys = job.keys
    batch = keys["nproc_per_node"] * keys["per_device_train_batch_size"] * keys["gradient_accumulation_steps"]
    initial = state_of(model)
    run = reference.train_model(
        model, case.task, case.rows, batch, STEPS, lambda one: torch.optim.SGD(one.parameters(), lr=RATE)
    )
    assert job.metrics("loss") == pytest.approx(run.losses, rel=tolerance)
    assert job.metrics("grad_norm") == pytest.approx(run.norms, rel=tolerance)
    errors = reference.errors_of(adapter_of(job.output), reference.Run(initial, state_of(model)))
    assert max(errors.values()) <= tolerance, {name: e for name, e in errors.items() if e > tolerance}


def assert_same_logits(case, first, second):
    with torch.no_grad():
        logits = [
            reference.predictions_and_labels(one.eval(), case.task, case.rows)[0] for one in (first, second)
        ]
    assert (logits[0] - logits[1]).norm() <= FP32_TOLERANCE * logits[1].norm()
