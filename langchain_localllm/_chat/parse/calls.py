"""Reads a section of calls, and tells those that may run from those that may not."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from langchain_localllm._runtime.vocabulary import any_of

from ..schema.schema import Schema
from ..syntax import CallSyntax
from ..turns import Call
from .arguments import read_arguments, read_json_object
from .cursor import Cursor, MalformedError

ANY_NAME = r"[\w./-]{1,128}"

Schemas = Mapping[str, Schema]


@dataclass(frozen=True)
class InvalidCall:
    name: str | None
    text: str
    reason: str


@dataclass
class Section:
    calls: list[Call | InvalidCall] = field(default_factory=list)
    end: int = 0
    """How far the text made sense."""
    is_broken: bool = False
    """Whether the last call took all the remaining text with it."""
    is_closed: bool = False


def read_section(text: str, syntaxes: Sequence[CallSyntax], schemas: Schemas | None) -> Section:
    """Read the calls that `text` begins with. Without `schemas`, any call is a valid one."""
    readings = [_SectionReader(text, syntax, schemas).read() for syntax in syntaxes]
    return max(readings, key=lambda section: (not section.is_broken, section.end))


class _SectionReader:
    def __init__(self, text: str, syntax: CallSyntax, schemas: Schemas | None) -> None:
        self._cursor = Cursor(text)
        self._syntax = syntax
        self._schemas = schemas
        self._names = re.compile(rf"(?:{any_of(schemas or ()).pattern})(?![\w./-])|{ANY_NAME}")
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
                self._read_call()
        self._section.is_closed = cursor.take(syntax.section_close)
        if not self._section.is_closed:
            if not cursor.ends_within(syntax.section_close):
                raise MalformedError(f"expected {syntax.section_close.strip()!r}")
            cursor.position = len(cursor.text)

    def _sees_another(self) -> bool:
        opening = self._syntax.separator + self._syntax.call_open
        return bool(opening.strip()) and self._cursor.sees(opening)

    def _read_call(self) -> None:
        call = self._read_in_another_key_order() or self._read_in_order()
        text = self._cursor.text[self._start : self._cursor.position].strip()
        problem = self._problem_with(call)
        self._section.calls.append(InvalidCall(call.name, text, problem) if problem else call)
        self._start, self._name = self._cursor.position, None

    def _read_in_order(self) -> Call:
        syntax, cursor = self._syntax, self._cursor
        cursor.expect(syntax.call_open)
        self._name = cursor.match(self._names)
        if self._name is None:
            raise MalformedError("expected a tool's name")
        cursor.expect(syntax.name_close)
        arguments = read_arguments(syntax.arguments, cursor, (self._schemas or {}).get(self._name))
        cursor.expect(syntax.call_close)
        return Call(self._name, arguments)

    def _read_in_another_key_order(self) -> Call | None:
        """Where a call is one JSON object, its keys may come in any order, and ids be left out."""
        syntax = self._syntax
        before = re.fullmatch(r'([^{]*)\{.*"(\w+)":\s*"', syntax.call_open, re.DOTALL)
        between = re.fullmatch(r'",.*"(\w+)":\s*', syntax.name_close, re.DOTALL)
        ahead = Cursor(self._cursor.text, self._cursor.position)
        if not (before and between and ahead.take(before[1])):
            return None
        try:
            fields = read_json_object(ahead)
            ahead.expect(syntax.call_close.partition("}")[2])
        except MalformedError:
            return None
        name, arguments = fields.get(before[2]), fields.get(between[1])
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            return None
        self._cursor.position = ahead.position
        return Call(name, arguments)

    def _problem_with(self, call: Call) -> str | None:
        if self._schemas is None:
            return None
        if call.name not in self._schemas:
            return f"there is no tool named {call.name!r}"
        return self._schemas[call.name].problem_with(call.arguments)
