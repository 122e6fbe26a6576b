"""Fine-tunes a pretrained model with AdamW and with 8-bit AdamW, and compares their held-out losses.

    scripts/env python scripts/bench/optimizers.py tinyshakespeare.txt

Both runs take the same rows in the same order, on one rank in bf16. It fails if the losses differ by 1%.
"""

import sys
import tempfile
from pathlib import Path

from harness import Json, finetune, new_parser, table

LIMIT = 0.01


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()
    keys = {
        "model_name_or_path": arguments.model,
        "task": "causal_lm",
        "train_file": arguments.text.absolute(),
        "block_size": 128,
        "validation_split_percentage": 5,
        "max_eval_samples": 40,
        "nproc_per_node": 1,
        "zero_stage": 3,
        "bf16": True,
        "per_device_train_batch_size": 2,
        "max_steps": arguments.steps,
        "save_strategy": "no",
    }
    runs: dict[str, Json] = {
        "untrained": {"optim": "sgd", "learning_rate": 0, "max_steps": 1},
        "AdamW": {"optim": "adamw_torch", "learning_rate": 2e-4},
        "8-bit AdamW": {"optim": "adamw_8bit", "learning_rate": 2e-4},
    }
    losses = {}
    for name, settings in runs.items():
        with tempfile.TemporaryDirectory() as folder:
            losses[name] = finetune(Path(folder, "out"), keys | settings)["eval_loss"]
    print(table(["Run", "Held-out loss"], [(name, f"{loss:.4f}") for name, loss in losses.items()]))
    if abs(losses["8-bit AdamW"] / losses["AdamW"] - 1) >= LIMIT:
        sys.exit(f"the losses differ by {LIMIT:.0%} or more")


if __name__ == "__main__":
    main()
