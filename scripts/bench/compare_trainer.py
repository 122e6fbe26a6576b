"""Fine-tunes real models with the Hugging Face Trainer and with shardrun, and compares the results.

    scripts/env python scripts/bench/compare_trainer.py DATA_FOLDER

DATA_FOLDER holds banking77_train.csv, banking77_test.csv and tinyshakespeare.txt. The Trainer runs in one
process, and its figures are cached by their settings. shardrun runs at stage 3 on two ranks, with the same
global batch. Both saved models are then loaded with from_pretrained and scored by the same code.
"""

import hashlib
import itertools
import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from harness import CACHE, finetune, new_parser, read_csv

FOLDER = CACHE.absolute() / "bench"
RANKS = 2
# The examples' scripts group text with datasets.map, which takes this many lines at a time.
MAP_BATCH = 1000

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Prepared:
    train: Rows
    evaluation: Rows
    model_options: dict[str, Any]


@dataclass(frozen=True)
class Case:
    model: str
    model_class: str
    global_batch: int
    files: dict[str, str]
    # Keys of the examples' scripts, and keys of TrainingArguments.
    data_keys: dict[str, Any]
    training_keys: dict[str, Any]
    prepare: Callable[["Case", Path, Any], Prepared]
    metric: str
    rule: str
    passes: Callable[[float, float], bool]


def prepare_table(case: Case, data: Path, tokenizer: Any) -> Prepared:
    """As run_classification.py does."""
    tables = {key: read_csv(data / name) for key, name in case.files.items()}
    text, label = case.data_keys["text_column_names"], case.data_keys["label_column_name"]
    label2id = {name: i for i, name in enumerate(sorted({row[label] for row in tables["train_file"]}))}

    def encode(table: Rows) -> Rows:
        limit = case.data_keys["max_seq_length"]
        ids = tokenizer([row[text] for row in table], truncation=True, max_length=limit)["input_ids"]
        return [{"input_ids": i, "labels": label2id[row[label]]} for i, row in zip(ids, table, strict=True)]

    options = {"label2id": label2id, "id2label": {i: name for name, i in label2id.items()}}
    return Prepared(encode(tables["train_file"]), encode(tables["validation_file"]), options)


def prepare_text(case: Case, data: Path, tokenizer: Any) -> Prepared:
    """As run_clm.py does."""
    with (data / case.files["train_file"]).open(encoding="utf-8") as file:
        lines = list(file)
    size = case.data_keys["block_size"]

    def blocks(part: list[str]) -> Rows:
        rows = []
        for group in itertools.batched(part, MAP_BATCH):
            ids = itertools.chain.from_iterable(tokenizer(list(group))["input_ids"])
            whole = (list(block) for block in itertools.batched(ids, size) if len(block) == size)
            rows += [{"input_ids": block, "labels": block} for block in whole]
        return rows

    held_out = round(len(lines) * case.data_keys["validation_split_percentage"] / 100)
    return Prepared(
        blocks(lines[held_out:]), blocks(lines[:held_out])[: case.data_keys["max_eval_samples"]], {}
    )


CASES = {
    "banking77": Case(
        model="distilbert/distilbert-base-uncased",
        model_class="AutoModelForSequenceClassification",
        global_batch=32,
        files={"train_file": "banking77_train.csv", "validation_file": "banking77_test.csv"},
        data_keys={"text_column_names": "text", "label_column_name": "category", "max_seq_length": 64},
        training_keys={"num_train_epochs": 2, "learning_rate": 2e-4, "warmup_steps": 60},
        prepare=prepare_table,
        metric="eval_accuracy",
        rule="at most 1.5 points lower",
        passes=lambda ours, theirs: ours >= theirs - 0.015,
    ),
    "shakespeare": Case(
        model="distilbert/distilgpt2",
        model_class="AutoModelForCausalLM",
        global_batch=8,
        files={"train_file": "tinyshakespeare.txt"},
        data_keys={"block_size": 128, "validation_split_percentage": 5, "max_eval_samples": 96},
        training_keys={"max_steps": 60, "learning_rate": 1e-4, "warmup_steps": 6},
        prepare=prepare_text,
        metric="eval_loss",
        rule="within 2%",
        passes=lambda ours, theirs: abs(ours / theirs - 1) <= 0.02,
    ),
}
COMMON_KEYS: dict[str, Any] = {"bf16": True, "seed": 42, "save_strategy": "no", "logging_steps": 20}


def collate(rows: Rows) -> dict[str, Any]:
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    return {
        "input_ids": torch.nn.utils.rnn.pad_sequence(ids, batch_first=True),
        "attention_mask": torch.nn.utils.rnn.pad_sequence(
            [torch.ones_like(i) for i in ids], batch_first=True
        ),
        "labels": torch.tensor([row["labels"] for row in rows]),
    }


def accuracy(prediction: Any) -> dict[str, float]:
    return {"accuracy": float((prediction.predictions.argmax(-1) == prediction.label_ids).mean())}


def score_saved(case: Case, folder: Path, rows: Rows) -> float:
    """The metric of a saved model, in fp32. Fails unless its weights are exactly those of the class."""
    model, info = getattr(transformers, case.model_class).from_pretrained(folder, output_loading_info=True)
    if any(info.values()):
        sys.exit(f"from_pretrained({folder}) reports {info}")
    total = 0.0
    with torch.inference_mode():
        for group in itertools.batched(
            sorted(rows, key=lambda row: len(row["input_ids"])), case.global_batch
        ):
            batch = collate(list(group))
            output = model(**batch)
            if case.metric == "eval_accuracy":
                total += (output.logits.argmax(-1) == batch["labels"]).sum().item()
            else:
                total += output.loss.item() * len(group)
    return total / len(rows)


def run_trainer(case: Case, prepared: Prepared) -> dict[str, float]:
    transformers.set_seed(COMMON_KEYS["seed"])
    model = getattr(transformers, case.model_class).from_pretrained(case.model, **prepared.model_options)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            output_dir=folder,
            use_cpu=True,
            disable_tqdm=True,
            per_device_train_batch_size=case.global_batch,
            per_device_eval_batch_size=case.global_batch,
            **COMMON_KEYS,
            **case.training_keys,
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            data_collator=collate,
            train_dataset=prepared.train,
            eval_dataset=prepared.evaluation,
            compute_metrics=accuracy if case.metric == "eval_accuracy" else None,
        )
        trainer.train()
        reported = trainer.evaluate()[case.metric]
        trainer.save_model()
        return {"reported": reported, "reloaded": score_saved(case, Path(folder), prepared.evaluation)}


def trainer_figures(name: str, case: Case, data: Path, prepared: Prepared) -> dict[str, float]:
    contents = [hashlib.sha256((data / file).read_bytes()).hexdigest() for file in case.files.values()]
    settings = [case.model, case.global_batch, case.data_keys, case.training_keys, COMMON_KEYS, contents]
    digest = hashlib.sha256(json.dumps([transformers.__version__, settings]).encode()).hexdigest()
    path = FOLDER / f"trainer-{name}-{digest[:10]}.json"
    if not path.exists():
        path.write_text(json.dumps(run_trainer(case, prepared)))
    figures: dict[str, float] = json.loads(path.read_text())
    return figures


def shardrun_figures(name: str, case: Case, data: Path, prepared: Prepared) -> dict[str, float]:
    job = {
        "model_name_or_path": case.model,
        **{key: str(data / file) for key, file in case.files.items()},
        **case.data_keys,
        **case.training_keys,
        **COMMON_KEYS,
        "do_train": True,
        "do_eval": True,
        "per_device_train_batch_size": case.global_batch // RANKS,
        "nproc_per_node": RANKS,
        "zero_stage": 3,
        "overwrite_output_dir": True,
    }
    reported = finetune(FOLDER / name, job)[case.metric]
    return {"reported": reported, "reloaded": score_saved(case, FOLDER / name, prepared.evaluation)}


def compare(name: str, data: Path, only: str | None) -> bool:
    case = CASES[name]
    prepared = case.prepare(case, data, transformers.AutoTokenizer.from_pretrained(case.model))
    sides = {"trainer": trainer_figures, "shardrun": shardrun_figures}
    figures = {who: run(name, case, data, prepared) for who, run in sides.items() if only in (None, who)}
    for who, figure in figures.items():
        print(f"{name} {who}: {case.metric} {figure['reported']:.4f}, reloaded {figure['reloaded']:.4f}")
    if only:
        return True
    passed = all(case.passes(ours, figures["trainer"][kind]) for kind, ours in figures["shardrun"].items())
    print(f"{name}: {case.rule}: {'yes' if passed else 'NO'}")
    return passed


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_FOLDER")
    parser.add_argument("--case", choices=CASES, action="append", help="default: all")
    parser.add_argument("--only", choices=["trainer", "shardrun"], help="run one side, and do not compare")
    arguments = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    results = [compare(name, arguments.data.resolve(), arguments.only) for name in arguments.case or CASES]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
