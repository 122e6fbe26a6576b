"""Measures how long a save stalls training, as a ratio to copying the same state in memory.

    scripts/env python scripts/bench/save_stall.py [--ranks N] [--layers N] [--folder FOLDER]

It trains a GPT-2 on a few tokens a step. That is the worst case: the writer has little time before the next
update, and what it has not written by then is copied. The stall is what the slowest rank logs for each save.
The copy is PyTorch's clone() of a rank's share of the state, on one thread in as many processes as ranks.
"""

import argparse
import multiprocessing
import re
import statistics
import tempfile
import time
from multiprocessing.synchronize import Barrier
from pathlib import Path

import torch
from harness import new_parser, train, write_job, write_rows

SAVES = 5
STALL = re.compile(r"checkpoint-(\d+) stalled training for ([\d.]+) s, and copied (\d+) bytes")


def saving_job(folder: Path, options: argparse.Namespace) -> Path:
    write_rows(folder / "train.jsonl", [{"input_ids": [1, 2, 3, 4]}] * 64)
    return write_job(
        folder,
        {"model_type": "gpt2", "n_layer": options.layers, "n_embd": 768, "n_head": 12, "vocab_size": 1000},
        nproc_per_node=options.ranks,
        zero_stage=options.stage,
        max_steps=SAVES * options.save_steps + 1,
        save_strategy="steps",
        save_steps=options.save_steps,
        save_total_limit=1,
    )


def slowest_stalls(output: Path) -> list[tuple[float, int]]:
    """The seconds and the bytes copied, for each save."""
    slowest: dict[str, tuple[float, int]] = {}
    for log in output.glob("logs/rank-*.log"):
        for step, seconds, copied in STALL.findall(log.read_text()):
            slowest[step] = max(slowest.get(step, (0, 0)), (float(seconds), int(copied)))
    return list(slowest.values())


def time_copies(size: int, barrier: Barrier) -> list[float]:
    torch.set_num_threads(1)
    state = torch.ones(size // 4)
    seconds = []
    for _ in range(SAVES):
        barrier.wait()
        start = time.perf_counter()
        copy = state.clone()
        seconds.append(time.perf_counter() - start)
        del copy
    return seconds


def slowest_copies(sizes: list[int]) -> list[float]:
    with multiprocessing.Manager() as manager, multiprocessing.Pool(len(sizes)) as pool:
        barrier = manager.Barrier(len(sizes))
        by_rank = pool.starmap(time_copies, [(size, barrier) for size in sizes], chunksize=1)
    return [max(trial) for trial in zip(*by_rank, strict=True)]


def summary(seconds: list[float]) -> str:
    return f"median {statistics.median(seconds):.3f} s ({min(seconds):.3f} to {max(seconds):.3f})"


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--stage", type=int, default=3)
    parser.add_argument("--layers", type=int, default=6, help="each has 7.1M parameters")
    parser.add_argument(
        "--save-steps", type=int, default=20, help="enough for one save to end before the next"
    )
    parser.add_argument("--folder", type=Path, help="on the disk to write to (default: the temporary folder)")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        train(saving_job(Path(folder), options))
        output = Path(folder, "out")
        stalls, copied = zip(*slowest_stalls(output), strict=True)
        sizes = [shard.stat().st_size for shard in output.glob("checkpoint-*/shard-*")]
    copies = slowest_copies(sizes)

    print(f"state: {sum(sizes) / 1e6:.0f} MB over {len(sizes)} ranks")
    print(f"stall: {summary(list(stalls))}, copying {statistics.median(copied) / max(sizes):.0%} of a shard")
    print(f"copy:  {summary(copies)}")
    print(f"ratio: {statistics.median(stalls) / statistics.median(copies):.2f}")


if __name__ == "__main__":
    main()
