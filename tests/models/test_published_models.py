"""Checkpoints from the hub give the loss of transformers on real text."""

from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from support.models import auto_class

TEXTS = [
    "The ferry left the harbour at dawn, and by noon the islands had sunk below the horizon.",
    "Water boils at a lower temperature on a mountain, because the air there is thinner.",
    "She paid £3.50 for a café au lait.",
]


def download(name):
    try:
        files = [huggingface_hub.hf_hub_download(name, file) for file in ("config.json", "model.safetensors")]
        return Path(files[0]).parent, transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"needs {name} from the hub: {error}")


@pytest.mark.parametrize(
    ("name", "task"),
    [("FacebookAI/roberta-base", "masked_lm"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "causal_lm")],
)
def test_the_loss_matches(probe, name, task):
    folder, tokenizer = download(name)
    batch = dict(tokenizer(TEXTS, padding=True, padding_side="right", return_tensors="pt"))
    ids, labelled = batch["input_ids"], batch["attention_mask"].bool()
    if task == "masked_lm":
        labelled &= torch.arange(ids.shape[1]) % 5 == 2
        batch["input_ids"] = ids.masked_fill(labelled, tokenizer.mask_token_id)
    batch["labels"] = ids.where(labelled, -100)
    terms = labelled[:, 1:].sum().item()
    with torch.no_grad():
        expected = auto_class(task).from_pretrained(folder, dtype=torch.float32)(**batch).loss.item()

    ours = probe(folder, task, batch, save=False, piece=10**7)
    print(f"{name}: {ours.eval_loss / terms} against {expected}")
    # Logits reach some tens, where fp32 rounds by a few millionths at each of many layers.
    assert ours.eval_loss / terms == pytest.approx(expected, abs=5e-5)
    assert not any("scratch" in note for note in ours.notes)
