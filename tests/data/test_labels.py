"""How the task, the columns and the classes follow from the data and the model."""

import pytest
from data.probe import BERT, GPT2, Refused, load, write

NAMED = GPT2 | {"saved_task": "classification", "num_labels": 3, "label2id": {"POS": 0, "NEG": 1, "MID": 2}}
PLACEHOLDERS = NAMED | {"label2id": {f"LABEL_{i}": i for i in range(3)}}
# As in distilgpt2's config.json.
LEFTOVER = GPT2 | {"saved_task": "causal_lm", "num_labels": 1, "label2id": {"LABEL_0": 0}}
NEW_HEAD = NAMED | {"new_head_allowed": True}
TEXT = {"text": "a"}
STARS = ["1 star", "2 stars", "3 stars", "4 stars", "5 stars"]
MOODS = ["awful", "poor", "fair", "good", "great"]
ANSWERS = [f"It is {i}, as anyone can see." for i in range(40)]
READY = {"input_ids": [1]}


def head(names, saved_task="classification"):
    return GPT2 | {"saved_task": saved_task, "label2id": {name: i for i, name in enumerate(names)}}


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
        (NEW_HEAD, TEXT, [2, 0], ["0", "2"], [1, 0]),
        (NEW_HEAD, TEXT, [2, 0, 1], ["POS", "NEG", "MID"], [2, 0, 1]),
        (NEW_HEAD, TEXT, ["POS", "NEG"], ["NEG", "POS"], [1, 0]),
        (
            NAMED | {"label_aliases": {"LABEL_2": 2, "pos": 1}},
            TEXT,
            ["LABEL_2", "pos"],
            ["POS", "NEG", "MID"],
            [2, 0],
        ),
        (NAMED | {"num_labels": 4}, TEXT, [0, 1, 3], ["POS", "NEG", "MID", "LABEL_3"], [0, 1, 3]),
        (GPT2 | {"num_labels": 3}, TEXT, [1, 0], ["LABEL_0", "LABEL_1", "LABEL_2"], [1, 0]),
        (GPT2, TEXT, ["010", "10", "007"], ["007", "010", "10"], [1, 2, 0]),
        (GPT2, TEXT, ["1E3", "1000"], ["1000", "1E3"], [1, 0]),
        (GPT2, TEXT, [2**53 + 1, 2**53], [str(2**53), str(2**53 + 1)], [1, 0]),
        (GPT2, TEXT, ["+1", -1, 1], ["-1", "1"], [1, 0, 1]),
        (GPT2, TEXT, [-2, -1, 0, 1], ["-2", "-1", "0", "1"], [0, 1, 2, 3]),
        (GPT2, TEXT, [1, 2, "3+"] * 2, ["1", "2", "3+"], [0, 1, 2] * 2),
        (GPT2, TEXT, ["None", "mild"], ["None", "mild"], [0, 1]),
        (GPT2, TEXT, list("ABCDEFGabcdefg"), list("ABCDEFGabcdefg"), list(range(14))),
        (NEW_HEAD, TEXT, ["POS", "odd"], ["POS", "odd"], [0, 1]),
        (NAMED | {"label2id": {"0": 0, "10": 1, "2": 2}}, TEXT, [2, 10], ["0", "10", "2"], [2, 1]),
        (head(STARS), TEXT, [0, 1, 4], STARS, [0, 1, 4]),
        (head(STARS), READY, [1, 2, 4], STARS, [1, 2, 4]),
        (head(MOODS), TEXT, [1, 2, 4], MOODS, [1, 2, 4]),
        (head("123"), TEXT, [2, 0, 1], ["0", "1", "2"], [2, 0, 1]),
        (head("123", "causal_lm"), TEXT, [2, 0], ["0", "2"], [1, 0]),
        (GPT2, TEXT, ["+", "-"], ["+", "-"], [0, 1]),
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
        (GPT2, TEXT, [0, 1, "None"], None, "line 3: .*the others are numbers"),
        (GPT2, TEXT, [0, 1, "inf"], None, "line 3: .*the others are numbers"),
        (GPT2, TEXT, [0, 1, 1, "about 0"], None, "line 4: .*the others are numbers"),
        (GPT2, TEXT, [True, False, "None"], None, "line 3: .*truth values"),
        (GPT2, TEXT, ["a", "b", "nan"], None, 'line 3: the label is "nan", which marks a row without one'),
        (GPT2, TEXT, ["a", "b"] * 11 + ["None"], None, 'line 23: the label is "None", which marks'),
        (GPT2, TEXT, ["a", "b"] * 11 + [-1], None, "line 23: the label is -1, which marks"),
        (GPT2, TEXT, [0, 1, 2, -1], None, "line 4: the label is -1, which marks a row without one"),
        (GPT2, TEXT, [0, 1] * 6 + [-1], None, "line 13: the label is -1"),
        (GPT2, TEXT, [0, 1] + [-1] * 6, None, "line 3: the label is -1"),
        (GPT2, TEXT, [0, 1, 2] * 20 + [-1], "classification", "line 61: the label is -1, .*id2label"),
        (GPT2, TEXT, [-1, 0, 1, 2] * 5, None, "set task to classification, or list the classes in id2label"),
        (GPT2, TEXT, [0, 1, -999] * 5, "classification", "line 3: the label is -999, which marks"),
        (GPT2, TEXT, [0, 1, -1] * 5, None, "the label is -1, .*set task to classification"),
        (GPT2, TEXT, [0, 1, -1, -100], None, "line 4: the label is -100"),
        (GPT2, TEXT, ["a", "b", "NULL"], "classification", '"NULL", which marks .*id2label'),
        (GPT2, TEXT, ["a", "b", "N/A"], None, '"N/A", which marks'),
        (GPT2, TEXT, ["a", "b", "-"], None, '"-", which marks'),
        (GPT2, TEXT, ["a", "b"] * 40 + ["None"] * 12, None, '"None", which marks'),
        (GPT2, TEXT, ["a", "b"] * 40 + ["c", "None"], None, '"None", which marks'),
        (GPT2, TEXT, [0, 1, "unknown"] * 3, None, '"unknown", and the others are numbers.*set task'),
        (GPT2, TEXT, [0, 1] * 40 + ["."] * 3, "classification", "the others are numbers"),
        (GPT2, TEXT, [0.5, 1.2, 3.4, 4.8, -1], None, "line 5: the label is -1, .*set task to regression"),
        (GPT2, TEXT, [0.5, 1.2, 3.4, 4.8, -100], "regression", "line 5: .*the others are 0.5 to 4.8"),
        (GPT2, TEXT, [i + 0.5 for i in range(17_000)] + [-1], None, "line 17001: the label is -1"),
        (GPT2, TEXT, ["joy", "anger", "joy, anger"], "classification", "line 3: .* is several labels"),
        (GPT2, TEXT, ["['joy']", "['joy', 'anger']"], None, "line 2: .* is several labels"),
        (GPT2, TEXT, [1, 2, "1|2"] * 2, None, "line 3: .* is several labels"),
        (GPT2, TEXT, [1, 2, "8,20", "1,2"], None, "line 4: .* is several labels.*set task to regression"),
        (head(STARS), TEXT, [1, 2, 4], None, '1 could be "1 star" or "2 stars"'),
        (head("12345"), TEXT, [0, 1, 4], None, "line 1: .*classes are named 1, 2, 3, 4, 5"),
        (GPT2, TEXT, [0, 1, -100], None, "line 3: the label is -100"),
        (NAMED | {"num_labels": 5}, TEXT, [0, 1, 2, -1], None, "line 4: the label is -1"),
        (GPT2, TEXT, ["y", "n", "Y"], None, 'line 3: the label "Y" is nearly "y"'),
        (GPT2, TEXT, ["a", "b", "c", 1, 1.0], None, 'line 5: the label "1.0" is nearly "1"'),
        (NAMED, TEXT, [0, 1], None, "2 classes, numbered 0 to 1, but the model has 3: POS, NEG, MID"),
        (NAMED, READY, [0, 2], None, "the data has 2 classes"),
        (PLACEHOLDERS | {"num_labels": 5}, TEXT, [1, 2, 3], None, "the data has 3 classes"),
        (NAMED | {"label2id": {"0": 0, "1": 1, "2": 2}}, TEXT, [0, 1], None, "the data has 2 classes"),
        (GPT2 | {"saved_task": "regression"}, TEXT, [0, 1], None, "set task to regression, or to"),
        (GPT2 | {"saved_task": "regression", "new_head_allowed": True}, TEXT, [3, 4], None, "set task"),
        (GPT2 | {"num_labels": 60_000_000}, TEXT, [0, 1], None, "num_labels is 60000000, past the limit"),
        (GPT2, TEXT, [f"It is {i}." for i in range(40)], "classification", "free text: 40 of the 40"),
        (GPT2, TEXT, ANSWERS[:12], None, "free text: 12 of the 12 .*classes, list the classes in id2label"),
        (GPT2, TEXT, ANSWERS + ["no answer"] * 90, "classification", "free text: 40 of the 41"),
        (GPT2, TEXT, [f"in 19{i}" for i in range(30)], None, "free text.*set task to classification"),
        (GPT2, TEXT, list(range(100)), None, "100 of the 100 different labels occur once"),
        (GPT2, TEXT, ["\u4e2d\u6587" * 7 + chr(0x4E00 + i) for i in range(9)], None, "free text"),
        (GPT2, TEXT, [i * i for i in range(20)], None, "20 of the 20 different labels occur once"),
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
        (GPT2 | {"saved_task": "regression"}, [0.0, 1.0], None, [0, 1]),
        (GPT2, [-1, 0, 2], "regression", [-1, 0, 2]),
        (GPT2, [-1, 0, 0.5, 1], "regression", [-1, 0, 0.5, 1]),
        (GPT2, [-100, -3, 0.5, 1], None, [-100, -3, 0.5, 1]),
        (GPT2, [-1, 0.5, 1], "regression", [-1, 0.5, 1]),
        (GPT2, [1, "1,5", 5], None, [1, 1.5, 5]),
        (GPT2, [1, "1,25", 25], "regression", [1, 1.25, 25]),
    ],
)
def test_regression_targets(model, labels, task, targets, labelled):
    data = load(labelled(labels), model, task=task)
    assert (data["task"], data["train"]["targets"], data["train"]["labels"]) == ("regression", targets, [])


@pytest.mark.parametrize(
    ("model", "labels", "task"),
    [
        (GPT2, [f"card {i}" for i in range(1000)], "classification"),
        (GPT2, list(range(1000)), "classification"),
        (GPT2, [i * i for i in range(20)], "classification"),
        (GPT2, [f"change the address of {name}" for name in "abcdefgh"] * 2, None),
        (GPT2, [-1] * 63 + [0] * 21 + [1] * 16, "classification"),
        (GPT2, [-1] * 9 + [0] * 41 + [1] * 50, "classification"),
        (NAMED, [-1] + [0, 1] * 20, None),
        (GPT2, [-1, 0, 1, 2] * 5, "classification"),
        (GPT2, ["K", 1, 2, 3] * 5, "classification"),
        (GPT2, ["Paris", "Paris, Texas"], None),
    ],
)
def test_unusual_classes_still_train(model, labels, task, labelled):
    data = load(labelled(labels), model, task=task)
    assert [data["label_names"][i] for i in data["train"]["labels"]] == list(map(str, labels))


@pytest.mark.parametrize(
    "names", [ANSWERS, ["a", "n/a", "-"], ["a", "b", "a,b"], ["0", "1", "-100"], ["0", "1", "x"]]
)
def test_any_label_is_a_class_once_id2label_lists_it(names, labelled):
    with pytest.raises(Refused, match="id2label"):
        load(labelled(names))
    data = load(labelled(names), head(names, "causal_lm"))
    assert (data["label_names"], data["train"]["labels"]) == (names, list(range(len(names))))


@pytest.mark.parametrize(("names", "labels"), [(STARS, [1, 2, 3, 4]), (STARS, [2]), (MOODS, [1, 2, 3, 4])])
def test_ratings_that_may_count_from_one_are_not_evaluated_as_ids(names, labels, labelled):
    with pytest.raises(Refused, match="the labels have no 0"):
        load([], head(names), validation_file=labelled(labels))


def test_a_job_that_does_not_train_keeps_the_classes_of_the_head(labelled):
    def evaluate(model, labels, **keys):
        return load([], model, validation_file=labelled(labels, name="dev.jsonl"), **keys)

    assert evaluate(NAMED, [1, 0])["label_names"] == ["POS", "NEG", "MID"]
    with pytest.raises(Refused, match='the label is "good", but the model\'s classes are POS, NEG, MID'):
        evaluate(NAMED, ["good", "bad", "fair"])
    # run_glue.py numbers the sorted labels of train_file, whether or not it trains.
    data = evaluate(PLACEHOLDERS, ["z", "x"], idle_train_file=labelled(["y", "z", "x"]))
    assert (data["label_names"], data["validation"]["labels"], data["train"]) == (list("xyz"), [2, 0], None)


@pytest.mark.parametrize(
    ("model", "labels", "note"),
    [
        (NAMED, [0, 1, 2], "POS, NEG, MID; they are the model's"),
        (NAMED, ["POS", "NEG"], "POS, NEG, MID; they are the model's, and the data has 2 of them"),
        (NAMED, ["z", "x", "y"], "x, y, z; they replace the model's POS, NEG, MID"),
    ],
)
def test_the_classes_are_always_shown(model, labels, note, labelled):
    assert load(labelled(labels), model)["notes"][1] == "3 classes, in this order: " + note


def test_validation_labels_in_another_spelling_are_refused(labelled):
    with pytest.raises(Refused, match='no label of the validation data, such as "1", is among'):
        load(labelled(["01", "02"]), validation_file=labelled([1, 2], name="dev.jsonl"))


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
        ("id,idx,text,answer", {"task": "masked_lm", "label_column_name": "answer"}, "its text alone"),
    ],
)
def test_ambiguous_columns_are_refused(header, keys, message, tmp_path):
    with pytest.raises(Refused, match=message):
        load(write(tmp_path / "a.csv", header + "\na,b,c,0\n"), BERT | {"saved_task": "masked_lm"}, **keys)


@pytest.mark.parametrize("header", ["text,label", "label,review", "id,review,source"])
def test_a_language_models_key_decides_the_task_and_the_first_column_is_the_text(
    header, byte_level, tmp_path
):
    cells = {"label": "good", "id": "7", "source": "web"}
    row = ",".join(cells.get(name, "the sea") for name in header.split(","))
    path = write(tmp_path / "a.csv", f"{header}\n{row}\n")
    data = load(path, LEFTOVER, language_key="--line_by_line is true", line_by_line=True)
    assert (data["task"], data["train"]["input_ids"]) == ("causal_lm", byte_level.encode("the sea").ids)


@pytest.mark.parametrize(
    "rows",
    [
        [{"question": "Who keeps the light?", "answer": "Tom"}],
        [{"q": "Who keeps the light?", "a": "Tom"}, {"q": "And then?", "a": "It is put out at dawn."}],
        [{"sentiment": "good", "review": "the sea"}],
    ],
)
def test_a_language_model_takes_no_first_column_if_the_text_may_be_elsewhere(rows, tmp_path):
    with pytest.raises(Refused, match="set text_column_names. To learn to write answers"):
        load(write(tmp_path / "a.jsonl", rows), task="causal_lm", line_by_line=True)


@pytest.mark.parametrize(
    "rows",
    [
        [{"instruction": "Name a sea.", "input": "", "output": "Baltic"}],
        [{"source": "the web", "messages": [{"role": "user", "content": "a"}]}],
    ],
)
def test_a_language_model_takes_no_first_column_of_a_chat(rows, tmp_path):
    with pytest.raises(Refused, match="the rows are chats, but .* has no chat template"):
        load(write(tmp_path / "a.jsonl", rows), task="causal_lm", line_by_line=True)


def test_a_switch_at_its_default_makes_a_labelled_table_ambiguous(labelled):
    keys = {"default_language_key": "--line_by_line is false"}
    with pytest.raises(Refused, match="--line_by_line is false, which is for a language model.*set task"):
        load(labelled([0, 1]), **keys)
    for statement in [{"task": "classification"}, {"label_column_name": "label"}]:
        assert load(labelled([0, 1]), **keys, **statement)["task"] == "classification"


def test_completions_beside_labels_need_a_task(labelled):
    path = labelled([True, False], {"prompt": "a", "completion": " b"})
    with pytest.raises(Refused, match="set task to causal_lm to learn the completions"):
        load(path)
    assert load(path, language_key="--block_size is 8", block_size=8)["task"] == "causal_lm"
    assert load(path, label_column_name="label")["task"] == "classification"
    assert load(path, GPT2 | {"saved_task": "classification"})["task"] == "classification"
