"""The worker thread, streams and sharing: every caller gets an answer or an error."""

import asyncio
import gc
import threading
import weakref

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import ModelError, ModelInvalidRequestError, ModelTimeoutError

from tests.support.scripted import scripted_chat, scripted_llm

ENDLESS = {"ignore_eos": True, "max_tokens": 30000}


def test_last_holder_frees_the_model():
    llm = scripted_llm("ok")
    copies = [llm.model_copy(), llm.model_copy(update={"seed": 1}), llm.model_copy()]
    for holder in (llm, *copies[:2]):
        holder.close()
        assert not llm.script.closed
    with copies[2] as last:
        assert last.invoke("Hi") == "ok"
    assert llm.script.closed
    with pytest.raises(ModelInvalidRequestError, match="closed"):
        llm.invoke("Hi")


def test_session_follows_its_objects_options_and_holds_no_callback():
    llm = scripted_llm("okay", callbacks=[handler := BaseCallbackHandler()])
    llm.max_tokens, session, handler = 2, llm._session, weakref.ref(handler)
    del llm
    assert handler() is None
    assert session.generate(["Hi"], {}).generations[0][0].text == "ok"


def test_dropped_model_is_freed():
    llm = scripted_llm("ok")
    llm.invoke("Hi")
    script, worker = llm.script, llm._session.lease().worker
    del llm
    gc.collect()
    worker._thread.join(30)
    assert script.closed


def test_a_model_may_be_collected_on_a_thread_that_is_starting(monkeypatch):
    """The collector runs on any thread, also on a new worker before `start` has returned."""
    garbage, start, was_stuck = [scripted_llm("ok")], threading.Thread.start, []

    def collecting_first(thread):
        start(collector := threading.Thread(target=garbage.clear))
        collector.join(10)
        was_stuck.append(collector.is_alive())
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", collecting_first)
    scripted_llm("ok").close()
    assert was_stuck == [False]


def test_close_ends_a_stream_with_an_error():
    llm = scripted_llm("ok", **ENDLESS)
    stream = llm.stream("Hi")
    next(stream)
    llm.close()
    with pytest.raises(ModelInvalidRequestError, match="closed"):
        list(stream)


async def test_timeout():
    llm = scripted_llm("ok", timeout=0.01, **ENDLESS)
    with pytest.raises(ModelTimeoutError, match="timeout"):
        llm.invoke("Hi")
    with pytest.raises(ModelTimeoutError):
        await llm.ainvoke("Hi")


def test_broken_engine_fails_its_callers_and_is_loaded_again():
    llm = scripted_llm("ok")
    llm.script.failures.append(BaseException("beyond repair"))
    with pytest.raises(ModelError, match="beyond repair"):
        llm.invoke("Hi")
    assert llm.invoke("Hi") == "ok"


@pytest.mark.parametrize("make", [scripted_llm, lambda text: scripted_chat("chatml", text)])
async def test_batch_gives_each_input_its_own_outcome(make):
    model, inputs = make("ok"), ["Hi", "x" * 40000, "Hi"]
    for results in (
        model.batch(inputs, return_exceptions=True),
        await model.abatch(inputs, return_exceptions=True),
    ):
        assert [isinstance(result, ModelError) for result in results] == [False, True, False]


def test_chat_batch_and_generate_fill_the_batch():
    chat = scripted_chat("chatml", "x" * 300)
    for run in (
        lambda: chat.batch(list("abcd")),
        lambda: chat.generate([chat._convert_input(p).to_messages() for p in "abcd"]),
    ):
        chat.script.steps.clear()
        run()
        assert max(map(len, chat.script.steps)) == 4


def test_only_the_worker_touches_the_engine():
    llm = scripted_llm("ok")
    threads, forward = set(), llm.script.forward
    llm.script.forward = lambda batch: threads.add(threading.current_thread()) or forward(batch)
    llm.batch(["a", "b", "c"])
    asyncio.run(llm.ainvoke("d"))
    assert threads == {llm._session.lease().worker._thread}
