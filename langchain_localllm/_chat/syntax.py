"""The syntax of a model's reply, as one record for the call writer, the parser and the grammar."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

ID = "\x00"
"""In a literal, stands for a call's nine-character id."""
INDEX = "\x01"
"""In a literal, stands for a call's number."""
NAME = "\x02"
"""In a literal, stands for the tool's name, where a call repeats it."""

MARKER = (
    r"<[^<>\s\x00-\x02]+>"
    r"|\[/?[A-Z_]+(?: [A-Z_]+)*\]"
    r"|\][<\]~!]+\w+(?:\[>)?[\[\]]|\[\w+~\["  # Brackets that face outwards
)
"""The pattern of a token that structures a conversation, such as `<|im_end|>` or `[INST]`."""

MULTI_TOKEN_TAG = rf"(?:{MARKER})\s*\w[\w ]*(?:{MARKER})"
"""The pattern of a name between two markers, such as `<|open|>think<|sep|>`."""

ATOM = re.compile(rf"{MARKER}|\w+|.", re.DOTALL)
"""Matches the smallest unit of markup: a marker, a word or one other character."""

_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}


def first_marker(text: str) -> str:
    """Return the marker that `text` begins with, after any whitespace, or ""."""
    return match[0] if (match := re.match(MARKER, text.lstrip())) else ""


def json_type(value: Any) -> str:
    """Return the name that JSON Schema has for the type of a decoded value."""
    return "null" if value is None else _JSON_TYPES.get(type(value), "object")


@dataclass(frozen=True)
class Span:
    """The markers around a part of a reply."""

    open: str
    close: str


@dataclass(frozen=True)
class JsonArguments:
    """`{"city": "Oslo"}`"""

    comma: str = ", "
    colon: str = ": "
    multiline: bool = False


@dataclass(frozen=True)
class PythonArguments:
    """`(city="Oslo")`"""


@dataclass(frozen=True)
class BraceArguments:
    """`{city:<|"|>Oslo<|"|>}`: bare keys, and strings between a marker, with no escapes."""

    quote: str


@dataclass(frozen=True)
class TaggedArguments:
    """`<parameter=city>Oslo</parameter>`: strings as they are, and other values as JSON."""

    key_open: str
    string_open: str
    """The text between a key and a string."""
    json_open: str
    """The text between a key and any other value."""
    value_close: str
    separator: str = ""
    typed_opens: tuple[tuple[str, str], ...] = ()
    """Each JSON type whose tag names it, with the text that replaces `json_open`."""
    key_escapes: tuple[tuple[str, str], ...] = ()
    """Each character that is escaped in a key, with its escape."""
    verbatim: Span | None = None
    """Markers that may enclose a string and are no part of it, as XML's CDATA does."""

    @property
    def is_untyped(self) -> bool:
        """Whether a string and another value open alike, so that only the schema tells them."""
        return self.string_open == self.json_open

    def open_for(self, kind: str) -> str:
        """Return the text between a key and a value of this JSON type."""
        return dict(self.typed_opens, string=self.string_open).get(kind, self.json_open)

    def escape_key(self, key: str) -> str:
        return key.translate({ord(character): escape for character, escape in self.key_escapes})

    def unescape_key(self, key: str) -> str:
        for character, escape in reversed(self.key_escapes):
            key = key.replace(escape, character)
        return key


@dataclass(frozen=True)
class ElementArguments:
    """`<city>Oslo</city>`: each key is the name of a tag."""

    prefix: str = ""
    """The namespace token before each opening and closing tag."""
    suffix: str = ""
    """The whitespace after each element."""
    item: str = ""
    """The tag of an array's items. If it is empty, arrays and objects are written as JSON."""
    omits_null: bool = False
    """Whether a key whose value is null is left out."""

    def element(self, name: str, content: str) -> str:
        return f"{self.prefix}<{name}>{content}{self.prefix}</{name}>{self.suffix}"


ArgumentSyntax = (
    JsonArguments | PythonArguments | BraceArguments | TaggedArguments | ElementArguments
)


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """The syntax of a section of tool calls.

    Its layout is `section_open`, the calls with `separator` between them, and `section_close`. Each
    call is `call_open`, the tool's name, `name_close`, the arguments and `call_close`.
    """

    section_open: str = ""
    call_open: str = ""
    name_close: str = ""
    arguments: ArgumentSyntax = JsonArguments()
    call_close: str = ""
    separator: str = ""
    section_close: str = ""
    parallel: bool = True
    only_at_start: bool = False
    """Whether calls can begin only where the answer or a channel does, and not inside prose."""
    wrapper: tuple[str, str] = ("", "")
    """Markers that may stand before and after each call."""
    first_index: int = 0
    """The number of the first call, where calls are numbered."""

    def for_tool(self, name: str) -> CallSyntax:
        """Return this syntax with the tool's name wherever a call repeats it."""
        name_close, call_close = (s.replace(NAME, name) for s in (self.name_close, self.call_close))
        return replace(self, name_close=name_close, call_close=call_close)

    @property
    def opening(self) -> str:
        """The text before the first tool's name."""
        return (self.section_open + self.call_open).lstrip()

    @property
    def trigger(self) -> str:
        """The text that begins calls anywhere in prose. Empty if calls must open the answer."""
        if self.only_at_start:
            return ""
        if marker := re.match(rf"{MULTI_TOKEN_TAG}|{MARKER}|\S*(?:{MARKER})(?=\s)", self.opening):
            return marker[0]
        trigger = re.split(f"[{{{ID}{INDEX}]", self.opening)[0].rstrip()
        # A bracket or a code fence is too common in prose to mean a call.
        return "" if trigger.startswith(("[", "`")) or trigger == "<" else trigger

    @property
    def head(self) -> str:
        """The fixed text with which every call opens."""
        return self.trigger or self.opening.split(ID)[0].split(INDEX)[0]

    @property
    def closer(self) -> str:
        """The last marker of a section of calls, if it ends in one."""
        found = re.search(rf"(?:{MARKER})$", (self.call_close + self.section_close).rstrip())
        return found[0] if found else ""

    @property
    def is_known_by_name(self) -> bool:
        """Whether only a tool's name tells a call from prose."""
        return not self.trigger and not re.search(r"\w", self.opening)

    @property
    def is_named_header(self) -> bool:
        """Whether a call opens a channel with fixed text and then the tool's name."""
        return self.only_at_start and self.head == self.opening

    @property
    def after_name(self) -> str:
        """The fixed text that follows the tool's name."""
        match self.arguments:
            case PythonArguments():
                return self.name_close + "("
            case TaggedArguments() | ElementArguments():
                return self.name_close
            case _:
                return self.name_close + "{"


@dataclass(frozen=True, kw_only=True)
class ReplySyntax:
    """A reply is optional reasoning, then text or calls or both."""

    reasoning: Span | None = None
    closes_unopened: bool = False
    """Whether a reply without reasoning begins with the reasoning's closing marker."""
    text_open: str = ""
    """The marker before the answer."""
    text_open_is_required: bool = False
    preamble: Span | None = None
    """The markers around text that precedes a call, if that text has a channel."""
    hidden: tuple[str, ...] = ()
    """Markers that the parser removes from the text. The first one may close the answer."""
    calls: tuple[CallSyntax, ...] = ()
    """The accepted ways to write calls. Past calls are written in the first."""
    space_after_calls: str = ""
    """Whitespace that the template puts between the last call and the end of the turn."""
    turn_close: str = ""
    """Markup that may follow the text or the calls, just before the turn's end token."""
    stops: tuple[str, ...] = ()
    """The markers or strings that end the turn, beside the model's own end tokens."""

    @property
    def answer_closer(self) -> str:
        """The marker that may close the answer, or an empty string."""
        return self.hidden[0] if self.hidden else ""

    def call_openings(self, names: Sequence[str]) -> tuple[str, ...]:
        """Return the texts with which a call to one of these tools can begin."""
        # A header such as "to=" also opens other channels, so the name must follow it.
        heads = (
            call.opening + name if call.is_known_by_name or call.is_named_header else call.head
            for call in self.calls
            for name in names
        )
        return tuple(dict.fromkeys(heads))

    @property
    def shares_text_channel(self) -> bool:
        """Whether text before a call opens as an answer does."""
        return self.preamble is not None and self.preamble.open == self.text_open

    def shadowed_calls(self, names: Sequence[str]) -> list[str]:
        """Return the openings of calls that begin as a channel does, as a call to `user` may."""
        spans = [span.open.strip() for span in (self.reasoning, self.preamble) if span]
        channels = tuple(filter(None, [self.text_open, *spans]))
        calls = [call for call in self.calls[:1] if call.only_at_start]
        heads = (c.opening + name + c.for_tool(name).name_close for c in calls for name in names)
        return [head for head in heads if head.startswith(channels)]

    def for_prompt(self, prompt: str) -> ReplySyntax:
        """Return the syntax with the variant of the reasoning tag that the prompt has opened.

        A template may have a tag for each level of effort, such as `<think>` and `<think_fast>`.
        """
        stem = self.reasoning.open.strip().removesuffix(">") if self.reasoning else ""
        variant = re.search(rf"{re.escape(stem)}(\w+>)\s*\Z", prompt[-256:]) if stem else None
        if not (self.reasoning and variant):
            return self
        markers = (self.reasoning.open, self.reasoning.close)
        return replace(self, reasoning=Span(*(text.replace(">", variant[1]) for text in markers)))

    def literals(self) -> str:
        """Return all markup as one text, in which to look for a vocabulary's markers."""
        records = [
            self,
            self.reasoning,
            self.preamble,
            *self.calls,
            *(call.arguments for call in self.calls),
        ]
        values = [value for record in records if record for value in vars(record).values()]
        return "\n".join([*self.hidden, *(value for value in values if isinstance(value, str))])


@dataclass(frozen=True)
class ReplyStart:
    """The part of the reply in which the prompt ends."""

    reasoning: Literal["open", "possible", "over"] = "possible"
    needs_space: bool = False
    """Whether whitespace at the start of the reply only separates it from the prompt."""
    in_text: bool = False
    """Whether the reply continues a message."""

    @classmethod
    def after(cls, prompt: str, syntax: ReplySyntax) -> ReplyStart:
        """Return the state in which the reply to `prompt` begins."""
        start = cls(needs_space=bool(prompt) and not prompt[-1].isspace())
        end = prompt.rstrip()
        if syntax.shares_text_channel and end.endswith(syntax.text_open.strip()):
            return cls("over", in_text=True)
        if not syntax.reasoning:
            return replace(start, reasoning="over")
        if end.endswith(syntax.reasoning.open.strip()):
            return replace(start, reasoning="open")
        closer = syntax.reasoning.close.strip()
        # A closer that ends every generation prompt does not show that reasoning is over.
        ends_any_message = syntax.preamble and syntax.preamble.close == closer
        is_marker = re.fullmatch(rf"\S+[>\]]|{MARKER}", closer) and not ends_any_message
        is_over = is_marker and end.endswith(closer)
        return replace(start, reasoning="over" if is_over else "possible")
