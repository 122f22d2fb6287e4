"""`stream_tool_calls`: arguments arrive as they are written, and a cut call still never runs."""

import json

import pytest
from langchain.agents import create_agent
from langchain_core.utils.json import parse_partial_json

from langchain_localllm import OutputLengthError, create_chat_completion
from tests.support import templates
from tests.support.calls import (
    HARD,
    SEND,
    TOOLS,
    after_reasoning,
    as_written,
    calls_of,
    chat_on,
    tool,
)
from tests.support.templates import THINKER
from tests.unit.test_imperfect_calls import EACH_SYNTAX
from tests.unit.test_openai import HI, streamed
from tests.unit.test_tools import LIMA, OSLO, call, every_path, summed

LONG = {"zip": "1", "note": 'A long "note",\nin 雪 and 🙂. ' * 6}


def writing(name, *calls):
    found = templates.chat_format(name)
    written = after_reasoning(found) + as_written(found, *calls)
    return chat_on(templates.source(name), written, stream_tool_calls=True), written


@pytest.mark.parametrize("name", EACH_SYNTAX)
@pytest.mark.parametrize("arguments", [LONG, HARD], ids=["long", "hard"])
def test_name_comes_first_and_the_pieces_add_up(name, arguments):
    bound = writing(name, ("send_note", arguments))[0].bind_tools(TOOLS)
    chunks = list(bound.stream("Hi"))
    first, *rest = [piece for chunk in chunks for piece in chunk.tool_call_chunks]
    assert first["name"] == "send_note" and first["id"] and len(first["args"]) < 3
    assert not any(piece["name"] or piece["id"] for piece in rest)
    assert len(rest) > (30 if arguments is LONG else 0)
    assert calls_of(summed(chunks)) == calls_of(bound.invoke("Hi")) == [("send_note", arguments)]


def test_off_unless_asked_for():
    chunks = chat_on(THINKER, call(*OSLO)).bind_tools(TOOLS).stream("Hi")
    assert [calls_of(chunk) for chunk in chunks if chunk.tool_call_chunks] == [[OSLO]]


@every_path
@pytest.mark.parametrize("output_version", [None, "v1"])
def test_text_and_parallel_calls_arrive_alike(path, output_version):
    written = f"<ponder>Two.</ponder>One moment.{call(*OSLO)}{call(*LIMA)}"
    chat = chat_on(THINKER, written, stream_tool_calls=True, output_version=output_version)
    reply = path(chat.bind_tools(TOOLS))
    assert (calls_of(reply), reply.text) == ([OSLO, LIMA], "One moment.")


@every_path
@pytest.mark.parametrize("name", EACH_SYNTAX[:4])
def test_call_that_is_cut_anywhere_is_invalid(path, name):
    chat, written = writing(
        name, ("send_note", {"address": {"floors": [1, 2]}, "note": 'a\\"b', "zip": "12"})
    )
    for limit in range(2, len(chat.get_token_ids(written[: written.rindex("12") + 2])), 2):
        assert path(chat.bind_tools([SEND]), max_tokens=limit).tool_calls == []


@every_path
def test_call_that_breaks_a_rule_checked_afterwards_is_invalid(path):
    tags = tool("tag", tags={"type": "array", "uniqueItems": True})
    chat = chat_on(THINKER, call("tag", {"tags": [1, 1]}), stream_tool_calls=True)
    reply = path(chat.bind_tools([tags]))
    assert (reply.tool_calls, len(reply.invalid_tool_calls)) == ([], 1)


def test_streamed_agent_runs_only_the_complete_call():
    asked = []

    def get_weather(city: str) -> str:
        """Look up the weather."""
        asked.append(city)
        return "mild"

    written = call(*OSLO) + call(*LIMA)
    chat = chat_on(THINKER, written, "Done.", stream_tool_calls=True)
    chat.max_tokens = len(chat.get_token_ids(written[: written.index("ma")]))
    list(create_agent(chat, [get_weather]).stream({"messages": ["Hi"]}, stream_mode="messages"))
    assert asked == ["Oslo"]


def test_openai_shapes():
    chat = chat_on(THINKER, "Wait." + call(*OSLO) + call(*LIMA), stream_tool_calls=True)
    request = {"messages": HI, "tools": TOOLS}
    calls = streamed(chat, **request).choices[0].message.tool_calls
    assert [(c.function.name, json.loads(c.function.arguments)) for c in calls] == [OSLO, LIMA]
    chunks = create_chat_completion(chat, **request, stream=True)
    assert sum("tool_calls" in chunk["choices"][0]["delta"] for chunk in chunks) > len("OsloLima")
    [cut] = streamed(chat, **request, max_tokens=56).choices[0].message.tool_calls
    assert (
        cut.function.arguments.startswith('{"city"')
        and parse_partial_json(cut.function.arguments) is None
    )


def test_structured_output_grows_and_a_cut_one_raises():
    chat = chat_on(THINKER, call("answer", OSLO[1]), stream_tool_calls=True)
    structured = chat.with_structured_output(
        TOOLS[1]["function"]["parameters"], method="function_calling"
    )
    values = list(structured.stream("Hi"))
    assert {"city": "Os"} in values and values[-1] == {"city": "Oslo"}
    with pytest.raises(OutputLengthError):
        list(structured.stream("Hi", max_tokens=46))
