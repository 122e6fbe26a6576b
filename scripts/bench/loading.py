"""Measures each rank's peak resident memory while a model is loaded under zero.Init and given LoRA.

scripts/env python scripts/bench/loading.py                                  bf16 weights from a bf16 file
scripts/env python scripts/bench/loading.py --cases float32:bfloat16         ... from an fp32 file

The model has the shape of Llama 3.2 1B, and random weights. It exits 1 if a rank's peak, above an empty
job's, passes 1.3 times its share plus the largest tensor.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import Json, new_parser, table

LLAMA_1B: Json = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
EMPTY: Json = LLAMA_1B | {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
}
ALLOWED_SHARES = 1.3


def write_model(folder: str, sizes: str, dtype: str) -> None:
    import torch
    import transformers

    with torch.device("meta"):
        settings = transformers.LlamaConfig(**json.loads(sizes))
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=getattr(torch, dtype))
    model.to_empty(device="cpu").tie_weights()
    for parameter in model.parameters():
        # Random rows that repeat are much quicker to make.
        parameter.data[...] = torch.randn(parameter.shape[-1]) / 50
    model.save_pretrained(folder)


def load_model(folder: str, dtype: str) -> None:
    """One rank's program."""
    import peft
    import shardrun
    import torch
    import transformers

    start = time.perf_counter()
    with shardrun.zero.Init():
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    model = peft.get_peft_model(loaded, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    sizes = [parameter.nbytes for parameter in model.parameters()]
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": dtype == "bfloat16"},
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {"stage": 3},
    }
    engine = shardrun.initialize(model=model, config=config)[0]
    result = {
        "peak": int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024,
        "share": sum(sizes) / engine.world_size,
        "largest": max(sizes),
        "seconds": time.perf_counter() - start,
    }
    Path(folder, f"rank-{engine.global_rank}.json").write_text(json.dumps(result))


def measure(sizes: Json, stored: str, wanted: str, ranks: int) -> list[Json]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, __file__, "--write", folder, json.dumps(sizes), stored], check=True)
        launch = ["shardrun", "run", "--standalone", "--nproc_per_node", str(ranks)]
        subprocess.run([*launch, __file__, "--load", folder, wanted], check=True, stdout=sys.stderr)
        return [json.loads(Path(folder, f"rank-{rank}.json").read_text()) for rank in range(ranks)]


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--cases", nargs="+", default=["bfloat16:bfloat16"], metavar="STORED:WANTED")
    parser.add_argument("--write", nargs=3, help="for the script's own use")
    parser.add_argument("--load", nargs=2, help="for the script's own use")
    arguments = parser.parse_args()
    if arguments.write:
        return write_model(*arguments.write)
    if arguments.load:
        return load_model(*arguments.load)

    empty = min(rank["peak"] for rank in measure(EMPTY, "bfloat16", "bfloat16", arguments.ranks))
    rows, within = [], True
    for case in arguments.cases:
        stored, wanted = case.split(":")
        worst = max(measure(LLAMA_1B, stored, wanted, arguments.ranks), key=lambda rank: rank["peak"])
        used, allowed = worst["peak"] - empty, ALLOWED_SHARES * worst["share"] + worst["largest"]
        within &= used <= allowed
        megabytes = (round(size / 1e6) for size in (worst["share"], worst["largest"], allowed, used))
        rows.append([stored, wanted, *megabytes, round(worst["seconds"])])
    print(f"An empty job takes {empty / 1e6:.0f} MB. Above that, in MB:\n")
    print(table(["File", "Model", "Share", "Largest tensor", "Allowed", "Highest peak", "Seconds"], rows))
    sys.exit(not within)


if __name__ == "__main__":
    main()
