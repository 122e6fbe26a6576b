"""Chats, and tiny tokenizers for the real templates that TRL ships."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.jobs import ROOT
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

SPECIAL = re.compile(r"<\|\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **keys):
    return {"role": "assistant", "content": content, **keys}


CHATS = [
    [user("Who keeps the light?"), assistant("The keeper.")],
    [
        system("Be brief."),
        user("ok"),
        assistant("ok"),
        user("ok"),
        assistant("ok"),
        user("ok"),
        assistant("ok"),
    ],
    [user("  the sea \n"), assistant("\n\n the sea  \n"), user("assistant"), assistant("user")],
    [
        user("Cafe\u0301 東京?"),
        assistant("🙂 ne\u0301e"),
        user("<b>"),
        assistant("<b>x</b>"),
        user("And then?"),
    ],
]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Looks it up: <é>",
            "parameters": {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]},
        },
    }
    for name, key in (("tide", "port"), ("wind", "day"))
]


def tool_chat(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    result = {"role": "tool", "content": "high"}
    return [
        user("Now?"),
        assistant("", tool_calls=[call]),
        result,
        assistant("High."),
        user("So?"),
        assistant("Go."),
    ]


def template_file(name):
    spec = find_spec("trl")
    if spec is None:
        pytest.skip("needs trl")
    return Path(spec.origin).parent / "chat_templates" / f"{name}.jinja"


def save_tokenizer(folder, template, pieces=False, more_special=()):
    """Byte-level, or with `pieces` as SentencePiece. Both start each plain text with <s>."""
    from transformers import PreTrainedTokenizerFast

    lines = [*(ROOT / "configs/quickstart/text.txt").read_text().splitlines()[:200], *["a\n\n\nb \n"] * 50]
    if pieces:
        tokenizer = Tokenizer(models.BPE(byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.decoder = decoders.Metaspace()
        trainer = trainers.BpeTrainer(
            vocab_size=500, special_tokens=[f"<0x{byte:02X}>" for byte in range(256)]
        )
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    trainer.show_progress = False
    tokenizer.train_from_iterator(lines, trainer)
    # The bytes are in the vocabulary, and are not to be looked for in texts.
    tokenizer = Tokenizer.from_str(
        re.sub(r'"added_tokens":\[.*?\]', '"added_tokens":[]', tokenizer.to_str(), count=1)
    )
    tokenizer.add_special_tokens(["<s>", "</s>", *sorted({*SPECIAL.findall(template or ""), *more_special})])
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    wrapped.save_pretrained(folder)
    return wrapped


def labelled(tokenizer, messages, **options):
    """The ids and labels that transformers gives, for a template with generation marks."""
    made = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True, **options)
    ids = made["input_ids"]
    return ids, [
        token if learnt else -100 for token, learnt in zip(ids, made["assistant_masks"], strict=True)
    ]
