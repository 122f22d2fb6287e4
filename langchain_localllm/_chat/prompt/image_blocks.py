"""Reads image blocks, in LangChain's, OpenAI's and Anthropic's shapes."""

import base64
import binascii
from collections.abc import Mapping
from typing import Any

from langchain_localllm._runtime.images import Image

MOST_IMAGES = 100
_LONGEST_BASE64 = 100_000_000


def is_image(block: Mapping[str, Any]) -> bool:
    is_image_file = block.get("type") == "file" and str(block.get("mime_type")).startswith("image/")
    return is_image_file or block.get("type") in ("image", "image_url", "input_image")


def image_in(block: Mapping[str, Any]) -> Image:
    """Return a block's image. A ValueError says why it cannot be read."""
    source = block.get("image_url") or block.get("source") or block
    fields = source if isinstance(source, Mapping) else {"url": source}
    data = fields.get("base64") or fields.get("data") or _base64_in_url(fields.get("url"))
    return Image(decode_base64(data))


def decode_base64(data: object) -> bytes:
    """Return the bytes of a block's data. A ValueError says what is wrong with it."""
    if not isinstance(data, str) or len(data) > _LONGEST_BASE64:
        raise ValueError(f"its data must be base64 text of at most {_LONGEST_BASE64:,} characters.")
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except binascii.Error as error:
        raise ValueError(f"its data is not base64 ({error}). Encode the file again.") from None


def _base64_in_url(url: object) -> str:
    head, _, data = str(url).partition(",")
    if head.startswith("data:") and head.endswith(";base64"):
        return data
    read = "urllib.request.urlopen(url).read()" if ":/" in head else "Path(path).read_bytes()"
    raise ValueError(
        "it holds no data, and a message never makes a model open a file or a connection. "
        "If you trust the source, give its bytes:\n"
        f"    data = base64.b64encode({read}).decode()\n"
        '    block = {"type": "image", "base64": data, "mime_type": "image/png"}'
    )
