"""Turns the columns of a row, in any of the usual layouts, into messages."""

import ast
import json
import re
from dataclasses import dataclass, field
from typing import Any

from shardrun.chat.template import Message, Refusal

ROLES = {
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
    "model": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function_response": "tool",
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


@dataclass
class Conversation:
    messages: list[Message]
    # How many of the messages are the prompt. None if the row has no completion of its own.
    prompt: int | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else text[:60] + "..."


def decoded(value: Any, name: str) -> Any:
    """A table holds a list or an object as text, which is JSON, or else what Python or NumPy print."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        return json.loads(value, strict=False)
    except ValueError as error:
        try:
            return ast.literal_eval(re.sub(r"\}\n +\{", "}, {", value.strip()))
        except (ValueError, SyntaxError, TypeError):
            raise Refusal(f"{name} is {shown(value)}, which is not valid JSON: {error}") from None


def without_nulls(value: Any, kept: tuple[str, ...] = ()) -> Any:
    """Arrow gives each object all the keys that any object in its column has, and fills them with null."""
    if isinstance(value, list):
        return [without_nulls(item, kept) for item in value]
    if isinstance(value, dict):
        return {
            key: without_nulls(item, kept) for key, item in value.items() if item is not None or key in kept
        }
    return value


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = decoded(value, name)
    if isinstance(value, list):
        items = [decoded(item, f"an item of {name}") for item in value]
        if all(isinstance(item, dict) for item in items):
            return items
    raise Refusal(f"{name} is {shown(value)}; it must be a list of objects")


def tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """A null among the arguments may be meant, so it stays."""
    call = {key: value for key, value in call.items() if value is not None}
    if isinstance(call.get("function"), dict):
        call["function"] = tool_call(call["function"])
    return call


def message_of(given: dict[str, Any], name: str) -> Message:
    renamed = {"from": "role", "value": "content"}
    message = {renamed.get(key, key): value for key, value in given.items() if value is not None}
    role = message.get("role")
    if not isinstance(role, str):
        raise Refusal(f'{name} is {shown(given)}, which has no "role"')
    message["role"] = ROLES.get(role.strip().lower(), role)
    if role == "function_call":
        calls = decoded(message.get("content"), name)
        calls = objects(calls if isinstance(calls, list) else [calls], name)
        message |= {"role": "assistant", "content": ""}
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    if calls := decoded(message.pop("tool_calls", None), f"tool_calls in {name}"):
        message["tool_calls"] = [tool_call(call) for call in objects(calls, f"tool_calls in {name}")]
        if "content" in given:
            message.setdefault("content", None)
    elif "content" not in message:
        if not any(message.get(key) for key in REASONING_KEYS):
            raise Refusal(f'{name} is {shown(given)}, which has no "content"')
        message["content"] = ""
    return message


def messages_of(value: Any, column: str) -> list[Message]:
    given = objects(value, f'"{column}"')
    if not given:
        raise Refusal(f'"{column}" has no messages; remove the row')
    return [message_of(item, f'message {number} of "{column}"') for number, item in enumerate(given, 1)]


def spells_messages(text: str) -> bool:
    """Other lists of objects, such as people and their roles, are text to learn."""
    keys = set(re.findall(r"""['"](\w+)['"]\s*:""", text)) if re.match(r"\s*\[\s*\{", text) else set()
    return any(keys >= pair for pair in ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"}))


def side_of(value: Any, column: str, role: str) -> list[Message]:
    """The messages of a prompt or a completion. Plain text is one message."""
    if isinstance(value, str) and not spells_messages(value):
        return [{"role": role, "content": value}]
    return messages_of(value, column)


def text_of(row: dict[str, Any], column: str) -> str:
    value = row.get(column) or ""
    if not isinstance(value, str):
        raise Refusal(f'"{column}" is {shown(value)}; it must be text')
    return value


def system_of(row: dict[str, Any]) -> list[Message]:
    text = text_of(row, "system")
    return [{"role": "system", "content": text}] if text.strip() else []


def alpaca_messages(row: dict[str, Any]) -> list[Message]:
    history = decoded(row.get("history"), '"history"') or []
    if not isinstance(history, list) or any(not isinstance(pair, list) or len(pair) != 2 for pair in history):
        raise Refusal(
            f'"history" is {shown(history)}; it must be a list of pairs of a question and an answer'
        )
    question = "\n\n".join(
        text for text in (text_of(row, "instruction"), text_of(row, "input")) if text.strip()
    )
    messages = system_of(row)
    for asked, answered in [*history, (question, text_of(row, "output"))]:
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
    return messages


def variables_of(row: dict[str, Any]) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    # Llama's templates print their instructions on tools even for an empty list.
    if tools := decoded(row.get("tools"), '"tools"'):
        variables["tools"] = without_nulls(objects(tools, '"tools"'), kept=("default", "const"))
    given = decoded(row.get("chat_template_kwargs"), '"chat_template_kwargs"') or {}
    if not isinstance(given, dict):
        raise Refusal(f'"chat_template_kwargs" is {shown(given)}; it must be an object')
    return variables | {key: value for key, value in given.items() if value is not None}


def conversation_of(row: dict[str, Any], columns: list[str], filled: bool) -> Conversation:
    """`columns` hold the conversation. In a row that is `filled`, a null stands for a missing key."""
    if filled:
        row = without_nulls(row)
    if columns == ["instruction", "output"]:
        messages = alpaca_messages(row)
        return Conversation(messages, len(messages) - 1, variables_of(row))
    if columns == ["prompt", "completion"]:
        prompt = side_of(row["prompt"], "prompt", "user")
        completion = side_of(row["completion"], "completion", "assistant")
        return Conversation(prompt + completion, len(prompt), variables_of(row))
    messages = messages_of(row[columns[0]], columns[0])
    system, notes = system_of(row), []
    if messages[0]["role"] != "system":
        messages = system + messages
    elif system and system[0]["content"] != messages[0].get("content"):
        notes.append('the column "system" is not read in a chat that starts with a system message of its own')
    return Conversation(messages, None, variables_of(row), notes)
