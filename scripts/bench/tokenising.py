"""Measures how long a job takes to tokenise, and whether its workers' memory grows with the data.

    scripts/build && scripts/env python scripts/bench/tokenising.py [--megabytes 1 100 1000] [--folder FOLDER]

For each size it trains a tiny GPT-2 for some steps on two workers, twice. The first run tokenises, and the
second finds the cache, so tokenising takes the difference. The memory is the highest peak of resident memory
among a run's processes. The text is JSON Lines: 20 MB of the tokenizer's own words drawn by Zipf's law, with
a new compound for every 30th, repeated. It is compared with the tokenizers library on those 20 MB.
"""

import itertools
import json
import random
import tempfile
import time
from pathlib import Path

from harness import new_parser, table, train, write_job
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

SAMPLE_BYTES = 20_000_000


def sample_texts(tokenizer_file: Path, size: int) -> list[str]:
    vocabulary = json.loads(tokenizer_file.read_text())["model"]["vocab"]
    words = [token[1:] for token in sorted(vocabulary, key=vocabulary.get) if token.startswith("\u0120")]
    words = [word for word in words if word.isascii() and word.isalpha()]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    chance = random.Random(0)
    texts = []
    while size > 0:
        drawn = chance.choices(words, cum_weights=weights, k=chance.randint(30, 300))
        drawn[::30] = (word + chance.choice(words) for word in drawn[::30])
        texts.append(" ".join(drawn) + ".\n")
        size -= len(texts[-1])
    return texts


def write_texts(path: Path, texts: list[str], size: int) -> None:
    with path.open("w") as file:
        for text in itertools.cycle(texts):
            size -= file.write(json.dumps({"text": text}) + "\n")
            if size <= 0:
                return


def tiny_job(folder: Path, tokenizer_file: Path) -> Path:
    config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 1, "n_positions": 128}
    (folder / "tokenizer.json").write_bytes(tokenizer_file.read_bytes())
    return write_job(folder, config, data_cache_dir="cache", overwrite_output_dir=True, max_steps=20)


def library_rate(tokenizer_file: Path, texts: list[str]) -> float:
    """In MB/s, a thousand rows at a time as datasets.map() gives them."""
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    start = time.perf_counter()
    for first in range(0, len(texts), 1000):
        tokenizer.encode_batch_fast(texts[first : first + 1000])
    return sum(map(len, texts)) / 1e6 / (time.perf_counter() - start)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[1, 100, 1000])
    parser.add_argument("--folder", type=Path, help="on the disk to write to (default: the temporary folder)")
    options = parser.parse_args()

    tokenizer_file = Path(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    texts = sample_texts(tokenizer_file, min(SAMPLE_BYTES, max(options.megabytes) * 10**6))
    rows = []
    for megabytes in options.megabytes:
        with tempfile.TemporaryDirectory(dir=options.folder) as name:
            job = tiny_job(Path(name), tokenizer_file)
            write_texts(job.parent / "train.jsonl", texts, megabytes * 10**6)
            (first, first_peak, _), (second, second_peak, _) = train(job), train(job)
            (cached,) = (job.parent / "cache").iterdir()
            # A small text takes less than the runs vary by.
            rate = f"{megabytes / (first - second):.0f} MB/s" if first - second > 1 else ""
            times = [f"{first - second:.1f} s", rate, f"{second:.1f} s"]
            sizes = [f"{size / 1e6:.0f} MB" for size in (first_peak, second_peak, cached.stat().st_size)]
            rows.append([f"{megabytes} MB", *times, *sizes])
    header = ["Text", "Tokenising", "Rate", "Second run", "Peak memory", "In the second run", "Cache file"]
    print(table(header, rows))
    print(f"\ntokenizers: {library_rate(tokenizer_file, texts):.1f} MB/s")


if __name__ == "__main__":
    main()
