"""A table gives the same rows however it was saved, or an error that names the line."""

import csv
import gzip
import io
import json

import pytest
from data.probe import Refused, load, unpadded, write

TABLE = [
    ('"Hello," she said; twice', "greeting"),
    ("two\nlines\tand a tab", "other"),
    ("NA", "other"),
    ("5", "greeting"),
    (" caf\xe9 \U0001f30a ", "other"),
]
OBJECTS = [{"text": text, "label": label} for text, label in TABLE]


def delimited(header=("text", "label"), **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows([header, *TABLE])
    return out.getvalue()


def quoted(text):
    return '"' + text.replace('"', '""') + '"' if set(text) & set('",\n') else text


FORMS = {
    "plain.csv": delimited(),
    "bom.csv": "\ufeff" + delimited(),
    "crlf.csv": delimited().replace("\n", "\r\n"),
    "cr.csv": delimited().replace("\n", "\r"),
    "unended.csv": delimited().rstrip(),
    "quoted.csv": delimited(quoting=csv.QUOTE_ALL),
    "semicolons.csv": delimited(delimiter=";"),
    "hint.csv": "sep=|\n" + delimited(delimiter="|"),
    "tabs.csv": delimited(delimiter="\t"),
    "blank.csv": "\n,\n" + delimited().replace("NA", "\n,\nNA") + "\n\n",
    "header.CSV": delimited(header=(" Text", "LABEL ")),
    "trailing.csv": delimited(lineterminator=",\n"),
    "quoted.tsv": delimited(delimiter="\t"),
    "little.tsv": ("\ufeff" + delimited(delimiter="\t")).encode("utf-16-le"),
    "big.tsv": ("\ufeff" + delimited(delimiter="\t")).encode("utf-16-be"),
    "unmarked.csv": delimited().encode("utf-16-le"),
    "title.csv": "Export of 1 May\n\n" + delimited(),
    "wide title.csv": "Export;\nMade by;me\n;\n" + delimited(delimiter=";"),
    "table.txt": delimited(delimiter="\t"),
    "packed.csv.gz": gzip.compress(delimited().encode("utf-16")),
    "members.csv.gz": gzip.compress(delimited()[:30].encode()) + gzip.compress(delimited()[30:].encode()),
    "array.json.gz": gzip.compress(json.dumps(OBJECTS).encode()),
    "typed.csv": "label, text\n" + "".join(f"{y}, {quoted(x)}\n" for x, y in TABLE),
    "half typed.csv": "label, text\n" + "".join(f"{y}, {quoted(x)}\n".replace(', "', ',"') for x, y in TABLE),
    "gaps.jsonl": [row | {"NaN \\": float("nan"), "b": [-float("inf")]} for row in OBJECTS],
    "lines.jsonl": OBJECTS,
    "lines.json": "\n\n".join(json.dumps(row, ensure_ascii=False) for row in OBJECTS).replace('"5"', "5"),
    "array.json": json.dumps(OBJECTS, indent=2),
    "wrapped.json": json.dumps({"data": OBJECTS}),
    "titled.json": json.dumps({"id": 1, "text": "A title", "labels": ["a"], "prompt": "b", "data": OBJECTS}),
    "nested.json": json.dumps({"name": "A title", "result": {"data": OBJECTS}}),
    "served.json": json.dumps({"features": [{"name": "text"}], "rows": OBJECTS}),
    "mail.json": json.dumps({"data": [row | {"from": "a", "role": "b"} for row in OBJECTS]}),
    "described.json": json.dumps(
        {"about": '\\"[{', "schema": {"a": [{}]}, "rows": OBJECTS, "z": [1]}, indent=1
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(name, byte_level, tmp_path):
    data = load(write(tmp_path / name, FORMS[name]))
    assert unpadded(data["train"]) == [byte_level.encode(text).ids for text, _ in TABLE]
    assert [data["label_names"][i] for i in data["train"]["labels"]] == [label for _, label in TABLE]


@pytest.mark.parametrize(
    "texts",
    [
        ['" an opening quote', "nothing", 'a closing one "'],
        ['"never closed', "b", "c"],
        ['"Yes," he said.', "b", "c"],
        ['"All of it."', 'and "some"', "c"],
    ],
)
def test_quotes_are_ordinary_in_a_glue_file(texts, byte_level, tmp_path):
    lines = "".join(f"{text}\t{i % 2}\n" for i, text in enumerate(texts))
    data = load(write(tmp_path / "train.tsv", "sentence\tlabel\n" + lines))
    assert unpadded(data["train"]) == [byte_level.encode(text).ids for text in texts]


def test_windows_1252_is_read_and_named(byte_level, tmp_path):
    texts = ["caf\xe9 \u20ac5", "\u201cGr\xf6\xdfe\u201d \u2013 gro\xdf\u201c"]
    data = load(
        write(tmp_path / "a.csv", f"text;label\r\n{texts[0]};0,5\r\n{texts[1]};1,250".encode("cp1252"))
    )
    assert unpadded(data["train"]) == [byte_level.encode(text).ids for text in texts]
    assert data["train"]["targets"] == [0.5, 1.25]
    assert "Windows-1252" in data["notes"][0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("shift", range(5))
def test_a_character_may_straddle_the_blocks_that_are_read(encoding, shift, byte_level, tmp_path):
    last = "\u20ac\xe9" if encoding == "cp1252" else "\U0001f30a\u20ac"
    before = 2**18 // (2 if encoding == "utf-16" else 1) - len("text,label\na,x\n") - shift
    content = "text,label\na,x\n" + "\n" * before + f"{last},y\n"
    data = load(write(tmp_path / "a.csv", content.encode(encoding)))
    assert unpadded(data["train"])[1] == byte_level.encode(last).ids


def test_the_columns_of_mrpc_need_no_names(tmp_path):
    content = '\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t7\t8\t"a\tb\n0\t5\t6\tc"\td\n'
    data = load(write(tmp_path / "train.tsv", content), task="classification")
    assert data["train"]["labels"] == [1, 0]


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        ("2,calm sea\n1,high wind\n", {"label_column_name": "2"}),
        ("calm,good\nwind,bad\nsun,good\n", {"label_column_name": "good"}),
        ("calm;question\nwind;other\nsun;question\n", {}),
        ("The tide rose at dawn.\nIt fell at noon again.\n", {"line_by_line": True}),
        ('"[5, 6]",1\n"[7]",0\n', {}),
        ("7,calm,rare\n8,wind,bad\n9,sun,bad\n", {"text_column_names": ["wind"]}),
        ("It was as I say in line one,rare\n" + "calm,good\nwind,good\nsun,bad\nrain,bad\n", {}),
        ("Go.,Va !\nHi.,Salut !\n", {"task": "causal_lm"}),
        ("Hello there\nThe tide rose\n", {"task": "causal_lm"}),
        ("lost my card,card\nwrong rate,rate\n", {"label_column_name": "card"}),
        ("It rose.,2\nIt fell.,1\n", {"text_column_names": ["It rose."], "label_column_name": "2"}),
    ],
)
def test_a_table_without_a_header_is_refused(content, keys, tmp_path):
    with pytest.raises(Refused, match="the table has no header"):
        load(write(tmp_path / "a.csv", content), **keys)


@pytest.mark.parametrize(
    ("header", "labels"),
    [
        (["0", "1"], [0, 1, 0, 1]),
        (["What did you make of it?", "How many stars, of five?"], [1, 5, 5, 3]),
        (["What did you make of it?", "mood"], ["good", "bad", "good", "bad"]),
        (["review", "mood"], ["good", "bad", "fair", "poor"]),
        (["review", "3class"], [0, 1, 2, 0]),
        (["Review Text", "mood"], ["good", "bad", "fair", "poor"]),
        (["text", "spam"], ["spam", "ham", "spam", "ham"]),
    ],
)
def test_an_unusual_header_is_still_one(header, labels, tmp_path):
    rows = [header, *([f"It was as I say in line {i}.", label] for i, label in enumerate(labels))]
    path = write(tmp_path / "a.tsv", "".join(f"{text}\t{label}\n" for text, label in rows))
    assert len(load(path, label_column_name=header[1])["train"]["labels"]) == 4


@pytest.mark.parametrize("header", ["message,spam,year", "review,mood,2023", "Say what you think.,mood,year"])
def test_naming_the_text_shows_that_a_doubtful_header_is_one(header, tmp_path):
    text, label, _ = header.split(",")
    rows = "".join(f"line {i},{['spam', 'ham'][i % 2]},x{i}\n" for i in range(4))
    path = write(tmp_path / "a.csv", header + "\n" + (rows.replace(",x", ",") if "2023" in header else rows))
    with pytest.raises(Refused, match="no header.*text_column_names"):
        load(path, label_column_name=label)
    assert load(path, label_column_name=label, text_column_names=[text])["train"]["labels"] == [1, 0, 1, 0]


def test_a_later_file_with_the_first_ones_columns_has_a_header(tmp_path):
    question = "What did you make of it?"
    data = load(
        write(tmp_path / "a.csv", f"{question},mood\na,good\nb,bad\nc,good\nd,bad\n"),
        validation_file=write(tmp_path / "b.csv", f"{question},mood\ne,good\nf,bad\n"),
        test_file=write(tmp_path / "c.csv", f"{question}\ng\n"),
        label_column_name="mood",
    )
    assert (data["validation"]["labels"], len(unpadded(data["test"]))) == ([1, 0], 1)


@pytest.mark.parametrize(("name", "form"), [("a.txt", "{0}\t{1}"), ("SMS", "{1}\t{0}"), ("a.txt", "{0};{1}")])
def test_lines_with_labels_are_plain_text_only_if_the_job_says_so(name, form, tmp_path):
    lines = "".join(form.format(f"Well, it is {i}.", ["ham", "spam"][i % 2]) + "\n" for i in range(8))
    path = write(tmp_path / name, lines)
    with pytest.raises(Refused, match="give it a header .*set task"):
        load(path)
    assert len(unpadded(load(path, task="causal_lm", line_by_line=True)["train"])) == 8


def test_one_row_with_a_short_list_is_no_wrapper(byte_level, tmp_path):
    row = {"text": "The tide rose at dawn, and fell.", "meta": {"authors": [{"name": "Tom"}]}}
    data = load(write(tmp_path / "a.jsonl", [row]), task="causal_lm", line_by_line=True)
    assert data["train"]["input_ids"] == byte_level.encode(row["text"]).ids


def test_several_files_are_one_table(byte_level, tmp_path):
    contents = {
        "a.csv": "label,text\nx,a\n",
        "b.csv": "text,label\n",
        "c.jsonl": [{"Text": "c", "label": "y"}],
    }
    files = [write(tmp_path / name, content) for name, content in contents.items()]
    data = load(files)
    assert unpadded(data["train"]) == [byte_level.encode(text).ids for text in "ac"]
    assert data["notes"][1:] == [f"{files[1]} has no rows", "2 classes, in this order: x, y"]
    with pytest.raises(Refused, match='d.csv, line 2: the row has no "label"'):
        load([*files, write(tmp_path / "d.csv", "text\nd\n")])


def test_a_row_past_the_limit_is_refused_in_bounded_memory(tmp_path):
    """A gigabyte without a line end, in a megabyte."""
    path = write(
        tmp_path / "a.jsonl.gz", gzip.compress(b'{"text": "') + gzip.compress(b"a" * (1 << 20)) * 1024
    )
    with pytest.raises(Refused, match="line 1: the row is longer than 128 MiB"):
        load(path, memory_limit=600 << 20)


def test_a_csv_file_may_hold_lists_of_ids(tmp_path):
    data = load(write(tmp_path / "ids.csv", 'input_ids,label\n"[5, 6, 7]",1\n[ 8  9],0\n'))
    assert unpadded(data["train"]) == [[5, 6, 7], [8, 9]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,label\n"a\nb",x\nc,d,y\n', "a.csv, line 4: the row has 3 fields"),
        ("a.csv", "text,label\na,x\nb\n", "line 3: the row has 1 field,"),
        ("a.csv", 'text,label\na,x\n"b,y\nc,x\n', "line 3: .*never closed"),
        ("a.csv", 'text,label\n"a" b,x\n', "line 2: .*after its closing quote"),
        ("a.csv", "text,label\na,x\ntext,label\n", "line 3: the header is repeated"),
        ("a.csv", "text,label,label\na,x,y\n", 'two columns are named "label"'),
        ("a.csv", "text,label\na,x\nb,\n", 'line 3: "label" is empty'),
        ("a.csv", "A title\nreview,stars\na,x\n", "line 2: .*a header under a title is found by"),
        ("a.csv", "text,label\n", "a.csv has no rows"),
        ("a.csv", "text,label\r\n\xe9,x\r\n".encode() + b"caf\xe9,y", "line 3: byte 0xE9 is not UTF-8"),
        (
            "a.csv",
            "text\n\u043f\u0440\u0438\u0432\u0435\u0442".encode("cp1251"),
            "line 2: .*neither UTF-8 nor",
        ),
        ("a.csv", b"text\ncaf\xe9\na\x81b\n", "line 3: the text at byte 0x81 is neither"),
        ("a.csv", b"text\ncaf\xe9\n" + b"\n" * 2**18 + "\xe9".encode(), "line 262147: this line is UTF-8"),
        ("a.csv", "text\na\n\ud800b\n".encode("utf-16", "surrogatepass"), "line 3: the UTF-16 text"),
        ("a.csv", "text,label\n".encode("utf-32"), "line 1: byte 0x00"),
        ("a.csv", "text\na\n".encode("utf-16")[:-1], "line 2: the UTF-16 text is damaged"),
        ("a.csv.gz", gzip.compress(b"text\na\n")[:-5], "cut short"),
        ("a.csv.gz", gzip.compress(b"text\na\n")[:-8] + bytes(8), "damaged gzip file"),
        ("a.csv", b"PK\x03\x04", "a zip archive or a spreadsheet"),
        ("a.csv", "text" + "," * 65536, "line 1: .*more than 65536 fields"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("a.txt", "", "a.txt has no rows"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n{"text": "c"}\n', "line 2: the row is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n\n{"body": "b"}\n', 'line 3: the row has no "text"'),
        ("a.jsonl", '{"text": null}', 'line 1: "text" is null'),
        ("a.jsonl", '{"text": ["a"]}\n' * 2, "not text"),
        ("a.json", '{"text": ["a", "b"], "label": [0, 1]}', "no list of rows; save an object for each row"),
        ("a.json", '{"text": {"0": "a"}, "label": {"0": 1}}', "no list of rows; .*pandas"),
        ("a.jsonl", '{"text": ' + "[" * 1000, "nested more than 100 deep"),
        ("a.json", '[{"text": "a"},\n"b"]', "line 2: .*must be a JSON object"),
        ("a.json", '[{"text": "a"},\n', "cut short"),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "lists of rows under the keys"),
        ("a.json", '{"data": [{"text": "a"},\n{"body": "b"}]}', 'line 2: the row has no "text"'),
        ("a.jsonl", '{"data": [{"text": "a"}]}\n' * 2, '"data" is a list with an object, not text'),
        ("a.jsonl", '{"text": "a"}\n{"text": [{"role": "user", "content": "a"}]}', "is a list of messages"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 45 else "",
)
def test_a_bad_file_is_named_with_its_line(name, content, message, tmp_path):
    with pytest.raises(Refused, match=message):
        load(write(tmp_path / name, content))
