"""The server, in a thread of this process or as `localllm serve`, on a free loopback port."""

import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from langchain_localllm._langchain.base import session_of
from langchain_localllm._server.app import Server
from langchain_localllm._server.catalog import Catalog
from langchain_localllm._server.guards import Guards
from langchain_localllm._server.memory import MemoryBudget
from langchain_localllm._server.served import Limits, ServedModel
from langchain_localllm._server.service import Service
from tests.support.processes import ROOT
from tests.support.scripted import ScriptedLLM

CHAT = "/v1/chat/completions"
LOCALLLM = [sys.executable, "-c", "from langchain_localllm._cli.commands import main; main()"]


def served(chat, llm=None, name="scripted", **limits):
    """A served model with the script and the settings of a scripted chat model, which it closes."""
    llm = llm or ScriptedLLM(model="scripted", script=chat.script)
    sessions = [session_of(chat), session_of(llm)]
    chat.close(), llm.close()

    def new_sessions():
        return [type(one)(one.engine, one.settings, one.translate) for one in sessions]

    return ServedModel(name, "chat", new_sessions, Limits(**limits))


@contextmanager
def serving(*models, max_memory=None, **guards):
    """Yield a client of a server in a thread. Its attribute `server` is that server."""
    service = Service(Catalog(models), MemoryBudget(max_memory))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # As on uvicorn's own.
        server = Server(service, Guards(**guards), log_level="error")
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                client.server = server
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serve_command(*arguments, **options):
    """Yield the process of `localllm serve`, with its `url` and a function that reads its `log`."""
    command = [*LOCALLLM, "serve", "--port=0", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as file:
        child = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=file, cwd=ROOT, **options
        )
        child.log = lambda: log.read_text("utf-8")
        try:
            while not (url := re.search(r"http://127\.0\.0\.1:\d+(?= )", child.log())):
                assert child.poll() is None, child.log()
                time.sleep(0.05)
            child.url = url[0]
            yield child
        finally:
            child.terminate()
            try:
                child.wait(60)
            finally:
                child.kill()


def write_config(folder, **models):
    lines = []
    for name, options in models.items():
        lines += [f"[models.{name}]"]
        lines += [f"{key} = {json.dumps(value, default=str)}" for key, value in options.items()]
    (file := Path(folder, "models.toml")).write_text("\n".join(lines))
    return file


def add_to_cache(cache, repo, files):
    """Copy `files`, given by their names in the repository, into a Hugging Face cache."""
    folder = cache / f"models--{repo.replace('/', '--')}"
    snapshot = folder / "snapshots" / ("a" * 40)
    (folder / "refs").mkdir(parents=True)
    (folder / "refs" / "main").write_text(snapshot.name)
    for name, file in files.items():
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, snapshot / name)


def sent(url, body, path=CHAT, missing_bytes=0):
    """A connection that has sent a request, or all but its end, and reads nothing."""
    raw, url = json.dumps(body), httpx.URL(url)
    connection = socket.create_connection((url.host, url.port), timeout=60)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    length = len(raw) + missing_bytes
    connection.sendall(f"{head}\r\nContent-Length: {length}\r\n\r\n{raw}".encode())
    return connection


def events(response):
    """The chunks of a chat or text completion's stream."""
    *data, done = [line[6:] for line in response.iter_lines() if line.startswith("data: ")]
    assert done == "[DONE]"
    return [json.loads(one) for one in data]


def metric(client, name, **labels):
    """The sum of the samples of `localllm_{name}` that have these labels."""
    families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
    samples = [s for family in families for s in family.samples if s.name == f"localllm_{name}"]
    return sum(s.value for s in samples if labels.items() <= s.labels.items())
