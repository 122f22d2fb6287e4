"""A call in progress: its requests, and what each has produced so far."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Container, Generator, Iterator, Sequence
from contextlib import aclosing, closing
from functools import partial
from typing import Any, Generic, TypeVar

from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages.ai import UsageMetadata
from langchain_core.outputs import Generation

from langchain_localllm._runtime.limits import CallLimits
from langchain_localllm._runtime.request import Delta, Request, SampledToken
from langchain_localllm._runtime.vocabulary import Vocabulary

from .logprobs import text_logprobs, token_logprobs
from .options import GenerationOptions
from .streams import DeltaStream, LeasedModel, call_start

Chunk = TypeVar("Chunk", bound=Generation)


class RequestOutput(ABC, Generic[Chunk]):
    """The chunks, counts and log-probabilities of one generation."""

    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self.request = request
        self.next_request: Request | None = request
        """The request to submit in the next round, if any."""
        self.choices: list[SampledToken] = []
        self.last = Delta()
        self._vocabulary = vocabulary
        self._started = self._first_token_at = time.perf_counter()

    @property
    def may_ask_again(self) -> bool:
        """Whether the final delta may prepare a follow-up request, too slow for an event loop."""
        return False

    @abstractmethod
    def chunks_of(self, delta: Delta) -> Sequence[Chunk]: ...

    @abstractmethod
    def _shown(self) -> Container[int]:
        """Return the offsets of the generated characters that are in the caller's text."""

    def add(self, delta: Delta) -> Sequence[Chunk]:
        if not self.choices:
            self._first_token_at = delta.made_at
        self.choices += delta.choices
        self.last = delta
        return self.chunks_of(delta)

    def usage(self) -> UsageMetadata:
        prompt, generated = len(self.request.prompt), len(self.choices)
        return UsageMetadata(
            input_tokens=prompt,
            output_tokens=generated,
            total_tokens=prompt + generated,
            input_token_details={"cache_read": self.last.cached_tokens},
        )

    def report(self) -> dict[str, Any]:
        """Return `timings` and, where requested, the log-probabilities in OpenAI's shape."""
        request, found = self.request, {"timings": self._timings()}
        if (count := request.sampling.logprobs) is not None:
            written = [c for c in self.choices if c.token not in request.stopping.tokens]
            found["logprobs"] = text_logprobs(written, request, self._vocabulary, self._shown())
            found["raw_logprobs"] = token_logprobs(written, self._vocabulary, count)
        if (count := request.sampling.prompt_logprobs) is not None:
            # Nothing predicts the first token.
            read = [SampledToken(request.prompt.tokens[0]), *self.last.prompt_choices]
            found["prompt_logprobs"] = token_logprobs(read, self._vocabulary, count)
        return found

    def _timings(self) -> dict[str, Any]:
        decoding = self.last.made_at - self._first_token_at
        return {
            "time_to_first_token": self._first_token_at - self._started,
            "tokens_per_second": (len(self.choices) - 1) / decoding if decoding > 0 else None,
        }


def token_usage(usages: Sequence[UsageMetadata], n: int) -> dict[str, int]:
    """Return total usage in OpenAI's shape. A prompt counts once for its `n` generations."""
    prompt = sum(usage["input_tokens"] for usage in usages[::n])
    reply = sum(usage["output_tokens"] for usage in usages)
    return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}


class Run(ABC, Generic[Chunk]):
    """One call. Every way of calling a model reads its chunks, so that they all agree."""

    def __init__(
        self,
        lease: LeasedModel,
        outputs: Sequence[RequestOutput[Chunk]],
        options: GenerationOptions,
    ) -> None:
        self._outputs, self._n, self._options = outputs, options.n or 1, options
        self._lease = lease  # Keeps the model loaded, even if the calling object is gone.
        self._started = call_start()

    @abstractmethod
    def result(self) -> Any:
        """Return LangChain's result of the call, once all chunks have been read."""

    def check_streamable(self) -> None:
        if self._n > 1:
            raise ModelInvalidRequestError(
                f"A stream has one reply. For n={self._n}, use `generate`."
            )

    def chunks(self, managers: Sequence[Any]) -> Generator[Chunk, None, None]:
        """Yield the chunks of each prompt's first generation, and report them to its manager."""
        for indexes, stream in self._rounds():
            with closing(stream.read()) as deltas:
                for at, delta in deltas:
                    for chunk, manager in self._process_delta(indexes[at], delta, managers):
                        if manager:
                            manager.on_llm_new_token(chunk.text, chunk=chunk)
                        yield chunk

    async def achunks(self, managers: Sequence[Any]) -> AsyncGenerator[Chunk, None]:
        for indexes, stream in self._rounds():
            async with aclosing(stream.aread()) as deltas:
                async for at, delta in deltas:
                    process = partial(self._process_delta, indexes[at], delta, managers)
                    is_slow = delta.finish and self._outputs[indexes[at]].may_ask_again
                    chunks = await CallLimits().arun(process) if is_slow else process()
                    for chunk, manager in chunks:
                        if manager:
                            await manager.on_llm_new_token(chunk.text, chunk=chunk)
                        yield chunk

    def _rounds(self) -> Iterator[tuple[list[int], DeltaStream]]:
        """Yield each round of requests. Follow-ups keep the deadline, and skip `max_queue`."""
        new_stream = partial(DeltaStream, self._lease, options=self._options, since=self._started)
        is_follow_up = False
        while pending := {i: r for i, o in enumerate(self._outputs) if (r := o.next_request)}:
            for output in self._outputs:
                output.next_request = None
            yield [*pending], new_stream([*pending.values()], is_follow_up=is_follow_up)
            is_follow_up = True

    def _process_delta(
        self, index: int, delta: Delta, managers: Sequence[Any]
    ) -> list[tuple[Chunk, Any]]:
        """Record a delta. Return its chunks, each with the run manager to notify, if any."""
        chunks, (prompt, copy) = self._outputs[index].add(delta), divmod(index, self._n)
        manager = managers[prompt] if prompt < len(managers) else None
        # An LLM's empty last chunk is not reported as a token.
        return [
            (c, manager if c.text or hasattr(c, "message") else None) for c in chunks if not copy
        ]

    def _llm_output(self, model_name: str) -> dict[str, Any]:
        usage = token_usage([output.usage() for output in self._outputs], self._n)
        return {"token_usage": usage, "model_name": model_name}
