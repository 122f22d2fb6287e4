"""Embeddings in OpenAI's shape."""

import base64
from functools import partial
from typing import Literal

import numpy as np
from langchain_core.exceptions import ModelInvalidRequestError
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.concurrency import run_in_threadpool

from langchain_localllm._session.encoders import EmbeddingSession

from .shapes import Json

_MAX_TEXTS = 2048


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid")

    input: list[str] = Field(min_length=1, max_length=_MAX_TEXTS)
    model: str | None = None
    user: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(default=None, ge=1)


async def create_embeddings(session: EmbeddingSession, body: Json) -> Json:
    """Answer an embeddings request. It does not mark queries, so each text is a document."""
    request = _parse_request(body)
    embed = partial(session.embed, is_query=False, dimensions=request.dimensions)
    vectors, tokens, size = [], 0, session.settings.batch_size
    for at in range(0, len(request.input), size):  # A disconnect stops it between batches.
        rows, count = await run_in_threadpool(embed, request.input[at : at + size])
        vectors += [_to_base64(row) if request.encoding_format == "base64" else row for row in rows]
        tokens += count
    return {
        "object": "list",
        "model": request.model or session.name,
        "data": [
            {"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors)
        ],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _parse_request(body: Json) -> _Request:
    texts = body.get("input")
    try:
        return _Request.model_validate(
            {**body, "input": [texts] if isinstance(texts, str) else texts}
        )
    except ValidationError as error:
        problem = error.errors()[0]
        advice = " For text, give OpenAIEmbeddings check_embedding_ctx_length=False."
        raise ModelInvalidRequestError(
            f"`{problem['loc'][0]}`: {problem['msg']}.{advice if problem['loc'][1:] else ''}"
        ) from None


def _to_base64(vector: list[float]) -> str:
    return base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode()
