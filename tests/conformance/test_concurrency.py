"""Threads, asyncio, cancellation and overflow on the real engines."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_core.runnables import RunnableLambda, RunnableParallel

from tests.support.engines import AsyncTokens, Tokens

pytestmark = pytest.mark.short

WORDS = [
    *("apple", "river", "stone", "cloud", "tiger", "piano", "lemon", "chair"),
    *("horse", "bread", "glass", "winter", "doctor", "garden", "silver", "engine"),
]
PROMPTS = [f"The word is {word}.\n" * (4 + n % 4) + "The word is" for n, word in enumerate(WORDS)]
OWN = [f" {word}.\nThe word is" for word in WORDS]
# With drafts, a model that repeats itself would be done within a few steps.
ENDLESS = {"ignore_eos": True, "max_tokens": 600, "speculate": False}


@pytest.fixture
def own(engine, llm):
    """Each prompt's answer of six tokens. Random weights give theirs one prompt at a time."""
    if engine.is_trained:
        return OWN
    answers = [llm.invoke(prompt, max_tokens=6, prompt_cache_key="alone") for prompt in PROMPTS]
    assert len(set(answers)) > len(PROMPTS) // 2
    return answers


@pytest.mark.slow_on("ctransformers")
def test_threads_batch_and_parallel_each_get_their_own_answer(engine, llm, own, batches):
    llm = llm.bind(max_tokens=6)
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(llm.invoke, PROMPTS)) == own
    assert (max(map(len, batches)) > 1) == engine.batches
    assert llm.batch(PROMPTS) == own
    branches = {
        w: RunnableLambda(lambda _, p=p: p) | llm for w, p in zip(WORDS, PROMPTS, strict=True)
    }
    assert list(RunnableParallel(branches).invoke(None).values()) == own


async def test_overlapping_async_calls_leave_the_loop_running(engine, llm, own, batches):
    ticks, heard = 0, AsyncTokens()
    calls = asyncio.gather(*(llm.ainvoke(p, {"callbacks": [heard]}, max_tokens=6) for p in PROMPTS))
    while not calls.done():
        ticks += bool(batches)
        await asyncio.sleep(0)
    assert calls.result() == own and sorted(heard.by_run.values()) == sorted(own)
    assert ticks > len(batches) and (max(map(len, batches)) > 1) == engine.batches


def assert_nothing_else_is_running(model, batches):
    model.invoke("Next", max_tokens=8, ignore_eos=True)
    assert len(batches[-1]) == 1 and len(batches) < 500


def test_break_stops_the_compute(llm, chat, batches):
    for model in (llm, chat):
        for _ in model.stream("Hi", **ENDLESS):
            break
        assert_nothing_else_is_running(model, batches)


async def test_async_break_and_cancellation_stop_the_compute(llm, chat, batches):
    for model in (llm, chat):
        async for _ in model.astream("Hi", **ENDLESS):
            break
        heard = AsyncTokens()
        task = asyncio.create_task(model.ainvoke("Hi", {"callbacks": [heard]}, **ENDLESS))
        while not heard.by_run:
            await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await asyncio.to_thread(assert_nothing_else_is_running, model, batches)


@pytest.fixture
def ctrl_c_interrupts():
    """A process that was started in the background ignores it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("ctrl_c_interrupts")
@pytest.mark.parametrize(("way", "count"), [("batch", 1), ("batch", 3), ("batch_as_completed", 3)])
def test_ctrl_c_stops_the_compute(chat, batches, way, count):
    heard = Tokens()

    def press_once_it_writes():
        while not heard.by_run:
            threading.Event().wait(0.01)
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=press_once_it_writes).start()
    with pytest.raises(KeyboardInterrupt):
        list(getattr(chat, way)(["Hi"] * count, {"callbacks": [heard]}, **ENDLESS))
    assert_nothing_else_is_running(chat, batches)


def test_overflow_names_both_counts_and_hurts_nobody(engine, own):
    with engine.llm(n_ctx=64, max_tokens=6) as llm:
        fine, failed = llm.batch([PROMPTS[0], " word" * 100], return_exceptions=True)
    assert fine == own[0] and isinstance(failed, ContextOverflowError)
    assert all(part in str(failed) for part in ("100", "64", "n_ctx"))


def test_reply_ends_with_the_context(engine):
    with engine.chat(n_ctx=48, ignore_eos=True) as chat:
        reply = chat.invoke("Hi")
        assert chat.profile["max_input_tokens"] == reply.usage_metadata["total_tokens"] == 48
    assert reply.response_metadata["finish_reason"] == "length"
