"""Fine-tunes a published ONNX graph on Banking77 at stage 3, and scores the result with ONNX Runtime.

    scripts/env python scripts/bench/onnx_finetune.py DATA_FOLDER [--key value]...

DATA_FOLDER holds banking77_train.csv and banking77_test.csv. Other flags go to `shardrun train`.
"""

import json
import tempfile
from pathlib import Path

import onnxruntime
import transformers
from harness import finetune, new_parser, read_csv

MAX_LENGTH = 64
JOB = {
    "model_name_or_path": "Xenova/all-MiniLM-L6-v2",
    "label_column_name": "category",
    "max_seq_length": MAX_LENGTH,
    "zero_stage": 3,
    "nproc_per_node": 2,
    "per_device_train_batch_size": 16,
    "per_device_eval_batch_size": 16,
    "learning_rate": 3e-4,
    "warmup_steps": 20,
    "num_train_epochs": 1,
    "logging_steps": 50,
    "save_strategy": "no",
}


def count_correct(model: Path, table: Path) -> tuple[int, int]:
    """Row by row, so that nothing is padded."""
    session = onnxruntime.InferenceSession(model / "model.onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    classes = json.loads((model / "config.json").read_text())["label2id"]
    rows = read_csv(table)
    correct = 0
    for row in rows:
        inputs = tokenizer([row["text"]], truncation=True, max_length=MAX_LENGTH, return_tensors="np")
        correct += int(session.run(["logits"], dict(inputs))[0].argmax() == classes[row["category"]])
    return correct, len(rows)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_FOLDER")
    arguments, flags = parser.parse_known_args()
    data = arguments.data.resolve()
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "out")
        files = {"train_file": data / "banking77_train.csv", "validation_file": data / "banking77_test.csv"}
        reported = finetune(output, JOB | files, *flags)["eval_accuracy"]
        correct, total = count_correct(output, files["validation_file"])
    print(f"shardrun reports {reported:.2%}; ONNX Runtime gets {correct / total:.2%} ({correct} of {total})")
    # Rounding may decide a near tie either way.
    if abs(round(reported * total) - correct) > 1:
        raise SystemExit("the two differ")


if __name__ == "__main__":
    main()
