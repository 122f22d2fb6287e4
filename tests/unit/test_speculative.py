"""When drafts are made, and that forced tokens need no pass of their own."""

import random

import pytest

from langchain_localllm._chat.call_writer import write_calls
from langchain_localllm._chat.formats.families import FAMILIES
from langchain_localllm._chat.turns import Call
from langchain_localllm._runtime.scheduling.pace import PrefillPace
from langchain_localllm._runtime.scheduling.runner import SchedulerConfig
from langchain_localllm._runtime.scheduling.speculative import PromptLookupDrafter
from tests.support.calls import calls_of
from tests.support.scripted import scripted_chat, scripted_llm


def drafted(prompt, reply):
    """The passes that the reply takes, and the draft tokens that were wasted."""
    drafter, tokens, passes, wasted = PromptLookupDrafter(), list(prompt), 0, 0
    while left := reply[len(tokens) - len(prompt) :]:
        draft = drafter.propose(tokens, 32)
        pairs = enumerate(zip(draft, left, strict=False))
        right = next((at for at, (a, b) in pairs if a != b), min(len(draft), len(left)))
        if draft:
            drafter.record(len(draft), right)
        tokens += left[: right + 1]
        passes, wasted = passes + 1, wasted + len(draft) - right
    return passes, wasted


def test_copy_takes_few_passes():
    text = random.Random(0).choices(range(1000), k=200)
    assert drafted(text, text)[0] < 20


def test_guesses_that_keep_missing_die_away():
    rng = random.Random(0)
    # Runs of four tokens recur all the time, and what follows them never does.
    text = [token for _ in range(200) for token in (1, 2, 3, 4, rng.randrange(10, 10**6))]
    assert drafted(text[:50], text[50:])[1] < 10


def test_forced_tokens_share_a_pass():
    llm = scripted_llm("name=a, colour=b")
    assert llm.invoke("Hi", regex="name=[ab], colour=[ab]") == "name=a, colour=b"
    assert len(llm.script.steps) == 3


def test_forced_tokens_stop_at_the_limit_and_at_a_stop_string():
    llm = scripted_llm("abcdef").bind(regex="abcdef")
    assert (llm.invoke("Hi", max_tokens=3), llm.invoke("Hi", stop=["de"])) == ("abc", "abc")


def book(room: str, people: int, guest: str, note: str = "") -> None:
    """Book a room."""


def cancel(room: str) -> None:
    """Cancel a booking."""


@pytest.mark.parametrize("family", FAMILIES)
def test_call_in_any_syntax_is_drafted_from_its_outline_and_the_request(family):
    arguments = {"room": "Aurora", "people": 120, "guest": "ann.berg@example.com"}
    reply = write_calls(FAMILIES[family].syntax.calls[0], [Call("book", arguments, "a1b2c3d4e")])
    passes = []
    for speculate in (False, True):
        chat = scripted_chat("chatml", reply, tool_format=family, speculate=speculate)
        bound = chat.bind_tools([book, cancel], tool_choice="any")
        message = bound.invoke("Book Aurora for 120 people and ann.berg@example.com, please.")
        assert calls_of(message) == [("book", arguments)]
        passes.append(len(chat.script.steps))
    assert passes[1] < 0.6 * passes[0]


def test_values_that_are_in_no_prompt_waste_few_tokens():
    reply = '{"room": "' + "zqxj vkw " * 30 + '"}'
    schema = {"type": "object", "properties": {"room": {"type": "string"}}, "required": ["room"]}
    chat = scripted_chat("chatml", reply)
    usage = chat.invoke("Invent one.", response_format=schema).usage_metadata
    assert chat.script.tokens_run < usage["total_tokens"] + 40


@pytest.mark.parametrize(("per_second", "tokens"), [(1, 16), (200, 100), (10**6, 512)])
def test_prefill_beside_a_stream_is_cut_to_the_measured_speed(per_second, tokens):
    pace = PrefillPace(SchedulerConfig(4, 8, 512, 64, max_stall=0.5))
    for _ in range(10):
        pace.record(pace.tokens, pace.tokens / per_second)
    assert pace.tokens == pytest.approx(tokens, abs=1)
