"""Answers the requests of runtime/data/chat/renderer.cpp."""

import json
from datetime import datetime
from typing import Any

from shardrun.chat.fitting import fit, omissions
from shardrun.chat.rows import conversation_of
from shardrun.chat.template import Refusal, Span, Template
from shardrun.chat.turns import Turns


def check_marks(template: Template, text: str, spans: list[Span]) -> list[str]:
    """Returns a note if the end of the last answer is not marked."""
    if all(begin == end for begin, end in spans):
        raise Refusal("the chat template's generation marks enclose nothing, so the row has nothing to learn")
    ending = template.ending.strip()
    if not ending or not text[spans[-1][1] :].lstrip().startswith(ending):
        return []
    return [f"the chat template's generation marks leave out {ending}, so the model may not learn to stop"]


class Renderer:
    def __init__(self, setup: dict[str, Any]) -> None:
        today = datetime.fromisoformat(setup["date"])
        self._templates = {
            name: Template(source, setup["named_tokens"], setup["special_texts"], today)
            for name, source in setup["templates"].items()
        }
        self._columns: list[str] = setup["columns"]
        self._assistant_only: bool = setup["assistant_only"]
        self._completion_only: bool = setup["completion_only"]

    def describe(self) -> dict[str, Any]:
        return {"ending": self._templates["default"].ending}

    def render(self, request: dict[str, Any]) -> dict[str, Any]:
        """Positions in the answer count the bytes of its text."""
        row = request["texts"] | {name: json.loads(value) for name, value in request["values"].items()}
        conversation = conversation_of(row, self._columns, request["filled"])
        uses_tools = "tools" in conversation.variables and "tool_use" in self._templates
        template = self._templates["tool_use" if uses_tools else "default"]
        text = fit(template, conversation)
        messages, variables = conversation.messages, conversation.variables
        turns = Turns(template, messages, variables, text)
        notes = conversation.notes + omissions(template, conversation, text)
        answer: dict[str, Any] = {"text": text, "notes": notes}

        def offset(position: int) -> int:
            return position if text.isascii() else len(text[:position].encode())

        if self._completion_only and conversation.prompt is not None:
            answer["prompt"] = offset(turns.start(conversation.prompt))
        if self._assistant_only:
            if not any(message["role"] == "assistant" for message in messages):
                raise Refusal("no message is the assistant's, so assistant_only_loss leaves nothing to learn")
            spans = template.marked_spans(messages, variables, text) if template.has_marks else turns.spans()
            if template.has_marks:
                notes += check_marks(template, text, spans)
            answer["turns"] = [(offset(begin), offset(end)) for begin, end in spans if begin < end]
        return answer
