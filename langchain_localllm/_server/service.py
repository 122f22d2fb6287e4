"""Takes a request from its body to its reply, under its model's queue limit and timeout."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError, ModelTimeoutError

from langchain_localllm._hub.sources import digest
from langchain_localllm._langchain.sessions import Kind
from langchain_localllm._runtime.limits import CallLimits

from .catalog import Catalog
from .encoders import EmbeddingRequest, RerankRequest
from .errors import ShutdownError, status_of
from .loading import LoadQueue
from .memory import MemoryBudget
from .metrics import Metrics
from .served import ServedModel
from .shapes import Completion, Json, count_generations
from .text import TextCompletion, prompts_in

Emit = Callable[[Json], None]
_CLIENT_LEFT = 499  # As nginx logs it.


class Service:
    """Each method that answers returns the reply, or None once it has given `emit` a stream."""

    def __init__(self, catalog: Catalog, budget: MemoryBudget) -> None:
        self.catalog, self.metrics = catalog, Metrics(catalog)
        self.loads = LoadQueue(catalog.models, budget, self.metrics.count_load)
        self._timeouts: set[asyncio.Timeout] = set()
        self._stops_at: float | None = None

    async def complete(
        self, kind: Callable[[str, Json], Completion], body: Json, api_key: str | None, emit: Emit
    ) -> Json | None:
        """Answer a request to generate. `kind` is the `Completion` of its route."""
        is_text = kind is TextCompletion
        async with self._counted(body, "chat") as model:
            timer = self.metrics.first_token_timer(model.name)
            prompts = len(prompts_in(body.get("prompt"))) if is_text else 1
            async with self._limited(model, count_generations(body, prompts)):
                # Before any load, so that a malformed request evicts nothing.
                completion = await CallLimits().arun(partial(kind, model.name, body))
                _separate_prefixes(completion.options, api_key)
                async with self.loads.leased(model) as (chat, text):
                    try:
                        return await _run(completion, text if is_text else chat, timer, emit)
                    finally:
                        self.metrics.count_tokens(model.name, completion.usage())

    async def encode(
        self, kind: type[EmbeddingRequest | RerankRequest], body: Json, _key: object, _emit: Emit
    ) -> Json:
        """Answer a request to embed or to rerank."""
        is_embedding = kind is EmbeddingRequest
        async with self._counted(body, "embeddings" if is_embedding else "reranker") as model:
            request: Any = kind.parse(body)
            async with self._limited(model, 1), self.loads.leased(model) as (session,):
                reply: Json = await session.arun(partial(request.answer, model.name, session))
            self.metrics.count_tokens(model.name, reply["usage"])
            return reply

    def stop_after(self, seconds: float) -> None:
        """Refuse new requests, and end those that are still open after `seconds`."""
        self._stops_at = asyncio.get_running_loop().time() + seconds
        for timeout in self._timeouts:
            if not timeout.expired():
                timeout.reschedule(min(timeout.when() or self._stops_at, self._stops_at))

    @asynccontextmanager
    async def _counted(self, body: Json, kind: Kind) -> AsyncIterator[ServedModel]:
        """Give the model that a request names, and count the request by how it ends."""
        name, status = "", 200
        try:
            name = (model := self.catalog.find(body.get("model"), kind)).name
            yield model
        except BaseException as error:
            status = status_of(error) if isinstance(error, Exception) else _CLIENT_LEFT
            raise
        finally:
            self.metrics.count_request(name, status)

    @asynccontextmanager
    async def _limited(self, model: ServedModel, generations: int) -> AsyncIterator[None]:
        """Hold a place in the model's queue, and cancel the block at its timeout or a shutdown."""
        if self._stops_at is not None:
            raise _shutdown_error()
        timeout = asyncio.timeout(model.limits.timeout)
        try:
            with model.admit(generations):
                async with timeout:
                    self._timeouts.add(timeout)
                    yield
        except TimeoutError:
            if not timeout.expired():
                raise
            if self._stops_at is not None and timeout.when() == self._stops_at:
                raise _shutdown_error() from None
            raise ModelTimeoutError(
                f"The request was not finished after {model.limits.timeout:g} seconds. "
                "Ask for less, or raise the server's `timeout`."
            ) from None
        finally:
            self._timeouts.discard(timeout)


async def _run(completion: Completion, session: Any, manager: Any, emit: Emit) -> Json | None:
    if isinstance(completion, TextCompletion):
        await session.arun(partial(completion.prepare, session))
    if not completion.is_streamed:
        return completion.response(await completion.agenerate(session, manager))
    async with aclosing(completion.achunks(session, manager)) as chunks:
        async for chunk in chunks:
            emit(chunk)
    return None


def _separate_prefixes(options: Json, api_key: str | None) -> None:
    """Make `prompt_cache_key` one that no client with another API key can give."""
    if not isinstance(own := options.get("prompt_cache_key"), str | None):
        raise ModelInvalidRequestError("`prompt_cache_key` must be text.")
    if api_key is not None:
        options["prompt_cache_key"] = digest(json.dumps([api_key, own]))


def _shutdown_error() -> ShutdownError:
    return ShutdownError("The server is shutting down. Send the request again later.")
