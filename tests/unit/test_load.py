"""More callers than slots, bounded queues, and callers that misbehave."""

import asyncio
import sys
import threading
from contextlib import contextmanager

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import ModelRateLimitError, ModelTimeoutError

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
    assert not llm._lease().worker._sinks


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
