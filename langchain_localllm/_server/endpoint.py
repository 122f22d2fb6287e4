"""The HTTP side of a POST: its upload, its reply or event stream, and its client's leaving."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from .errors import error_body, status_of
from .guards import Guards
from .service import Emit
from .shapes import Json

KEEP_ALIVE_SECONDS = 2.0
"""The longest that a stream is silent. httpx gives up after 5 seconds by default."""

Answer = Callable[[Json, str | None, Emit], Awaitable[Json | None]]
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


class ChunkFormat:
    """Writes one stream of a chat or text completion as server-sent events."""

    ending = "data: [DONE]\n\n"

    def event(self, chunk: Json) -> str:
        return f"data: {json.dumps(chunk)}\n\n"


class ResponseEventFormat(ChunkFormat):
    """Writes one stream of the Responses API, whose events are named and numbered."""

    ending = ""
    _count = 0

    def event(self, chunk: Json) -> str:
        if error := chunk.get("error"):  # The client raises on `error`, and its type has the rest.
            chunk = {**error, **chunk, "type": "error"}
        self._count += 1
        numbered = {**chunk, "sequence_number": self._count - 1}
        return f"event: {chunk['type']}\n{super().event(numbered)}"


class Post:
    """An ASGI endpoint that is cancelled when its client leaves, which stops the request."""

    def __init__(self, answer: Answer, guards: Guards, form: type[ChunkFormat] | None) -> None:
        """`form` is how the route writes a stream, or None if it has none."""
        self._answer, self._guards, self._form = answer, guards, form

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        api_key = self._guards.check(request)
        try:
            async with self._guards.body_of(request) as body:
                # After the body, only a disconnect can come.
                await _until_first(self._reply(body, api_key, send), receive())
        except ClientDisconnect:
            return

    async def _reply(self, body: Json, api_key: str | None, send: Send) -> None:
        if self._form and body.get("stream"):
            return await _stream(partial(self._answer, body, api_key), self._form(), send)
        try:
            response = json_response(await self._answer(body, api_key, lambda _chunk: None))
        except Exception as error:
            response = error_response(error)
        await _send(response, send)


async def _stream(
    answer: Callable[[Emit], Awaitable[object]], form: ChunkFormat, send: Send
) -> None:
    """Send a stream. It is generated apart from the sending, so a slow reader holds no model."""
    pending: list[str] = []
    arrived = asyncio.Event()
    has_begun = False

    def emit(chunk: Json) -> None:
        nonlocal has_begun
        has_begun = True
        pending.append(form.event(chunk))
        arrived.set()

    async def generate() -> Response | None:
        """Return the response for an error that came while its status could still be sent."""
        try:
            await answer(emit)
        except Exception as error:
            if not has_begun:
                return error_response(error)
            emit(error_body(error))
        finally:
            arrived.set()
        return None

    async def events() -> AsyncIterator[str]:
        while not generating.done():
            text = "".join(pending) or ": keep-alive\n\n"
            pending.clear()
            arrived.clear()
            yield text
            await _wait(arrived)
        yield "".join(pending) + form.ending

    generating = asyncio.create_task(generate())
    try:
        await _wait(arrived)
        if generating.done() and (refusal := generating.result()):
            return await _send(refusal, send)
        has_begun = True
        response = StreamingResponse(events(), 200, _STREAM_HEADERS, "text/event-stream")
        await response.stream_response(send)
    finally:
        generating.cancel()
        await asyncio.wait([generating])


async def _wait(event: asyncio.Event) -> None:
    """Wait for `event`, but no longer than a stream may be silent."""
    alarm = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, event.set)
    try:
        await event.wait()
    finally:
        alarm.cancel()


async def _until_first(work: Awaitable[None], other: Awaitable[object]) -> None:
    """Run both until one is done, and cancel the other."""
    tasks = [asyncio.ensure_future(work), asyncio.ensure_future(other)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in done:
        task.result()


async def _send(response: Response, send: Send) -> None:
    start = {"status": response.status_code, "headers": response.raw_headers}
    await send({"type": "http.response.start", **start})
    await send({"type": "http.response.body", "body": response.body})


def json_response(body: Json | None, status: int = 200) -> Response:
    # Encoded as ASCII, since an error may quote a lone surrogate.
    return Response(json.dumps(body), status, media_type="application/json")


def error_response(error: Exception) -> Response:
    response = json_response(error_body(error), status_of(error))
    if response.status_code == 408:  # The rest of the body will not come.
        response.headers["connection"] = "close"
    return response
