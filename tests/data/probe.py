"""Calls runtime/data through the data_probe program."""

import json
import os
import subprocess
from pathlib import Path

from support.jobs import ROOT

QUICKSTART = ROOT / "configs/quickstart"
BERT = {
    "vocab_size": 1000,
    "max_positions": 64,
    "type_vocab_size": 2,
    "pad_token_id": 0,
    "tasks": ["classification", "regression", "masked_lm"],
}
GPT2 = {"vocab_size": 512, "max_positions": 64, "tasks": ["classification", "regression", "causal_lm"]}


class Refused(Exception):
    """An InputError."""


def probe(memory_limit=None, **request):
    # A sanitizer reserves terabytes of addresses.
    limit = (
        ["prlimit", f"--as={memory_limit}"] if memory_limit and "SHARDRUN_SANITIZER" not in os.environ else []
    )
    done = subprocess.run(
        [*limit, "data_probe"],
        input=json.dumps(request, default=str),
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode == 2:
        raise Refused(done.stderr)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def load(train_file, model=GPT2, tokenizer=QUICKSTART, **keys):
    return probe(train_file=train_file, model=model, tokenizer=tokenizer, **keys)


def matrix(batch, name):
    values, length = batch[name], batch["length"]
    return [values[i : i + length] for i in range(0, len(values), length)]


def unpadded(batch, name="input_ids"):
    rows = matrix(batch, name)
    masks = matrix(batch, "attention_mask")
    return [row[: sum(mask)] for row, mask in zip(rows, masks, strict=True)] if masks else rows


def write(path: Path, content):
    """Bytes, text, or a list of rows for JSON Lines."""
    if isinstance(content, list):
        content = "".join(json.dumps(row) + "\n" for row in content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
