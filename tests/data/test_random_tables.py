"""A property: any table, saved in any way, gives the rows that were saved."""

import csv
import gzip
import io
import json
import random

import pytest
from data.probe import GPT2, load, unpadded, write

WESTERN = [
    "a",
    "the sea",
    "NA",
    "5",
    "1,5",
    " ",
    ",",
    ";",
    "\t",
    '"',
    '""',
    "\n",
    "\\",
    "'",
    "{",
    "caf\xe9 ",
    "\u20ac ",
]
OTHERS = ["\u4e2d", "\U0001f30a", "\u2028", "\x85", "\ufeff"]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


def random_table(chance, rows, pieces):
    texts = ("x" + "".join(chance.choices(pieces, k=chance.randint(0, 12))) for _ in range(rows))
    return [(text[chance.randint(0, 1) :] + "z", chance.randint(-999, 999) / 8 + 1 / 16) for text in texts]


def as_delimited(chance, table):
    delimiter = chance.choice(",;\t")
    quoting = chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    order = chance.sample(range(3), 3)
    mark = chance.choice(".,")
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writerows(chance.choice([[], [["Our data"]], [["Our data", "", ""], []]]))
    header = [chance.choice([name, name.upper(), f" {name.title()} "]) for name in ["id", "text", "label"]]
    for row in [header, *([i, text, str(y).replace(".", mark)] for i, (text, y) in enumerate(table))]:
        writer.writerow([row[i] for i in order])
        if chance.random() < 0.1:
            writer.writerow(chance.choice([[], ["", "", ""]]))
    return "a.tsv" if delimiter == "\t" else "a.csv", out.getvalue()


def as_json(chance, table):
    rows = [{"label": y, "other": {"a": [text, None]}, "text": text} for text, y in table]
    options = {"ensure_ascii": chance.random() < 0.5}
    if chance.random() < 0.5:
        return "a.json", json.dumps(rows, indent=chance.choice([None, 1]), **options)
    return "a.jsonl", "".join(json.dumps(row, **options) + chance.choice(["\n", "\n\n"]) for row in rows)


@pytest.mark.parametrize("seed", range(120))
def test_a_random_table_in_a_random_form(seed, byte_level, tmp_path):
    chance = random.Random(seed)
    encoding = chance.choice(ENCODINGS)
    # Some are longer than the blocks in which files are read.
    rows = 15_000 if seed % 20 == 0 else chance.randint(1, 30)
    table = random_table(chance, rows, WESTERN + (OTHERS if encoding != "cp1252" else []))
    name, text = chance.choice([as_delimited, as_delimited, as_json])(chance, table)
    text = text.removesuffix(chance.choice(["", "\n"])).replace("\n", chance.choice(["\n", "\r\n", "\r"]))
    content = text.encode(encoding)
    if chance.random() < 0.3:
        name, content = name + ".gz", gzip.compress(content, 1)

    batch = load(write(tmp_path / name, content), GPT2 | {"max_positions": 0})["train"]
    assert unpadded(batch) == [row.ids for row in byte_level.encode_batch([text for text, _ in table])]
    assert batch["targets"] == [y for _, y in table]
