"""Runs the shardrun command as a user would, and reads what it leaves behind."""

import json
import os
import random
import shutil
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DEADLINE = 300

# No world size from 2 to 4 divides most of these sizes.
TINY = {
    "gpt2": {"n_embd": 22, "n_head": 2, "n_layer": 2, "n_inner": 37, "n_positions": 23},
    "bert": {
        "hidden_size": 22,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "intermediate_size": 37,
        "max_position_embeddings": 23,
    },
    "distilbert": {"dim": 22, "n_heads": 2, "n_layers": 2, "hidden_dim": 37, "max_position_embeddings": 23},
}
VOCABULARY = 101


def shared(*parts):
    """A path among the real files beside the checkout; skips the test where they are missing."""
    path = ROOT.parent.joinpath("shared", *parts)
    if not path.exists():
        pytest.skip(f"needs ../shared/{'/'.join(parts)}")
    return path


def command(*arguments):
    program = shutil.which("shardrun")
    assert program, "shardrun is not on PATH; run the tests through scripts/test"
    return [program, *map(str, arguments)]


def shardrun(*arguments, expect=0, env=None, **options):
    """Runs to the end, and returns stdout and stderr together. `expect=None` takes any exit code."""
    done = subprocess.run(
        command(*arguments),
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=DEADLINE,
        **options,
    )
    assert expect in (None, done.returncode), f"exit code {done.returncode}:\n{done.stdout}"
    return done.stdout


def wait_for(condition, what):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + DEADLINE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def random_rows(count, task="causal_lm", seed=0):
    """Ragged rows of ready ids for a tiny model. Id 0 is left for padding."""
    rng = random.Random(seed)
    rows = []
    for index in range(count):
        ids = [rng.randrange(1, VOCABULARY) for _ in range(rng.randint(2, 19))]
        row = {"input_ids": ids}
        if task == "classification":
            row["label"] = index % 3
        elif task == "regression":
            row["label"] = rng.uniform(-1, 1)
        elif task == "masked_lm":
            row["labels"] = [token if rng.random() < 0.4 else -100 for token in ids]
        rows.append(row)
    return rows


def write_config(folder, model_type="gpt2", **fields):
    """A tiny model's folder without weights, which trains from scratch with dropout on."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": model_type, "vocab_size": VOCABULARY, "pad_token_id": 0}
    config |= {"bos_token_id": 1, "eos_token_id": 1} if model_type == "gpt2" else {}
    (folder / "config.json").write_text(json.dumps(config | TINY[model_type] | fields))
    return folder


class Job:
    """A job file in a folder of its own. By default: a tiny GPT-2, 48 rows, two CPU ranks."""

    def __init__(self, folder, **keys):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.file = folder / "job.json"
        self.keys = {
            "task": "causal_lm",
            "output_dir": folder / "out",
            "device": "cpu",
            "nproc_per_node": 2,
            "per_device_train_batch_size": 2,
            "learning_rate": 1e-2,
            "max_steps": 6,
        } | keys
        if "model_name_or_path" not in keys:
            self.keys["model_name_or_path"] = write_config(folder / "model")
        if "train_file" not in keys:
            self.keys["train_file"] = write_rows(folder / "train.jsonl", random_rows(48, self.keys["task"]))
        self.update()

    def update(self, **keys):
        """Changes keys; None removes one."""
        self.keys = {key: value for key, value in (self.keys | keys).items() if value is not None}
        self.file.write_text(json.dumps(self.keys, default=str))
        return self

    @property
    def output(self):
        return Path(self.keys["output_dir"])

    def train(self, *flags, **options):
        """As shardrun(). The console's text stays in `console`."""
        self.console = shardrun("train", self.file, *flags, **options)
        return self

    def start(self, *flags, env=None, **options):
        """Starts training in a process group of its own, with the console in console.txt."""
        with (self.folder / "console.txt").open("w") as console:
            return subprocess.Popen(
                command("train", self.file, *flags),
                env=os.environ | (env or {}),
                stdout=console,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **options,
            )

    def metrics(self, key=None):
        """The whole lines of metrics.jsonl so far, or one key of each."""
        path = self.output / "metrics.jsonl"
        lines = [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
        return lines if key is None else [line[key] for line in lines]

    def results(self):
        return json.loads((self.output / "all_results.json").read_text())

    def status(self):
        return json.loads(shardrun("status", self.output, "--json"))

    def model_bytes(self):
        return (self.output / "model.safetensors").read_bytes()
