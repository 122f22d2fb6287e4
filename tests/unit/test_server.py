"""The HTTP server, over a scripted engine."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.calls import WEATHER, chat_on
from tests.support.processes import until
from tests.support.scripted import scripted_chat, scripted_llm
from tests.support.serving import serving
from tests.support.templates import THINKER

CHAT = "/v1/chat/completions"
HI = {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}
CALL = '<call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</call>'


def events(response):
    *data, done = [line.removeprefix("data: ") for line in response.iter_lines() if line]
    assert done == "[DONE]"
    return [json.loads(one) for one in data]


def open_requests(model):
    worker = model._session.lease().worker
    return worker._submitted - worker._ended


def endless_chat(**options):
    """Its replies outlast any test."""
    chat = scripted_chat("chatml", "ab" * 15_000, max_tokens=30_000, speculate=False, **options)
    forward = chat.script.forward
    chat.script.forward = lambda batch: time.sleep(0.01) or forward(batch)
    return chat


def sent(client, body):
    """A connection that has sent a request, and reads nothing."""
    raw = json.dumps(body)
    connection = socket.create_connection((client.base_url.host, client.base_url.port))
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    connection.sendall(f"{head}\r\nContent-Length: {len(raw)}\r\n\r\n{raw}".encode())
    return connection


@pytest.fixture(scope="module")
def client():
    with serving(scripted_chat("chatml", "Hello"), scripted_llm("there")) as client:
        yield client


def test_routes(client):
    assert client.get("/health").json() == {"status": "ok"}
    assert [one["id"] for one in client.get("/v1/models").json()["data"]] == ["scripted"]
    assert client.post(CHAT, json=HI).json()["choices"][0]["message"]["content"] == "Hello"
    text = client.post("/v1/completions", json={"prompt": "Hi"}).json()
    assert text["choices"][0]["text"] == "there"
    assert "--embeddings" in client.post("/v1/embeddings", json={"input": "a"}).text
    assert client.get("/v2").json()["error"]["message"] == "Not Found"


@pytest.mark.parametrize(("path", "body"), [(CHAT, HI), ("/v1/completions", {"prompt": "Hi"})])
def test_streams_of_two_choices_end_with_their_usage(client, path, body):
    wish = {"n": 2, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = events(client.post(path, json=body | wish))
    texts = ["", ""]
    for [choice] in (chunk["choices"] for chunk in chunks):
        texts[choice["index"]] += choice.get("text") or choice.get("delta", {}).get("content", "")
    assert texts == ["Hello" if path == CHAT else "there"] * 2
    assert last["usage"]["completion_tokens"] == 12


def test_arguments_stream():
    with serving(chat_on(THINKER, CALL, stream_tool_calls=True)) as client:
        chunks = events(client.post(CHAT, json={**HI, "tools": [WEATHER], "stream": True}))
    calls = [call for c in chunks for call in c["choices"][0]["delta"].get("tool_calls", ())]
    pieces = [call["function"]["arguments"] for call in calls]
    assert len(pieces) > 2 and json.loads("".join(pieces)) == {"city": "Oslo"}


def function(**fields):
    return {"tools": [{"type": "function", "function": {"name": "f", **fields}}]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "slip",
    [
        {"response_format": "json_object"},
        function(parameters="{}"),
        function() | {"tool_choice": {"type": "function", "function": "g"}},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": None}]}]},
        {"messages": "Hi"},
        {"temperature": "\ud800"},
        *({name: "/etc/hostname"} for name in ("lora", "chat_template", "grammar_path", "grammar")),
    ],
)
def test_slip_is_the_callers_error(client, slip, stream):
    body = json.dumps({**HI, **slip, "stream": stream})
    response = client.post(CHAT, content=body, headers={"content-type": "application/json"})
    assert response.status_code == 400
    assert response.json()["error"]["type"] == "invalid_request_error"


def test_request_cannot_name_a_file(client, tmp_path):
    (grammar := tmp_path / "yes").write_text('root ::= "yes"')
    assert client.post(CHAT, json={**HI, "grammar": str(grammar)}).status_code == 400
    reply = client.post(CHAT, json={**HI, "model": str(grammar)}).json()
    assert reply["choices"][0]["message"]["content"] == "Hello"


def test_odd_but_harmless_requests_are_answered(client):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"city": "Os'}}
    history = [
        *HI["messages"],
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Bad JSON"},
    ]
    assert client.post(CHAT, json={"messages": history}).status_code == 200
    assert client.post(CHAT, json=HI | function(parameters={"properties": None})).status_code == 200


def test_statuses_of_our_errors():
    unique = {"type": "array", "uniqueItems": True}
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": unique}}
    with serving(scripted_chat("chatml", "[1, 1]", n_ctx=400)) as client:
        assert client.post(CHAT, json={**HI, "response_format": shape}).status_code == 422
        long = client.post(CHAT, json={"messages": [{"role": "user", "content": "a" * 500}]})
        assert (long.status_code, long.json()["error"]["code"]) == (400, "context_length_exceeded")
    with serving(endless_chat(timeout=0.5)) as client:
        assert client.post(CHAT, json=HI).status_code == 504
        assert (
            events(client.post(CHAT, json={**HI, "stream": True}))[-1]["error"]["code"] == "timeout"
        )


def test_guards():
    options = {"api_key": "sesame", "hosts": ["Box.example"], "max_body_bytes": 200}
    with serving(scripted_chat("chatml", "Hello"), **options) as client:

        def status(headers=(), **body):
            own = {"authorization": "Bearer sesame", "content-type": "application/json"}
            return client.post(
                CHAT, headers=own | dict(headers), **(body or {"json": HI})
            ).status_code

        assert status() == status({"host": "box.example:1"}) == status({"host": "[::1]:1"}) == 200
        assert status({"authorization": "Bearer sesam"}) == 401
        assert client.get("/v1/models").status_code == 401
        assert client.get("/health").status_code == 200
        assert status({"host": "localhost.other.example"}) == status({"host": "[::1"}) == 403
        assert status({"content-type": "text/plain"}) == 415
        assert status(content=" " * 201) == status(content=iter([b" " * 150] * 2)) == 413
        assert status(content="{") == status(content="[]") == 400


@pytest.mark.parametrize("stream", [False, True])
def test_client_that_leaves_stops_its_request(stream):
    chat = endless_chat()
    with serving(chat) as client:
        with sent(client, {**HI, "stream": stream}):
            until(lambda: len(chat.script.steps) > 3)
        until(lambda: not open_requests(chat))


def test_plain_requests_hold_up_no_stream_and_reach_the_queues_limit():
    chat = endless_chat(max_queue=60)
    with serving(chat) as client, ExitStack() as stack:
        stream = stack.enter_context(client.stream("POST", CHAT, json={**HI, "stream": True}))
        lines = stream.iter_lines()
        for _ in range(63):
            stack.enter_context(sent(client, HI))
        until(lambda: open_requests(chat) == 64)
        assert client.post(CHAT, json=HI).status_code == 429
        made = len(chat.script.steps)
        assert all(next(lines) is not None for _ in range(2 * made + 20))


def test_64_clients_share_batches():
    chat, arrived = scripted_chat("chatml", "Hello"), threading.Event()
    forward = chat.script.forward
    chat.script.forward = lambda batch: arrived.wait() and forward(batch)
    with serving(chat) as client, ThreadPoolExecutor(64) as pool:
        replies = [pool.submit(client.post, CHAT, json=HI) for _ in range(64)]
        try:
            until(lambda: open_requests(chat) == 64)
        finally:
            arrived.set()
        assert {r.result().json()["choices"][0]["message"]["content"] for r in replies} == {"Hello"}
    assert sum(map(len, chat.script.steps)) / len(chat.script.steps) > 2.5  # Of four slots.
