"""Many callers at once, doing everything, on one model: make soak"""

import asyncio
import gc
import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import psutil
import pytest
from langchain_core.exceptions import ContextOverflowError, ModelTimeoutError

from langchain_localllm._runtime.sampling.searches import Searches
from tests.support.calls import calls_of, tool

CALLERS = 64
WORDS = 101  # A prime, so that any two of a marker's words give the other two.
KINDS = {
    "invoke": 25, "ainvoke": 20, "stream": 10, "abandoned": 12, "cancelled": 8,
    "chat_reply": 5, "tool": 5, "schema": 5, "overflow": 5, "timeout": 5,
}  # fmt: skip


class Callers:
    def __init__(self, llm, chat):
        self.llm, self.chat = llm, chat
        pieces = llm._lease().info.vocabulary.pieces[3000:]
        words = (piece.decode().strip() for piece in pieces if re.fullmatch(rb" [a-z]{5,7}", piece))
        self.words = list(islice(words, WORDS))

    def marker(self, number):
        a, b = divmod(number, WORDS)
        return " ".join(self.words[n % WORDS] for n in (a, b + 7, a + b + 19, a + 2 * b + 43))

    def call(self, number):
        """Each prompt repeats a marker that no other has, and each reply must be that marker."""
        rng, marker = random.Random(number), self.marker(number)
        [kind] = rng.choices(list(KINDS), list(KINDS.values()))
        getattr(self, kind)(f"Code: {marker}\n" * 3 + "Code:", f" {marker}", rng)
        return kind

    def invoke(self, prompt, own, rng):
        assert self.llm.invoke(prompt) == own

    def ainvoke(self, prompt, own, rng):
        assert asyncio.run(self.llm.ainvoke(prompt)) == own

    def stream(self, prompt, own, rng):
        assert "".join(self.llm.stream(prompt)) == own

    def abandoned(self, prompt, own, rng):
        count = rng.randint(1, 3)
        words = "".join(islice(self.llm.stream(prompt, max_tokens=200), count)).split()
        assert words == own.split()[:count]

    def cancelled(self, prompt, own, rng):
        async def leave():
            task = asyncio.ensure_future(self.llm.ainvoke(prompt, max_tokens=200))
            await asyncio.wait([task], timeout=rng.random())
            task.cancel()

        asyncio.run(leave())

    def chat_reply(self, prompt, own, rng):
        assert self.chat.invoke(["Go on.", ("ai", prompt)], continue_final_message=True).text == own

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

    def timeout(self, prompt, own, rng):
        with pytest.raises(ModelTimeoutError):
            self.llm.invoke(
                prompt, ignore_eos=True, max_tokens=900, timeout=0.01 + rng.random() / 5
            )


def soak(llm, chat, count, monkeypatch):
    """The process's memory after the first quarter, and at the end."""
    engines, step = set(), Searches.step
    monkeypatch.setattr(Searches, "step", lambda self: engines.add(self._engine) or step(self))
    callers, kinds, memory = Callers(llm, chat), [], []
    with ThreadPoolExecutor(CALLERS) as pool:
        for numbers in (range(count // 4), range(count // 4, count)):
            kinds += pool.map(callers.call, numbers, timeout=3600)
            llm.invoke("Last")
            gc.collect()
            memory.append(psutil.Process().memory_info().rss)
    print(llm.provider, dict(Counter(kinds)), memory)
    [engine] = engines
    assert not (engine._running or engine._waiting or llm._lease().worker._sinks)
    if hasattr(engine, "_cache"):
        assert engine._cache.keys.keys() == engine._cache._idle_sizes.keys()
    else:
        assert not engine._engine.has_unfinished_requests()
    return memory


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
