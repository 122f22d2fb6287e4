"""An endpoint for the `openai` client: python cookbook/server.py [MODEL] [PORT]

It needs `pip install fastapi uvicorn`, and checks no key, so it listens on this machine only.
"""

import json
import sys
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from langchain_core.exceptions import ContextOverflowError, ModelError, ModelInvalidRequestError

from langchain_localllm import create_chat_completion, load_chat_model


def as_json(error: ModelError) -> dict:
    return {"error": {"message": str(error), "type": type(error).__name__}}


def events(chunks: Iterator[dict]) -> Iterator[str]:
    try:
        for chunk in chunks:
            yield f"data: {json.dumps(chunk)}\n\n"
    except ModelError as error:
        yield f"data: {json.dumps(as_json(error))}\n\n"
    yield "data: [DONE]\n\n"


def create_app(chat) -> FastAPI:
    app = FastAPI()

    @app.exception_handler(ModelError)
    def refuse(_request: Request, error: ModelError) -> JSONResponse:
        is_callers = isinstance(error, ModelInvalidRequestError | ContextOverflowError)
        return JSONResponse(
            as_json(error), 400 if is_callers else 503 if error.is_retryable else 500
        )

    # FastAPI runs this in its threads, and their requests join one batch.
    @app.post("/v1/chat/completions")
    def complete(request: dict):
        result = create_chat_completion(chat, **request)
        if isinstance(result, dict):
            return result
        return StreamingResponse(events(result), media_type="text/event-stream")

    return app


def main(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct", port: str = "8000") -> None:
    with load_chat_model(model, timeout=300, max_queue=64) as chat:
        uvicorn.run(create_app(chat), host="127.0.0.1", port=int(port))


if __name__ == "__main__":
    main(*sys.argv[1:])
