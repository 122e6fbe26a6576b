"""Rows of sequence to sequence, token classification and multi-label, against transformers' preprocessing."""

import random

import pandas
import pytest
from data.probe import BERT, QUICKSTART, Refused, load, matrix, unpadded, write
from data.texts import SENTENCES

ENCODER = BERT | {"tasks": [*BERT["tasks"], "token_classification", "multi_label"]}
WRITER = {
    "vocab_size": 1000,
    "max_positions": 0,
    "tasks": ["classification", "seq2seq"],
    "saved_task": "seq2seq",
}
LINES = [line for line in SENTENCES if line.strip()][:12]
TAGS = ["B-LOC", "B-PER", "I-PER", "O"]


def auto_tokenizer(folder, **options):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, **options)


def folder_for(tmp_path, model_type, source, names):
    for name in names:
        write(tmp_path / name, (source / name).read_bytes())
    write(tmp_path / "config.json", [{"model_type": model_type}])
    return tmp_path


@pytest.fixture
def bart(tmp_path):
    return folder_for(tmp_path, "bart", QUICKSTART, ["vocab.json", "merges.txt"])


def targets(batch):
    rows = matrix(batch | {"length": batch["target_length"]}, "labels")
    return [[label for label in row if label != -100] for row in rows]


def save(path, rows):
    """A table in the format that its name gives, as pandas writes it."""
    if path.suffix == ".jsonl":
        return write(path, rows)
    table = pandas.DataFrame(rows)
    (table.to_csv if path.suffix == ".csv" else table.to_parquet)(path, index=False)
    return path


@pytest.mark.parametrize(
    ("source", "target", "name"),
    [("text", "summary", "a.csv"), ("prompt", "completion", "a.jsonl"), ("before", "after", "a.parquet")],
)
def test_sources_and_targets(source, target, name, bart):
    pairs = list(zip(LINES, reversed(LINES), strict=True))
    rows = [{"id": i, source: a, target: b} for i, (a, b) in enumerate([("Left out.", ""), *pairs])]
    file = save(bart / name, rows)
    keys = {
        "source_prefix": "shorten: ",
        "max_seq_length": 20,
        "max_target_length": 9,
        "val_max_target_length": 14,
    }
    data = load(file, WRITER, bart, validation_file=file, test_file=file, **keys)
    reference = auto_tokenizer(bart)
    sources = reference(["shorten: " + a for a, _ in pairs], truncation=True, max_length=20)["input_ids"]
    assert data["task"] == "seq2seq"
    for part, length in [("train", 9), ("validation", 14)]:
        labels = reference(text_target=[b for _, b in pairs], truncation=True, max_length=length)["input_ids"]
        assert (unpadded(data[part]), targets(data[part])) == (sources, labels)
        assert data[part]["loss_terms"] == sum(map(len, labels))
    assert unpadded(data["test"])[1:] == sources
    assert data["test_ids"] == [str(row["id"]) for row in rows]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_translations(name, bart):
    file = save(bart / name, [{"translation": {"de": line.upper(), "en": line}} for line in LINES])
    batch = load(file, WRITER, bart, source_lang="en_XX", target_lang="de", max_target_length=999)["train"]
    reference = auto_tokenizer(bart)(LINES, text_target=[line.upper() for line in LINES])
    assert (unpadded(batch), targets(batch)) == (reference["input_ids"], reference["labels"])
    with pytest.raises(Refused, match=r'in \["de", "en"\]; set source_lang and target_lang'):
        load(file, WRITER, bart)


def test_ready_sources_and_targets(tmp_path):
    rows = [{"input_ids": [5, 6, 7], "labels": [8]}, {"input_ids": [9], "labels": [3, -100, 4]}]
    batch = load(write(tmp_path / "a.jsonl", rows), WRITER, tmp_path)["train"]
    assert (batch["labels"], batch["loss_terms"]) == ([8, -100, -100, 3, -100, 4], 3)
    rows[1]["labels"] = [3, 4, -100]
    assert (
        load(write(tmp_path / "a.jsonl", rows), WRITER, tmp_path)["train"]["fingerprint"]
        != batch["fingerprint"]
    )


def tagged_rows():
    chance = random.Random(0)
    sentences = [line.split() for line in LINES] + [
        ["it's", "\u200b", '"a"', "\\", "\u4e2d\u6587", "x y"],
        [],
    ]
    return [{"tokens": words, "ner_tags": [chance.choice(TAGS) for _ in words]} for words in sentences]


@pytest.mark.parametrize(
    ("model_type", "name", "all_tokens"),
    [("bert", "a.csv", False), ("bert", "a.jsonl", True), ("roberta", "a.parquet", True)],
)
def test_words_and_tags(model_type, name, all_tokens, bert_folder, tmp_path):
    files = (
        (bert_folder, ["vocab.txt"]) if model_type == "bert" else (QUICKSTART, ["vocab.json", "merges.txt"])
    )
    folder = folder_for(tmp_path, model_type, *files)
    rows = tagged_rows()
    file = save(tmp_path / name, rows)
    data = load(file, ENCODER, folder, test_file=file, label_all_tokens=all_tokens, max_seq_length=24)
    assert (data["task"], data["label_names"]) == ("token_classification", TAGS)
    reference = auto_tokenizer(folder, add_prefix_space=True)
    ours = [unpadded(data["train"]), unpadded(data["train"], "labels"), unpadded(data["test"], "labels")]
    for row, ids, labels, starts in zip(rows, *ours, strict=True):
        encoding = reference(row["tokens"], is_split_into_words=True, truncation=True, max_length=24)
        words = encoding.word_ids()
        firsts = [
            word is not None and word != last for word, last in zip(words, [None, *words], strict=False)
        ]
        tags = [None if word is None else row["ner_tags"][word] for word in words]
        inner = [tag and all_tokens and tag.replace("B-PER", "I-PER") for tag in tags]
        wanted = [tag if first else other for tag, other, first in zip(tags, inner, firsts, strict=True)]
        assert ids == encoding["input_ids"]
        assert labels == [TAGS.index(tag) if tag else -100 for tag in wanted]
        assert starts == [word if first else -100 for word, first in zip(words, firsts, strict=True)]


def test_numbered_tags_take_the_names_of_their_file_and_the_order_of_the_model(bert_folder, tmp_path):
    import datasets

    features = {
        "tokens": datasets.List(datasets.Value("string")),
        "ner_tags": datasets.List(datasets.ClassLabel(names=TAGS)),
    }
    rows = [{"tokens": ["a", "a", "a"], "ner_tags": [3, 1, 2]}]
    datasets.Dataset.from_list(rows, datasets.Features(features)).to_parquet(tmp_path / "a.parquet")
    data = load(tmp_path / "a.parquet", ENCODER, bert_folder)
    assert (data["label_names"], data["train"]["labels"]) == (TAGS, [-100, 3, 1, 2, -100])
    tagger = ENCODER | {
        "saved_task": "token_classification",
        "label2id": {tag: 3 - i for i, tag in enumerate(TAGS)},
    }
    data = load(tmp_path / "a.parquet", tagger, bert_folder)
    assert (data["label_names"], data["train"]["labels"]) == (TAGS[::-1], [-100, 0, 2, 1, -100])


def test_ready_tags_need_the_task_or_a_model_saved_for_it(tmp_path):
    file = write(tmp_path / "a.jsonl", [{"input_ids": [5, 6, 7], "labels": [-100, 0, 3]}])
    assert load(file, ENCODER, tmp_path)["task"] == "masked_lm"
    data = load(file, ENCODER, tmp_path, task="token_classification")
    assert (data["label_names"], data["train"]["labels"]) == (["0", "1", "2", "3"], [-100, 0, 3])
    data = load(file, ENCODER | {"saved_task": "token_classification", "num_labels": 5}, tmp_path)
    assert (len(data["label_names"]), data["train"]["loss_terms"]) == (5, 2)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ([["it's"], ["sad", "glad"], [], ["it's", "sad"]], ["glad", "it's", "sad"]),
        ([[7], [10, 2], [], [7, 10]], ["2", "7", "10"]),
        ([[0, 1, 0], [1, 0, 1], [0, 0, 0], [0, 1, 1]], ["LABEL_0", "LABEL_1", "LABEL_2"]),
        ([[0.0, 1.0, 0.0], [1.0, 0.0, 1.0], [0.0] * 3, [0.0, 1.0, 1.0]], ["LABEL_0", "LABEL_1", "LABEL_2"]),
    ],
    ids=["names", "numbers", "bits", "floats"],
)
def test_several_labels(labels, names, name, bert_folder, tmp_path):
    file = save(
        tmp_path / name, [{"text": text, "labels": row} for text, row in zip(LINES, labels, strict=False)]
    )
    data = load(file, ENCODER, bert_folder)
    assert (data["task"], data["label_names"]) == ("multi_label", names)
    assert (data["train"]["targets"], data["train"]["loss_terms"]) == (
        [0, 1, 0, 1, 0, 1, 0, 0, 0, 0, 1, 1],
        4,
    )


def test_lists_of_one_number_stay_single_labels(bert_folder, tmp_path):
    file = write(tmp_path / "a.jsonl", [{"text": "a", "label": [i % 2]} for i in range(4)])
    assert load(file, ENCODER, bert_folder)["task"] == "classification"


@pytest.mark.parametrize(
    ("row", "task"),
    [
        ({"text": "a b", "tokens": ["a", "b"], "tags": ["O", "O"], "label": 1}, "classification"),
        ({"text": "a b c d e", "authors": ["x"], "tags": ["y"]}, "causal_lm"),
        ({"input_ids": [5, 6], "labels": [5, 6], "topic_tags": ["y"]}, "causal_lm"),
    ],
)
def test_other_tasks_rows_may_have_lists(row, task, bert_folder, tmp_path):
    model = ENCODER | {"tasks": [*ENCODER["tasks"], "causal_lm"], "saved_task": task}
    assert load(write(tmp_path / "a.jsonl", [row] * 2), model, bert_folder, block_size=4)["task"] == task


def test_labels_divided_by_commas_need_the_task(bert_folder, tmp_path):
    file = write(tmp_path / "a.csv", 'text,label\nthe sea,"b, a"\nthe light,a\nthe boat,b\nthe end,\n')
    assert load(file, ENCODER, bert_folder, task="multi_label")["train"]["targets"] == [
        1,
        1,
        1,
        0,
        0,
        1,
        0,
        0,
    ]


def test_the_threads_do_not_change_the_rows(bert_folder, tmp_path):
    chance = random.Random(0)
    rows = [
        {"text": "a " * 100, "labels": [f"c{chance.randrange(900)}" for _ in range(3)]} for _ in range(9000)
    ]
    file = write(tmp_path / "a.jsonl", rows)
    one, three = (
        load(file, ENCODER, bert_folder, threads=count, rows=[0, 8999])["train"] for count in (1, 3)
    )
    assert one == three


TAGGER = ENCODER | {"saved_task": "token_classification", "label2id": {"O": 0, "B-PER": 1}}
MULTI = ENCODER | {"saved_task": "multi_label", "num_labels": 2}


@pytest.mark.parametrize(
    ("model", "rows", "message"),
    [
        (ENCODER, [{"tokens": ["a", "b"], "tags": ["O"]}], 'line 1: "tags" has 1 labels, but "tokens" has 2'),
        (ENCODER, [{"tokens": ["a"], "tags": [0]}, {"tokens": ["a"], "tags": [-1]}], "line 2: the label -1"),
        (
            ENCODER,
            [{"tokens": ["a"], "tags": ["O"]}, {"tokens": ["a"], "tags": [None]}],
            "line 2: .* a list of",
        ),
        (ENCODER, [{"tokens": "['a', b]", "ner_tags": "['O']"}], 'line 1: "tokens" is .* must be a list'),
        (ENCODER, [{"labels": ["a", "b"]}] * 2, "cannot tell which of the columns .* holds the text"),
        (ENCODER, [{"tokens": ["a"], "tags": ["O"]}], "needs two classes or more"),
        (
            TAGGER,
            [{"tokens": ["a", "b"], "tags": ["O", "B-LOC"]}],
            '"B-LOC" is not among .*ignore_mismatched_sizes',
        ),
        (TAGGER, [{"tokens": ["a"], "tags": [2]}], "the model's 2 classes are 0 to 1"),
        (TAGGER, [{"input_ids": [1], "labels": [-100]}], "all labels .* are -100"),
        (
            ENCODER,
            [{"text": "a", "labels": [0, 1, 0]}, {"text": "a", "labels": [0, 1]}],
            "line 2: .* one for every",
        ),
        (ENCODER, [{"text": "a", "labels": ["fear", "joy", "Fear"]}], '"Fear" is nearly "fear"'),
        (ENCODER, [{"tokens": ["a", "b"], "tags": ["B-PER", "B-per"]}], '"B-per" is nearly "B-PER"'),
        (ENCODER, [{"text": "a", "labels": [0.25, 0.75]}], "has 0.25"),
        (MULTI, [{"text": "a", "labels": [0, 1, 0]}], "3 zeros and ones, but the model has 2"),
        (WRITER, [{"a": "x", "b": "y", "c": "z"}], "name them in text_column and summary_column"),
        (WRITER, [{"instruction": "x", "input": "y", "output": "z"}], "name them in text_column"),
        (WRITER, [{"text": "x", "summary": "y"}, {"text": "x"}], 'line 2: the row has no "summary"'),
        (WRITER, [{"input_ids": [1], "labels": [1000]}], r"labels\[0\] is 1000"),
        (
            WRITER,
            [{"input_ids": [1], "labels": [1], "decoder_input_ids": [0]}],
            "decoder_input_ids would change",
        ),
    ],
)
def test_bad_rows(model, rows, message, bert_folder, tmp_path):
    with pytest.raises(Refused, match=message):
        load(write(tmp_path / "a.jsonl", rows), model, bert_folder)
