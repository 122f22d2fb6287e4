"""`max_queue`, `timeout` and cancellation reach all the work that a call causes."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import pytest
from langchain_core.documents import Document
from langchain_core.exceptions import ContextOverflowError, ModelRateLimitError, ModelTimeoutError
from pydantic import Field

from langchain_localllm import Reranker
from langchain_localllm._engines.spec import Loader, LoadOptions
from langchain_localllm._langchain.base import runs_on
from langchain_localllm._langchain.encoders import LocalCrossEncoder, LocalEmbeddings
from langchain_localllm._langchain.fields import fields_only
from langchain_localllm._runtime.pool import POOL
from tests.support.scripted import SCRIPTED, scripted_chat, scripted_llm

PATIENCE = 30


class Gate:
    """Wraps a function, whose calls are counted and wait until the gate opens."""

    def __init__(self, function, when=lambda *_: True):
        self.function, self.when = function, when
        self.threads, self.is_open = [], threading.Event()

    def __call__(self, *args, **kwargs):
        if self.when(*args):
            self.threads.append(threading.current_thread())
            assert self.is_open.wait(PATIENCE)
        return self.function(*args, **kwargs)

    def drain(self):
        """Open, and return the number of calls once their threads have ended."""
        self.is_open.set()
        for thread in list(self.threads):
            thread.join(PATIENCE)
        return len(self.threads)


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.001)


class FakeEncoder:
    limit, size_bytes = 100, 1

    def count(self, text, options):
        return 1

    def embed(self, texts, options):
        return [[1.0] for _ in texts]

    def quantize(self, rows, options):
        return rows

    def close(self):
        pass


def encoder_loader(options):
    return Loader(options.encoder, lambda: options.encoder)


@fields_only
class _Fields(LoadOptions):
    encoder: Any = Field(exclude=True)


_LOADER = f"{__name__}:encoder_loader"
_ENGINE = replace(SCRIPTED, embedding_loader=_LOADER, cross_encoder_loader=_LOADER)


@runs_on(_ENGINE)
class FakeEmbeddings(LocalEmbeddings, _Fields):
    def call(self, count):
        return self.embed_documents(["a"] * count)

    def acall(self, count):
        return self.aembed_documents(["a"] * count)


@runs_on(_ENGINE)
class FakeCrossEncoder(LocalCrossEncoder, _Fields):
    def call(self, count):
        return self.score([("a", "b")] * count)

    async def acall(self, count):
        return await self._session.arun(lambda: self.call(count))


@pytest.fixture(params=[FakeEmbeddings, FakeCrossEncoder])
def gated_encoder(request):
    encoder = FakeEncoder()
    gate = encoder.embed = Gate(encoder.embed)
    yield request.param(model=".", encoder=encoder, batch_size=1), gate
    gate.is_open.set()


@pytest.fixture(params=["llm", "chat"])
def model(request):
    return scripted_llm("ok") if request.param == "llm" else scripted_chat("chatml", "ok")


async def test_cancelling_stops_an_encoder_after_its_current_batch(gated_encoder):
    model, gate = gated_encoder
    task = asyncio.ensure_future(model.acall(50))
    await until(lambda: gate.threads)
    task.cancel()
    await asyncio.wait([task])
    assert gate.drain() == 1
    assert len(await model.acall(2)) == 2


async def test_cancelling_stops_a_reranker():
    encoder = FakeEncoder()
    gate = encoder.embed = Gate(encoder.embed)
    reranker = Reranker(model=FakeCrossEncoder(model=".", encoder=encoder, batch_size=1))
    task = asyncio.ensure_future(reranker.acompress_documents([Document("a")] * 50, "b"))
    await until(lambda: gate.threads)
    task.cancel()
    await asyncio.wait([task])
    assert gate.drain() == 1


async def test_encoder_has_a_queue_limit_and_a_timeout_that_covers_waiting(gated_encoder):
    model, gate = gated_encoder
    running = asyncio.ensure_future(model.acall(1))
    await until(lambda: gate.threads)
    refusing, impatient = (
        model.model_copy(update=o) for o in ({"max_queue": 0}, {"timeout": 0.01})
    )
    for other, error in ((refusing, ModelRateLimitError), (impatient, ModelTimeoutError)):
        with pytest.raises(error):
            other.call(1)
        with pytest.raises(error):
            await other.acall(1)
    assert gate.drain() == len(await running) == 1
    await until(lambda: not model._session._queue._calls)
    assert len(await refusing.acall(3)) == 3


async def test_short_call_gets_the_next_turn_of_a_busy_encoder(gated_encoder):
    model, gate = gated_encoder
    long = asyncio.ensure_future(model.acall(20))
    await until(lambda: gate.threads)
    short = asyncio.ensure_future(model.acall(1))
    await until(lambda: len(model._session._acquire().model._turns._tickets) == 2)
    gate.is_open.set()
    await asyncio.gather(long, short)
    assert gate.threads.count(gate.threads[0]) == 20 and gate.threads[-1] is gate.threads[0]


def gate_tokenizing(model, word):
    vocabulary = model.script.vocabulary
    gate = vocabulary._tokenize = Gate(vocabulary._tokenize, lambda text: word in text)
    return gate


def test_oversized_prompt_is_refused_from_its_start(model):
    lengths, vocabulary = [], model.script.vocabulary
    tokenize = vocabulary._tokenize
    vocabulary._tokenize = lambda text: lengths.append(len(text)) or tokenize(text)
    with pytest.raises(ContextOverflowError, match=r"about \d{7} tokens.*32768.*n_ctx"):
        model.invoke("x" * 2_000_000)
    assert sum(lengths) < 3 * model.script.context_length


def test_long_text_of_few_tokens_is_still_tokenized_whole():
    llm = scripted_llm("ok")
    llm.script.vocabulary._tokenize = lambda text: [97] * -(-len(text) // 64)
    [[reply]] = llm.generate(["x" * 64 * 32_000]).generations
    assert reply.generation_info["usage_metadata"]["input_tokens"] == 32_001


async def test_slow_prompts_hold_up_no_one_and_stop_when_their_callers_leave(model):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    gate = gate_tokenizing(model, "slow")
    tasks = [asyncio.ensure_future(model.ainvoke("slow " * 400_000)) for _ in range(6)]
    await until(lambda: len(gate.threads) == 6)
    assert await model.ainvoke("Hi")
    with pytest.raises(ModelRateLimitError, match="2 requests are waiting"):
        await model.ainvoke("Hi", max_queue=2)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert gate.drain() == 6
    assert await model.ainvoke("Hi", max_queue=0)


def test_time_to_prepare_counts_towards_the_timeout(model):
    vocabulary = model.script.vocabulary
    tokenize = vocabulary._tokenize
    vocabulary._tokenize = lambda text: time.sleep(0.2) or tokenize(text)
    with pytest.raises(ModelTimeoutError):
        model.invoke("Hi", request_timeout=0.2)


def unload(model):
    POOL.release(model._session)
    gate = model.script.load = Gate(model.script.load)
    return gate


async def test_loading_is_under_the_timeout_and_the_queue_limit_and_is_not_wasted(model):
    gate = unload(model)
    with pytest.raises(ModelTimeoutError):
        model.invoke("Hi", timeout=0.01)
    with pytest.raises(ModelTimeoutError):
        await model.ainvoke("Hi", timeout=0.01)
    await until(lambda: not model._session._queue._calls)
    waiting = [asyncio.ensure_future(model.ainvoke("Hi")) for _ in range(5)]
    await until(lambda: len(model._session._queue._calls) == 5)
    with pytest.raises(ModelRateLimitError):
        model.invoke("Hi", max_queue=1)
    gate.is_open.set()
    assert all(await asyncio.gather(*waiting)) and len(gate.threads) == 1


def test_fetching_a_lora_is_under_the_timeout(model):
    gate = Gate(lambda name, token: None)
    model._session.engine = replace(SCRIPTED, find_lora=gate)
    with pytest.raises(ModelTimeoutError):
        model.invoke("Hi", lora="owner/adapter", timeout=0.01)
    assert gate.drain() == 1


@pytest.mark.parametrize("was_ever_loaded", [True, False])
async def test_event_loop_runs_while_abatch_loads_the_model(model, was_ever_loaded):
    gate = unload(model)
    if not was_ever_loaded:
        model._new_session()
    batch = asyncio.ensure_future(model.abatch(["a", "b"]))
    await until(lambda: gate.threads)
    assert not batch.done()
    gate.is_open.set()
    assert len(await batch) == 2
