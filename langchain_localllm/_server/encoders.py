"""Embeddings in OpenAI's shape, and reranking in that of llama.cpp's and vLLM's servers."""

import base64
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Self

import numpy as np
from langchain_core.exceptions import ContextOverflowError, ModelInvalidRequestError
from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from langchain_localllm._session.encoders import CrossEncoderSession, EmbeddingSession

from .shapes import Json

_MAX_TEXTS = 2048
_TOKEN_ADVICE = " For text, give OpenAIEmbeddings check_embedding_ctx_length=False."


class _Request(BaseModel, extra="forbid"):
    model: str | None = None
    user: str | None = None

    @classmethod
    def parse(cls, body: Json) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            problem = error.errors()[0]
            name, *inside = problem["loc"] or ["body"]
            advice = _TOKEN_ADVICE if name == "input" and inside else ""
            raise ModelInvalidRequestError(f"`{name}`: {problem['msg']}.{advice}") from None


def _as_list(texts: Any) -> Any:
    return [texts] if isinstance(texts, str) else texts


def _as_text(document: Any) -> Any:
    return (
        document["text"] if isinstance(document, dict) and set(document) == {"text"} else document
    )


class EmbeddingRequest(_Request):
    input: Annotated[list[str], BeforeValidator(_as_list)] = Field(
        min_length=1, max_length=_MAX_TEXTS
    )
    input_type: Literal["query", "document", "passage"] | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(default=None, ge=1)

    def answer(self, name: str, session: EmbeddingSession) -> Json:
        is_query = self.input_type == "query"
        with _advising_clients():
            rows, tokens = session.embed(self.input, is_query=is_query, dimensions=self.dimensions)
        vectors = map(_to_base64, rows) if self.encoding_format == "base64" else rows
        data = [{"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors)]
        return {"object": "list", "model": name, "data": data, "usage": _usage(tokens)}


class RerankRequest(_Request):
    query: str
    documents: list[Annotated[str, BeforeValidator(_as_text)]] = Field(max_length=_MAX_TEXTS)
    top_n: int | None = Field(default=None, ge=0)
    """vLLM's clients send 0 for all."""
    return_documents: bool | None = None

    def answer(self, name: str, session: CrossEncoderSession) -> Json:
        with _advising_clients():
            pairs = [(self.query, text) for text in self.documents]
            scores, tokens = session.score(pairs, as_probability=True)
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n or None]
        results: list[Json] = [{"index": i, "relevance_score": scores[i]} for i in best]
        if self.return_documents is not False:
            results = [{**r, "document": {"text": self.documents[r["index"]]}} for r in results]
        head = {"id": f"rerank-{uuid.uuid4().hex}", "object": "list", "model": name}
        return {**head, "results": results, "usage": _usage(tokens)}


@contextmanager
def _advising_clients() -> Iterator[None]:
    """Replace an overflow's advice, since only the server's owner can set `truncate`."""
    try:
        yield
    except ContextOverflowError as error:
        problem = str(error).partition(" Split them")[0]
        raise ContextOverflowError(
            f"{problem} Split them, or have the model served with the option truncate=true."
        ) from None


def _usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def _to_base64(vector: list[float]) -> str:
    return base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode()
