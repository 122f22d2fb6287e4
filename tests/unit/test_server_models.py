"""Several models behind one server: their names, their loading and their eviction."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from click.testing import CliRunner

from langchain_localllm._cli.commands import main
from langchain_localllm._runtime.loaded import MemoryPlan, NoRoomError
from langchain_localllm._runtime.pool import Status
from langchain_localllm._server.memory import MemoryBudget
from tests.support.processes import until
from tests.support.scripted import scripted_chat
from tests.support.serving import CHAT, events, metric, sent, served, serving

GB = 10**9


class Sized:
    """A scripted model of 1 GB that replies with its name. It stalls while `running` is clear."""

    def __init__(self, name, **limits):
        chat = scripted_chat("chatml", name)
        self.served, self.script = served(chat, name=name, **limits), chat.script
        self.running, self.before_load, self.loads = threading.Event(), lambda: None, 0
        self.running.set()
        load, forward = self.script.load, self.script.forward

        def sized_load():
            self.before_load()
            self.loads, self.script.slots = self.loads + 1, {}
            model = load()
            return replace(model, info=replace(model.info, memory=MemoryPlan(GB)))

        self.script.load = sized_load
        self.script.forward = lambda batch: self.running.wait(30) and forward(batch)


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """Files of 0.8 GB, on a machine with plenty of memory and no GPU."""
    monkeypatch.setattr("langchain_localllm._server.loading.weights_size", lambda *_: GB * 8 // 10)
    monkeypatch.setattr("langchain_localllm._engines.hardware.free_memory", lambda: 100 * GB)


@pytest.fixture
def models():
    yield (models := [Sized(name) for name in "abc"])
    for model in models:
        model.running.set()


def serve(models, **options):
    return serving(*(model.served for model in models), **options)


def request(name, **fields):
    return {"model": name, "messages": [{"role": "user", "content": "Hi"}], **fields}


def ask(client, name):
    reply = client.post(CHAT, json=request(name)).raise_for_status().json()
    assert reply["model"] == reply["choices"][0]["message"]["content"] == name


def loaded(client):
    return "".join(one["id"] for one in client.get("/v1/models").json()["data"] if one["loaded"])


def test_each_model_loads_once_at_its_first_request(models):
    with serve(models) as client, ThreadPoolExecutor(8) as pool:
        assert loaded(client) == "" and not client.get("/v1/models/b").json()["loaded"]
        list(pool.map(lambda name: ask(client, name), "bc" * 4))
        assert loaded(client) == "bc" and [model.loads for model in models] == [0, 1, 1]
        assert metric(client, "memory_bytes") == 2 * GB


@pytest.mark.parametrize("name", ["d", "owner/repo:Q4_K_M", __file__, "../a"])
def test_unknown_name_lists_the_known_ones(models, name):
    with serve(models) as client:
        for response in client.post(CHAT, json=request(name)), client.get("/v1/models/x/y:z"):
            error = response.json()["error"]
            assert (response.status_code, error["code"]) == (404, "model_not_found")
            assert error["message"].endswith("a, b, c.")
        assert metric(client, "requests_total", model="", status="404") == 1


@pytest.mark.parametrize(
    "slip", [{"model": None}, {"model": ["a"]}, {"messages": "Hi"}, {"temprature": 0}]
)
def test_malformed_request_loads_nothing(models, slip):
    with serve(models) as client:
        assert client.post(CHAT, json=request("a") | slip).status_code == 400
        assert loaded(client) == ""


@pytest.mark.parametrize("short_of", ["limit", "free memory"])
def test_least_recently_used_model_makes_room(models, short_of, monkeypatch):
    if short_of == "free memory":  # As with mapped weights, a load leaves as much free as before.
        monkeypatch.setattr("langchain_localllm._engines.hardware.free_memory", lambda: 2.5 * GB)
    with serve(models, max_memory=2 * GB if short_of == "limit" else None) as client:
        for name, expected in zip("abacb", ["a", "ab", "ab", "ac", "bc"], strict=True):
            ask(client, name)
            time.sleep(0.02)  # Windows' clock is coarse.
            assert loaded(client) == expected


def test_busy_model_is_never_evicted_and_takes_its_turn_after_one_that_waits(models):
    a, b, _ = models
    with serve(models, max_memory=GB) as client, ThreadPoolExecutor(3) as pool:
        a.running.clear()
        replies = [pool.submit(ask, client, "a")]
        until(lambda: loaded(client) == "a")
        replies.append(pool.submit(ask, client, "b"))
        until(lambda: b.served.open_requests)
        time.sleep(0.3)
        replies.append(pool.submit(ask, client, "a"))
        until(lambda: a.served.open_requests == 2)
        assert loaded(client) == "a" and metric(client, "queue_length", model="b") == 1
        a.running.set()
        assert [reply.result() for reply in replies] == [None] * 3
    assert (a.loads, b.loads) == (2, 1)


def test_model_that_turns_out_larger_than_its_files_is_held_to_the_limit(models, monkeypatch):
    monkeypatch.setattr("langchain_localllm._server.loading.weights_size", lambda *_: 1)
    with serve(models, max_memory=2 * GB + 2) as client:
        for name in "abc":
            ask(client, name)
        until(lambda: loaded(client) == "bc")


def test_wait_for_memory_is_under_the_queue_limit_the_timeout_and_cancellation():
    a, b = Sized("a"), Sized("b", max_queue=1, timeout=1)
    with serve([a, b], max_memory=GB) as client, ThreadPoolExecutor(3) as pool:
        a.running.clear()
        first = pool.submit(ask, client, "a")
        until(lambda: loaded(client) == "a")
        with sent(client.base_url, request("b")):
            timed_out = pool.submit(client.post, CHAT, json=request("b"))
            until(lambda: b.served.open_requests == 2)
            assert client.post(CHAT, json=request("b")).status_code == 429
        assert timed_out.result().status_code == 504
        until(lambda: not b.served.open_requests)
        a.running.set()
        first.result(), ask(client, "a")
    assert (a.loads, b.loads) == (1, 0)


def test_slow_load_holds_up_no_other_model_and_outlasts_a_timeout():
    a, b, ready = Sized("a"), Sized("b", timeout=0.5), threading.Event()
    b.before_load = lambda: ready.wait(30)
    with serve([a, b]) as client:
        ask(client, "a")
        assert client.post(CHAT, json=request("b")).status_code == 504
        ask(client, "a")
        ready.set()
        until(lambda: loaded(client) == "ab")
    assert b.loads == 1


def test_failed_request_does_not_keep_its_model_from_eviction(models):
    with serve(models, max_memory=GB) as client:
        for slip in ({"stop_token_ids": [10**6]}, {"regex": "("}):
            assert client.post(CHAT, json=request("a", **slip)).status_code == 400
            ask(client, "b")
            assert loaded(client) == "b"


def test_load_that_finds_no_room_is_tried_again_after_an_eviction(models):
    a, _, c = models

    def refuse_beside_a():
        if a.served.status:
            raise NoRoomError("It needs more memory than is free.")

    c.before_load = refuse_beside_a
    with serve(models) as client:
        for name in "abc":
            ask(client, name)
        assert loaded(client) == "bc"


def test_model_that_can_never_fit_evicts_nothing(models, monkeypatch):
    def refuse():
        raise NoRoomError("It needs more memory than is free.")

    models[1].before_load = refuse
    for limit, advice in [(None, "more memory"), (2 * GB, "--max-memory")]:
        with serve(models, max_memory=limit) as client, monkeypatch.context() as patch:
            ask(client, "a")
            patch.setattr("langchain_localllm._server.loading.weights_size", lambda *_: 200 * GB)
            response = client.post(CHAT, json=request("b"))
            assert response.status_code == 400 and advice in response.text
            assert loaded(client) == "a"


def test_failed_load_is_reported_and_tried_again(models, monkeypatch):
    monkeypatch.setattr("langchain_localllm._server.endpoint.KEEP_ALIVE_SECONDS", 0.01)
    models[0].before_load = lambda: time.sleep(0.2) or 1 / 0
    with serve(models) as client:
        response = client.post(CHAT, json=request("a"))
        assert response.status_code == 500 and "a cannot be loaded" in response.text
        assert events(client.post(CHAT, json=request("a", stream=True))) == [response.json()]
        models[0].before_load = lambda: None
        ask(client, "a")


@pytest.mark.parametrize(
    ("weights", "free_gpu", "on_gpu", "short"),
    [
        (5, 7, 17, 0),  # It fits on the GPU, though not on the host.
        (5, 2, 22, 4),  # It would spill to the host, unless the GPU is cleared.
        (10, 8, 1, 0),  # It spills whatever is evicted, and the host holds the rest.
    ],
)
def test_model_for_a_gpu_needs_room_there(models, monkeypatch, weights, free_gpu, on_gpu, short):
    monkeypatch.setattr("langchain_localllm._engines.hardware.free_memory", lambda: 4 * GB)
    monkeypatch.setattr(
        "langchain_localllm._engines.sizes.free_gpu_memory", lambda *_: free_gpu * GB
    )
    session, other = models[0].served.new_sessions()[0], Status(1, 0, on_gpu * GB, False, 0)
    assert MemoryBudget().shortage(session, weights * GB, 0, [other, other]) == short * GB


def test_ps_shows_what_is_loaded(models):
    def ps(*arguments):
        return CliRunner().invoke(main, ["ps", "--url", str(client.base_url), *arguments])

    with serve(models, api_keys=["sesame"]) as client, ThreadPoolExecutor(1) as pool:
        client.headers["authorization"] = "Bearer sesame"
        assert "--api-key" in ps().output and ps().exit_code == 1
        assert "None of the server's 3" in ps("--api-key=sesame").output
        ask(client, "a")
        models[2].running.clear()
        pool.submit(ask, client, "c")
        until(lambda: loaded(client) == "ac")
        rows = [line.split()[:6] for line in ps("--api-key=sesame").output.splitlines()[1:]]
        models[2].running.set()
    assert rows == [
        ["a", "chat", "1.00", "GB", "0", "idle"],
        ["c", "chat", "1.00", "GB", "1", "busy"],
    ]
    assert "No server answers" in ps().output
