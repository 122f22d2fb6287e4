"""Refuses a grammar on which llguidance would overflow its stack, or work for many seconds."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._common.graphs import longest_chain

from .limits import check_schema_size

_LONGEST_CHAIN = 1000
_MOST_INLINED = 100_000
_PIECE = re.compile(
    r'"(?:[^"\\\n]|\\.)*"|//[^\n]*|#[^\n]*|/(?:[^/\\]|\\.)+/|%json\s*(?=\{)'
    r"|(?P<head>(?:^|(?<=\{))[ \t]*[!?]?(?P<rule>[\w-]+)"
    r"(?:::_)?(?:\.\d+)?(?:\[[^\]\n]*\])?\s*(?::(?!:)|::=))"
    r"|(?P<name>[\w-]+)",
    re.MULTILINE,
)


def check_grammar_depth(source: str) -> None:
    """Raise if a Lark or GBNF grammar's rules nest too deeply, or expand to too much."""
    uses: dict[str, list[str]] = {}
    used: list[str] = []
    at = 0
    while piece := _PIECE.search(source, at):
        at = piece.end()
        if piece["rule"]:
            used = uses.setdefault(piece["rule"], [])
        elif piece["name"]:
            used.append(piece["name"])
        elif piece[0].startswith("%json"):
            with suppress(ValueError, RecursionError):  # llguidance then refuses it too.
                schema, at = json.JSONDecoder().raw_decode(source, at)
                check_schema_size(schema)
    if longest_chain({rule: set(names) for rule, names in uses.items()}) > _LONGEST_CHAIN:
        raise ModelInvalidRequestError(
            f"This grammar cannot be enforced: its rules lead through more than {_LONGEST_CHAIN:,} "
            "others in a row. Write repetition with * or {n}, or simplify the schema."
        )
    _check_terminals({rule: names for rule, names in uses.items() if rule.isupper()})


def _check_terminals(uses: Mapping[str, Sequence[str]]) -> None:
    """Raise if llguidance's inlining, which can be exponential, makes a terminal too large."""
    sizes: dict[str, int] = {}
    with suppress(CycleError):  # llguidance refuses that.
        for name in TopologicalSorter(uses).static_order():
            sizes[name] = sum(1 + sizes[used] for used in uses.get(name, ()))
            if sizes[name] > _MOST_INLINED:
                raise ModelInvalidRequestError(
                    f"This grammar cannot be enforced: written out, {name} has more than "
                    f"{_MOST_INLINED:,} parts. Write repetition with * or {{n}}."
                )
