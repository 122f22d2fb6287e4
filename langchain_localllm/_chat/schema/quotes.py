"""`Quote`, a string type whose value must stand in the conversation, and the text it comes from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic_core import core_schema

from langchain_localllm._common import public

from .shapes import Form

QUOTE_FORMAT = "quote"
MOST_QUOTABLE = 64_000
"""In characters. On vLLM, llguidance refuses the grammar of a text that is much longer."""
_SCHEMA = {"type": "string", "format": QUOTE_FORMAT}
_DESCRIPTION = "Copied word for word from the text"

if TYPE_CHECKING:
    Quote = str
else:

    @public
    class Quote(str):
        """A string type for schemas and tools, whose value is copied from the conversation.

        ```python
        class Answer(BaseModel):
            text: str
            evidence: list[Quote]
        ```

        The model can write only a run of a user's message or of a tool's result, and
        `response_metadata["quotes"]` says where each one stands. Values are plain `str`. In a JSON
        Schema, write `{"type": "string", "format": "quote"}`.
        """

        @classmethod
        def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
            return core_schema.str_schema()

        @classmethod
        def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> Any:
            return {**handler(schema), **_SCHEMA, "description": _DESCRIPTION}

        # LangChain converts a TypedDict with Pydantic 1, which reads these two.

        @classmethod
        def __get_validators__(cls) -> Iterator[Any]:
            yield lambda value: str(value)

        @classmethod
        def __modify_schema__(cls, schema: dict[str, Any]) -> None:
            schema.update(_SCHEMA, description=schema.get("description") or _DESCRIPTION)


@dataclass(frozen=True)
class Source:
    """A text that may be quoted, and its place in the conversation."""

    text: str
    message: int
    start: int = 0
    """Its offset in the message's text, or in its block's."""
    block: int | None = None
    """The index of its content block, if that block is no part of the message's `text`."""


def is_quote(form: Form) -> bool:
    return form.type == "string" and QUOTE_FORMAT in form.values_of("format")


def place_of(quote: str, sources: Sequence[Source]) -> dict[str, int] | None:
    """Return the first place where `quote` stands, or None."""
    for source in sources if quote else ():
        if (found := source.text.find(quote)) >= 0:
            start = source.start + found
            block = {} if source.block is None else {"block": source.block}
            return {"message": source.message, **block, "start": start, "end": start + len(quote)}
    return None
