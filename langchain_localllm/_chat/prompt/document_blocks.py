"""Reads the document in a `text-plain` block."""

from collections.abc import Mapping
from email.message import Message
from typing import Any
from urllib.parse import unquote_to_bytes

from .image_blocks import decode_base64


def document_in(block: Mapping[str, Any]) -> str:
    """Return the document under its title and context. A ValueError says why it cannot be read."""
    labels = [f"{key.title()}: {block[key]}" for key in ("title", "context") if block.get(key)]
    return "\n".join([*labels, text_in(block)])


def text_in(block: Mapping[str, Any]) -> str:
    """Return the document alone, without its title and context."""
    media_type = str(block.get("mime_type"))
    if block.get("text"):
        return _checked(block["text"])
    if block.get("base64"):
        return _decoded(decode_base64(block["base64"]), media_type)
    head, _, payload = str(block.get("url")).partition(",")
    if head.startswith("data:"):
        data = unquote_to_bytes(payload)
        if head.endswith(";base64"):
            data = decode_base64(data.decode("latin-1"))
        return _decoded(data, head if "charset=" in head else media_type)
    if reference := next((key for key in ("url", "file_id") if block.get(key)), None):
        raise ValueError(
            f"it holds only a `{reference}`, and a message never makes a model open a file or a "
            "connection. Read the document yourself, and give it as `text`."
        )
    return _checked(block.get("text"))


def _checked(text: object) -> str:
    if not isinstance(text, str):
        raise ValueError(f"its `text` is {text!r:.50}. Give the document as a string.")
    return text


def _decoded(data: bytes, media_type: str) -> str:
    header = Message()
    header["content-type"] = media_type
    charset = header.get_content_charset("utf-8")
    try:
        return data.decode(charset).removeprefix("\ufeff")
    except (UnicodeError, LookupError):
        raise ValueError(
            f"its data is not text in {charset!r:.50}. Name its encoding in `mime_type`, as in "
            '"text/plain; charset=latin-1", or give it as `text`.'
        ) from None
