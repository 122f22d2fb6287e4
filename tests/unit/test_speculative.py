"""When drafts are made, and that forced tokens need no pass of their own."""

import random

import pytest
from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._chat.call_writer import write_calls
from langchain_localllm._chat.formats.families import FAMILIES
from langchain_localllm._chat.turns import Call
from langchain_localllm._runtime.prompt import Prompt
from langchain_localllm._runtime.request import Request, SamplingParams, StopConditions
from langchain_localllm._runtime.scheduling.lookup_drafter import EarlierReplies, LookupDrafter
from langchain_localllm._runtime.scheduling.pace import PrefillPace
from langchain_localllm._runtime.scheduling.prefix_cache import common_length
from langchain_localllm._runtime.scheduling.runner import DraftCost, SchedulerConfig
from langchain_localllm._runtime.scheduling.speculative import paying_length
from tests.support.calls import calls_of
from tests.support.scripted import scripted_chat, scripted_llm

CPU, CARD = DraftCost(0.3, per_draft=0.4), DraftCost(0.04)


def drafted(prompt, reply, cost=CPU):
    """The passes that the reply takes, and the draft tokens that were wasted."""
    request = Request(Prompt(prompt), SamplingParams(), StopConditions(len(reply)))
    drafter = LookupDrafter(request, EarlierReplies(), cost)
    tokens, passes, wasted = list(prompt), 0, 0
    while left := reply[len(tokens) - len(prompt) :]:
        draft = drafter.propose(tokens, min(32, len(left)))
        right = common_length(draft, left)
        tokens += left[: right + 1]
        passes, wasted = passes + 1, wasted + len(draft) - right
    return passes, wasted


@pytest.mark.parametrize(
    ("chances", "cost", "length"),
    [
        *(([], CPU, 0), ([0.3] * 9, CPU, 0), ([0.3] * 9, CARD, 2), ([1, 1, 1, 0.5, 1], CPU, 3)),
        *(([0.6], CPU, 0), ([0.6], DraftCost(CPU.per_token), 1), ([0.8], CPU, 1)),
    ],
)
def test_draft_is_as_long_as_pays(chances, cost, length):
    assert paying_length(chances, cost) == length


def test_copy_takes_few_passes_and_fewer_where_tokens_are_cheap():
    text = random.Random(0).choices(range(1000), k=200)
    assert drafted(text, text, CARD)[0] < drafted(text, text, CPU)[0] < 25


def test_guesses_that_keep_missing_die_away():
    rng = random.Random(0)
    # Runs of four tokens recur all the time, and what follows them never does.
    text = [token for _ in range(200) for token in (1, 2, 3, 4, rng.randrange(10, 10**6))]
    assert drafted(text[:50], text[50:])[1] < 10


def test_lines_that_differ_in_a_few_places_are_copied_from_the_right_one():
    lines = [t for n in range(7) for t in (1, 100 + n, *range(2, 9), 200 + n, *range(9, 18))]
    passes, wasted = drafted([*lines, 99], lines)
    assert passes < 25 and wasted < 10


def passes_of(llm, prompt, **options):
    before = len(llm.script.steps)
    assert llm.invoke(prompt, **options) == llm.script.replies[0]
    return len(llm.script.steps) - before


UNLIKE_ITSELF = "The quick brown fox jumps over my lazy dog."


def test_earlier_replies_are_drafts_only_under_their_own_key():
    llm = scripted_llm(UNLIKE_ITSELF)
    first = passes_of(llm, "1", prompt_cache_key="ann")
    assert passes_of(llm, "2", prompt_cache_key="bob") == passes_of(llm, "3") == first
    assert passes_of(llm, "4", prompt_cache_key="ann") < first / 2


def test_a_repeated_or_seeded_call_gets_the_drafts_that_it_would_get_first():
    llm = scripted_llm(UNLIKE_ITSELF)
    assert passes_of(llm, "1") == passes_of(llm, "1") == passes_of(llm, "2", seed=1)


def test_earlier_replies_are_bounded():
    replies = EarlierReplies()
    for n in range(100):
        request = Request(Prompt([n]), SamplingParams(), StopConditions(1), cache_salt=str(n))
        replies.add(request, [n] * 1000)
    assert sum(map(len, replies._replies.values())) < 20_000


@pytest.mark.parametrize(
    "prediction",
    [
        UNLIKE_ITSELF,
        UNLIKE_ITSELF.replace("brown", "red"),
        {"type": "content", "content": UNLIKE_ITSELF},
        {"type": "content", "content": [{"type": "text", "text": c} for c in UNLIKE_ITSELF]},
    ],
)
def test_prediction_saves_passes(prediction):
    plain = passes_of(scripted_llm(UNLIKE_ITSELF), "Say it.")
    assert passes_of(scripted_llm(UNLIKE_ITSELF), "Say it.", prediction=prediction) < plain / 2


def test_wrong_prediction_changes_nothing_and_wastes_little():
    llm = scripted_llm(UNLIKE_ITSELF)
    passes_of(llm, "Say it.", prediction="The</s>" + "0123456789" * 100)
    assert llm.script.tokens_run < len(UNLIKE_ITSELF) + 20


def test_prediction_of_another_shape_is_refused():
    with pytest.raises(ModelInvalidRequestError, match=r'prediction=.*"type": "content"'):
        scripted_llm("a").invoke("Hi", prediction={"text": "a"})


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
