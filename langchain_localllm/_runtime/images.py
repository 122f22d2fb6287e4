"""Images in prompts. They are kept as encoded bytes, and decoded only when needed."""

from __future__ import annotations

import hashlib
import io
import os
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Generic, TypeVar

from .limits import Turns

if TYPE_CHECKING:
    import PIL.Image

T = TypeVar("T")
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 50_000_000
_MAX_ASPECT = 200
_EXIF_ORIENTATION = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


class Image:
    def __init__(self, data: bytes) -> None:
        """Validate the image on the caller's thread, so that bad data never reaches a batch."""
        self._data = data
        self.digest = hashlib.sha256(data).hexdigest()
        _sizes.get(self, lambda image: image.pixels().size)

    def pixels(self, *, keeps_alpha: bool = False) -> PIL.Image.Image:
        """Decode to upright RGB. Transparency becomes white, or stays as RGBA if `keeps_alpha`."""
        import PIL.Image

        try:
            image: PIL.Image.Image = PIL.Image.open(io.BytesIO(self._data), formats=FORMATS)
            _check_size(*image.size)
            image.load()
        except PIL.UnidentifiedImageError:
            raise ValueError("it is not a PNG, JPEG, WebP or GIF file. Convert it.") from None
        except PIL.Image.DecompressionBombError:
            raise ValueError(f"it has over {MAX_PIXELS:,} pixels. Scale it down.") from None
        except (OSError, SyntaxError, EOFError, struct.error) as error:
            raise ValueError(f"it is cut short or damaged ({error}). Save it again.") from None
        turn = _turn_to_upright(image)
        if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip.
            image = image.convert("I").point(lambda value: value * (1 / 257))
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        image.info.clear()  # Else a processor would read the orientation, and turn it again.
        if turn:
            image = image.transpose(PIL.Image.Transpose[turn])
        if keeps_alpha or image.mode == "RGB":
            return image
        white = PIL.Image.new("RGBA", image.size, "white")
        return PIL.Image.alpha_composite(white, image).convert("RGB")


def _turn_to_upright(image: PIL.Image.Image) -> str | None:
    """Read only the orientation. Pillow's `exif_transpose` rewrites all tags, and can fail."""
    try:
        return _TURNS.get(image.getexif().get(_EXIF_ORIENTATION, 1))
    except Exception:  # The pixels are sound, and a viewer would show them as they are stored.
        return None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"it has over {MAX_PIXELS:,} pixels ({width} by {height}). Scale it down.")
    if max(width, height) > _MAX_ASPECT * min(width, height):
        raise ValueError(
            f"at {width} by {height}, one side is over {_MAX_ASPECT} times the other. Crop it."
        )


class ImageMemo(Generic[T]):
    """Memoizes a small value for each recent image, as a conversation resends them every turn."""

    def __init__(self) -> None:
        self._entry = lru_cache(maxsize=1024)(lambda _digest: (Turns(), list[T]()))
        # A decoded image can take 200 MB, and every call has a thread of its own.
        self._decoding = Turns(min(os.cpu_count() or 1, 8))

    def get(self, image: Image, compute: Callable[[Image], T]) -> T:
        turns, known = self._entry(image.digest)
        with turns.take():
            if not known:
                with self._decoding.take():
                    known.append(compute(image))
        return known[0]


_sizes = ImageMemo[tuple[int, int]]()
