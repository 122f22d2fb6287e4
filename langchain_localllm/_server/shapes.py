"""What chat and text completions share: a request's options, streaming and usage."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, closing
from itertools import chain, zip_longest
from typing import Any, TypeVar

from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages.ai import UsageMetadata
from langchain_core.outputs import LLMResult

from langchain_localllm._common.checks import refuse_unknown
from langchain_localllm._runtime.request import seeds_from
from langchain_localllm._session.runs import token_usage

T = TypeVar("T")
Json = dict[str, Any]

# These fields identify the caller or are hints to a hosted service. They never affect a reply.
_HINTS = (
    *("model", "user", "metadata", "store", "safety_identifier", "service_tier", "verbosity"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction"),
)
# A request often comes from a stranger, who must not open files or change the server's limits.
_OWNERS_ONLY = {"lora", "max_queue", "timeout", "logits_processor", "stopping_criteria"}


class Completion(ABC):
    """Answers one request, whole or as a stream, blocking or async."""

    def __init__(self, model_name: str, request: Mapping[str, Any], known: Collection[str]) -> None:
        self.options = {n: v for n, v in request.items() if v is not None and n not in _HINTS}
        self.is_streamed = bool(self.options.pop("stream", False))
        stream_options = self.options.pop("stream_options", {})
        self.wants_usage = isinstance(stream_options, Mapping) and stream_options.get(
            "include_usage"
        )
        if "max_completion_tokens" in self.options:
            self.options["max_tokens"] = self.options.pop("max_completion_tokens")
        if self.options.get("modalities") == ["text"]:
            del self.options["modalities"]
        if self.options.get("top_p") == 0:  # It leaves only the likeliest token.
            self.options |= {"top_p": 1, "temperature": 0}
        try:
            refuse_unknown(self.options, set(known) - _OWNERS_ONLY, "The request")
        except ValueError as error:
            raise ModelInvalidRequestError(str(error)) from None
        self._name = request.get("model") or model_name
        self._id, self._created = uuid.uuid4().hex, int(time.time())

    def shape(self, kind: str, choices: list[Json], **more: Any) -> Json:
        prefix = "cmpl" if kind == "text_completion" else "chatcmpl"
        head = {"id": f"{prefix}-{self._id}", "object": kind, "created": self._created}
        return {**head, "model": self._name, "choices": choices, **more}

    def options_per_choice(self, checked: Any) -> list[Json]:
        """Return the options of `n` separate streams, seeded as `generate` seeds its replies."""
        n, seed = checked.n or 1, checked.seed
        if n > 1 and (checked.best_of or checked.use_beam_search):
            raise ModelInvalidRequestError("A search for several replies cannot be streamed.")
        return [{**self.options, "n": 1, "seed": own} for own in seeds_from(seed, n)]

    @abstractmethod
    def generate(self, *, is_async: bool) -> Any:
        """Return LangChain's `LLMResult`, or an awaitable of it."""

    @abstractmethod
    def response(self, result: LLMResult) -> Json: ...

    @abstractmethod
    def streams(self, *, is_async: bool) -> list[Any]:
        """Return one stream of LangChain's chunks for each choice."""

    @abstractmethod
    def chunks_of(self, index: int, piece: Any) -> Iterator[Json]: ...

    @abstractmethod
    def usage_chunk(self) -> Json: ...

    def complete(self) -> Json | Iterator[Json]:
        if self.is_streamed:
            return _start_eagerly(self._chunks())
        return self.response(self.generate(is_async=False))

    async def aresponse(self) -> Json:
        return self.response(await self.generate(is_async=True))

    def _chunks(self) -> Generator[Json, None, None]:
        """Yield the choices' chunks in turn. Their requests run together in one batch."""
        with ExitStack() as stack:
            streams = [stack.enter_context(closing(one)) for one in self.streams(is_async=False)]
            for pieces in zip_longest(*streams):
                for index, piece in enumerate(pieces):
                    yield from () if piece is None else self.chunks_of(index, piece)
        if self.wants_usage:
            yield self.usage_chunk()

    async def achunks(self) -> AsyncGenerator[Json, None]:
        async with AsyncExitStack() as stack:
            streams = dict(enumerate(self.streams(is_async=True)))
            for stream in streams.values():
                stack.push_async_callback(stream.aclose)
            while streams:
                for index, stream in list(streams.items()):
                    if (piece := await anext(stream, None)) is None:
                        del streams[index]
                        continue
                    for chunk in self.chunks_of(index, piece):
                        yield chunk
        if self.wants_usage:
            yield self.usage_chunk()


def finish_reason(reason: str) -> str:
    return "length" if reason == "repetition" else reason


def usage_of(usages: Sequence[UsageMetadata], n: int) -> Json:
    cached = sum(usage["input_token_details"]["cache_read"] for usage in usages[::n])
    reasoning = sum(usage.get("output_token_details", {}).get("reasoning", 0) for usage in usages)
    return {
        **token_usage(usages, n),
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }


def _start_eagerly(chunks: Generator[T, None, None]) -> Iterator[T]:
    """Read the first chunk now, so that a bad request raises before a server sends its status."""
    first = next(chunks)

    def resumed() -> Iterator[T]:
        with closing(chunks):
            yield from chain([first], chunks)

    return resumed()
