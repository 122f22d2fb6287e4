"""The HTTP app with OpenAI's routes, and the server that runs it."""

import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import uvicorn
from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from .chat import ChatCompletion
from .encoders import EmbeddingRequest, RerankRequest
from .endpoint import Answer, ChunkFormat, Post, ResponseEventFormat, error_response, json_response
from .errors import UnknownModelError
from .guards import Guards
from .responses import ResponseCompletion
from .served import ServedModel
from .service import Service
from .shapes import Json
from .text import TextCompletion

SHUTDOWN_SECONDS = 5.0
"""How long open requests may go on after a signal. Docker kills a process after 10 seconds."""


def create_app(service: Service, guards: Guards) -> Starlette:
    catalog, started = service.catalog, int(time.time())

    def describe(name: str) -> Json:
        models = catalog.named(name)
        head = {"id": models[0].name, "object": "model", "created": started, "owned_by": "localllm"}
        return {**head, **_state_of(models)}

    async def list_models(request: Request) -> Response:
        guards.check(request)
        return json_response({"object": "list", "data": list(map(describe, catalog.names))})

    async def one_model(request: Request) -> Response:
        guards.check(request)
        return json_response(describe(request.path_params["name"]))

    async def metrics(request: Request) -> Response:
        guards.check(request)
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), headers={"content-type": content_type})

    async def health(request: Request) -> Response:
        guards.check_host(request)
        return json_response({"status": "ok"})

    @asynccontextmanager
    async def lifespan(_app: Starlette) -> AsyncIterator[None]:
        yield
        await service.loads.close()

    posts: dict[str, tuple[Answer, type[ChunkFormat] | None]] = {
        "/v1/chat/completions": (partial(service.complete, ChatCompletion), ChunkFormat),
        "/v1/completions": (partial(service.complete, TextCompletion), ChunkFormat),
        "/v1/responses": (partial(service.complete, ResponseCompletion), ResponseEventFormat),
        "/v1/embeddings": (partial(service.encode, EmbeddingRequest), None),
        "/v1/rerank": (partial(service.encode, RerankRequest), None),
    }
    routes = [
        *(
            Route(p, Post(answer, guards, form), methods=["POST"])
            for p, (answer, form) in posts.items()
        ),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", one_model),
        Route("/metrics", metrics),
        Route("/health", health),
    ]
    cors = Middleware(
        CORSMiddleware, list(guards.origins), allow_methods=["GET", "POST"], allow_headers=["*"]
    )
    return Starlette(
        routes=routes,
        middleware=[cors] if guards.origins else [],
        exception_handlers=dict.fromkeys(
            (HTTPException, UnknownModelError), lambda _request, error: error_response(error)
        ),
        lifespan=lifespan,
    )


def _state_of(models: list[ServedModel]) -> Json:
    """Return what `localllm ps` shows of the models that share a name."""
    loaded = {model.kind: status for model in models if (status := model.status)}
    return {
        "kind": models[0].kind if len(models) == 1 else "+".join(loaded) or None,
        "loaded": bool(loaded),
        "memory_bytes": sum(status.size_bytes for status in loaded.values()),
        "open_requests": sum(model.open_requests for model in models),
        "idle_seconds": min((status.idle_seconds for status in loaded.values()), default=None),
    }


class Server(uvicorn.Server):
    """Ends open requests with an error of their own before it stops, where uvicorn cuts them."""

    def __init__(self, service: Service, guards: Guards, **config: Any) -> None:
        # uvicorn's own limit is left for uploads, and for clients that have stopped reading.
        patience = int(SHUTDOWN_SECONDS) + 2
        app = create_app(service, guards)
        super().__init__(uvicorn.Config(app, timeout_graceful_shutdown=patience, **config))
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.stop_after(SHUTDOWN_SECONDS)
        await super().shutdown(sockets)
