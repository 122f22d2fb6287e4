"""A prompt as a sequence of parts: runs of tokens, and media such as images."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Media:
    """A part that the engine embeds by itself, and so prefills in one piece."""

    digest: str
    """Of its content, since every image has the same placeholder tokens."""
    placeholders: Sequence[int]


CacheKey = int | str
"""What the prefix cache compares at one position: a token, or the digest of a `Media`."""


class Prompt:
    def __init__(self, *parts: Sequence[int] | Media, preamble: int = 0) -> None:
        """Other prompts are likely to begin with the first `preamble` tokens too."""
        self.parts, self.preamble = parts, preamble
        self.tokens: list[int] = []
        self.cache_keys: list[CacheKey] = []
        self._media_spans: list[range] = []
        for part in parts:
            if isinstance(part, Media):
                self._media_spans.append(range(len(self), len(self) + len(part.placeholders)))
                self.tokens += part.placeholders
                self.cache_keys += [part.digest] * len(part.placeholders)
            else:
                self.tokens += part
                self.cache_keys += part

    def __len__(self) -> int:
        return len(self.tokens)

    def unsplittable_at(self, position: int) -> range:
        """The media that a cut at `position` would split, or else the empty range there."""
        inside = (span for span in self._media_spans if span.start < position < span.stop)
        return next(inside, range(position, position))
