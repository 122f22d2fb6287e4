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
from langchain_core.outputs import Generation
from pydantic import TypeAdapter, ValidationError

from langchain_localllm._common.checks import refuse_unknown
from langchain_localllm._langchain.base import LocalModel
from langchain_localllm._runtime.request import seeds_from
from langchain_localllm._session.runs import token_usage

T = TypeVar("T")
Json = dict[str, Any]

MAX_GENERATIONS = 1024
_INTEGER = TypeAdapter(int)

# These identify the caller or are hints to a hosted service. Those that are no option are unused.
_HINTS = (
    *("model", "user", "metadata", "store", "safety_identifier", "service_tier", "verbosity"),
    *("prompt_cache_retention", "prompt_cache_options", "prediction"),
)
# A request often comes from a stranger, who must not open files or change the server's limits.
_OWNERS_ONLY = {"lora", "max_queue", "timeout", "logits_processor", "stopping_criteria"}


class Completion(ABC):
    """Answers one request, whole or as a stream.

    A program's request runs on its model object, whose callbacks fire. The server's runs on a
    session, asynchronously.
    """

    def __init__(self, model_name: str, request: Mapping[str, Any], known: Collection[str]) -> None:
        """Check what can be checked without a model. Replies are labelled `model_name`."""
        unused = set(_HINTS).difference(known)
        self.options = {n: v for n, v in request.items() if v is not None and n not in unused}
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
        self._name, self._id, self._created = model_name, uuid.uuid4().hex, int(time.time())
        self._usages: dict[int, Any] = {}
        """The usage of each choice that has finished, by its index."""
        self._n = 1

    @abstractmethod
    def generate(self, model: Any) -> Sequence[Generation]:
        """Return each choice's generation, from a public model object."""

    @abstractmethod
    async def agenerate(self, session: Any, manager: Any) -> Sequence[Generation]:
        """Return each choice's generation, and report tokens to the run `manager`."""

    @abstractmethod
    def streams(self, model: Any) -> list[Any]:
        """Return one stream of chunks for each choice, from a public model object."""

    @abstractmethod
    def astreams(self, session: Any, manager: Any) -> list[Any]: ...

    @abstractmethod
    def response(self, generations: Sequence[Any]) -> Json: ...

    @abstractmethod
    def chunks_of(self, index: int, piece: Any) -> Iterator[Json]: ...

    @abstractmethod
    def last_chunks(self) -> Iterator[Json]:
        """Yield what follows the chunks of all choices."""

    def shape(self, kind: str, choices: list[Json], **more: Any) -> Json:
        prefix = "cmpl" if kind == "text_completion" else "chatcmpl"
        head = {"id": f"{prefix}-{self._id}", "object": kind, "created": self._created}
        return {**head, "model": self._name, "choices": choices, **more}

    def usage(self) -> Json:
        """Return the usage of the choices that have finished, in OpenAI's shape."""
        return _usage_of([self._usages[index] for index in sorted(self._usages)], self._n)

    def options_per_choice(self, checked: Any) -> list[Json]:
        """Return the options of `n` separate streams, seeded as `generate` seeds its replies."""
        n = self._n = checked.n or 1
        if n > 1 and (checked.best_of or checked.use_beam_search):
            raise ModelInvalidRequestError("A search for several replies cannot be streamed.")
        return [{**self.options, "n": 1, "seed": own} for own in seeds_from(checked.seed, n)]

    def complete(self, model: LocalModel) -> Json | Iterator[Json]:
        if self.is_streamed:
            return _start_eagerly(self._chunks(model))
        return self.response(self.generate(model))

    def _chunks(self, model: LocalModel) -> Generator[Json, None, None]:
        """Yield the choices' chunks in turn. Their requests run together in one batch."""
        with ExitStack() as stack:
            streams = [stack.enter_context(closing(one)) for one in self.streams(model)]
            for pieces in zip_longest(*streams):
                for index, piece in enumerate(pieces):
                    yield from () if piece is None else self.chunks_of(index, piece)
        yield from self.last_chunks()

    async def achunks(self, session: Any, manager: Any) -> AsyncGenerator[Json, None]:
        async with AsyncExitStack() as stack:
            streams = dict(enumerate(self.astreams(session, manager)))
            for stream in streams.values():
                stack.push_async_callback(stream.aclose)
            while streams:
                for index, stream in list(streams.items()):
                    if (piece := await anext(stream, None)) is None:
                        del streams[index]
                        continue
                    for chunk in self.chunks_of(index, piece):
                        yield chunk
        for chunk in self.last_chunks():
            yield chunk


def count_generations(request: Mapping[str, Any], prompts: int = 1) -> int:
    """Return how many generations a request asks for, and refuse too many."""
    widths = [request.get(name) for name in ("n", "best_of")]
    count = prompts * max(map(_as_count, widths))
    if count > MAX_GENERATIONS:
        raise ModelInvalidRequestError(
            f"The request asks for {count:,} generations (its prompts times `n` or `best_of`), "
            f"and one may ask for {MAX_GENERATIONS:,}. Send several requests."
        )
    return count


def _as_count(value: Any) -> int:
    """Read a number as the options do, which take "8" and 8.0. They refuse what is none."""
    try:
        return max(1, _INTEGER.validate_python(value))
    except ValidationError:
        return 1


def finish_reason(reason: str) -> str:
    return "length" if reason == "repetition" else reason


def _usage_of(usages: Sequence[UsageMetadata], n: int) -> Json:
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
