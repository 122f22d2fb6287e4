"""A call in progress: its requests, and what each has produced so far."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import aclosing, closing
from typing import Any, Generic, Protocol, TypeVar

from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages.ai import UsageMetadata

from langchain_localllm._models.options import GenerationOptions
from langchain_localllm._runtime import streams
from langchain_localllm._runtime.request import Choice, Delta, Request
from langchain_localllm._runtime.sharing import Lease
from langchain_localllm._runtime.vocabulary import Vocabulary

Chunk_co = TypeVar("Chunk_co", covariant=True)


class Tally:
    """The counts and log-probabilities of one generation."""

    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self.request = request
        self.choices: list[Choice] = []
        self.last = Delta()
        self._vocabulary = vocabulary
        self._started = self._first_token_at = time.perf_counter()

    def add(self, delta: Delta) -> None:
        if not self.choices:
            self._first_token_at = delta.made_at
        self.choices += delta.choices
        self.last = delta

    def usage(self) -> UsageMetadata:
        read, written = len(self.request.prompt), len(self.choices)
        return UsageMetadata(
            input_tokens=read,
            output_tokens=written,
            total_tokens=read + written,
            input_token_details={"cache_read": self.last.cached_tokens},
        )

    def report(self) -> dict[str, Any]:
        """`timings`, and if asked for, `logprobs` and `prompt_logprobs` in OpenAI's shape."""
        request, found = self.request, {"timings": self._timings()}
        if request.sampling.logprobs is not None:
            shown = [c for c in self.choices if c.token not in request.stopping.tokens]
            found["logprobs"] = self._entries(shown)
        if request.sampling.prompt_logprobs is not None:
            # Nothing predicts the first token.
            first = Choice(request.prompt[0])
            found["prompt_logprobs"] = self._entries([first, *self.last.prompt_choices])
        return found

    def _timings(self) -> dict[str, Any]:
        writing = self.last.made_at - self._first_token_at
        return {
            "time_to_first_token": self._first_token_at - self._started,
            "tokens_per_second": (len(self.choices) - 1) / writing if writing > 0 else None,
        }

    def _entries(self, choices: Sequence[Choice]) -> dict[str, Any]:
        content = [
            {
                **self._entry(choice.token, choice.logprob),
                "top_logprobs": [self._entry(*other) for other in choice.alternatives],
            }
            for choice in choices
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        raw = list(self._vocabulary.pieces[token])
        return {"token": self._vocabulary.spell(token), "bytes": raw, "logprob": logprob}


def token_usage(usages: Sequence[UsageMetadata], n: int) -> dict[str, int]:
    """Totals in OpenAI's shape, in which the `n` generations of a prompt count it once."""
    read = sum(usage["input_tokens"] for usage in usages[::n])
    written = sum(usage["output_tokens"] for usage in usages)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def refuse_streaming_many(n: int) -> None:
    if n > 1:
        raise ModelInvalidRequestError(f"A stream holds one generation. For n={n}, use `generate`.")


class Reader(Protocol[Chunk_co]):
    tally: Tally

    def read(self, delta: Delta) -> Sequence[Chunk_co]: ...


class Run(Generic[Chunk_co]):
    """Every way of calling a model reads these chunks, so they cannot disagree."""

    def __init__(
        self, lease: Lease, readers: Sequence[Reader[Chunk_co]], options: GenerationOptions
    ) -> None:
        self._readers = readers
        patience = streams.Patience(options.timeout, options.max_queue)
        self._arguments = lease.worker, [reader.tally.request for reader in readers], patience
        self._lease = lease  # A stream may outlive the object that began it.

    def chunks(self) -> Generator[tuple[int, Chunk_co], None, None]:
        with closing(streams.read(*self._arguments)) as deltas:
            for index, delta in deltas:
                for chunk in self._readers[index].read(delta):
                    yield index, chunk

    async def achunks(self) -> AsyncGenerator[tuple[int, Chunk_co], None]:
        async with aclosing(streams.aread(*self._arguments)) as deltas:
            async for index, delta in deltas:
                for chunk in self._readers[index].read(delta):
                    yield index, chunk
