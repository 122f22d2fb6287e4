"""Refuses a grammar on which llguidance would overflow its stack, and so end the process."""

import json
import re
from contextlib import suppress

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._common.graphs import longest_chain

from .limits import check_schema_size

_LONGEST_CHAIN = 1000
_PIECE = re.compile(
    r'"(?:[^"\\\n]|\\.)*"|//[^\n]*|#[^\n]*|/(?:[^/\\]|\\.)+/|%json\s*(?=\{)'
    r"|(?P<head>(?:^|(?<=\{))[ \t]*[!?]?(?P<rule>[\w-]+)"
    r"(?:::_)?(?:\.\d+)?(?:\[[^\]\n]*\])?\s*(?::(?!:)|::=))"
    r"|(?P<name>[\w-]+)",
    re.MULTILINE,
)


def check_grammar_depth(source: str) -> None:
    references: dict[str, set[str]] = {}
    used: set[str] = set()
    at = 0
    while piece := _PIECE.search(source, at):
        at = piece.end()
        if piece["rule"]:
            used = references.setdefault(piece["rule"], set())
        elif piece["name"]:
            used.add(piece["name"])
        elif piece[0].startswith("%json"):
            with suppress(ValueError, RecursionError):  # llguidance then refuses it too.
                schema, at = json.JSONDecoder().raw_decode(source, at)
                check_schema_size(schema)
    if longest_chain(references) > _LONGEST_CHAIN:
        raise ModelInvalidRequestError(
            f"This grammar cannot be enforced: its rules lead through more than {_LONGEST_CHAIN:,} "
            "others in a row. Write repetition with * or {n}, or simplify the schema."
        )
