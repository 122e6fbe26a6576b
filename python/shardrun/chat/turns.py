"""Finds the assistant's turns in the text of a template that does not mark them.

A turn starts where the messages before it end, rendered with a generation prompt. It ends where the messages
up to it end. Usually those shorter texts are prefixes of the whole one. But some templates rewrite earlier
turns: they drop old reasoning, or move the system prompt to the last question. Then a number is written into
the last message of the shorter text, and the two texts are compared only from that anchor on. No content is
ever searched for, so it may repeat, or be trimmed.
"""

import os
import re
from collections.abc import Iterator
from typing import Any

from shardrun.chat.fitting import function_of, is_parts, with_function
from shardrun.chat.template import TAG, Message, Refusal, Span, Template, TemplateFailure

# Digits pass unchanged through filters of case and of JSON.
ANCHOR = re.compile(r"7304918265(\d{7})5628194037")
OPEN_TAG = re.compile(r"(<[^<>\s]*|\[[^\[\]\s]*)\Z")
LONGEST_TAG = 64


def agreement(part: str, whole: str) -> int:
    """The length of their common start, without the first characters of a tag in which they differ."""
    if whole.startswith(part):
        return len(part)
    length = len(os.path.commonprefix([part, whole]))
    opened = OPEN_TAG.search(part, max(0, length - LONGEST_TAG), length)
    return opened.start() if opened and re.match(TAG, part[opened.start() :]) else length


def places_in(text: str) -> list[int]:
    """Where an anchor may go, best first. A template may trim a text, split it, or test how it ends."""
    return [len(text.rstrip()), len(text), max(text.rfind("</"), 0), len(text) - len(text.lstrip())]


def anchored(message: Message, index: int, place: int, in_call: bool = True) -> Message:
    """The message with an anchor in the last of its texts. `place` is an index into places_in()."""
    anchor = f"7304918265{index:07}5628194037"

    def write(text: str) -> str:
        at = places_in(text)[place]
        return text[:at] + anchor + text[at:]

    content: Any = message.get("content")
    if in_call and "tool_calls" in message:
        *others, last = message["tool_calls"]
        return message | {
            "tool_calls": [*others, with_function(last, name=f"{function_of(last).get('name')}{anchor}")]
        }
    if isinstance(content, str):
        content = write(content)
    elif is_parts(message) and content and "text" in content[-1]:
        content = [*content[:-1], content[-1] | {"text": write(content[-1]["text"])}]
    elif isinstance(content, dict) and content:
        *others, (key, value) = content.items()
        content = dict([*others, (key + anchor, value)])
    return message | {"content": content}


def without_anchors(text: str) -> tuple[str, dict[int, int]]:
    """The plain text, and where in it each message's anchor first was."""
    pieces = ANCHOR.split(text)
    positions: dict[int, int] = {}
    position = 0
    for piece, index in zip(pieces[::2], pieces[1::2], strict=False):
        position += len(piece)
        positions.setdefault(int(index), position)
    return "".join(pieces[::2]), positions


class Turns:
    def __init__(
        self, template: Template, messages: list[Message], variables: dict[str, Any], text: str
    ) -> None:
        """`text` is what the messages render to."""
        self._template = template
        self._messages = messages
        self._variables = variables
        self._text = text
        self._all_anchored: tuple[list[Message], dict[int, int]] | None = None

    def spans(self) -> list[Span]:
        turns = [index for index, message in enumerate(self._messages) if message["role"] == "assistant"]
        return [(self.start(index), self._end(index)) for index in turns]

    def start(self, index: int) -> int:
        """Where the assistant would begin to write, after this many messages."""
        for messages, anchor in self._attempts(index - 1) if index > 0 else ():
            if (start := self._prompt_end(messages[:index], anchor)) is not None:
                # Where the turn has no reasoning, the space in that block is all the template's.
                written = self._after_space(start)
                return written if self._text.startswith("</think>", written) else start
        # If the assistant speaks first, there may be no prompt, and the turn starts with its content.
        message = self._messages[index]
        if isinstance(message.get("content"), str) and not any(
            m["role"] == "user" for m in self._messages[:index]
        ):
            positions = self._anchors_in(self._with(index, anchored(message, index, -1, in_call=False)))
            if index in positions:
                return positions[index]
        raise self._lost("starts", index)

    def _prompt_end(self, messages: list[Message], anchor: int | None) -> int | None:
        """None if the whole text differs from that of these messages before their generation prompt."""
        try:
            prompt = self._tail(messages, anchor, prompting=True)
            agreed = agreement(prompt, self._text[anchor or 0 :])
            if agreed < len(prompt):
                # A generation prompt may open a block of reasoning that the turn does not have.
                unprompted = self._tail(messages, anchor)
                if agreed < (len(unprompted) if anchor is None else agreement(unprompted, prompt)):
                    return None
        except (TemplateFailure, LookupError):
            return None
        return (anchor or 0) + agreed

    def _end(self, index: int) -> int:
        if index == len(self._messages) - 1:
            return len(self._text.removesuffix(self._template.unasked_prompt))
        for messages, anchor in self._attempts(index):
            try:
                turn = self._tail(messages[: index + 1], anchor).removesuffix(self._template.unasked_prompt)
            except (TemplateFailure, LookupError):
                continue
            agreed = agreement(turn, self._text[anchor or 0 :])
            end = (anchor or 0) + agreed
            if not turn[agreed:].strip():
                return self._with_stop(end)
            # A conversation may end with a tag that its earlier turns lack, or have another in place of.
            if anchor is not None and re.fullmatch(rf"\s*({TAG})\s*", turn[agreed:]):
                return self._after_space(self._with_stop(end))
        raise self._lost("ends", index)

    def _with_stop(self, end: int) -> int:
        """A turn that has no end token of its own ends with the special token that follows it."""
        stops = self._template.special_texts
        own = self._template.ending.strip()
        if self._text[:end].rstrip().endswith((*stops, own) if own else stops):
            return end
        following = self._after_space(end)
        return max(
            (following + len(stop) for stop in stops if self._text.startswith(stop, following)), default=end
        )

    def _after_space(self, position: int) -> int:
        return len(self._text) - len(self._text[position:].lstrip())

    def _attempts(self, index: int) -> Iterator[tuple[list[Message], int | None]]:
        """The messages as they are, and then with an anchor in this one, and its place in the whole text."""
        yield self._messages, None
        if self._all_anchored is None:
            messages = [anchored(message, at, 0) for at, message in enumerate(self._messages)]
            self._all_anchored = messages, self._anchors_in(messages)
        messages, positions = self._all_anchored
        if index in positions:
            yield messages, positions[index]
        for place, in_call in [(0, True), *((place, False) for place in range(4))]:
            messages = self._with(index, anchored(self._messages[index], index, place, in_call))
            if (position := self._anchors_in(messages).get(index)) is not None:
                yield messages, position

    def _with(self, index: int, message: Message) -> list[Message]:
        return [*self._messages[:index], message, *self._messages[index + 1 :]]

    def _anchors_in(self, messages: list[Message]) -> dict[int, int]:
        """None count if they have changed anything else in the text."""
        try:
            text, positions = without_anchors(self._template.render(messages, self._variables))
        except TemplateFailure:
            return {}
        return positions if text == self._text else {}

    def _tail(self, messages: list[Message], anchor: int | None, prompting: bool = False) -> str:
        """Their text, from the last one's anchor on if they have anchors."""
        text = self._template.render(messages, self._variables, prompting)
        if anchor is None:
            return text
        text, positions = without_anchors(text)
        return text[positions[len(messages) - 1] :]

    @staticmethod
    def _lost(edge: str, index: int) -> Refusal:
        return Refusal(
            f"cannot tell where message {index + 1} {edge} in the chat template's text; set "
            "chat_template_path to a template with {% generation %} marks around the assistant's turns"
        )
