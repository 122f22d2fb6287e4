"""An image as a caller gave it. Its pixels are decoded where they are needed, and not kept."""

from __future__ import annotations

import hashlib
import io
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    import PIL.Image

T = TypeVar("T")
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MOST_PIXELS = 50_000_000
_MOST_ELONGATED = 200


class Image:
    def __init__(self, data: bytes) -> None:
        """Bad data raises a ValueError here, on the caller's thread, and never in a batch."""
        self._data = data
        self.digest = hashlib.sha256(data).hexdigest()
        _sizes.get(self, lambda image: image.pixels().size)

    def pixels(self, *, keeps_alpha: bool = False) -> PIL.Image.Image:
        """Upright, in RGB. What is transparent is white, unless `keeps_alpha` makes it RGBA."""
        import PIL.Image
        import PIL.ImageOps

        try:
            image: PIL.Image.Image = PIL.Image.open(io.BytesIO(self._data), formats=FORMATS)
            _check_size(*image.size)
            image.load()
            PIL.ImageOps.exif_transpose(image, in_place=True)
        except PIL.UnidentifiedImageError:
            raise ValueError("it is not a PNG, JPEG, WebP or GIF file. Convert it.") from None
        except PIL.Image.DecompressionBombError:
            raise ValueError(f"it has over {MOST_PIXELS:,} pixels. Scale it down.") from None
        except (OSError, SyntaxError) as error:
            raise ValueError(f"it is cut short or damaged ({error}). Save it again.") from None
        if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip.
            image = image.convert("I").point(lambda value: value * (1 / 257))
        if not image.has_transparency_data:
            return image.convert("RGB")
        image = image.convert("RGBA")
        if keeps_alpha:
            return image
        return PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image).convert(
            "RGB"
        )


def _check_size(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise ValueError(
            f"it has over {MOST_PIXELS:,} pixels ({width} by {height}). Scale it down."
        )
    if max(width, height) > _MOST_ELONGATED * min(width, height):
        raise ValueError(
            f"at {width} by {height}, one side is over {_MOST_ELONGATED} times the other. Crop it."
        )


class ByDigest(Generic[T]):
    """A small fact about each recent image, since a conversation sends its images every turn."""

    def __init__(self) -> None:
        self._entry = lru_cache(maxsize=1024)(lambda _digest: (threading.Lock(), list[T]()))

    def get(self, image: Image, compute: Callable[[Image], T]) -> T:
        lock, known = self._entry(image.digest)
        with lock:
            if not known:
                known.append(compute(image))
        return known[0]


_sizes = ByDigest[tuple[int, int]]()
