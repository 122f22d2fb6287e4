"""Constraints on an answer: a JSON Schema, or Lark made from a regex, choices or a grammar."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._runtime.vocabulary import check_text

from ..call_writer import to_json
from .grammar_limits import check_grammar_depth
from .schema import Schema
from .tools import schema_of


@dataclass(frozen=True)
class JsonAnswer:
    schema: Schema
    is_checked_by_caller: bool = False

    def __post_init__(self) -> None:
        if not self.schema.shape.forms:
            raise ModelInvalidRequestError(
                "No value fits this schema. Look for rules that contradict each other, such as a "
                "minimum above the maximum."
            )

    @classmethod
    def from_response_format(cls, response_format: Any) -> JsonAnswer | None:
        """Read OpenAI's `response_format` or a bare schema. Return None for plain text."""
        kind = response_format.get("type") if isinstance(response_format, Mapping) else None
        if kind == "text":
            return None
        if kind == "json_object":
            source = response_format.get("schema") or {"type": "object"}
            return cls(Schema.of(schema_of({"schema": source})))
        if kind != "json_schema":
            return cls(Schema.of(schema_of(response_format)))
        inner = response_format.get("json_schema")
        source = inner.get("schema") if isinstance(inner, Mapping) else None
        if not isinstance(source, Mapping):
            raise ModelInvalidRequestError(
                'This response_format has no schema. Write {"type": "json_schema", '
                '"json_schema": {"name": ..., "schema": {...}}}.'
            )
        schema = Schema.of(schema_of({"schema": source}))
        return cls(schema, bool(response_format.get(CHECKED_BY_CALLER)))

    def problem_with(self, text: str) -> str | None:
        """Return why `text` is not JSON that fits the schema, or None if it is."""
        try:
            return self.schema.problem_with(json.loads(text))
        except (ValueError, RecursionError) as error:
            return f"it is not JSON: {error}"


CHECKED_BY_CALLER = "_checked_by_caller"
"""A `response_format` key that skips our validation, since the caller's parser validates."""


@dataclass(frozen=True)
class LarkAnswer:
    source: str

    def __post_init__(self) -> None:
        check_text(self.source)
        check_grammar_depth(self.source)

    @classmethod
    def from_regex(cls, pattern: str) -> LarkAnswer:
        from llguidance import regex_to_lark

        check_text(pattern)
        # The whole reply must match, so anchors add nothing, and llguidance refuses them.
        bare = re.sub(r"^\^|(?<!\\)\$$", "", pattern)
        return cls(f"start: /{regex_to_lark(bare)}/")

    @classmethod
    def from_choices(cls, choices: Sequence[str]) -> LarkAnswer:
        return cls(f"start: CHOICE\nCHOICE: {' | '.join(map(to_json, choices))}")

    @classmethod
    def from_grammar(cls, grammar: str) -> LarkAnswer:
        """Read Lark, or convert GBNF, which is recognised by its `root ::=` rule."""
        from llguidance import gbnf_to_lark

        check_text(grammar)
        text = "\n".join(re.split(r"\r?\n", grammar.removeprefix("\ufeff")))
        if not re.search(r"^\s*root\s*::=", text, re.MULTILINE):
            return cls(text)
        check_grammar_depth(text)  # Converting it takes time that grows with its depth.
        try:
            lark = gbnf_to_lark.gbnf_to_lark(text)
        except Exception as error:  # It raises a bare Exception for some mistakes.
            raise ModelInvalidRequestError(f"`grammar` is not valid GBNF: {error!s:.300}") from None
        return cls(lark)


Answer = JsonAnswer | LarkAnswer
