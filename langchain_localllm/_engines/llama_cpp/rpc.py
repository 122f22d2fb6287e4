"""Connects to llama.cpp's RPC servers, and keeps the process alive when one of them dies.

On a lost connection llama.cpp aborts, from a thread of its own. Its abort hook cannot undo that,
but it can hold that thread for good. Whatever waits for the server then waits for good too, so a
model with RPC devices runs on a thread that its worker can abandon.
"""

import ctypes
import os
import socket
import struct
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from ctypes import c_char_p, c_size_t, c_void_p
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from langchain_core.exceptions import ModelConnectionError, ModelInvalidRequestError

from langchain_localllm._runtime.loaded import LoadedModel
from langchain_localllm._runtime.request import Engine, Event, Request

from .. import install
from . import native
from .devices import Device
from .ggml import function

T = TypeVar("T")
_TIMEOUT_SECONDS = 5.0
_HELLO = struct.pack("<BQ24x", 14, 24)  # The command, its size, and no transport beside TCP.
_LOST_MESSAGE = b"RPC server crashed"
_lost = Future[None]()
"""Done once any connection is lost. The engine does not say which."""
_in_use: set[str] = set()


def _on_abort(message: bytes) -> None:
    if _LOST_MESSAGE not in message:
        os.write(2, message + b"\n")
        return
    with suppress(Exception):  # Another connection was lost first.
        _lost.set_result(None)
    threading.Event().wait()


_abort_callback = ctypes.CFUNCTYPE(None, c_char_p)(_on_abort)


def _lost_error() -> ModelConnectionError:
    return ModelConnectionError(
        "The connection to an RPC server was lost, and llama.cpp cannot recover from that. Start "
        "the server again, and then restart this program to use `rpc_servers`."
    )


class _Connection:
    """Keeps a server to this process. A server takes one client at a time."""

    def __init__(self, server: str) -> None:
        add_server = _add_server_function()
        _check_answers(server)
        native.take_errors()
        backend = None
        if registry := add_server(server.encode()):
            count = function("ggml-base", "ggml_backend_reg_dev_count", c_size_t, c_void_p)
            at = function("ggml-base", "ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)
            self.handles = [at(registry, index) for index in range(count(registry))]
            start = function("ggml-base", "ggml_backend_dev_init", c_void_p, c_void_p, c_char_p)
            backend = start(self.handles[0], None)  # The socket is open as long as a back end is.
        if not backend:
            raise ModelConnectionError(
                f"llama.cpp cannot use the RPC server {server} ({native.take_errors()}). Build it "
                f"from the llama.cpp in llama-cpp-python {native.RELEASE}."
            )
        native.free_with(self, function("ggml-base", "ggml_backend_free", None, c_void_p), backend)


_connections = weakref.WeakValueDictionary[str, _Connection]()


def devices_of(server: str) -> list[Device]:
    """Return a server's devices. They are not registered, so other models do not spread to them."""
    connection = _connections[server] = _connections.get(server) or _Connection(server)
    return [Device(handle, connection) for handle in connection.handles]


def _add_server_function() -> Any:
    if not (registry := function("ggml", "ggml_backend_reg_by_name", c_void_p, c_char_p)(b"RPC")):
        raise ImportError(
            "`rpc_servers` needs a build of llama-cpp-python with the RPC back end. Run: "
            + install.recompile_llama_cpp("-DGGML_RPC=on"),
            name="llama_cpp",
        )
    find = function("ggml-base", "ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
    return ctypes.CFUNCTYPE(c_void_p, c_char_p)(find(registry, b"ggml_backend_rpc_add_server"))


def _check_answers(server: str) -> None:
    """Greet a server with a timeout. llama.cpp has none, and would wait for a busy one forever."""
    host, port = server.split(":")
    try:
        with socket.socket() as probe:
            probe.settimeout(_TIMEOUT_SECONDS)
            probe.connect((host, int(port)))
            probe.sendall(_HELLO)
            with suppress(ConnectionResetError):  # Another release, which llama.cpp then names.
                probe.recv(1024)
    except OSError as error:
        raise ModelConnectionError(
            f"The RPC server {server} does not answer ({error}). Check that ggml-rpc-server "
            "listens there, and that no other program is connected to it."
        ) from error


class _EngineThread:
    """Runs calls in order on one thread, which is left behind if a connection is lost."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        threading.Thread(target=self._run, name="localllm-rpc", daemon=True).start()

    def call(self, action: Callable[[], T], *, even_if_lost: bool = False) -> T:
        result = Future[T]()
        if even_if_lost or not _lost.done():
            self._calls.put(partial(_complete, result, action))
        either: list[Future[Any]] = [result, _lost]
        if result not in wait(either, return_when=FIRST_COMPLETED).done:
            raise _lost_error()
        return result.result()

    def end(self) -> None:
        self._calls.put(None)

    def _run(self) -> None:
        while call := self._calls.get():
            call()
            del call  # An idle thread must not keep its last request alive.


def _complete(result: Future[T], action: Callable[[], T]) -> None:
    try:
        result.set_result(action())
    except BaseException as error:
        # A failed load's frames hold buffers on the servers, which must be freed here and now.
        traceback.clear_frames(error.__traceback__)
        result.set_exception(error)


class _SupervisedEngine(Engine):
    def __init__(self, engine: Engine, thread: _EngineThread, servers: Sequence[str]) -> None:
        self._engine, self._thread, self._servers = engine, thread, servers
        _in_use.update(servers)

    def add(self, request: Request) -> None:
        self._thread.call(partial(self._engine.add, request))

    def step(self) -> list[Event]:
        return self._thread.call(self._engine.step)

    def abort(self, request: Request) -> None:
        self._thread.call(partial(self._engine.abort, request))

    def run_idle_task(self) -> bool:
        return self._thread.call(self._engine.run_idle_task)

    def close(self) -> None:
        # Freeing talks to the servers too, so no other thread may be left with the last reference.
        with suppress(ModelConnectionError):
            self._thread.call(self._engine.close, even_if_lost=True)
        self._thread.end()
        _in_use.difference_update(self._servers)


def load_supervised(load: Callable[[], LoadedModel], servers: Sequence[str]) -> LoadedModel:
    """Load a model whose calls raise, and neither abort nor hang, once a server has died."""
    # A server forgets all of its graphs when one buffer is freed, and then drops a client that
    # asks for one again. So closing one model would end the other.
    if not _lost.done() and (taken := sorted(_in_use.intersection(servers))):
        raise ModelInvalidRequestError(
            f"The RPC server {taken[0]} holds a model that is open with other load options. Call "
            "close() on its objects first, or start a second server."
        )
    function("ggml-base", "ggml_set_abort_callback", c_void_p, c_void_p)(_abort_callback)
    thread = _EngineThread()
    try:
        model = thread.call(load)
    except BaseException:
        thread.end()
        raise
    if model.engine is None:
        thread.end()
        return model
    return replace(model, engine=_SupervisedEngine(model.engine, thread, servers))
