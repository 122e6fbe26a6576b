"""Measures how long a deep ONNX graph takes to start, and a graph's step against the built-in model's.

    scripts/env python scripts/bench/onnx_speed.py [start|step] [--rounds N] [--dynamo]

Both make their models with random weights, so nothing is downloaded.
"""

import random
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from harness import Training, new_parser, write_rows


class Logits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, attention_mask: Any) -> Any:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


def save_both(config: Any, folder: Path, dynamo: bool) -> tuple[Path, Path]:
    """The model's folder, and its graph."""
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    model.save_pretrained(folder / "model")
    ids = torch.randint(1, config.vocab_size, (2, 9))
    mask = torch.ones_like(ids)
    mask[1, -2:] = 0
    names = ["input_ids", "attention_mask"]
    sizes: dict[str, Any] = (
        {"dynamic_shapes": [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)] * 2}
        if dynamo
        else {"dynamic_axes": {name: {0: "batch", 1: "length"} for name in names}}
    )
    graph = folder / "graph.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Logits(model).eval(),
            (ids, mask),
            graph,
            input_names=names,
            output_names=["logits"],
            dynamo=dynamo,
            **sizes,
        )
    return folder / "model", graph


def ragged_rows(folder: Path, count: int) -> Path:
    rng = random.Random(0)
    ids = ([rng.randrange(1, 1000) for _ in range(rng.randint(32, 64))] for _ in range(count))
    rows = ({"input_ids": row, "label": index % 2} for index, row in enumerate(ids))
    return write_rows(folder / "rows.jsonl", rows)


def train(model: Path, rows: Path, **keys: Any) -> tuple[float, list[dict[str, Any]]]:
    """The seconds from the command to its first line of metrics, and all of those lines."""
    keys |= {"model_name_or_path": model, "train_file": rows, "save_strategy": "no"}
    keys |= {"zero_stage": 3, "nproc_per_node": 2, "logging_steps": 1}
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, Training(Path(folder, "out"), keys) as job:
        job.wait_until(job.metrics, 0.01)
        return time.monotonic() - start, job.finish()


def measure_start(folder: Path, rounds: int, dynamo: bool) -> None:
    config = transformers.DebertaV2Config(
        vocab_size=1000,
        hidden_size=64,
        intermediate_size=256,
        num_attention_heads=4,
        num_hidden_layers=48,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        norm_rel_ebd="layer_norm",
        position_biased_input=False,
        conv_kernel_size=3,
    )
    _, graph = save_both(config, folder, dynamo)
    rows = ragged_rows(folder, 16)
    runs = [train(graph, rows, max_steps=1, per_device_train_batch_size=2) for _ in range(rounds)]
    first = statistics.median(seconds for seconds, _ in runs)
    ready = statistics.median(seconds - lines[0]["step_seconds"] for seconds, lines in runs)
    print(f"DeBERTa-v2, 48 layers: ready to train in {ready:.2f} s, and its first step done in {first:.2f} s")


def measure_step(folder: Path, rounds: int, dynamo: bool) -> None:
    # A graph is exported without dropout, so the built-in model gets none either.
    config = transformers.DistilBertConfig(dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0)
    models = save_both(config, folder, dynamo)
    rows = ragged_rows(folder, 128)
    seconds: dict[Path, list[float]] = {model: [] for model in models}
    for _ in range(rounds):
        for model in models:
            _, lines = train(model, rows, max_steps=6, per_device_train_batch_size=8)
            seconds[model] += [line["step_seconds"] for line in lines[1:]]
    built_in, graph = (statistics.median(seconds[model]) for model in models)
    print(f"DistilBERT: {graph:.3f} s a step as a graph, {built_in:.3f} s built in: {graph / built_in:.2f} x")


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("part", nargs="?", choices=["start", "step"], help="both if absent")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dynamo", action="store_true", help="export with PyTorch's newer exporter")
    arguments = parser.parse_args()
    for name, measure in {"start": measure_start, "step": measure_step}.items():
        if arguments.part in (None, name):
            with tempfile.TemporaryDirectory() as folder:
                measure(Path(folder), arguments.rounds, arguments.dynamo)


if __name__ == "__main__":
    main()
