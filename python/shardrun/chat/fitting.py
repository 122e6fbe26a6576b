"""Gives messages the form that a template takes, where it would otherwise fail, drop them or garble them."""

import json
from collections.abc import Callable
from typing import Any

from shardrun.chat.rows import REASONING_KEYS, Conversation, shown, without_nulls
from shardrun.chat.template import REPLY, Message, Refusal, Template, TemplateFailure, as_parts, to_json

USUAL_ROLES = ("tool", "ipython", "developer")
# OpenAI's newer format has the last two, which no template knows.
TEXT_TYPES = ("text", "input_text", "output_text")
# What a row may have that changes its meaning, and that not every template reads.
OPTIONAL_KEYS = ("tool_calls", "function_call", "weight", "train", *REASONING_KEYS)


def is_parts(message: Message) -> bool:
    content = message.get("content")
    if not isinstance(content, list) or not all(
        isinstance(part, dict) and "type" in part for part in content
    ):
        return False
    # A tool's result may be any list of objects.
    return message["role"] != "tool" or (
        bool(content) and all(part["type"] in TEXT_TYPES for part in content)
    )


def with_parts_checked(message: Message) -> Message:
    if not is_parts(message):
        return message
    parts = without_nulls(message["content"])
    for part in parts:
        if part.get("type") == "thinking":
            continue
        if part.get("type") not in TEXT_TYPES:
            raise Refusal(
                f"a message has a part of type {shown(part.get('type'))}, but only text is supported"
            )
        if not isinstance(part.get("text"), str):
            raise Refusal(f'a message has the part {shown(part)}, which has no "text"')
        part["type"] = "text"
    return message | {"content": parts}


def with_parts_joined(message: Message) -> Message:
    if not is_parts(message):
        return message
    if any(part["type"] == "thinking" for part in message["content"]):
        raise Refusal('the chat template takes no part of type "thinking"; move it to "reasoning_content"')
    return message | {"content": "".join(part["text"] for part in message["content"])}


def with_text_wrapped(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": as_parts(content)} if isinstance(content, str) else message


def has_data(message: Message) -> bool:
    """Whether its content is a number or a structure, as a tool's result may be."""
    return not isinstance(message.get("content"), str | None) and not is_parts(message)


def with_data_as_text(message: Message) -> Message:
    return message | {"content": to_json(message["content"])} if has_data(message) else message


def with_some_content(message: Message) -> Message:
    return message | {"content": ""} if message.get("content") is None else message


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function")
    return function if isinstance(function, dict) else call


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    function = function_of(call)
    return call | changes if function is call else call | {"function": function | changes}


def with_arguments_parsed(message: Message) -> Message:
    """OpenAI's format has them as JSON text, and most templates want an object."""

    def parsed(call: dict[str, Any]) -> dict[str, Any]:
        try:
            return with_function(call, arguments=json.loads(function_of(call)["arguments"]))
        except (KeyError, TypeError, ValueError):
            return call

    return (
        message | {"tool_calls": list(map(parsed, message["tool_calls"]))}
        if "tool_calls" in message
        else message
    )


def garbles_arguments(messages: list[Message], text: str) -> bool:
    arguments = (function_of(call).get("arguments") for one in messages for call in one.get("tool_calls", ()))
    return any(
        isinstance(given, str) and (given not in text or to_json(given) in text) for given in arguments
    )


def fit(template: Template, conversation: Conversation) -> str:
    """Changes the conversation's messages as far as it must, and returns their text."""

    def change(how: Callable[[Message], Message]) -> bool:
        before, conversation.messages = conversation.messages, list(map(how, conversation.messages))
        return conversation.messages != before

    def render() -> str:
        repairs = iter((with_some_content, with_arguments_parsed, with_data_as_text, with_parts_joined))
        while True:
            try:
                return template.render(conversation.messages, conversation.variables)
            except TemplateFailure:
                if not any(change(repair) for repair in repairs):
                    raise

    change(with_parts_checked)
    if not template.takes_parts:
        change(with_parts_joined)
    elif not template.takes_strings:
        change(with_text_wrapped)
    if not template.mentions("tool_calls"):
        change(with_some_content)
    text = render()
    if garbles_arguments(conversation.messages, text) and change(with_arguments_parsed):
        text = render()
    if any(map(has_data, conversation.messages)):
        emptied = [one | {"content": ""} if has_data(one) else one for one in conversation.messages]
        if template.render(emptied, conversation.variables) == text and change(with_data_as_text):
            text = render()
    return text


def leaves_out(template: Template, conversation: Conversation, text: str, role: str) -> bool:
    """Whether the text is the same whatever this role says. A search would miss words that are escaped."""
    changed = [
        one | {"content": as_parts(REPLY) if is_parts(one) else REPLY} if one["role"] == role else one
        for one in conversation.messages
    ]
    try:
        return template.render(changed, conversation.variables) == text
    except TemplateFailure:
        return False


def thoughts_of(template: Template, message: Message) -> list[str]:
    content: Any = message.get("content")
    thoughts = [message.get(key) for key in REASONING_KEYS if template.mentions(key)]
    if is_parts(message):
        thoughts += [part.get("thinking", part.get("text")) for part in content if part["type"] == "thinking"]
    elif isinstance(content, str) and "</think>" in content:
        thoughts.append(content.partition("</think>")[0].rpartition("<think>")[2])
    return [thought.strip() for thought in thoughts if isinstance(thought, str)]


def is_blank(content: Any) -> bool:
    return isinstance(content, str) and not content.strip()


def omissions(template: Template, conversation: Conversation, text: str) -> list[str]:
    """Notes on what the row has and its text lacks. A role that the template passes over is refused."""
    messages = conversation.messages
    keys = [key for key in OPTIONAL_KEYS if any(one.get(key) not in (None, "") for one in messages)]
    notes = [
        f'"{key}" has no effect, since the chat template does not read it'
        for key in [*keys, *conversation.variables]
        if not template.mentions(key)
    ]
    for message in messages:
        role, content = message["role"], message.get("content")
        if role == "assistant" and any(thought not in text for thought in thoughts_of(template, message)):
            notes.append(
                "the chat template leaves out the reasoning of some turns, so that is not learnt; to learn "
                "it, make a row for each turn, or set chat_template_path to a template that keeps it"
            )
        elif role == "assistant" and is_blank(content) and not any(map(message.get, OPTIONAL_KEYS)):
            notes.append("some of the assistant's turns are empty, which teaches it to say nothing")
        elif role == "system" and isinstance(content, str) and content.strip() not in text:
            notes.append("the chat template leaves out or rewrites some system messages")
    for role in sorted({message["role"] for message in messages} - {"system", "user", "assistant"}):
        if leaves_out(template, conversation, text, role):
            raise Refusal(
                f"the chat template leaves out the role {shown(role)}; use system, user or assistant, or set "
                "chat_template_path to a template that has it"
            )
        if role not in USUAL_ROLES:
            notes.append("some messages have a role other than system, user, assistant and tool")
    return notes
