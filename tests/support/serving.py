"""The server in a thread of this process, on a free loopback port."""

import socket
import threading
from contextlib import contextmanager

import httpx
import uvicorn

from langchain_localllm._server.app import create_app
from langchain_localllm._server.guards import Guards


@contextmanager
def serving(chat=None, llm=None, embeddings=None, api_key=None, hosts=(), max_body_bytes=1 << 20):
    app = create_app(chat, llm, embeddings, Guards(api_key, hosts, max_body_bytes))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        service = uvicorn.Server(
            uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=5)
        )
        thread = threading.Thread(target=service.run, args=[[listener]])
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield client
        finally:
            service.should_exit = True
            thread.join()
