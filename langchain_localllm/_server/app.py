"""The HTTP app with OpenAI's routes. No request holds a thread while it waits."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from langchain_core import exceptions
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from langchain_localllm._langchain.base import session_of
from langchain_localllm._langchain.chat import LocalChatModel
from langchain_localllm._langchain.encoders import LocalEmbeddings
from langchain_localllm._langchain.llm import LocalLLM

from .chat import ChatCompletion
from .embeddings import create_embeddings
from .guards import Guards
from .shapes import Completion, Json
from .text import TextCompletion

_log = logging.getLogger(__name__)
# Each error's status and OpenAI code. Clients retry 429, and 500 and above.
_STATUSES: dict[type[Exception], tuple[int, str | None]] = {
    exceptions.ContextOverflowError: (400, "context_length_exceeded"),
    exceptions.ModelInvalidRequestError: (400, None),
    exceptions.OutputParserException: (422, "invalid_model_output"),
    exceptions.ModelRateLimitError: (429, "rate_limit_exceeded"),
    exceptions.ModelTimeoutError: (504, "timeout"),
    exceptions.ModelError: (500, None),
}
Answer = Callable[[Json], Awaitable[Json | AsyncGenerator[Json, None]]]


def create_app(
    chat: LocalChatModel | None,
    llm: LocalLLM | None,
    embeddings: LocalEmbeddings | None,
    guards: Guards,
) -> Starlette:
    started = int(time.time())

    async def complete(kind: Callable[..., Completion], model: Any, body: Json) -> Any:
        if model is None:
            raise HTTPException(404, "This server only embeds. Start it with a MODEL.")
        # In a thread, since it may load the model again or convert a long history.
        completion = await asyncio.to_thread(kind, model, body)
        return completion.achunks() if completion.is_streamed else await completion.aresponse()

    async def embed(body: Json) -> Json:
        if embeddings is None:
            raise HTTPException(404, "Start the server with --embeddings MODEL to embed texts.")
        return await create_embeddings(session_of(embeddings), body)

    async def models(request: Request) -> Response:
        guards.check(request)
        about = {"object": "model", "created": started, "owned_by": "localllm"}
        listed = [{"id": str(one.model), **about} for one in (chat, embeddings) if one is not None]
        return _json({"object": "list", "data": listed})

    async def health(request: Request) -> Response:
        guards.check_host(request)
        return _json({"status": "ok"})

    answers: dict[str, Answer] = {
        "/v1/chat/completions": partial(complete, ChatCompletion, chat),
        "/v1/completions": partial(complete, TextCompletion, llm),
        "/v1/embeddings": embed,
    }
    routes = [
        Route(path, _Post(answer, guards), methods=["POST"]) for path, answer in answers.items()
    ]
    return Starlette(
        routes=[*routes, Route("/v1/models", models), Route("/health", health)],
        exception_handlers={HTTPException: lambda _, error: _json(*_error(error))},
    )


class _Post:
    """An ASGI endpoint that is cancelled when its client leaves, which stops the request."""

    def __init__(self, answer: Answer, guards: Guards) -> None:
        self._answer, self._guards = answer, guards

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await self._guards.body_of(Request(scope, receive))
        except ClientDisconnect:
            return
        replying = asyncio.ensure_future(self._reply(body, scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # After the body, only a disconnect can come.
        try:
            await asyncio.wait([replying, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            replying.cancel()
            leaving.cancel()
            await asyncio.wait([replying, leaving])

    async def _reply(self, body: Json, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            result = await self._answer(body)
            # A bad request must fail while its status can still be sent.
            first = result if isinstance(result, dict) else await anext(result)
        except Exception as error:
            return await _json(*_error(error))(scope, receive, send)
        if isinstance(result, dict):
            return await _json(result)(scope, receive, send)
        async with aclosing(result):
            response = StreamingResponse(_events(first, result), media_type="text/event-stream")
            await response.stream_response(send)


async def _events(first: Json, rest: AsyncIterator[Json]) -> AsyncIterator[str]:
    yield f"data: {json.dumps(first)}\n\n"
    try:
        async for chunk in rest:
            yield f"data: {json.dumps(chunk)}\n\n"
    except Exception as error:
        yield f"data: {json.dumps(_error(error)[0])}\n\n"
    yield "data: [DONE]\n\n"


def _json(body: Json, status: int = 200) -> Response:
    # Encoded as ASCII, since an error may quote a lone surrogate.
    return Response(json.dumps(body), status, media_type="application/json")


def _error(error: Exception) -> tuple[Json, int]:
    """Return the body and the status that report an error in OpenAI's shape."""
    known = next((found for kind, found in _STATUSES.items() if isinstance(error, kind)), None)
    message = str(error)
    if isinstance(error, HTTPException):
        message, known = error.detail, (error.status_code, None)
    elif isinstance(error, exceptions.ContextOverflowError):
        # ChatOpenAI detects an overflow by these two phrases, in a response and in a stream.
        message = f"The prompt is too long, or the reply exceeds the context window. {message}"
    elif known is None:
        _log.error("A request failed", exc_info=error)
        message = "The request failed. The server's log has the cause."
    status, code = known or (500, None)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}, status
