"""Lets stop strings match control tokens, which otherwise leave no text in a reply."""

from dataclasses import replace

from ..request import Request
from ..vocabulary import Vocabulary, any_of

_SURROGATES = range(0xD800, 0xE000)


class HiddenControls:
    """Gives each control token in a stop string a lone surrogate, which no decoded text has."""

    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        stops = request.stopping.strings
        named = {
            text: token
            for text, token in (vocabulary.controls.items() if stops else ())
            if token not in request.spelled_controls and any(text in stop for stop in stops)
        }
        marks = dict(zip(named, map(chr, _SURROGATES), strict=False))
        self.placeholders = {named[text]: mark for text, mark in marks.items()}
        self._removal = dict.fromkeys(map(ord, marks.values()))
        marked = (any_of(marks).sub(lambda found: marks[found[0]], stop) for stop in stops)
        self.stopping = replace(request.stopping, strings=tuple(dict.fromkeys([*stops, *marked])))
        """The request's stop conditions, with each stop string as given and with placeholders."""

    def strip(self, text: str) -> str:
        return text.translate(self._removal) if self._removal else text
