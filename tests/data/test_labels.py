"""How the task, the columns and the classes follow from the data and the model."""

import pytest
from data.probe import BERT, GPT2, Refused, load, write

NAMED = GPT2 | {"saved_task": "classification", "num_labels": 3, "label2id": {"POS": 0, "NEG": 1, "MID": 2}}
PLACEHOLDERS = NAMED | {"label2id": {f"LABEL_{i}": i for i in range(3)}}
# As in distilgpt2's config.json.
LEFTOVER = GPT2 | {"saved_task": "causal_lm", "num_labels": 1, "label2id": {"LABEL_0": 0}}
NEW_HEAD = NAMED | {"new_head_allowed": True}
TEXT = {"text": "a"}
READY = {"input_ids": [1]}


@pytest.fixture
def labelled(tmp_path):
    def rows(labels, row=TEXT, name="train.jsonl"):
        return write(tmp_path / name, [row | {"label": label} for label in labels])

    return rows


@pytest.mark.parametrize(
    ("model", "row", "labels", "names", "ids"),
    [
        (GPT2, TEXT, ["no", "maybe", "Yes", "no "], ["Yes", "maybe", "no"], [2, 1, 0, 2]),
        (GPT2, TEXT, ["NA", "EU"], ["EU", "NA"], [1, 0]),
        (GPT2, TEXT, [10, 2, 1], ["1", "2", "10"], [2, 1, 0]),
        (GPT2, TEXT, [True, False], ["false", "true"], [1, 0]),
        (GPT2, READY, [3, 1], ["0", "1", "2", "3"], [3, 1]),
        (LEFTOVER, TEXT, [1, 0], ["0", "1"], [1, 0]),
        (NAMED, TEXT, ["MID", "pos"], ["POS", "NEG", "MID"], [2, 0]),
        (NAMED, READY, [1, 1.0], ["POS", "NEG", "MID"], [1, 1]),
        (NAMED, TEXT, [3, 1, 2], ["1", "2", "3"], [2, 0, 1]),
        (PLACEHOLDERS, TEXT, ["z", "x", "y"], ["x", "y", "z"], [2, 0, 1]),
        (NEW_HEAD, TEXT, [1, 0], ["0", "1"], [1, 0]),
        (NEW_HEAD, TEXT, ["POS", "odd"], ["POS", "odd"], [0, 1]),
        (NAMED | {"label2id": {"0": 0, "10": 1, "2": 2}}, TEXT, [2, 10], ["0", "10", "2"], [2, 1]),
    ],
)
def test_class_ids(model, row, labels, names, ids, labelled):
    data = load(labelled(labels, row), model)
    assert (data["task"], data["label_names"], data["train"]["labels"]) == ("classification", names, ids)


@pytest.mark.parametrize(
    ("model", "row", "labels", "task", "message"),
    [
        (NAMED, READY, [0, 3], None, "line 2: the label is 3, but the model's 3 classes are 0 to 2"),
        (NAMED, READY, [1, 2, 3], None, "line 3: the label is 3"),
        (NAMED, TEXT, [0, 1, 7], None, "line 3: the label is 7"),
        (NAMED, TEXT, [0, -1], None, "line 2: the label is -1"),
        (NAMED, TEXT, [0, 1, "n/a"], None, "line 3: the label is n/a"),
        (NAMED, TEXT, ["POS", "NGE"], None, 'line 2: the label is "NGE", but the model\'s classes are POS'),
        (GPT2 | {"saved_task": "classification"}, READY, [0, 2], None, "2 classes are 0 to 1"),
        (GPT2, READY, [0, -1], None, "line 2: the label is -1"),
        (GPT2, READY, [0, 0.5], "classification", "line 2: the label 0.5 is no class"),
        (GPT2, TEXT, ["good", "bad", "Good."], None, 'line 3: the label "Good." is nearly "good"'),
        (GPT2, TEXT, ["caf\xe9", "cafe\u0301"], None, "line 2: .* is nearly"),
        (GPT2, TEXT, [0, 1, "#N/A"], None, "line 3: .*the others are numbers"),
        (GPT2, TEXT, ["0,5", "1.250"], None, "line 2: .*the point in 1.250"),
        (GPT2, TEXT, [0.5, float("nan")], None, "line 2: .*is null or NaN"),
        (GPT2, TEXT, ["a", "a"], None, "all others have the label"),
        (GPT2, TEXT, [[0, 1]], None, "one class name or one number"),
        (GPT2, TEXT, [1.0, 2.0], None, "set task to classification or regression"),
        (GPT2, TEXT, [0.5, 1.5, "NaN"], None, 'line 3: the label is "NaN", but regression needs'),
        (GPT2, TEXT, ["1,250", "7"], "regression", "line 1: the comma in 1,250"),
    ],
)
def test_a_bad_label_is_named_with_its_line(model, row, labels, task, message, labelled):
    with pytest.raises(Refused, match=message):
        load(labelled(labels, row), model, task=task)


@pytest.mark.parametrize(
    ("model", "labels", "task", "targets"),
    [
        (GPT2, [1, -0.25, "2e1"], None, [1, -0.25, 20]),
        (GPT2, ["0,5", "1,250"], None, [0.5, 1.25]),
        (GPT2, [3, 4], "regression", [3, 4]),
        (GPT2 | {"saved_task": "regression"}, [3, 4], None, [3, 4]),
    ],
)
def test_regression_targets(model, labels, task, targets, labelled):
    data = load(labelled(labels), model, task=task)
    assert (data["task"], data["train"]["targets"], data["train"]["labels"]) == ("regression", targets, [])


def test_a_label_seen_only_in_validation_gets_a_class_and_a_note(labelled):
    data = load(labelled(["a", "c"]), validation_file=labelled(["c", "b"], name="test.jsonl"))
    assert (data["train"]["labels"], data["validation"]["labels"]) == ([0, 2], [2, 1])
    assert 'test.jsonl, line 2: no training row has the label "b"' in data["notes"][-1]


@pytest.mark.parametrize(
    ("header", "keys", "note"),
    [
        ("idx,review,label", {}, '["review"], the label in "label"'),
        ("source,text,label", {}, '["text"], the label in "label"'),
        ("hypothesis,premise,label", {}, '["premise", "hypothesis"]'),
        ("id,text,category", {"task": "classification"}, '["text"], the label in "category"'),
        ("#1 String,#2 String,Quality", {"label_column_name": "quality"}, '["#1 String", "#2 String"]'),
        ("id,text,CAT\xc9GORIE", {"label_column_name": "cat\xe9gorie"}, '["text"]'),
    ],
)
def test_columns_are_inferred_and_shown(header, keys, note, tmp_path):
    data = load(write(tmp_path / "a.csv", header + "\na,b,0\nc,d,1\n"), **keys)
    assert note in data["notes"][0]
    assert data["train"]["labels"] == [0, 1]


@pytest.mark.parametrize(
    ("header", "keys", "message"),
    [
        ("id,text,category,x", {}, "set label_column_name, or task"),
        ("a,b,c,label", {}, "set text_column_names"),
        ("a,b,text,category", {"label_column_name": "catgory"}, 'did you mean "category"'),
        ("id,idx,prompt,completion", {"task": "masked_lm"}, "set text_column_names"),
    ],
)
def test_ambiguous_columns_are_refused(header, keys, message, tmp_path):
    with pytest.raises(Refused, match=message):
        load(write(tmp_path / "a.csv", header + "\na,b,c,0\n"), BERT | {"saved_task": "masked_lm"}, **keys)
