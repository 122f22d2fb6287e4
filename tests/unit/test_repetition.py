"""`stop_on_repetition` ends loops, and leaves alone what repeats by right."""

import json

import pytest
from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm import OutputLengthError, RepetitionLimits
from tests.support.calls import WEATHER
from tests.support.engines import info
from tests.support.scripted import scripted_chat, scripted_llm

LOOP = "I am sorry about that. " * 40


def outcome(text, setting=True, prompt="Hi"):
    result = info(scripted_llm(text), prompt, stop_on_repetition=setting)
    return result["finish_reason"], len(result["text"])


def test_loop_ends_at_its_thresholds():
    assert outcome(LOOP) == ("repetition", 4 * 23)
    assert outcome(LOOP, {"repeats": 6}) == ("repetition", 6 * 23)
    assert outcome(LOOP, RepetitionLimits(min_tokens=200)) == ("repetition", 200)
    assert outcome(LOOP, False) == outcome(LOOP, {"longest_run": 22}) == ("stop", len(LOOP))


def test_one_token_ends_at_its_threshold():
    assert outcome("a" * 200) == ("repetition", 100)
    assert outcome("a" * 200, {"same_token": 7}) == ("repetition", 7)


@pytest.mark.parametrize(
    "text",
    [
        "|---" * 30 + "|\n" + "| yes | no | yes |\n" * 20,
        json.dumps([{"name": "unknown", "age": None}] * 15),
        "    total += step(x)\n" * 20,
        "0, " * 100,
        "".join(f"{n}. Stir the pot.\n" for n in range(30)),
        "-" * 80,
    ],
)
def test_tables_code_and_json_are_left_alone(text):
    assert outcome(text) == ("stop", len(text))


def test_endless_json_ends_too():
    assert outcome('{"a": 1}, ' * 200) == ("repetition", 1024)


def test_it_sees_only_this_reply():
    llm = scripted_llm(LOOP[: 3 * 23], stop_on_repetition=True)
    assert [info(llm, LOOP)["finish_reason"] for _ in range(2)] == ["stop"] * 2


def test_looping_call_or_answer_is_cut_and_not_used():
    call = '<tool_call>{"name": "get_weather", "arguments": {"city": "' + LOOP
    reply = (
        scripted_chat("chatml", call, stop_on_repetition=True).bind_tools([WEATHER]).invoke("Hi")
    )
    assert (reply.tool_calls, len(reply.invalid_tool_calls)) == ([], 1)
    chat = scripted_chat("chatml", '{"city": "' + LOOP, stop_on_repetition=True)
    with pytest.raises(OutputLengthError, match="stop_on_repetition"):
        chat.with_structured_output(WEATHER["function"]["parameters"]).invoke("Hi")


def test_misspelt_threshold_is_refused():
    with pytest.raises(ModelInvalidRequestError, match="stop_on_repetition"):
        outcome(LOOP, {"repeat": 3})
