"""Many callers at once, doing everything, on one model: make soak"""

import asyncio
import gc
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice

import psutil
import pytest
from langchain_core.exceptions import (
    ContextOverflowError,
    ModelInvalidRequestError,
    ModelTimeoutError,
)

from langchain_localllm._runtime.sampling.searches import Searches
from tests.support import hostile
from tests.support.calls import calls_of, tool
from tests.support.engines import ENGINES, info
from tests.support.resident import resident_cache_bytes
from tests.unit.test_limits import chain_of_rules, ring

CALLERS = 64
TIE = 0.5  # Quantised kernels round differently in a batch.
WORDS = 101  # A prime, so that any two of a marker's words give the other two.
KINDS = {
    "invoke": 25, "ainvoke": 20, "stream": 10, "abandoned": 12, "cancelled": 8,
    "chat_reply": 5, "tool": 5, "schema": 5, "overflow": 5, "timeout": 5,
    "fuzzed": 3, "past_a_limit": 3, "unread": 1,
}  # fmt: skip


class Callers:
    def __init__(self, llm, chat):
        self.llm, self.chat, self.doubtful, self.left_open = llm, chat, [], []
        pieces = llm._session.lease().info.vocabulary.pieces[3000:]
        words = (piece.decode().strip() for piece in pieces if re.fullmatch(rb" [a-z]{5,7}", piece))
        self.words = list(islice(words, WORDS))

    def marker(self, number):
        a, b = divmod(number, WORDS)
        return " ".join(self.words[n % WORDS] for n in (a, b + 7, a + b + 19, a + 2 * b + 43))

    def call(self, number, kind=None):
        """Each prompt repeats a marker that no other has, and each reply is checked against it."""
        rng, marker = random.Random(number), self.marker(number)
        [kind] = [kind] if kind else rng.choices(list(KINDS), list(KINDS.values()))
        getattr(self, kind)(f"Code: {marker}\n" * 3 + "Code:", f" {marker}", rng)
        return kind

    def check(self, prompt, own, reply):
        if reply != own:
            self.doubtful.append((prompt, reply))

    def check_doubtful_alone(self):
        """The model sometimes fails to copy. Alone it must then go the same way, but for a tie."""
        for prompt, reply in self.doubtful:
            assert reply
            # Random weights write broken UTF-8, which cannot be fed back as text.
            alone = "" if ENGINES[0].is_trained else self.llm.invoke(prompt)
            if alone and (alone.startswith(reply) or reply.startswith(alone)):
                continue
            while reply:
                [entry] = info(self.llm, prompt, max_tokens=1, logprobs=4)["logprobs"]["content"]
                level = [
                    t["token"]
                    for t in entry["top_logprobs"]
                    if t["logprob"] > entry["logprob"] - TIE
                ]
                token = max((t for t in level if reply.startswith(t)), key=len, default=None)
                assert token, (prompt, reply, level)
                prompt, reply = prompt + token, reply.removeprefix(token)

    def invoke(self, prompt, own, rng):
        self.check(prompt, own, self.llm.invoke(prompt))

    def ainvoke(self, prompt, own, rng):
        self.check(prompt, own, asyncio.run(self.llm.ainvoke(prompt)))

    def stream(self, prompt, own, rng):
        self.check(prompt, own, "".join(self.llm.stream(prompt)))

    def abandoned(self, prompt, own, rng):
        count = rng.randint(1, 3)
        reply = "".join(islice(self.llm.stream(prompt, max_tokens=200), count))
        self.check(prompt, " ".join(own.split(" ")[: 1 + count]), reply)

    def cancelled(self, prompt, own, rng):
        async def leave():
            task = asyncio.ensure_future(self.llm.ainvoke(prompt, max_tokens=200))
            await asyncio.wait([task], timeout=rng.random())
            task.cancel()

        asyncio.run(leave())

    def chat_reply(self, prompt, own, rng):
        messages, options = ["Go on.", ("ai", prompt)], {"continue_final_message": True}
        reply = self.chat.invoke(messages, **options).text
        self.check(self.chat.chat_format.render(messages, **options), own, reply)

    def tool(self, prompt, own, rng):
        # A model this small cannot be relied on to copy into JSON, so its own grammar must.
        note = tool("note", "Note the code.", required=["code"], code={"enum": [own]})
        reply = self.chat.bind_tools([note], tool_choice="note").invoke("Go.", max_tokens=60)
        assert calls_of(reply) == [("note", {"code": own})]

    def schema(self, prompt, own, rng):
        schema = {"type": "object", "properties": {"code": {"const": own}}, "required": ["code"]}
        assert self.chat.with_structured_output(schema, max_tokens=20).invoke("Go.") == {
            "code": own
        }

    def overflow(self, prompt, own, rng):
        with pytest.raises(ContextOverflowError):
            self.llm.invoke(prompt * 1000)

    def fuzzed(self, prompt, own, rng):
        hostile.send(rng.randrange(10**6), self.chat)

    def past_a_limit(self, prompt, own, rng):
        options = rng.choice([{"grammar": chain_of_rules(3000)}, {"response_format": ring(3000)}])
        with pytest.raises(ModelInvalidRequestError):
            self.chat.invoke(prompt, **options)

    def unread(self, prompt, own, rng):
        stream = self.llm.stream(prompt, ignore_eos=True, max_tokens=900, timeout=1)
        self.left_open.append(stream)
        with suppress(ModelTimeoutError):
            next(stream)

    def timeout(self, prompt, own, rng):
        with pytest.raises(ModelTimeoutError):
            self.llm.invoke(
                prompt, ignore_eos=True, max_tokens=900, timeout=0.01 + rng.random() / 5
            )


def kv_cache_bytes(engine):
    """llama.cpp's cache becomes resident as it fills. That is use, and no leak."""
    context = getattr(getattr(engine, "_runner", None), "_context", None)
    return resident_cache_bytes(context) if context else 0


def soak(llm, chat, count, monkeypatch):
    """The process's memory after the first quarter, and at the end, less what its cache grew."""
    engines, step = set(), Searches.step
    monkeypatch.setattr(Searches, "step", lambda self: engines.add(self._engine) or step(self))
    callers, kinds, memory, caches = Callers(llm, chat), [], [], []
    with ThreadPoolExecutor(CALLERS) as pool:
        # glibc keeps a heap for each thread, as large as the longest text that it has tokenized.
        list(pool.map(partial(callers.call, kind="overflow"), range(count // 16)))
        for numbers in (range(count // 4), range(count // 4, count)):
            kinds += pool.map(callers.call, numbers, timeout=3600)
            callers.left_open.clear()
            gc.collect()
            llm.invoke("Last")
            time.sleep(1)  # Freed memory goes back to the system once the model is idle.
            memory.append(psutil.Process().memory_info().rss)
            caches.append(kv_cache_bytes(*engines))
    print(
        llm.provider, dict(Counter(kinds)), f"{len(callers.doubtful)} asked again", memory, caches
    )
    callers.check_doubtful_alone()
    llm.invoke("Last")
    [engine] = engines
    assert not (engine._running or engine._waiting or llm._session.lease().worker._sinks)
    if hasattr(engine, "_cache"):
        assert engine._cache.keys.keys() == engine._cache._idle_sizes.keys()
    else:
        assert not engine._engine.has_unfinished_requests()
    return memory[0], memory[1] - (caches[1] - caches[0])


@pytest.fixture
def models(engine):
    if not engine.batches:
        pytest.skip("ctransformers serves one caller at a time.")
    options = {"max_tokens": 4}
    if engine.name == "transformers":
        # Its prefix cache grows with use. Warm-up fills this budget, so later growth is a leak.
        options["prefix_cache_bytes"] = 64 << 20
    with engine.llm(**options) as llm, engine.chat(**options) as chat:
        yield llm, chat


@pytest.mark.short
def test_short_soak(models, monkeypatch):
    soak(*models, 80, monkeypatch)


@pytest.mark.soak
def test_full_soak(engine, models, monkeypatch):
    warm, end = soak(*models, 5000 if engine.name == "llamacpp" else 500, monkeypatch)
    assert end < 1.05 * warm
