"""Keeps users' text from becoming markup on its way through a template.

Before rendering, each character of that text that could begin a marker gets a flag after it.
The template then cannot mistake it for markup. Afterwards the flags are taken out, and the
tokenizer is told to cut at each one that stood inside a marker, so that it spells the marker.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from functools import partial
from numbers import Number
from typing import Any

from langchain_localllm._runtime.images import Image
from langchain_localllm._runtime.vision import PromptText
from langchain_localllm._runtime.vocabulary import any_of

ESCAPE = "\u2e36"  # Printable, so that it survives repr() and tojson in a template.
_ITSELF = ESCAPE + "="
_FLAG = ESCAPE + "~"
GLUE = ESCAPE + "^"
"""Removes the whitespace that the template has put before it."""
END = ESCAPE + "$"
"""Ends the prompt, whatever the template puts after it."""

IMAGE = re.compile(ESCAPE + "#[0-9]{3}")
"""Stands for an image, by its number."""
_CODES = re.compile(f"({any_of([_ITSELF, _FLAG, GLUE, END]).pattern}|{IMAGE.pattern})")


def image_code(number: int) -> str:
    return f"{ESCAPE}#{number:03}"


def with_flagged_keys(value: Any) -> Any:
    """Put a flag before each key in a value, for a template that writes keys as tags."""
    if isinstance(value, Mapping):
        return {f"{_FLAG}{key}": with_flagged_keys(item) for key, item in value.items()}
    return [with_flagged_keys(item) for item in value] if isinstance(value, list) else value


class _EscapedObject:
    """A proxy for any other object, which escapes whatever a template gets out of it."""

    def __init__(self, value: Any, escape: Callable[[Any], Any]) -> None:
        self.__value, self.__escape = value, escape

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.__escape(getattr(self.__value, name))

    def __getitem__(self, key: Any) -> Any:
        return self.__escape(self.__value[key])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__escape(self.__value(*args, **kwargs))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__escape, self.__value)

    def __len__(self) -> int:
        return len(self.__value)

    def __bool__(self) -> bool:
        return bool(self.__value)

    def __str__(self) -> str:
        return str(self.__escape(str(self.__value)))

    def __repr__(self) -> str:
        return str(self.__escape(repr(self.__value)))


class Escaper:
    """Flags untrusted text before rendering, and turns the flags into token cuts afterwards."""

    def __init__(self, markers: Collection[str] = ()) -> None:
        self._markers = any_of(markers)
        symbols = {"<", "["} | {marker[0] for marker in markers if not marker[0].isalnum()}
        words = [marker for marker in markers if marker[0].isalnum()]
        self._risky = re.compile(f"(?={any_of([*symbols, *words]).pattern}).", re.DOTALL)

    def escape(self, value: Any, *, mends: bool = False) -> Any:
        """Flag all text in a value. `mends` replaces a lone surrogate with U+FFFD."""
        escape = partial(self.escape, mends=mends)
        if isinstance(value, str):
            text = (
                value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
                if mends
                else value
            )
            return self._risky.sub(rf"\g<0>{_FLAG}", text.replace(ESCAPE, _ITSELF))
        if isinstance(value, Mapping):
            keys = (key if isinstance(key, str | int | float | None) else str(key) for key in value)
            return dict(zip(map(escape, keys), map(escape, value.values()), strict=True))
        if isinstance(value, list | tuple | Set):
            return [escape(item) for item in value]
        return value if isinstance(value, Number | None) else _EscapedObject(value, escape)

    def resolve(
        self, rendered: str, images: Sequence[Image] = (), placeholder: str = ""
    ) -> PromptText:
        """Remove the codes from a rendering, and return its text, token cuts and images."""
        parts: list[str] = []
        flags: list[int] = []
        placed: list[tuple[int, Image]] = []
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
            elif IMAGE.match(code):
                placed.append((length, images[int(code[-3:])]))
                parts.append(placeholder)
                length += len(placeholder)
        text = "".join(parts)
        # A flag follows a marker's first character, or the "</" before a key.
        starts = {at: at - 2 if text.endswith("</", 0, at) else at - 1 for at in flags}
        cuts = tuple(at for at, start in starts.items() if self._markers.match(text, start))
        return PromptText(text, cuts, tuple(placed))
