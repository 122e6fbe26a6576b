"""Which files make up each split, against the `datasets` library."""

import subprocess
from pathlib import Path

import datasets
import pytest

SUBSETS = """---
license: mit
configs:
- config_name: small
  data_files: small/*.csv
- config_name: large
  default: true
  data_files:
  - split: train
    path: [large/b/**, "./large/a-[0-1].csv", small/x.csv]
  - split: held_out
    path: "**/held*"
- config_name: below
  data_dir: large/b
---
# A card
---
"""
SUBSET_FILES = (
    "small/x.csv small/w.csv small/.hidden.csv small/deep/y.csv large/a-0.csv large/a-1.csv large/a-2.csv "
    "large/b/train.csv large/b/c/test.csv large/b/__cache__/d.csv held.csv large/held_2.csv"
)
# The card, the subset that is asked for, and the other files.
LAYOUTS = {
    "pushed": (
        "",
        "",
        "data/train-00001-of-00002.parquet data/train-00000-of-00002.parquet "
        "data/test_sft-00000-of-00001-ab12.parquet validation.parquet",
    ),
    "file names": ("", "", "my_train.csv train-2.csv.gz dev.csv sub/eval1.csv contest.csv trainer.csv"),
    "folder names": ("", "", "data/training/b.jsonl data/training/a.json x-val_2/c.jsonl test.jsonl"),
    "no names": ("# No YAML\n", "", "b.tsv a/z.tsv a.tsv notes.txt config.json .git/c.tsv __MACOSX/a.tsv"),
    "formats": ("", "", "train.csv train.parquet test.parquet"),
    "default subset": (SUBSETS, "", SUBSET_FILES),
    "one pattern": (SUBSETS, "small", SUBSET_FILES),
    "a folder of its own": (SUBSETS, "below", SUBSET_FILES),
    "saved on Windows": (SUBSETS.replace("\n", "\r\n"), "small", SUBSET_FILES),
    "only subset": (
        "---\nconfigs:\n- config_name: one\n  data_files: [b.txt, a.txt]\n---",
        "",
        "a.txt b.txt c.txt",
    ),
}


def write(folder: Path, card: str, names: str) -> Path:
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("text\nrow\n")
    if card:
        (folder / "README.md").write_bytes(card.encode())
    return folder


def probe(folder: Path, subset: str, split: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["hub_probe", "--dataset", folder, subset, split], capture_output=True, text=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_split_has_the_librarys_files_in_its_order(layout: str, tmp_path: Path) -> None:
    card, subset, names = LAYOUTS[layout]
    folder = write(tmp_path / "rows", card, names)
    builder = datasets.load_dataset_builder(str(folder), subset or None, cache_dir=tmp_path / "cache")
    expected = {str(split): files for split, files in builder.config.data_files.items()}
    assert expected
    for split in {"train", "validation", "test", *expected}:
        found = probe(folder, subset, split)
        assert found.returncode == (0 if split in expected else 2), (split, found)
        assert [folder / name for name in found.stdout.split()] == list(map(Path, expected.get(split, [])))


@pytest.mark.parametrize(
    ("card", "subset", "names", "cause"),
    [
        ("", "", "rows.py train.csv", "the loading script rows.py, and no script is run"),
        (
            SUBSETS.replace("  default: true\n", ""),
            "",
            SUBSET_FILES,
            "set dataset_config_name to one of small, large",
        ),
        (SUBSETS, "smal", SUBSET_FILES, 'dataset_config_name is "smal", but'),
        ("", "en", "train.csv", "has no subsets"),
        (SUBSETS, "large", "large/a-0.csv", "names the file small/x.csv, which it lacks"),
        (
            "---\nconfigs:\n- config_name: a\n  data_files: ../*.csv\n---\n",
            "",
            "../a.csv",
            "has no Parquet, JSON",
        ),
        ("---\nconfigs:\n- config_name: a\n  skiprows: 2\n---\n", "", "train.csv", "the option skiprows"),
        ("---\nconfigs:\n- data_dir: a\n---\n", "", "train.csv", "README.md, line 3: this is not a valid"),
        ("---\nconfigs: [\n---\n", "", "train.csv", "this is not a valid data set card"),
        ("", "", "train/data-00000-of-00001.arrow train/state.json", "arrow, which cannot be read"),
        ("", "", "train.jsonl.zst", "train.jsonl.zst, which cannot be read"),
        ("", "", "test.csv", 'has no split "train"; set SPLIT to one of test'),
    ],
)
def test_what_cannot_be_read_is_named(card: str, subset: str, names: str, cause: str, tmp_path: Path) -> None:
    found = probe(write(tmp_path / "rows", card, names), subset, "train")
    assert found.returncode == 2 and cause in found.stderr, found
