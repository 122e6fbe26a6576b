"""The speed benchmark's models and rows, and the arithmetic that a step needs."""

import argparse
import random
from dataclasses import dataclass, replace
from pathlib import Path

from harness import Json, read_csv

CLASSES = 77
LEARNING_RATE = 5e-5
WEIGHT_DECAY = 0.01
MAX_GRAD_NORM = 1.0
TOKENIZER = "distilbert/distilbert-base-uncased"
# What DeBERTa-v3 sets beyond its sizes.
DEBERTA_V3: Json = {
    "relative_attention": True,
    "position_buckets": 256,
    "pos_att_type": ["p2c", "c2p"],
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "position_biased_input": False,
    "layer_norm_eps": 1e-7,
}


@dataclass(frozen=True)
class Workload:
    title: str
    model_type: str
    words: int
    # Of one rank in one step. Without a length they are Banking77's.
    rows: int
    length: int | None
    # How many times faster than the fastest peer shardrun is to be.
    required: float = 1.0
    width: int = 768
    layers: int = 6

    @property
    def task(self) -> str:
        return "causal_lm" if self.model_type == "gpt2" else "classification"

    def tiny(self) -> "Workload":
        small = replace(self, title=f"{self.model_type}, tiny", width=64, layers=1)
        return replace(small, words=500, length=16) if self.length else small

    def config(self) -> Json:
        width, layers, heads = self.width, self.layers, self.width // 64
        sizes: Json = {
            "distilbert": {"dim": width, "n_layers": layers, "n_heads": heads, "hidden_dim": 4 * width},
            "gpt2": {"n_embd": width, "n_layer": layers, "n_head": heads, "use_cache": False}
            | dict.fromkeys(("bos_token_id", "eos_token_id"), self.words - 1),
            "deberta-v2": DEBERTA_V3
            | {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
            | {"intermediate_size": 4 * width, "pooler_hidden_size": width},
        }
        labels = {"num_labels": CLASSES} if self.task == "classification" else {}
        return {"model_type": self.model_type, "vocab_size": self.words, **sizes[self.model_type], **labels}

    def flops(self, rows: list[Json]) -> float:
        """Of the matmuls in one rank's forward and backward pass, without padding."""
        width, lengths = self.width, [len(row["input_ids"]) for row in rows]
        pairs = sum(length**2 for length in lengths)
        layer = 12 * width**2 * sum(lengths) + 2 * width * pairs
        if self.model_type == "deberta-v2":
            # Two more scores for each pair, and a key and a query for each distance.
            layer += 2 * width * pairs + 2 * width**2 * (2 * max(lengths) - 1)
        causal = self.task == "causal_lm"
        head = width * self.words * sum(lengths) if causal else width * (width + CLASSES) * len(rows)
        return 6.0 * (self.layers * layer + head)

    def needed_flops(self, rows: list[Json]) -> float:
        """A classifier reads one token of a row, so what follows the last attention can skip the others."""
        unread = sum(len(row["input_ids"]) - 1 for row in rows) if self.task == "classification" else 0
        return self.flops(rows) - 6.0 * 9 * self.width**2 * unread


WORKLOADS = {
    "distilbert": Workload("DistilBERT, 8 x 128", "distilbert", 30522, 8, 128, required=1.5),
    "distilgpt2": Workload("DistilGPT-2, 2 x 128", "gpt2", 50257, 2, 128, required=2),
    "deberta": Workload("DeBERTa-v3-small, 1 x 128", "deberta-v2", 128100, 1, 128, required=3),
    "banking77": Workload("DistilBERT, 16 rows of Banking77", "distilbert", 30522, 16, None, required=2.5),
}


def random_rows(workload: Workload, count: int) -> list[Json]:
    """Words and classes follow Zipf's law, as those of text do, so there is something to learn."""
    rng = random.Random(0)

    def draw(kinds: int, size: int) -> list[int]:
        shuffled = rng.sample(range(1, kinds), kinds - 1)
        return rng.choices(shuffled, weights=[1 / place for place in range(1, kinds)], k=size)

    length = workload.length
    assert length
    ids = draw(workload.words, count * length)
    rows: list[Json] = [{"input_ids": ids[start : start + length]} for start in range(0, len(ids), length)]
    if workload.task == "classification":
        for row, label in zip(rows, draw(CLASSES, count), strict=True):
            row["label"] = label
    return rows


def banking_rows(path: Path, count: int) -> list[Json]:
    from tokenizers import Tokenizer

    table = read_csv(path)
    if not table or not {"text", "category"} <= table[0].keys():
        raise SystemExit(f"{path} is not Banking77: it needs the columns text and category")
    names = sorted({row["category"] for row in table})
    tokenizer = Tokenizer.from_pretrained(TOKENIZER)
    return [
        {"input_ids": tokenizer.encode(row["text"]).ids, "label": names.index(row["category"])}
        for row in random.Random(0).choices(table, k=count)
    ]


def rows_of(workload: Workload, count: int, banking77: Path) -> list[Json]:
    return random_rows(workload, count) if workload.length else banking_rows(banking77, count)


def add_workload_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, help="default: all that have their data")
    add("--banking77", type=Path, metavar="CSV", help="its training file, with the columns text and category")


def choose_workloads(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    options.workloads = options.workloads or [
        name for name, workload in WORKLOADS.items() if workload.length or options.banking77
    ]
    if "banking77" in options.workloads and not options.banking77:
        parser.error("the workload banking77 needs --banking77")
    if options.banking77 and not options.banking77.is_file():
        parser.error(f"{options.banking77} is not a file")
