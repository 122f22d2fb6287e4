"""More callers than slots, bounded queues, and callers that misbehave."""

import asyncio
import gc
import sys
import threading
import time
from contextlib import aclosing, contextmanager, suppress
from functools import partial

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import ContextOverflowError, ModelRateLimitError, ModelTimeoutError
from langchain_core.runnables import RunnableLambda

from tests.support.engines import info
from tests.support.scripted import scripted_chat, scripted_llm

ENDLESS = {"ignore_eos": True, "max_tokens": 30000}


@contextmanager
def busy(llm):
    """Four streams fill the batch, and the engine then stands still."""
    streams = [llm.stream("Hi", **ENDLESS) for _ in range(4)]
    for stream in streams:
        next(stream)
    go_on, forward = threading.Event(), llm.script.forward
    llm.script.forward = lambda batch: go_on.wait() and forward(batch)
    try:
        yield
    finally:
        for stream in streams:
            stream.close()
        go_on.set()


async def test_full_queue_refuses_with_a_retryable_error_and_timeout_covers_waiting():
    llm = scripted_llm("ok")
    with busy(llm):
        with pytest.raises(ModelRateLimitError, match="max_queue") as refusal:
            llm.invoke("Hi", max_queue=0)
        with pytest.raises(ModelRateLimitError):
            await llm.ainvoke("Hi", max_queue=0)
        with pytest.raises(ModelTimeoutError):
            llm.invoke("Hi", max_queue=1, timeout=0.05)
    assert refusal.value.is_retryable and llm.invoke("Hi") == "ok"


async def test_batch_is_not_refused_by_its_own_queue():
    llm, chat = scripted_llm("k", max_queue=0), scripted_chat("chatml", "k", max_queue=0)
    assert llm.batch(["a"] * 10_000) == ["k"] * 10_000
    many = ["a"] * 40
    assert await llm.abatch(many) == [text for _, text in llm.batch_as_completed(many)]
    assert len([pair async for pair in llm.abatch_as_completed(many)]) == 40
    prompts = [chat._convert_input(text) for text in many]
    assert len(chat.generate_prompt(prompts).generations) == 40
    assert len((await chat.agenerate_prompt(prompts)).generations) == 40


def test_unread_stream_holds_up_no_one_and_ends_by_itself():
    llm = scripted_llm("ok", ignore_eos=True)
    unread = [llm.stream("Hi", max_tokens=50) for _ in range(8)]
    for stream in unread:
        next(stream)
    assert llm.invoke("Hi", max_tokens=60) == "ok"
    assert not llm._session.lease().worker._sinks


class OnToken(BaseCallbackHandler):
    raise_error = True

    def __init__(self, action):
        self.action = action

    def on_llm_new_token(self, token, **_):
        self.action()


def test_callback_that_raises_fails_only_its_own_call():
    llm = scripted_llm("ok")
    configs = [{}, {"callbacks": [OnToken(lambda: 1 / 0)]}]
    fine, failed = llm.batch(["a", "b"], configs, return_exceptions=True)
    assert fine == llm.invoke("c") == "ok" and isinstance(failed, ZeroDivisionError)


async def test_callback_may_call_the_same_model():
    llm, inner = scripted_llm("ok"), []
    config = {"callbacks": [OnToken(lambda: inner.append(llm.invoke("b", {"callbacks": []})))]}
    assert llm.invoke("a", config) == await llm.ainvoke("a", config) == "ok"
    assert inner == ["ok"] * 4


def test_event_loop_that_closes_first_ends_its_stream():
    llm, loop = scripted_llm("ok"), asyncio.new_event_loop()
    stream = llm.astream("Hi", **ENDLESS)
    loop.run_until_complete(anext(stream))
    loop.close()
    llm.invoke("Hi", ignore_eos=True, max_tokens=20)
    assert len(llm.script.steps[-1]) == 1
    asyncio.run(stream.aclose())


def test_stream_outlives_the_last_reference_to_its_model():
    stream = scripted_llm("one two").stream("Hi")
    assert "".join(stream) == "one two"


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_where_someone_watches(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr("langchain_localllm._common.progress._DELAY_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    for choice, is_shown in ((None, is_terminal), (True, True), (False, False)):
        scripted_llm("ok", progress=choice).batch(["a", "b"])
        assert ("Generating" in capsys.readouterr().err) == is_shown


def test_reply_reports_its_timings():
    chat = scripted_chat("chatml", "some words")
    *_, last = chat.stream("Hi")
    reports = info(scripted_llm("ok"), "Hi"), chat.invoke("Hi").response_metadata
    for timings in (report["timings"] for report in (*reports, last.response_metadata)):
        assert timings["time_to_first_token"] > 0 and timings["tokens_per_second"] > 0


def test_worker_ends_an_unread_stream_at_its_deadline():
    llm = scripted_llm("ok")
    unread = [llm.stream("Hi", **ENDLESS, timeout=0.5) for _ in range(4)]
    for stream in unread:
        next(stream)
    llm.script.next_token = lambda tokens: time.sleep(0.01) or 0  # They would write for minutes.
    assert llm.invoke("Hi", timeout=30) == "ok"
    with pytest.raises(ModelTimeoutError):
        list(unread[0])


def assert_all_have_stopped(model):
    model.invoke("Next", max_tokens=3, ignore_eos=True)
    assert len(model.script.steps[-1]) == 1 and len(model.script.steps) < 10_000


@pytest.mark.parametrize("is_in_a_chain", [False, True])
def test_break_in_a_structured_stream_stops_the_reply(is_in_a_chain):
    chat = scripted_chat("chatml", '{"a": "' + "x" * 20_000, max_tokens=20_000)
    structured = chat.with_structured_output({"type": "object"})
    for _ in (RunnableLambda(str) | structured if is_in_a_chain else structured).stream("Hi"):
        break
    assert_all_have_stopped(chat)


@pytest.mark.parametrize(
    "inputs", [["Hi", "x" * 40_000], ["x" * 40_000, "Hi"]], ids=["last", "first"]
)
async def test_first_error_ends_its_batch(inputs):
    for model in (scripted_llm("ok"), scripted_chat("chatml", "ok")):
        with pytest.raises(ContextOverflowError):
            model.batch(inputs, **ENDLESS)
        with pytest.raises(ContextOverflowError):
            await model.abatch(inputs, **ENDLESS)
        assert_all_have_stopped(model)


async def test_leaving_batch_as_completed_stops_the_rest():
    llm = scripted_llm("ok", "x" * 30_000, "ok", "x" * 30_000, "ok")
    for _ in llm.batch_as_completed(["a", "b"]):
        break
    async with aclosing(llm.abatch_as_completed(["a", "b"])) as results:
        await anext(results)
    assert_all_have_stopped(llm)


async def failing_batch(model):
    with suppress(ContextOverflowError):  # In here, since `asyncio.run` would keep the error.
        await model.abatch(["a", "x" * 40_000])


def test_dropped_model_is_freed_without_the_garbage_collector():
    gc.collect(), gc.disable()
    try:
        # The second fails on some of the messages that it is probed with.
        templates = ("chatml", "{% for m in messages %}{{ m.content + m.role }}{% endfor %}")
        for make in (scripted_llm, *(partial(scripted_chat, one) for one in templates)):
            model = make("{}")
            model.invoke("Hi"), model.batch(["a", "b"]), list(model.stream("Hi"))
            asyncio.run(model.ainvoke("Hi"))
            with suppress(ContextOverflowError):
                model.batch(["a", "x" * 40_000])
            asyncio.run(failing_batch(model))
            with suppress(ModelTimeoutError):
                model.invoke("Hi", **ENDLESS, timeout=0.01)
            if hasattr(model, "bind_tools"):
                model.with_structured_output({"type": "object"}).invoke("Hi")
            script, worker = model.script, model._session.lease().worker
            del model
            worker._thread.join(10)
            assert script.closed
    finally:
        gc.enable()
