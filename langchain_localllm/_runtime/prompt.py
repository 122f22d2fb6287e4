"""A prompt as a sequence of parts: runs of tokens, and media such as images."""

from collections.abc import Sequence
from dataclasses import dataclass

from .images import Image


@dataclass(frozen=True)
class Media:
    """A part that the engine embeds by itself, and so prefills in one piece."""

    digest: str
    """Of its content, since every image has the same placeholder tokens."""
    placeholders: Sequence[int]
    image: Image
    chunk: int = 0
    """Which part of the image it is, where the engine cuts one up."""
    saved_positions: int = 0
    """With M-RoPE, it takes this many fewer positions than tokens."""


Part = Sequence[int] | Media
CacheKey = int | str
"""What the prefix cache compares at one index: a token, or the digest of a `Media`."""


class Prompt:
    def __init__(self, *parts: Part, preamble: int = 0) -> None:
        """Other prompts are likely to begin with the first `preamble` tokens too."""
        self.parts, self.preamble = parts, preamble
        self.tokens: list[int] = []
        self.cache_keys: list[CacheKey] = []
        self.media: dict[range, Media] = {}
        for part in parts:
            if isinstance(part, Media):
                self.media[range(len(self), len(self) + len(part.placeholders))] = part
                self.tokens += part.placeholders
                self.cache_keys += [part.digest] * len(part.placeholders)
            else:
                self.tokens += part
                self.cache_keys += part

    def __len__(self) -> int:
        return len(self.tokens)

    def unsplittable_at(self, index: int) -> range:
        """The media that a cut at `index` would split, or else the empty range there."""
        inside = (span for span in self.media if span.start < index < span.stop)
        return next(inside, range(index, index))

    def media_at(self, index: int) -> Media | None:
        return next((media for span, media in self.media.items() if index in span), None)

    def piece_end(self, start: int, wanted: int) -> int:
        """Where a pass from `start` ends: it holds one whole `Media`, or only text."""
        span = next((span for span in self.media if span.stop > start), range(wanted, wanted))
        return span.stop if start in span else min(wanted, span.start)

    @property
    def shifts(self) -> list[tuple[int, int]]:
        """For `position_of`: where media end, and how many positions each has saved."""
        return [(span.stop, media.saved_positions) for span, media in self.media.items()]


def position_of(index: int, shifts: Sequence[tuple[int, int]]) -> int:
    return index - sum(saved for end, saved in shifts if end <= index)
