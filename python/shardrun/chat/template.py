"""A chat template, in the Jinja environment that transformers gives it."""

import json
import re
from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from typing import Any

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

Message = dict[str, Any]
Span = tuple[int, int]

# These noncharacters stand around the output of a generation block, until its place has been read off.
OPENING = "\ufdd0\ufdef\ufdd0"
CLOSING = "\ufdd0\ufdef\ufdd1"
# Such as <|im_end|>, [INST] or <｜User｜>.
TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
# The texts of a trial chat. A template that changes the case of letters leaves them alone.
QUESTION = "40172 95"
REPLY = "58361 27"


class Refusal(Exception):
    """A row or a template cannot be used. The message is for the user."""


class TemplateFailure(Refusal):
    """The template raised an error."""


class GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks what the assistant writes."""

    tags = {"generation"}
    shows_marks = False

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("enclose"), [], [], body).set_lineno(line)

    def enclose(self, caller: Callable[[], str]) -> str:
        return OPENING + caller() + CLOSING if self.shows_marks else caller()


def to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter would escape HTML and sort the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def raise_exception(message: str) -> None:
    raise jinja2.TemplateError(message)


def as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


class Template:
    def __init__(
        self, source: str, named_tokens: dict[str, str], special_texts: list[str], today: datetime
    ) -> None:
        """`named_tokens` are variables such as eos_token. `special_texts` spell all the special tokens."""
        self.special_texts = tuple(special_texts)
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = to_json
        environment.globals["raise_exception"] = raise_exception
        environment.globals["strftime_now"] = lambda format: today.strftime(format)
        try:
            tree = environment.parse(source)
            self.has_marks = any(
                node.name == "enclose" for node in tree.find_all(jinja2.nodes.ExtensionAttribute)
            )
            self._compiled = environment.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise Refusal(f"is not valid Jinja, at line {error.lineno}: {error.message}") from None
        self._tag: Any = environment.extensions[GenerationTag.identifier]
        self._words = set(re.findall(r"\w+", source))
        self._variables = {"tools": None, "documents": None, **named_tokens}

    def mentions(self, name: str) -> bool:
        return name in self._words

    def render(self, messages: list[Message], variables: dict[str, Any], prompting: bool = False) -> str:
        """With `prompting`, the text ends with the words that ask the assistant to answer."""
        try:
            text: str = self._compiled.render(
                self._variables | variables, messages=messages, add_generation_prompt=prompting
            )
        except Exception as error:
            raise TemplateFailure(f"the chat template fails: {error}") from None
        return text

    def marked_spans(self, messages: list[Message], variables: dict[str, Any], text: str) -> list[Span]:
        """Where the generation blocks are in `text`, which is what the messages render to."""
        self._tag.shows_marks = True
        try:
            pieces = re.split(f"({OPENING}|{CLOSING})", self.render(messages, variables))
        finally:
            self._tag.shows_marks = False
        if "".join(pieces[::2]) != text:
            raise Refusal(
                "the chat template changes the text of a generation block after it has been written"
            )
        spans, starts, position = [], [], 0
        for piece, mark in zip(pieces[::2], pieces[1::2], strict=False):
            position += len(piece)
            if mark == OPENING:
                starts.append(position)
            elif starts:
                spans.append((starts.pop(), position))
        return sorted(spans)

    def _sample(self, wrap: Callable[[str], Any], answered: bool = True) -> str:
        messages = [
            {"role": "user", "content": wrap(QUESTION)},
            {"role": "assistant", "content": wrap(REPLY)},
        ]
        try:
            return self.render(messages if answered else messages[:1], {})
        except TemplateFailure:
            return ""

    @cached_property
    def takes_strings(self) -> bool:
        return REPLY in self._sample(str)

    @cached_property
    def takes_parts(self) -> bool:
        """Others drop a list of parts, or print it as Python would."""
        text = self._sample(as_parts)
        return QUESTION in text and REPLY in text and not re.search(f"['\"]({QUESTION}|{REPLY})['\"]", text)

    def _wrap(self, text: str) -> Any:
        return text if self.takes_strings or not self.takes_parts else as_parts(text)

    @cached_property
    def _after_answer(self) -> str:
        text = self._sample(self._wrap)
        if text and REPLY not in text:
            raise Refusal("leaves out the assistant's answer, so there is nothing to learn")
        return text.rpartition(REPLY)[2]

    @cached_property
    def unasked_prompt(self) -> str:
        """The generation prompt of a template that always writes one, as an early one of Llama 3.1 does."""
        rest = re.sub(rf"\A\s*({TAG})?\s*", "", self._after_answer)
        # The last tag of an answer may have such a word too, but then it does not follow a question.
        is_prompt = re.search("assistant|model", rest, re.IGNORECASE) and self._sample(
            self._wrap, answered=False
        ).endswith(rest)
        return rest if is_prompt else ""

    @property
    def ending(self) -> str:
        """What ends the last answer."""
        return self._after_answer.removesuffix(self.unasked_prompt)
