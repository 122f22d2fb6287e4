"""Lets a stop string match a control token that leaves no text."""

from dataclasses import replace

from ..request import Request
from ..vocabulary import Vocabulary, any_of

_SURROGATES = range(0xD800, 0xE000)


class HiddenControls:
    """While stops are matched, each such token is a lone surrogate, which no decoded text has."""

    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        stops = request.stopping.strings
        named = {
            text: token
            for text, token in (vocabulary.controls.items() if stops else ())
            if token not in request.spelled_controls and any(text in stop for stop in stops)
        }
        signs = dict(zip(named, map(chr, _SURROGATES), strict=False))
        self.signs = {named[text]: sign for text, sign in signs.items()}
        self._removal = dict.fromkeys(map(ord, signs.values()))
        signed = (any_of(signs).sub(lambda found: signs[found[0]], stop) for stop in stops)
        self.stopping = replace(request.stopping, strings=tuple(dict.fromkeys([*stops, *signed])))
        """The request's stop conditions, with each stop string in both spellings."""

    def without_signs(self, text: str) -> str:
        return text.translate(self._removal) if self._removal else text
