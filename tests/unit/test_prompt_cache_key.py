"""Every request of a call carries its `prompt_cache_key`, whatever made the request."""

import asyncio

import pytest
from langchain_core.decisions import Noul

from langchain_localllm import DecisionModel
from langchain_localllm._runtime.scheduling.scheduler import Scheduler
from tests.support.calls import WEATHER
from tests.support.scripted import Unsure, scripted_chat, scripted_llm

SECRET = "My PIN is 4821. " * 10


def cached(message):
    return message.usage_metadata["input_token_details"]["cache_read"]


@pytest.fixture
def salts(monkeypatch):
    found, add = [], Scheduler.add
    monkeypatch.setattr(Scheduler, "add", lambda s, r: found.append(r.cache_salt) or add(s, r))
    return found


def test_call_overrides_the_constructors_key_and_replies_are_the_same():
    chat = scripted_chat("chatml", "ok", prompt_cache_key="ann")
    first, other = chat.invoke(SECRET), chat.invoke(SECRET, prompt_cache_key="bob")
    assert cached(first) == cached(other) == 0 and first.text == other.text == "ok"
    assert cached(chat.invoke(SECRET, prompt_cache_key="ann")) > len(SECRET)


async def test_concurrent_calls_share_only_within_a_key():
    chat = scripted_chat("chatml", "ok")
    replies = await asyncio.gather(*(chat.ainvoke(SECRET * 9, prompt_cache_key=k) for k in "abab"))
    assert sorted(bool(cached(reply)) for reply in replies) == [False, False, True, True]


@pytest.mark.parametrize("search", [{"n": 2}, {"best_of": 2}, {"use_beam_search": True}])
def test_searches_keep_the_key(salts, search):
    scripted_llm("ok").generate([SECRET], max_tokens=2, prompt_cache_key="ann", **search)
    assert len(salts) > 1 and len(set(salts)) == 1 and salts[0]


def test_review_and_scoring_keep_the_key(salts):
    chat = scripted_chat("chatml", Unsure("Hello."), prompt_cache_key="ann", max_tokens=8)
    chat.bind_tools([WEATHER]).invoke(SECRET)
    assert chat.script.opinion_prompts
    DecisionModel(chat).invoke({"state": SECRET, "questions": {"q": Noul(instructions="Well?")}})
    assert len(set(salts)) == 1 and salts[0] and "ann" not in salts[0]
