"""A prompt as a sequence of parts: runs of tokens, and media such as images."""

from collections.abc import Sequence
from dataclasses import dataclass

from .images import Image


@dataclass(frozen=True)
class Media:
    """An image, or one tile of it. The engine embeds it itself and prefills it in one pass."""

    digest: str
    """A hash of the content for the prefix cache, as all images have the same placeholders."""
    placeholders: Sequence[int]
    image: Image
    chunk: int = 0
    """The index of this tile among the image's chunks, on engines that split images."""
    saved_positions: int = 0
    """The number of its tokens minus the number of RoPE positions it takes. Only M-RoPE has any."""


Part = Sequence[int] | Media
CacheKey = int | str
"""What the prefix cache compares at one index: a token, or the digest of a `Media`."""


class Prompt:
    def __init__(self, *parts: Part, preamble: int = 0) -> None:
        """`preamble` counts the leading tokens that others may share: system prompt and tools."""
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

    def prefix(self, length: int) -> "Prompt":
        """Return up to `length` first tokens as a prompt that is all preamble, and ends in text."""
        parts: list[Part] = []
        left = length
        for part in self.parts:
            if left > 0:
                parts.append(part if isinstance(part, Media) else part[:left])
            left -= len(part.placeholders if isinstance(part, Media) else part)
        while parts and (isinstance(parts[-1], Media) or not parts[-1]):
            parts.pop()
        return Prompt(*parts, preamble=len(Prompt(*parts)))

    def unsplittable_at(self, index: int) -> range:
        """Return the span of the media that a cut at `index` would split, or an empty one there."""
        inside = (span for span in self.media if span.start < index < span.stop)
        return next(inside, range(index, index))

    def media_at(self, index: int) -> Media | None:
        return next((media for span, media in self.media.items() if index in span), None)

    def chunk_end(self, start: int, wanted: int) -> int:
        """Move a chunk's end from `wanted` so that it holds one whole `Media`, or only text."""
        span = next((span for span in self.media if span.stop > start), range(wanted, wanted))
        return span.stop if start in span else min(wanted, span.start)

    @property
    def shifts(self) -> list[tuple[int, int]]:
        """The end index and `saved_positions` of each media part, as `position_of` takes them."""
        return [(span.stop, media.saved_positions) for span, media in self.media.items()]


def position_of(index: int, shifts: Sequence[tuple[int, int]]) -> int:
    """Return the RoPE position of the token at `index`, given `Prompt.shifts`."""
    return index - sum(saved for end, saved in shifts if end <= index)
