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

from langchain_localllm import OutputLengthError
from langchain_localllm._runtime.searches import Searches
from tests.support.calls import tool

CALLERS = 64
WORDS = 101  # A prime, so that any two of a marker's words give the other two.
TEXT = {"type": "string", "maxLength": 60}
NOTE = tool("note", "Note the code.", required=["code"], code=TEXT)
KINDS = {
    "invoke": 25, "ainvoke": 20, "stream": 10, "abandoned": 12, "cancelled": 8,
    "chat_reply": 5, "tool": 5, "schema": 5, "overflow": 5, "timeout": 5,
}  # fmt: skip


class Callers:
    def __init__(self, llm, chat):
        self.llm, self.chat = llm, chat
        pieces = llm._lease().facts.vocabulary.pieces[3000:]
        words = (piece.decode().strip() for piece in pieces if re.fullmatch(rb" [a-z]{5,7}", piece))
        self.words = list(islice(words, WORDS))

    def marker(self, number):
        a, b = divmod(number, WORDS)
        return " ".join(self.words[n % WORDS] for n in (a, b + 7, a + b + 19, a + 2 * b + 43))

    def call(self, number):
        """The kind of call, and the reply if it was finished."""
        rng = random.Random(number)
        [kind] = rng.choices(list(KINDS), list(KINDS.values()))
        return kind, getattr(self, kind)(f"Code: {self.marker(number)}\n" * 2 + "Code:", rng)

    def invoke(self, prompt, rng):
        return self.llm.invoke(prompt)

    def ainvoke(self, prompt, rng):
        return asyncio.run(self.llm.ainvoke(prompt))

    def stream(self, prompt, rng):
        return "".join(self.llm.stream(prompt))

    def abandoned(self, prompt, rng):
        list(islice(self.llm.stream(prompt, max_tokens=200), rng.randint(1, 3)))

    def cancelled(self, prompt, rng):
        async def leave():
            task = asyncio.ensure_future(self.llm.ainvoke(prompt, max_tokens=200))
            await asyncio.wait([task], timeout=rng.random())
            task.cancel()

        asyncio.run(leave())

    def chat_reply(self, prompt, rng):
        return self.chat.invoke([prompt, ("ai", "Code:")], continue_final_message=True).text

    def tool(self, prompt, rng):
        reply = self.chat.bind_tools([NOTE], tool_choice="note").invoke(prompt, max_tokens=40)
        return reply.tool_calls[0]["args"]["code"] if reply.tool_calls else None

    def schema(self, prompt, rng):
        structured = self.chat.with_structured_output(NOTE["function"]["parameters"], max_tokens=20)
        try:
            return structured.invoke(prompt)["code"]
        except OutputLengthError:
            return None

    def overflow(self, prompt, rng):
        with pytest.raises(ContextOverflowError):
            self.llm.invoke(prompt * 1000)

    def timeout(self, prompt, rng):
        with pytest.raises(ModelTimeoutError):
            self.llm.invoke(
                prompt, ignore_eos=True, max_tokens=900, timeout=0.01 + rng.random() / 5
            )


def soak(llm, chat, count, monkeypatch):
    """The process's memory after the first quarter, and at the end."""
    engines, step = set(), Searches.step
    monkeypatch.setattr(Searches, "step", lambda self: engines.add(self._engine) or step(self))
    callers, outcomes, memory = Callers(llm, chat), [], []
    with ThreadPoolExecutor(CALLERS) as pool:
        for numbers in (range(count // 4), range(count // 4, count)):
            outcomes += pool.map(callers.call, numbers, timeout=3600)
            llm.invoke("Last")
            gc.collect()
            memory.append(psutil.Process().memory_info().rss)
    markers = [callers.marker(number) for number in range(count)]
    replies = {markers[n]: reply for n, (_, reply) in enumerate(outcomes) if reply is not None}
    for own, reply in replies.items():
        assert [marker for marker in markers if marker in reply] in ([], [own])
    repeated = sum(own in reply for own, reply in replies.items())
    kinds = dict(Counter(kind for kind, _ in outcomes))
    print(f"{llm.provider}: {repeated} of {len(replies)} replies hold their marker", kinds, memory)
    assert repeated > len(replies) / 2
    [engine] = engines
    assert not (engine._running or engine._waiting or llm._lease().worker._sinks)
    if hasattr(engine, "_slots"):
        assert engine._slots.tokens.keys() == engine._slots._idle_sizes.keys()
    else:
        assert not engine._engine.has_unfinished_requests()
    return memory


@pytest.fixture
def models(engine):
    if not engine.batches:
        pytest.skip("ctransformers serves one caller at a time.")
    options = {"max_tokens": 5}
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
