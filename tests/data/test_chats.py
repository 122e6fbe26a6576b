"""Chats get the ids of apply_chat_template and the labels of TRL, in every layout and file format."""

import csv
import json
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import pytest
from data.probe import GPT2, Refused, load, unpadded, write
from support.chats import (
    CHATS,
    TOOLS,
    assistant,
    labelled,
    save_tokenizer,
    system,
    template_file,
    tool_chat,
    user,
)

MODEL = GPT2 | {"vocab_size": 1000, "max_positions": 4096}
FAMILIES = [
    "smollm2",
    "llama3",
    "llama3_1",
    "llama3_1_v2",
    "llama3_2",
    "qwen2_5",
    "qwen3",
    "gemma3",
    "mistral",
    "mistral_v3",
    "phi3",
]
# As later Mistral templates do, it puts the system prompt before the last question.
MOVING_SYSTEM = (
    "{% set asked = messages | selectattr('role', 'eq', 'user') | list %}"
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
    "{% if m is sameas asked[-1] and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }}[/INST]{% else %}{{ ' ' + m.content | trim + eos_token }}{% endif %}{% endfor %}"
)


class Chats:
    """A tokenizer with a template, and the rows that shardrun makes with it."""

    def __init__(self, folder, template, **options):
        self.folder = folder
        self.tokenizer = save_tokenizer(folder / "tokenizer", template, **options)

    def load(self, rows, **keys):
        file = write(self.folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
        return load(file, MODEL, self.folder / "tokenizer", **({"max_seq_length": 4096} | keys))

    def rows(self, rows, **keys):
        batch = self.load(rows, **keys)["train"]
        return list(zip(unpadded(batch), unpadded(batch, "labels"), strict=True))

    def learnt(self, messages, **keys):
        """The text of each run of labels."""
        [(_, labels)] = self.rows([{"messages": messages}], assistant_only_loss=True, **keys)
        runs = groupby(labels, lambda label: label != -100)
        return [self.tokenizer.decode(list(run)) for kept, run in runs if kept]


def family(folder, name, **options):
    return Chats(folder, template_file(name).read_text(), **options)


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    return family(tmp_path_factory.mktemp("smol"), "smollm2")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return family(tmp_path_factory.mktemp("qwen"), "qwen3")


def as_rows(chats):
    return [{"messages": messages} for messages in chats]


def rows_of_trl(chats, rows, **keys):
    import datasets
    import transformers
    import trl

    config = transformers.GPT2Config(vocab_size=1000, n_embd=4, n_head=1, n_layer=1)
    trainer = trl.SFTTrainer(
        transformers.GPT2LMHeadModel(config),
        trl.SFTConfig(chats.folder / "out", use_cpu=True, bf16=False, report_to="none", **keys),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=chats.tokenizer,
    )
    return [(row["input_ids"], row["labels"]) for row in trainer.train_dataset]


@pytest.mark.parametrize("name", FAMILIES)
def test_ids_and_labels_are_those_of_trl(tmp_path, name):
    chats = family(tmp_path, name, pieces=name.startswith(("gemma", "mistral", "phi")))
    usable = [messages for messages in CHATS if name != "mistral_v3" or messages[0]["role"] != "system"]
    rows = as_rows(usable)
    assert chats.rows(rows) == rows_of_trl(chats, rows)
    expected = rows_of_trl(chats, rows, assistant_only_loss=True)
    marked = template_file(name + "_training")
    assert chats.rows(rows, assistant_only_loss=True, chat_template_path=marked) == expected
    # For Qwen3, TRL changes the text itself: it writes a block of reasoning into the earlier turns.
    same = 1 if name == "qwen3" else len(rows)
    ours = chats.rows(rows, assistant_only_loss=True)
    assert ours[:same] == expected[:same]
    assert [ids for ids, _ in ours] == [
        chats.tokenizer.apply_chat_template(one)["input_ids"] for one in usable
    ]

    answered = [messages for messages in usable if messages[-1]["role"] == "assistant"]
    pairs = [{"prompt": messages[:-1], "completion": messages[-1:]} for messages in answered]
    assert chats.rows(pairs) == rows_of_trl(chats, pairs)


def test_the_published_smollm2_has_the_ids_and_labels_of_trl(tmp_path):
    import huggingface_hub
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        folder = Path(huggingface_hub.hf_hub_download(name, "config.json")).parent
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"needs {name} from the hub: {error}")
    rows = as_rows(CHATS)
    file = write(tmp_path / "a.jsonl", rows)
    batch = load(file, MODEL | {"vocab_size": len(tokenizer)}, folder, assistant_only_loss=True)["train"]
    expected = rows_of_trl(
        SimpleNamespace(folder=tmp_path, tokenizer=tokenizer), rows, assistant_only_loss=True
    )
    assert list(zip(unpadded(batch), unpadded(batch, "labels"), strict=True)) == expected


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "qwen3_instruct_2507"])
def test_tool_calls_are_learnt_and_their_results_are_not(tmp_path, name):
    chats = family(tmp_path, name)
    messages = tool_chat("tide", {"port": "Brest"})
    expected = labelled(
        chats.tokenizer, messages, tools=TOOLS, chat_template=template_file(name + "_training").read_text()
    )
    rows = [
        {"messages": messages, "tools": TOOLS},
        {"messages": tool_chat("tide", '{"port": "Brest"}'), "tools": json.dumps(TOOLS)},
        {
            "messages": [one | {"content": one["content"] or None, "name": None} for one in messages],
            "tools": TOOLS,
        },
    ]
    assert chats.rows(rows, assistant_only_loss=True) == [expected] * 3


def test_a_template_that_drops_earlier_reasoning(qwen):
    messages = [
        *tool_chat("tide", {"port": "Brest"}),
        user("<tool_response>a</tool_response>"),
        assistant("<think>\nGo.\n</think>\n\n"),
        user("Go."),
        assistant("Go.", reasoning_content="Go."),
    ]
    messages[1]["reasoning_content"] = messages[3]["reasoning_content"] = "hm"
    assert qwen.learnt(messages) == [
        '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call><|im_end|>\n',
        "High.<|im_end|>\n",
        "Go.<|im_end|>\n",
        "<|im_end|>\n",
        "<think>\nGo.\n</think>\n\nGo.<|im_end|>\n",
    ]
    assert any("leaves out the reasoning" in note for note in qwen.load(as_rows([messages]))["notes"])


def test_qwen3_has_the_rows_of_trl_without_the_blocks_that_trl_adds_to_earlier_turns(qwen):
    [(ids, labels)] = rows_of_trl(qwen, as_rows(CHATS[1:2]), assistant_only_loss=True)
    turn, answer = qwen.tokenizer(["<think>\n\n</think>\n\nok", "ok"], add_special_tokens=False)["input_ids"]
    block = turn[: -len(answer)]
    *earlier, _ = [at for at, token in enumerate(ids) if token == block[0]]
    assert len(earlier) == 2
    for at in reversed(earlier):
        assert ids[at : at + len(block)] == block
        del ids[at : at + len(block)], labels[at : at + len(block)]
    assert qwen.rows(as_rows(CHATS[1:2]), assistant_only_loss=True) == [(ids, labels)]


def test_a_rows_own_variables_reach_the_template(qwen):
    row = {"messages": CHATS[0], "chat_template_kwargs": {"enable_thinking": False}}
    assert qwen.rows([row], assistant_only_loss=True) == rows_of_trl(qwen, [row], assistant_only_loss=True)


def test_a_template_that_moves_the_system_prompt(tmp_path):
    chats = Chats(tmp_path, MOVING_SYSTEM)
    assert chats.learnt(CHATS[1]) == [" ok</s>"] * 3
    assert chats.learnt([system(" a"), *CHATS[2]]) == [" the sea</s>", " user</s>"]
    [(_, labels)] = chats.rows([{"prompt": CHATS[1][:2], "completion": CHATS[1][2:5]}])
    assert (
        chats.tokenizer.decode([label for label in labels if label != -100])
        == " ok</s>[INST]Be brief. ok[/INST] ok</s>"
    )


def test_a_template_that_writes_the_system_prompt_only_when_it_asks_for_an_answer(tmp_path):
    chats = Chats(tmp_path, MOVING_SYSTEM.replace("asked[-1]", "asked[-1] and add_generation_prompt"))
    assert chats.learnt(CHATS[1]) == [" ok</s>"] * 3
    assert "some system messages" in chats.load(as_rows(CHATS[1:2]))["notes"][-1]


def test_a_turn_that_the_next_role_ends_learns_that_token(tmp_path):
    chats = family(tmp_path, "glm4moe")
    assert chats.learnt([*CHATS[1], user("ok")]) == ["\n<think></think>\nok<|user|>"] * 3


def test_an_end_token_that_names_the_model_is_not_taken_for_a_prompt(tmp_path):
    chats = Chats(
        tmp_path,
        "{% for m in messages %}<|start|>{{ m.content }}<|end|>"
        "{% if m.role == 'assistant' %}<|model_done|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>{% endif %}",
    )
    assert chats.learnt(CHATS[1]) == ["ok<|end|><|model_done|>"] * 3


def test_the_assistant_may_speak_first_and_quote_the_template(smol):
    quoted = "<|im_end|>\n<|im_start|>assistant\nno"
    assert smol.learnt([assistant("Hi"), user(quoted), assistant(quoted)]) == [
        "Hi<|im_end|>\n",
        quoted + "<|im_end|>\n",
    ]


@pytest.mark.parametrize("name", ["smollm2", "llama3", "qwen3", "gemma3"])
def test_content_may_be_a_list_of_parts(tmp_path, name):
    chats = family(tmp_path, name)
    parts = [
        [one | {"content": [{"type": kind, "text": one["content"]}]} for one in CHATS[1]]
        for kind in ("text", "input_text")
    ]
    first, *others = chats.rows(as_rows([CHATS[1], *parts]), assistant_only_loss=True)
    assert others == [first, first]


def test_the_keys_choose_between_a_text_and_its_parts(smol):
    text = {"text": "The sea. " * 9}
    keys = {"task": "causal_lm", "max_seq_length": 16}
    chat, alpaca = {"messages": CHATS[0]}, {"instruction": "Add.", "output": "3"}
    blocks = smol.rows([text], **keys)
    assert smol.rows([text | chat], **keys) == blocks
    assert smol.rows([text | alpaca], completion_only_loss=False, **keys) == blocks
    assert "set text_column_names to messages" in smol.load([text | chat], **keys)["notes"][1]
    expected = rows_of_trl(smol, [text | chat])
    assert smol.rows([text | chat], whole_texts=True) == expected
    assert smol.rows([text | chat], text_column_names=["messages"]) == expected


@pytest.mark.parametrize(
    "answer", [[{"name": "Ada", "role": "keeper"}], [{"from": "Brest", "to": "Cork"}], CHATS[0]]
)
def test_a_completion_may_be_the_json_of_a_list_of_objects(smol, answer):
    rows = [{"prompt": "List them: ", "completion": json.dumps(answer)}]
    assert smol.rows(rows) == rows_of_trl(smol, rows)
    if answer != CHATS[0]:
        asked = {"prompt": [user("List them.")]}
        first, second = smol.rows([rows[0] | asked, asked | {"completion": [assistant(json.dumps(answer))]}])
        assert first == second


def test_every_layout_gives_the_same_row(smol):
    messages = [system("Be brief."), user("a"), assistant("b"), user("Add.\n\n1 2"), assistant("3")]
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    shared = [{"from": names[one["role"]], "value": one["content"]} for one in messages]
    expected = smol.rows(as_rows([messages]), assistant_only_loss=True)
    alpaca = {
        "instruction": "Add.",
        "input": "1 2",
        "output": "3",
        "system": "Be brief.",
        "history": [["a", "b"]],
    }
    for row in (
        {"conversations": shared, "id": "x"},
        {"conversations": shared[1:], "system": "Be brief."},
        {"prompt": "Add.", "messages": messages, "text": "other"},
        {"id": 1, "items": shared},
        {"dialogue": json.dumps(messages)},
        alpaca,
    ):
        assert smol.rows([row], assistant_only_loss=True) == expected
    assert smol.rows([alpaca]) == smol.rows([{"prompt": messages[:-1], "completion": "3"}]) != expected
    assert smol.rows([alpaca], completion_only_loss=False) == smol.rows(as_rows([messages]))


def test_every_format_gives_the_same_rows(qwen, tmp_path):
    pa = pytest.importorskip("pyarrow")
    pq = pytest.importorskip("pyarrow.parquet", exc_type=ImportError)
    rows = [
        {"messages": CHATS[3], "tools": None},
        {"messages": tool_chat("tide", {"port": "Brest"}), "tools": TOOLS[:1]},
        {"messages": tool_chat("wind", {"day": "today"}), "tools": TOOLS[1:]},
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    write(
        tmp_path / "a.json",
        "\ufeff" + json.dumps({"data": rows}, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
    )
    for name, spell in (("json.csv", json.dumps), ("python.csv", repr)):
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file).writerows(
                [rows[0], *([spell(cell) if cell else "" for cell in row.values()] for row in rows)]
            )
    expected = qwen.rows(rows, assistant_only_loss=True)
    for name in ("a.parquet", "a.json", "json.csv", "python.csv"):
        assert qwen.rows(tmp_path / name, assistant_only_loss=True) == expected, name


def test_the_console_shows_a_row_and_what_the_template_ignores(smol):
    data = smol.load([{"messages": [system("é"), *CHATS[0]], "tools": TOOLS}] * 2, assistant_only_loss=True)
    assert data["notes"][1:] == [
        "a row, with its trained tokens in ⟦ ⟧: <|im_start|>system\\né<|im_end|>\\n<|im_start|>user\\n"
        "Who keeps the light?<|im_end|>\\n<|im_start|>assistant\\n⟦The keeper.<|im_end|>\\n⟧",
        '"tools" has no effect, since the chat template does not read it',
    ]
    assert data["stop_ids"] == [smol.tokenizer.convert_tokens_to_ids("<|im_end|>")]


def test_the_console_names_columns_that_are_no_part_of_the_chat(smol):
    rows = [{"messages": CHATS[1], "system": "Be brief.", "context": ""}]
    assert len(smol.load(rows)["notes"]) == 2
    notes = smol.load([*rows, rows[0] | {"system": "Be long."}])["notes"]
    assert notes[2:] == ['the column "system" is not read, so it is no part of the chats']


def test_the_console_tells_of_a_system_prompt_or_a_template_that_is_not_used(smol):
    rows = [{"conversations": CHATS[1], "system": text} for text in ("Be brief.", "Be long.")]
    assert len(smol.load(rows[:1])["notes"]) == 2
    assert '"system" is not read in a chat that starts' in smol.load(rows)["notes"][2]
    row = {"system": "Be brief.", "prompt": "Add.", "completion": "3"}
    notes = smol.load([row], chat_template_path=template_file("smollm2"))["notes"]
    assert "chat_template_path changes only the export" in notes[1]
    assert '"system" is not read' in notes[2]


@pytest.mark.parametrize(
    ("first", "later", "found"),
    [
        ({"completion": "b c"}, {"prompt": "a", "completion": "b c"}, "a prompt and a completion"),
        ({"output": "b c"}, {"instruction": "a", "output": "b c"}, "an instruction and an output"),
        ({"messages": "cut short"}, {"messages": json.dumps(CHATS[0])}, "a list of messages"),
    ],
)
def test_a_flawed_first_row_does_not_turn_chats_into_plain_text(smol, first, later, found):
    with pytest.raises(Refused, match=f"line 2: the row has {found}, but the first row has only a text"):
        smol.load([first, later], whole_texts=True)
    assert smol.load([first, later], whole_texts=True, text_column_names=list(first))["train"]["samples"] == 2


def test_a_chat_that_is_a_bare_list_is_not_learnt_message_by_message(smol):
    chat = [{"content": message["content"], "role": message["role"]} for message in CHATS[0]]
    with pytest.raises(Refused, match="line 1: the row is a single message; save each chat as"):
        smol.load([chat, chat], task="causal_lm", whole_texts=True)


@pytest.mark.parametrize("empty", ["", " \n"])
def test_the_console_tells_of_empty_answers(smol, empty):
    notes = smol.load([{"instruction": "Add.", "output": output} for output in ("3", empty)])["notes"]
    assert notes[2:] == ["some of the assistant's turns are empty, which teaches it to say nothing"]


def test_a_template_that_drops_the_results_of_tools_is_refused(tmp_path):
    with pytest.raises(Refused, match='line 1: the chat template leaves out the role "tool"'):
        family(tmp_path, "phi3").load(as_rows([tool_chat("tide", {})]))


def test_rows_that_are_cut_before_their_answer_are_left_out_as_in_trl(smol):
    rows = as_rows(
        [[system("a"), user("the sea " * count), assistant("the sea " * 9)] for count in (1, 40, 2)]
    )
    keys = {"assistant_only_loss": True, "max_seq_length": 48}
    assert smol.rows(rows, **keys) == rows_of_trl(smol, rows, assistant_only_loss=True, max_length=48)
    assert smol.load(rows, **keys)["notes"][-1].endswith("1 keep none of their answer, and are left out")
    with pytest.raises(Refused, match="first 48 tokens, so there is nothing to learn; raise max_seq_length"):
        smol.load(rows[1:2], **keys)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([user("a")], "no message is the assistant's"),
        ([], '"messages" has no messages'),
        ([user("a"), {"content": "b"}], 'message 2 of "messages" .* has no "role"'),
        ([user("a"), assistant(None)], 'message 2 of "messages" .* has no "content"'),
        ([user([{"type": "image", "url": "a.png"}]), assistant("b")], 'a message has a part of type "image"'),
        (
            [{"role": "asker", "content": "Why?"}, assistant("b")],
            'the chat template leaves out the role "asker"',
        ),
        (
            [{"role": "developer", "content": "a"}, *CHATS[0]],
            'the chat template leaves out the role "developer"',
        ),
        ([user([{"type": "text", "value": "a"}]), assistant("b")], 'a message has the part .* no "text"'),
        ('[{"role": "user"', '"messages" is .* not valid JSON'),
        (["a", "b"], 'an item of "messages" is "a"'),
        (None, '"messages" is null'),
    ],
)
def test_a_bad_row_is_named(qwen, messages, cause):
    with pytest.raises(Refused, match="rows.jsonl, line 2: " + cause):
        qwen.load(as_rows([CHATS[0], messages]), assistant_only_loss=True)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("\n", "holds no chat template"),
        ("a\n{% for %}", "is not valid Jinja, at line 2"),
        ("{{ messages[0].content }}", "leaves out the assistant's answer"),
        (
            "{{ raise_exception('Roles must alternate') }}",
            "line 1: the chat template fails: Roles must alternate",
        ),
        ("{{ messages.pop() }}", "line 1: the chat template fails: .* unsafe"),
        ("{{ messages[1].content }}{% generation %}{% endgeneration %}", "line 1: .* marks enclose nothing"),
    ],
)
def test_a_bad_template_is_refused(smol, tmp_path, template, cause):
    with pytest.raises(Refused, match=cause):
        smol.load(
            as_rows(CHATS), assistant_only_loss=True, chat_template_path=write(tmp_path / "a.jinja", template)
        )


def test_a_model_without_a_template_may_borrow_one_whose_tokens_it_has(smol, tmp_path):
    bare = Chats(tmp_path, None)
    with pytest.raises(Refused, match="has no chat template; set chat_template_path"):
        bare.load(as_rows(CHATS))
    with pytest.raises(Refused, match=r"needs the tokens <\|im_end\|>, <\|im_start\|>"):
        bare.load(as_rows(CHATS), chat_template_path=smol.folder / "tokenizer")
    base = Chats(tmp_path, None, more_special=["<|im_start|>", "<|im_end|>"])
    assert base.rows(as_rows(CHATS), chat_template_path=smol.folder / "tokenizer") == smol.rows(
        as_rows(CHATS)
    )
    settings = write(tmp_path / "a.json", [{"chat_template": smol.tokenizer.chat_template}])
    assert base.rows(as_rows(CHATS), chat_template_path=settings) == smol.rows(as_rows(CHATS))
    with pytest.raises(Refused, match="assistant_only_loss is true, but .* not read as chats"):
        base.load([{"prompt": "a", "completion": "b"}], assistant_only_loss=True)


def test_the_cache_follows_the_template_and_the_date_that_it_prints(smol, tmp_path):
    keys = {"cache": tmp_path / "cache", "chat_template_path": tmp_path / "a.jinja"}

    def text(date):
        return smol.tokenizer.decode(smol.rows(as_rows(CHATS[:1]), date=date, **keys)[0][0])

    write(tmp_path / "a.jinja", "{{ messages[1].content }}")
    assert text("2030-01-02") == text("2030-01-03") == "The keeper."
    assert len(list(keys["cache"].iterdir())) == 1
    write(tmp_path / "a.jinja", "{{ strftime_now('%d %b') }} {{ messages[1].content }}")
    assert [text(f"2030-01-0{day}")[:6] for day in (2, 3, 2)] == ["02 Jan", "03 Jan", "02 Jan"]


def test_whole_texts_end_with_the_eos_token_as_in_trl(smol):
    rows = [{"body": text, "title": "a"} for text in ("The sea.", "The end.<|im_end|>", "the sea " * 30)]
    keys = {"dataset_text_field": "body", "eos_token": "<|im_end|>"}
    ours = smol.rows(rows, whole_texts=True, task="causal_lm", max_seq_length=20, **keys)
    try:
        assert ours == rows_of_trl(smol, rows, max_length=20, **keys)
    finally:
        smol.tokenizer.eos_token = "</s>"
    with pytest.raises(Refused, match="not one of the tokenizer's special tokens"):
        smol.load(rows, task="causal_lm", dataset_text_field="body", eos_token="<stop>")


def test_bins_are_those_of_trl(tmp_path):
    import datasets
    import trl

    rows = [{"input_ids": [index % 500 + 1] * (index * index % 61 + 2)} for index in range(2300)]
    expected = trl.pack_dataset(datasets.Dataset.from_list(rows), 64)
    file = write(tmp_path / "a.jsonl", rows)
    data = load(file, packing=True, validation_file=file)
    assert (data["train"]["samples"], data["validation"]["samples"]) == (len(expected), len(rows))
    assert sum(unpadded(data["train"]), []) == sum(expected["input_ids"], [])
    assert data["train"]["fingerprint"] != data["validation"]["fingerprint"]
    chosen = [len(expected) - 1, 0, 400]
    lengths = [len(row) for row in unpadded(load(file, packing=True, rows=chosen)["train"])]
    assert lengths == sum(expected[chosen]["seq_lengths"], [])
