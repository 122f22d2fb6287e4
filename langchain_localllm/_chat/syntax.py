"""How a model writes a reply, as data. One record drives the writer, the parser and the grammar."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

ID = "\x00"
"""In a literal, stands for a call's nine-character id."""
INDEX = "\x01"
"""In a literal, stands for a call's number."""

MARKER = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
"""What the tokens that structure a conversation look like."""

ATOM = re.compile(rf"{MARKER}|\w+|.", re.DOTALL)
"""The smallest pieces into which markup is ever split."""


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
    """From the end of a key to the start of a string."""
    json_open: str
    """The same for other values. Where they are equal, only the schema tells a value's type."""
    value_close: str
    separator: str = ""


ArgumentSyntax = JsonArguments | PythonArguments | BraceArguments | TaggedArguments


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """section_open (call_open NAME name_close ARGUMENTS call_close) separator ... section_close"""

    section_open: str = ""
    call_open: str = ""
    name_close: str = ""
    arguments: ArgumentSyntax = JsonArguments()
    call_close: str = ""
    separator: str = ""
    section_close: str = ""
    parallel: bool = True
    only_at_start: bool = False
    wrapper: tuple[str, str] = ("", "")
    """Markers that may stand before and after each call."""

    @property
    def opening(self) -> str:
        return (self.section_open + self.call_open).lstrip()

    @property
    def trigger(self) -> str:
        """The text that begins calls anywhere in prose. Empty if calls must open the answer."""
        if self.only_at_start:
            return ""
        if marker := re.match(MARKER, self.opening):
            return marker[0]
        trigger = re.split(f"[{{{ID}{INDEX}]", self.opening)[0].rstrip()
        # A bracket or a code fence is too common in prose to mean a call.
        return "" if trigger.startswith(("[", "`")) else trigger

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
    def after_name(self) -> str:
        """What always follows the name."""
        match self.arguments:
            case PythonArguments():
                return self.name_close + "("
            case TaggedArguments():
                return self.name_close
            case _:
                return self.name_close + "{"


@dataclass(frozen=True)
class Span:
    """The markers around a part of a reply."""

    open: str
    close: str


@dataclass(frozen=True, kw_only=True)
class ReplySyntax:
    """A reply is optional reasoning, then text or calls or both."""

    reasoning: Span | None = None
    text_open: str = ""
    text_open_is_required: bool = False
    preamble: Span | None = None
    """What opens and closes text that comes before a call, where it is not simply prose."""
    hidden: tuple[str, ...] = ()
    """Markers that may stand in the text, and are no part of it. The first may close it."""
    calls: tuple[CallSyntax, ...] = ()
    """The accepted ways to write calls. Past calls are written in the first."""
    stops: tuple[str, ...] = ()
    """What ends the turn, beside the model's own end tokens."""

    @property
    def answer_closer(self) -> str:
        return self.hidden[0] if self.hidden else ""

    def call_openings(self, names: Sequence[str]) -> tuple[str, ...]:
        """Return the texts with which a call to one of these tools can begin."""
        heads = (
            call.opening + name if call.is_known_by_name else call.head
            for call in self.calls
            for name in names
        )
        return tuple(dict.fromkeys(heads))

    def literals(self) -> str:
        """All of the markup, in which to look for a vocabulary's markers."""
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
    """Where the prompt has left off."""

    reasoning: Literal["open", "possible", "over"] = "possible"
    needs_space: bool = False
    """Whether whitespace at the start of the reply only separates it from the prompt."""
    in_text: bool = False
    """Whether the reply continues a message."""

    @classmethod
    def after(cls, prompt: str, syntax: ReplySyntax) -> ReplyStart:
        start = cls(needs_space=bool(prompt) and not prompt[-1].isspace())
        if not syntax.reasoning:
            return replace(start, reasoning="over")
        end = prompt.rstrip()
        if end.endswith(syntax.reasoning.open.strip()):
            return replace(start, reasoning="open")
        closer = syntax.reasoning.close.strip()
        # Where the closer ends as every generation prompt does, that shows nothing.
        is_over = re.fullmatch(r"\S+[>\]]", closer) and end.endswith(closer)
        return replace(start, reasoning="over" if is_over else "possible")
