"""Rows that are not plain text: vectors of features, prompts with completions, and rows to predict."""

import json

import pytest
import tokenizers
from data.probe import GPT2, Refused, load, matrix, unpadded, write

GRU = {"vocab_size": 0, "max_positions": 0, "features": 2, "tasks": ["classification", "regression"]}
VECTORS = [{"features": [[0.5, 1], [2, -3]], "label": 0.25}, {"features": [[4, 5e-1]], "label": 1}]


def as_csv(rows):
    return "features,label\n" + "".join(f'"{json.dumps(row["features"])}",{row["label"]}\n' for row in rows)


@pytest.mark.parametrize(
    ("name", "content", "facts"),
    [
        ("a.jsonl", VECTORS, {}),
        ("a.csv", as_csv(VECTORS), {}),
        ("a.jsonl", [VECTORS[0], VECTORS[1] | {"features": [4, 0.5]}], {}),
        ("a.jsonl", [{"x": row["features"], "label": row["label"]} for row in VECTORS], {"features": -1}),
        ("a.jsonl", [row | {"x": row["features"], "features": 1} for row in VECTORS], {"features_name": "x"}),
    ],
)
def test_vectors_are_padded_with_zeros(name, content, facts, tmp_path):
    data = load(write(tmp_path / name, content), GRU | facts, tokenizer="")
    batch = data["train"]
    assert (batch["features"], batch["feature_count"]) == ([0.5, 1, 2, -3, 4, 0.5, 0, 0], 2)
    assert (batch["attention_mask"], batch["input_ids"], batch["tokens"]) == ([1, 1, 1, 0], [], 3)
    assert (data["task"], batch["targets"], batch["loss_terms"]) == ("regression", [0.25, 1], 2)


def test_a_flat_list_is_a_sequence_for_a_model_of_one_feature(tmp_path):
    rows = [{"features": [1, 2, 3], "label": "up"}, {"features": [3, 2, 1], "label": "down"}]
    batch = load(write(tmp_path / "a.jsonl", rows), GRU | {"features": 1})["train"]
    assert (matrix(batch, "features"), batch["labels"]) == ([[1, 2, 3], [3, 2, 1]], [1, 0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": [[1, 2, 3]]}, "lists of 3 numbers, but the model takes vectors of 2"),
        ({"features": [1, 2, 3, 4]}, "a list of 4 numbers"),
        ({"features": [[1, 2], [3]]}, "vectors of 2 and of 1"),
        ({"features": [[1, 2], 3, 4]}, "both numbers and lists"),
        ({"features": [1, 2, [3, 4]]}, "both numbers and lists"),
        ({"features": [[], [1, 2]]}, "an empty list"),
        ({"features": [[[1, 2]]]}, "three levels"),
        ({"features": [[1, None]]}, "null"),
        ({"features": [[1, 1e39]]}, "finite in fp32"),
        ({"features": []}, "must be a list of vectors"),
        ({"features": "high"}, "must be a list of vectors"),
        ({"features": [[1, 2]] * 4}, "4 vectors, but the model takes 3"),
        ({"attention_mask": [1, 0]}, "leave out the padding"),
    ],
)
def test_a_bad_vector_is_named_with_its_line(change, message, tmp_path):
    with pytest.raises(Refused, match="line 2: .*" + message):
        load(write(tmp_path / "a.jsonl", [VECTORS[1], VECTORS[0] | change]), GRU | {"max_positions": 3})


def test_a_model_of_a_fixed_length_gets_batches_of_it(tmp_path):
    model = GPT2 | {"vocab_size": 0, "max_positions": 0, "fixed_length": 3, "pad_token_id": 7}
    batch = load(write(tmp_path / "a.jsonl", [{"input_ids": [90_000, 2]}]), model)["train"]
    assert (batch["input_ids"], batch["attention_mask"]) == ([90_000, 2, 7], [1, 1, 0])
    with pytest.raises(Refused, match="4 tokens, but the model has 3 positions"):
        load(write(tmp_path / "a.jsonl", [{"input_ids": [1, 2, 3, 4]}]), model)


@pytest.mark.parametrize(
    ("prompt", "completion", "unlabelled"),
    [
        ("Who keeps the light?", " The keeper.", "Who keeps the light?"),
        ("It is ", "the sea", "It is"),
        ("Say nothing.", "<|endoftext|>", "Say nothing."),
        ("", "Hello", ""),
    ],
)
def test_only_the_completion_and_its_end_have_labels(prompt, completion, unlabelled, byte_level, tmp_path):
    path = write(tmp_path / "a.jsonl", [{"id": 1, "prompt": prompt, "completion": completion}])
    end = byte_level.token_to_id("<|endoftext|>")
    ids = [*byte_level.encode(prompt + completion.removesuffix("<|endoftext|>")).ids, end]
    skipped = len(byte_level.encode(unlabelled).ids)
    data = load(path)
    assert (data["task"], data["train"]["input_ids"]) == ("causal_lm", ids)
    assert data["train"]["labels"] == [-100] * skipped + ids[skipped:]
    assert load(path, completion_only_loss=False)["train"]["labels"] == ids


def test_completions_that_are_cut_off_are_counted(tmp_path):
    rows = [{"prompt": "a", "completion": " b" * 20}, {"prompt": "a " * 20, "completion": "b"}]
    data = load(write(tmp_path / "a.jsonl", [*rows, {"prompt": "a", "completion": " b"}]), max_seq_length=8)
    assert (
        data["notes"][-1]
        == "2 of the 3 training rows are cut to 8 tokens (max_seq_length); 1 keep none of their completion"
    )
    with pytest.raises(Refused, match="any of its completion in its first 8 tokens"):
        load(write(tmp_path / "a.jsonl", rows[1:]), max_seq_length=8)


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A <|endoftext|>"])
def test_rendered_chat_text_gets_no_second_bos(template, byte_level, tmp_path):
    reference = tokenizers.Tokenizer.from_str(byte_level.to_str())
    reference.add_special_tokens(["<s>", "<|endoftext|>"])
    special = [(token, reference.token_to_id(token)) for token in ["<s>", "<|endoftext|>"]]
    reference.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=special)
    reference.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path / "tokenizer_config.json", [{"tokenizer_class": "PreTrainedTokenizerFast"}])
    prompt, completion = "<s>Who keeps the light?", " The keeper.<|endoftext|>"
    # As apply_chat_template tokenises.
    ids = reference.encode(prompt + completion, add_special_tokens=False).ids
    skipped = len(reference.encode(prompt, add_special_tokens=False).ids)

    def rows(content, **keys):
        return load(write(tmp_path / "a.jsonl", content), GPT2 | {"vocab_size": 513}, tmp_path, **keys)[
            "train"
        ]

    assert rows([{"prompt": prompt, "completion": completion}])["labels"] == [-100] * skipped + ids[skipped:]
    texts = [{"text": prompt + completion}, {"text": "The sea"}]
    assert unpadded(rows(texts, line_by_line=True)) == [ids, reference.encode("The sea").ids]
    cut = unpadded(rows(texts, line_by_line=True, block_size=5))[0]
    assert (cut[:4], len(cut)) == (ids[:4], 5)


@pytest.mark.parametrize(
    ("stated", "row", "size"),
    [
        (500, {"text": "a"}, 512),
        (600, {"text": "a"}, 600),
        (511, {"text": "a", "label": 0}, 511),
        (511, {"label": 0}, 512),
    ],
)
def test_the_vocabulary_grows_to_the_tokenizers(stated, row, size, byte_level, tmp_path):
    row = {"text": byte_level.decode([511])} | row
    path = write(tmp_path / "a.jsonl", [row, row | {"label": 1}])
    keys = {} if "label" in row else {"line_by_line": True, "task": "causal_lm"}
    assert load(path, GPT2 | {"vocab_size": stated, "may_grow": True}, **keys)["vocab_size"] == size


@pytest.mark.parametrize(("added", "size"), [("<image_soft_token>", 512), ("<own>", 513)])
def test_a_model_of_text_does_not_grow_for_an_images_placeholder(added, size, byte_level, tmp_path):
    tokenizer = tokenizers.Tokenizer.from_str(byte_level.to_str())
    tokenizer.add_special_tokens([added])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    facts = GPT2 | {"vocab_size": 512, "may_grow": True}
    path = write(tmp_path / "a.jsonl", [{"text": "the sea"}])
    assert load(path, facts, tokenizer=tmp_path, line_by_line=True, task="causal_lm")["vocab_size"] == size


def test_a_tokenizer_loads_beside_a_configuration_with_infinity(byte_level, tmp_path):
    byte_level.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"model_type": "mamba2", "time_step_limit": [0.0, Infinity]}')
    path = write(tmp_path / "a.jsonl", [{"text": "the sea"}])
    batch = load(path, tokenizer=tmp_path, line_by_line=True, task="causal_lm")["train"]
    assert unpadded(batch) == [byte_level.encode("the sea").ids]


def test_a_classifier_does_not_grow_to_another_models_tokenizer(tmp_path):
    with pytest.raises(Refused, match="use the model's own tokenizer"):
        load(
            write(tmp_path / "a.csv", "text,label\nthe sea,0\n"), GPT2 | {"vocab_size": 100, "may_grow": True}
        )


def test_lists_of_messages_are_refused_without_a_template(tmp_path):
    row = {
        "prompt": [{"role": "user", "content": "a"}],
        "completion": [{"role": "assistant", "content": "b"}],
    }
    with pytest.raises(Refused, match="has no chat template"):
        load(write(tmp_path / "a.jsonl", [row]))


@pytest.mark.parametrize("content", ["text\nx\ny\nz\n", "text,label\nx,-1\ny,\nz,-1\n"])
def test_rows_to_predict_have_no_labels(content, byte_level, tmp_path):
    keys = {"test_file": write(tmp_path / "test.csv", content), "max_predict_samples": 2}
    saved = GPT2 | {"saved_task": "classification", "label2id": {"no": 0, "yes": 1}}
    for data in [
        load(write(tmp_path / "a.csv", "text,label\na,yes\nb,no\n"), **keys),
        load([], saved, **keys),
    ]:
        assert unpadded(data["test"]) == [byte_level.encode(text).ids for text in "xy"]
        assert (data["test"]["labels"], data["test"]["loss_terms"], data["label_names"]) == (
            [],
            0,
            ["no", "yes"],
        )
