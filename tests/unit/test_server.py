"""The HTTP server, over a scripted engine."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from langchain_localllm._session.options import ChatCall
from tests.support.calls import WEATHER, chat_on
from tests.support.processes import until
from tests.support.scripted import scripted_chat, scripted_llm
from tests.support.serving import CHAT, events, metric, sent, served, serving
from tests.support.templates import THINKER

TEXT = "/v1/completions"
HI = {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}
CALL = '<call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</call>'


def endless_chat():
    """Its replies outlast any test."""
    chat = scripted_chat("chatml", "ab" * 15_000, max_tokens=30_000, speculate=False)
    forward = chat.script.forward
    chat.script.forward = lambda batch: time.sleep(0.01) or forward(batch)
    return chat


def held_chat(*replies):
    """A chat model, and an event before which it computes nothing."""
    chat, released = scripted_chat("chatml", *replies), threading.Event()
    forward = chat.script.forward
    chat.script.forward = lambda batch: released.wait(30) and forward(batch)
    return chat, released


@pytest.fixture(scope="module")
def client():
    with serving(served(scripted_chat("chatml", "Hello"), scripted_llm("there"))) as client:
        yield client


def test_routes(client):
    assert client.get("/health").json() == {"status": "ok"}
    assert [one["id"] for one in client.get("/v1/models").json()["data"]] == ["scripted"]
    assert client.post(CHAT, json=HI).json()["choices"][0]["message"]["content"] == "Hello"
    text = client.post("/v1/completions", json={"prompt": "Hi"}).json()
    assert text["choices"][0]["text"] == "there"
    assert "--embeddings" in client.post("/v1/embeddings", json={"input": "a"}).text
    assert "--reranker" in client.post("/v1/rerank", json={"query": "a", "documents": []}).text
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
    with serving(served(chat_on(THINKER, CALL, stream_tool_calls=True))) as client:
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
    with serving(served(scripted_chat("chatml", "[1, 1]", n_ctx=400))) as client:
        assert client.post(CHAT, json={**HI, "response_format": shape}).status_code == 422
        long = client.post(CHAT, json={"messages": [{"role": "user", "content": "a" * 500}]})
        assert (long.status_code, long.json()["error"]["code"]) == (400, "context_length_exceeded")
    with serving(served(endless_chat(), timeout=0.5)) as client:
        assert client.post(CHAT, json=HI).status_code == 504
        assert (
            events(client.post(CHAT, json={**HI, "stream": True}))[-1]["error"]["code"] == "timeout"
        )


def test_guards():
    options = {"api_keys": ["sesame", "other"], "hosts": ["Box.example"], "max_body_bytes": 200}
    with serving(served(scripted_chat("chatml", "Hello")), **options) as client:

        def status(headers=(), **body):
            own = {"authorization": "Bearer sesame", "content-type": "application/json"}
            return client.post(
                CHAT, headers=own | dict(headers), **(body or {"json": HI})
            ).status_code

        assert status() == status({"host": "box.example:1"}) == status({"host": "[::1]:1"}) == 200
        assert status({"authorization": "Bearer sesam"}) == 401
        assert status({"authorization": "Bearer other"}) == 200
        for path in ("/v1/models", "/v1/models/scripted", "/metrics"):
            assert client.get(path).status_code == 401
        assert client.get("/health").status_code == 200
        assert status({"host": "localhost.other.example"}) == status({"host": "[::1"}) == 403
        assert status({"content-type": "text/plain"}) == 415
        assert status(content=" " * 201) == status(content=iter([b" " * 150] * 2)) == 413
        assert status(content="{") == status(content="[]") == 400


@pytest.mark.parametrize("stream", [False, True])
def test_client_that_leaves_stops_its_request(stream):
    model = served(chat := endless_chat())
    with serving(model) as client:
        with sent(client.base_url, {**HI, "stream": stream}):
            until(lambda: len(chat.script.steps) > 3)
        until(lambda: not model.unfinished)
        until(lambda: metric(client, "requests_total", status="499") == 1)


def test_plain_requests_hold_up_no_stream_and_reach_the_queues_limit():
    model = served(chat := endless_chat(), max_queue=60)
    with serving(model) as client, ExitStack() as stack:
        stream = stack.enter_context(client.stream("POST", CHAT, json={**HI, "stream": True}))
        lines = stream.iter_lines()
        for _ in range(63):
            stack.enter_context(sent(client.base_url, HI))
        until(lambda: model.unfinished == 64)
        assert client.post(CHAT, json=HI).status_code == 429
        assert metric(client, "queue_length", model="scripted") == 60
        made = len(chat.script.steps)
        assert all(next(lines) is not None for _ in range(2 * made + 20))


def test_64_clients_share_batches():
    chat, arrived = held_chat("Hello")
    with serving(model := served(chat)) as client, ThreadPoolExecutor(64) as pool:
        replies = [pool.submit(client.post, CHAT, json=HI) for _ in range(64)]
        try:
            until(lambda: model.unfinished == 64)
        finally:
            arrived.set()
        assert {r.result().json()["choices"][0]["message"]["content"] for r in replies} == {"Hello"}
    assert sum(map(len, chat.script.steps)) / len(chat.script.steps) > 2.5  # Of four slots.


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "request_",
    [
        {"prompt": ["a"] * 10_000, "n": 1024},
        {"prompt": ["a"] * 1025},
        {"prompt": [[1]] * 20, "n": "60"},
        {"prompt": ["a"] * 20, "best_of": 64.0},
    ],
)
def test_generations_of_one_request_are_bounded(client, request_, stream):
    response = client.post(TEXT, json={**request_, "stream": stream})
    assert response.status_code == 400 and "1,024" in response.text


def test_each_generation_takes_a_place_in_a_queue_that_is_bounded_by_default():
    chat, released = held_chat("Hello")
    with serving(model := served(chat)) as client, ExitStack() as stack:
        stack.callback(released.set)
        for count, n in enumerate((1024, 4), 1):  # Four run at once.
            stack.enter_context(sent(client.base_url, {**HI, "n": n}))
            until(lambda count=count: model.open_requests == count)
        assert client.post(CHAT, json=HI).status_code == 429


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy overflows on such penalties.
@pytest.mark.parametrize("number", [2**70, -(2**70), 1e308])
def test_no_number_in_any_option_is_the_servers_error(client, number):
    for name in ChatCall.model_fields:
        response = client.post(CHAT, json={**HI, "frequency_penalty": 0.1, name: number})
        assert response.status_code in (200, 400), (name, response.text)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"), [(CHAT, HI), (TEXT, {"prompt": "Hi"}), ("/v1/responses", {"input": "Hi"})]
)
def test_only_model_takes_any_name_and_replies_with_its_own(client, path, body, stream):
    text = client.post(path, json={**body, "model": "llama3:70b", "stream": stream}).text
    assert '"model": "scripted"' in text and "llama3" not in text


def test_stream_that_waits_sends_its_headers_and_comments(monkeypatch):
    monkeypatch.setattr("langchain_localllm._server.endpoint.KEEP_ALIVE_SECONDS", 0.05)
    chat, released = held_chat("Hello")
    with (
        serving(served(chat)) as client,
        client.stream("POST", CHAT, json={**HI, "stream": True}) as response,
    ):
        lines = filter(None, response.iter_lines())
        assert [next(lines), next(lines)] == [": keep-alive"] * 2 and not chat.script.steps
        released.set()
        *chunks, done = [line[6:] for line in lines if not line.startswith(":")]
    deltas = [json.loads(chunk)["choices"][0]["delta"] for chunk in chunks]
    assert "".join(delta.get("content", "") for delta in deltas) == "Hello" and done == "[DONE]"


def test_stalled_upload_is_ended():
    with serving(served(scripted_chat("chatml", "Hello")), upload_timeout=0.1) as client:
        with sent(client.base_url, HI, missing_bytes=1) as connection:
            answer = connection.makefile("rb").read()  # Until the server closes it.
        assert answer.startswith(b"HTTP/1.1 408") and b"--upload-timeout" in answer


def test_large_uploads_hold_bounded_memory_and_lock_no_small_request_out():
    large = {**HI, "user": "a" * 990_000}
    with serving(served(scripted_chat("chatml", "Hello")), max_body_bytes=10**6) as client:
        with ExitStack() as stack:
            # 18 fill the server. One that races with a probe may be refused in its place.
            for count in range(1, 40):
                stack.enter_context(sent(client.base_url, large, missing_bytes=1))
                if count >= 18 and (status := client.post(CHAT, json=large).status_code) == 429:
                    break
            assert status == 429
            assert client.post(CHAT, json=HI).status_code == 200
        until(lambda: client.post(CHAT, json=large).status_code == 200)


@pytest.mark.parametrize(
    ("path", "field"), [(CHAT, "messages"), (TEXT, "prompt"), ("/v1/responses", "input")]
)
def test_cached_prefixes_are_shared_only_within_an_api_key_and_a_cache_key(path, field):
    secret = "My PIN is 4821."
    body = {field: [{"role": "user", "content": secret}] if path == CHAT else secret}
    callers = [("a", None), ("b", None), ("a", "x"), ("b", "x"), ("a", "y"), ("a", "b")]
    with serving(served(scripted_chat("chatml", "Ok")), api_keys=["a", "b"]) as client:

        def cached(api_key, cache_key):
            headers = {"authorization": f"Bearer {api_key}"}
            reply = client.post(path, json={**body, "prompt_cache_key": cache_key}, headers=headers)
            usage = reply.json()["usage"]
            return (usage.get("input_tokens_details") or usage["prompt_tokens_details"])[
                "cached_tokens"
            ]

        assert [cached(*caller) for caller in callers] == [0] * len(callers)
        assert all(cached(*caller) >= len(secret) - 1 for caller in callers)


def test_cache_keys_separate_clients_of_a_server_without_api_keys(client):
    replies = [client.post(CHAT, json={**HI, "prompt_cache_key": key}).json() for key in "aba"]
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    assert cached[:2] == [0, 0] and cached[2] > 0


def test_only_named_origins_pass_a_browsers_preflight(client):
    def allowed(client, origin):
        wish = {"access-control-request-method": "POST", "origin": origin}
        wish["access-control-request-headers"] = "authorization, content-type"
        return client.options(CHAT, headers=wish).headers.get("access-control-allow-origin")

    app = "http://localhost:3000"
    assert allowed(client, app) is None
    with serving(served(scripted_chat("chatml", "Hello")), origins=[app], api_keys=["a"]) as own:
        assert (allowed(own, app), allowed(own, "http://localhost:3001")) == (app, None)
        refusal = own.post(CHAT, json=HI, headers={"origin": app})
        assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (401, app)


def test_metrics_add_up_to_the_replies_usage():
    with serving(served(scripted_chat("chatml", "Hello"), name="agent")) as client:
        wish = {"stream": True, "stream_options": {"include_usage": True}}
        usages = [
            client.post(CHAT, json=HI).json()["usage"],
            events(client.post(CHAT, json=HI | wish))[-1]["usage"],
            client.post(TEXT, json={"prompt": ["a", "b"], "n": 2}).json()["usage"],
        ]
        client.post(CHAT, json={**HI, "temperature": -1})

        def of_agent(name, **labels):
            return metric(client, name, model="agent", **labels)

        assert [of_agent("requests_total", status=status) for status in ("200", "400")] == [3, 1]
        assert of_agent("prompt_tokens_total") == sum(u["prompt_tokens"] for u in usages)
        assert of_agent("generated_tokens_total") == sum(u["completion_tokens"] for u in usages)
        cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
        assert of_agent("cached_tokens_total") == cached > 0
        assert of_agent("time_to_first_token_seconds_count") == 3
        assert of_agent("open_requests") == of_agent("queue_length") == 0
        assert '"any"' not in client.get("/metrics").text


def test_shutdown_lets_short_replies_finish_and_ends_long_ones_with_an_error(monkeypatch):
    monkeypatch.setattr("langchain_localllm._server.app.SHUTDOWN_SECONDS", 2)
    model = served(endless_chat())
    with serving(model) as client, ThreadPoolExecutor(3) as pool:
        bodies = [HI, {**HI, "stream": True}, {**HI, "max_tokens": 40}]
        whole, stream, short = (pool.submit(client.post, CHAT, json=body) for body in bodies)
        until(lambda: model.unfinished + short.done() == 3)
        client.server.should_exit = True
        assert short.result().json()["usage"]["completion_tokens"] == 40
        assert whole.result().status_code == 503
        assert events(stream.result())[-1]["error"]["code"] == "server_shutting_down"
    assert model.status is None
