"""Keeps users' text text on its way through a template.

Before rendering, each character of that text that could begin a marker gets a flag in front.
The template then cannot mistake it for markup. Afterwards the flags are taken out, and the
tokenizer is told to cut wherever a marker begins at one, so that it spells the marker instead.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from langchain_localllm._runtime.vocabulary import any_of

FLAG = "\u2e36"  # Printable, so that it survives repr() and tojson in a template.
GLUE = FLAG + "\x7f"
"""Removes the whitespace that the template has put before it."""
END = FLAG + "\x04"
"""Ends the prompt, whatever the template puts after it."""

_FLAGGED = re.compile(f"{FLAG}(.)", re.DOTALL)


@dataclass(frozen=True)
class Prompt:
    text: str
    cuts: tuple[int, ...] = ()
    """Offsets that no token may span."""


class Guard:
    def __init__(self, markers: Collection[str] = ()) -> None:
        self._markers = any_of(markers)
        symbols = {FLAG, "<", "["} | {marker[0] for marker in markers if not marker[0].isalnum()}
        words = [marker for marker in markers if marker[0].isalnum()]
        self._risky = re.compile(f"(?={any_of([*symbols, *words]).pattern})")

    def protect(self, value: Any) -> Any:
        """Flag a string, or every string in a JSON value."""
        if isinstance(value, str):
            return self._risky.sub(FLAG, value)
        if isinstance(value, Mapping):
            return {self.protect(key): self.protect(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.protect(item) for item in value]
        return value

    def resolve(self, rendered: str) -> Prompt:
        parts: list[str] = []
        flagged: list[int] = []
        length = start = 0
        for match in _FLAGGED.finditer(rendered):
            before = rendered[start : match.start()]
            parts.append(before.rstrip() if match[0] == GLUE else before)
            length += len(parts[-1])
            start = len(rendered) if match[0] == END else match.end()
            if match[0] == END:
                break
            if match[0] != GLUE:
                flagged.append(length)
                parts.append(match[1])
                length += 1
        text = "".join(parts) + rendered[start:]
        return Prompt(text, tuple(at + 1 for at in flagged if self._markers.match(text, at)))
