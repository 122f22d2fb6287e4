"""Keeps users' text text on its way through a template.

Before rendering, each character of that text that could begin a marker gets a flag after it.
The template then cannot mistake it for markup. Afterwards the flags are taken out, and the
tokenizer is told to cut at each one that stood inside a marker, so that it spells the marker.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from langchain_localllm._runtime.vocabulary import any_of

ESCAPE = "\u2e36"  # Printable, so that it survives repr() and tojson in a template.
_ITSELF = ESCAPE + "="
_FLAG = ESCAPE + "~"
GLUE = ESCAPE + "^"
"""Removes the whitespace that the template has put before it."""
END = ESCAPE + "$"
"""Ends the prompt, whatever the template puts after it."""

_CODES = re.compile(f"({any_of([_ITSELF, _FLAG, GLUE, END]).pattern})")


@dataclass(frozen=True)
class PromptText:
    text: str
    cuts: tuple[int, ...] = ()
    """Offsets that no token may span."""


class Escaper:
    def __init__(self, markers: Collection[str] = ()) -> None:
        self._markers = any_of(markers)
        symbols = {"<", "["} | {marker[0] for marker in markers if not marker[0].isalnum()}
        words = [marker for marker in markers if marker[0].isalnum()]
        self._risky = re.compile(f"(?={any_of([*symbols, *words]).pattern}).", re.DOTALL)

    def escape(self, value: Any) -> Any:
        """Flag a string, or every string in a JSON value."""
        if isinstance(value, str):
            return self._risky.sub(rf"\g<0>{_FLAG}", value.replace(ESCAPE, _ITSELF))
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def resolve(self, rendered: str) -> PromptText:
        parts: list[str] = []
        flags: list[int] = []
        length = 0
        pieces = _CODES.split(rendered)
        for piece, code in zip(pieces[::2], [*pieces[1::2], END], strict=True):
            parts.append(
                piece.rstrip() if code == GLUE else piece + ESCAPE if code == _ITSELF else piece
            )
            length += len(parts[-1])
            if code == _FLAG:
                flags.append(length)
            elif code == END:
                break
        text = "".join(parts)
        return PromptText(text, tuple(at for at in flags if self._markers.match(text, at - 1)))
