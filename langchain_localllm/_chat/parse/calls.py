"""Reads a section of calls, and checks each against the tools."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from langchain_localllm._runtime.vocabulary import any_of

from ..schema.tools import Toolset
from ..syntax import CallSyntax, JsonArguments
from ..turns import Call
from .arguments import read_arguments, read_json_object
from .cursor import Cursor, MalformedError
from .leaves import json_spans

# A colon and a word continue an MCP tool's name. A colon and a digit are Kimi's call number.
ANY_NAME = r"[\w./-]{1,128}(?::[^\W\d][\w./-]{0,128}){0,4}"


@dataclass(frozen=True)
class InvalidCall:
    """A call that must not run, with its raw text and the reason."""

    name: str | None
    text: str
    reason: str


@dataclass
class Section:
    """The result of reading a section of calls."""

    calls: list[Call | InvalidCall] = field(default_factory=list)
    end: int = 0
    """The offset at which reading stopped."""
    is_broken: bool = False
    """Whether the last call is malformed. It then holds all the remaining text."""
    is_closed: bool = False
    has_extra_keys: bool = False
    """Whether a call has keys that are no part of one, such as its result."""
    open_arguments: tuple[CallSyntax, int] | None = None
    """The syntax of a last call that is not complete, and where its arguments begin."""


def as_recovered(calls: Sequence[Call | InvalidCall]) -> list[Call | InvalidCall]:
    """Mark the valid calls as read without their usual markers."""
    return [replace(call, is_recovered=True) if isinstance(call, Call) else call for call in calls]


def read_section(text: str, syntaxes: Sequence[CallSyntax], tools: Toolset) -> Section:
    """Read the calls that `text` begins with. If no tool is bound, any call is a valid one."""
    readings = [_SectionReader(text, syntax, tools).read() for syntax in syntaxes]
    return max(readings, key=lambda section: (not section.is_broken, section.end))


class _SectionReader:
    def __init__(self, text: str, syntax: CallSyntax, tools: Toolset) -> None:
        self._cursor = Cursor(text)
        self._syntax = syntax
        self._tools = tools
        self._names = re.compile(rf"(?:{any_of(tools.schemas).pattern})(?![\w./-])|{ANY_NAME}")
        self._section = Section()
        self._start = 0
        self._name: str | None = None

    def read(self) -> Section:
        section, cursor = self._section, self._cursor
        try:
            self._read_calls()
        except (MalformedError, ValueError, SyntaxError, RecursionError) as error:
            text = cursor.text[self._start :].strip()
            section.calls.append(InvalidCall(self._name, text, f"malformed: {error}"))
            section.is_broken = True
        section.end = cursor.position
        return section

    def _read_calls(self) -> None:
        syntax, cursor = self._syntax, self._cursor
        cursor.expect(syntax.section_open)
        if not (syntax.section_close.strip() and cursor.sees(syntax.section_close)):
            self._read_call()
            while self._sees_another():
                cursor.expect(syntax.separator)
                cursor.take(syntax.wrapper[0])
                self._read_call()
        self._section.is_closed = cursor.take(syntax.section_close)
        if not self._section.is_closed:
            if not cursor.ends_within(syntax.section_close):
                raise MalformedError(f"expected {syntax.section_close.strip()!r}")
            cursor.position = len(cursor.text)

    def _sees_another(self) -> bool:
        syntax = self._syntax
        openings = (
            syntax.separator + outer + syntax.call_open for outer in ("", syntax.wrapper[0])
        )
        return any(opening.strip() and self._cursor.sees(opening) for opening in openings)

    def _read_call(self) -> None:
        start = self._cursor.position
        try:
            call = self._read_in_order()
        except MalformedError:
            if (other := self._read_in_another_key_order(start)) is None:
                raise
            call = other
        text = self._cursor.text[self._start : self._cursor.position].strip()
        problem = self._problem_with(call)
        call = replace(call, is_recovered=any(self._syntax.wrapper))
        self._section.calls.append(InvalidCall(call.name, text, problem) if problem else call)
        self._start, self._name, self._section.open_arguments = self._cursor.position, None, None

    def _read_in_order(self) -> Call:
        syntax, cursor = self._syntax, self._cursor
        cursor.expect(syntax.call_open)
        self._name = cursor.match(self._names)
        if self._name is None:
            raise MalformedError("expected a tool's name")
        syntax = syntax.for_tool(self._name)
        cursor.expect(syntax.name_close)
        self._section.open_arguments = syntax, (start := cursor.position)
        cursor.spans.clear()
        arguments = read_arguments(syntax, cursor, self._tools.schemas.get(self._name))
        written = cursor.text[start : cursor.position]
        cursor.expect(syntax.call_close)
        cursor.take(syntax.wrapper[1])
        if isinstance(syntax.arguments, JsonArguments):
            return Call(self._name, arguments, json=written.lstrip(), written=written)
        spans = {path: (a - start, b - start) for path, (a, b) in cursor.spans.items()}
        return Call(self._name, arguments, written=written, spans=spans)

    def _read_in_another_key_order(self, start: int) -> Call | None:
        """Read a call that is one JSON object, with its keys in any order and its id optional."""
        syntax = self._syntax
        before = re.fullmatch(r'([^{]*)\{.*"(\w+)":\s*"', syntax.call_open, re.DOTALL)
        between = re.fullmatch(r'",.*"(\w+)":\s*', syntax.name_close, re.DOTALL)
        ahead = Cursor(self._cursor.text, start)
        if not (before and between and ahead.take(before[1])):
            return None
        try:
            begin, fields = ahead.position, read_json_object(ahead)
            written = ahead.text[begin : ahead.position]
            ahead.expect(syntax.call_close.partition("}")[2])
        except MalformedError:
            return None
        name, arguments = fields.get(before[2]), fields.get(between[1])
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            return None
        self._cursor.position = ahead.position
        own_keys = re.findall(r'"(\w+)":', syntax.call_open + syntax.name_close + syntax.call_close)
        self._section.has_extra_keys |= bool(fields.keys() - {*own_keys, "id", "type"})
        spans = {p[1:]: span for p, span in json_spans(written).items() if p[:1] == (between[1],)}
        return Call(name, arguments, written=written, spans=spans)

    def _problem_with(self, call: Call) -> str | None:
        if not self._tools.schemas:
            return None
        if call.name not in self._tools.schemas:
            return f"there is no tool named {call.name!r}"
        if call.name not in self._tools.callable_names:
            return f"tool_choice does not allow {call.name!r}"
        return self._tools.schemas[call.name].problem_with(call.arguments)
