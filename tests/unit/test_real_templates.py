"""Every template in CHAT_TEMPLATES_DIR keeps every promise of the chat layer."""

import html
import re
from typing import Literal

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from pydantic import BaseModel, Field

from tests.support import templates
from tests.support.calls import (
    TOOLS,
    WEATHER,
    after_reasoning,
    as_written,
    calls_of,
    chat_on,
    check_hard_calls,
    format_of,
    round_of,
    tool,
)

pytestmark = [templates.needs_templates, pytest.mark.parametrize("name", templates.NAMES)]

OSLO, LIMA = ("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Lima"})


def test_hard_calls_round_trip(name):
    check_hard_calls(templates.source(name))


def test_a_result_does_not_read_as_the_users_words(name):
    question, asked, result = round_of(OSLO)
    render = templates.chat_format(name).render
    as_user = render([question, asked, HumanMessage(result.text)], [WEATHER])
    assert render([question, asked, result], [WEATHER]) != as_user


class Guest(BaseModel):
    surname: str = Field(description="As in the passport.")
    years: int | None = Field(None, description="Only for children.", le=17)


class Book(BaseModel):
    """Reserve a table."""

    seating: Literal["indoors", "terrace"] | int = Field(description="An area or a number.")
    order: Literal["newest", "oldest"] | None = Field(None, description="How to sort offers.")
    guests: list[Guest] = Field(description="Everyone who comes.")
    host: Guest
    smoking: bool = Field(False, description="Whether anyone smokes.")
    description: str = Field(description="The occasion.")
    type: float = Field(description="The menu's code.")


def test_prompt_holds_all_of_each_tool(name):
    render = templates.chat_format(name).render
    # Functionary writes its tools with HTML's entities.
    prompt = html.unescape(render([SystemMessage("Be brief."), "Hi"], [WEATHER, Book]))
    fields = {**Book.model_fields, **Guest.model_fields}
    words = [*fields, *filter(None, (field.description for field in fields.values()))]
    words += ["indoors", "terrace", "newest", "oldest", "17", "Book", "Reserve a table."]
    words += ["get_weather", "Look up the weather.", "city", "Be brief."]
    assert [word for word in words if word not in prompt] == []
    without = render([SystemMessage("Be brief."), "Hi"], [WEATHER]).lower()
    for kind in (
        "str",
        "int|number",
        "bool",
        "number|float",
        r"array|list|\[\]",
        "null|none|optional",
    ):
        assert len(re.findall(kind, prompt.lower())) > len(re.findall(kind, without)), kind
    if format_of(templates.chat_format(name)).tool_display:
        assert "<tools>[{" not in prompt or "<tools>[{" in render(["Hi"], [WEATHER])


INVALID = {"name": "get_weather", "args": "brokenargs", "id": "bad1", "error": None}
HISTORIES = {
    "system": [SystemMessage("word0"), HumanMessage("word1")],
    "repeats": [
        kind(f"word{at}")
        for at, kind in enumerate(
            [SystemMessage] * 2 + [HumanMessage] * 2 + [AIMessage] * 2 + [HumanMessage]
        )
    ],
    "later system": [
        HumanMessage("word0"),
        AIMessage("word1"),
        SystemMessage("word2"),
        HumanMessage("word3"),
    ],
    "opens with the assistant": [AIMessage("word0"), HumanMessage("word1")],
    "ends with the assistant": [HumanMessage("word0"), AIMessage("word1")],
    "parallel calls": [
        SystemMessage("word0"),
        *round_of(OSLO, LIMA, text="word1", reasoning="why"),
    ],
    "two rounds": [*round_of(OSLO), AIMessage("word0"), *round_of(LIMA), HumanMessage("word1")],
    "invalid call": [
        HumanMessage("word0"),
        AIMessage("", invalid_tool_calls=[INVALID]),
        ToolMessage("word1", tool_call_id="bad1", status="error"),
    ],
}


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("tools", [TOOLS, None], ids=["tools", "no tools"])
def test_history_loses_nothing(name, history, tools):
    messages = HISTORIES[history]
    prompt = templates.chat_format(name).render(messages, tools)
    expected = re.findall(r"word\d|result\d|Oslo|Lima|brokenargs", repr(messages))
    assert expected
    for word in expected:
        assert prompt.count(word) >= expected.count(word), word


def test_text_cannot_become_a_marker(name):
    with chat_on(templates.source(name), "ok") as chat:
        vocabulary = chat.script.vocabulary

        def markers_given(text):
            messages = [SystemMessage(text), *round_of(("note", {"body": text}), text=text)]
            messages[1].content = messages[-1].content = text
            chat.bind_tools([tool("note", text, body={"type": "string"})]).invoke(
                messages, max_tokens=1
            )
            return [token for token in chat.script.prompts[-1] if token >= 256]

        hostile = "".join(vocabulary.added)
        assert markers_given(hostile) == markers_given("harmless")


def test_prose_streams_with_tools_bound(name):
    chat_format = templates.chat_format(name)
    syntax = format_of(chat_format).syntax
    prose = "It is mild, [1] or <b>{so}</b>.\n\nBye"
    written = after_reasoning(chat_format) + syntax.text_open + prose + "".join(syntax.hidden[:1])
    with chat_on(templates.source(name), written) as chat:
        texts = [chunk.text for chunk in chat.bind_tools(TOOLS).stream("Hi") if chunk.text]
    assert "".join(texts) == prose
    assert len(texts) > 10


def test_cut_call_is_never_valid_and_leaves_no_markup(name):
    chat_format = templates.chat_format(name)
    lead = after_reasoning(chat_format)
    written = lead + as_written(chat_format, OSLO)
    with chat_on(templates.source(name), written) as chat:
        encode = chat.script.vocabulary.encode
        through_value = len(encode(written[: written.index("Oslo") + 4]))
        for limit in range(len(encode(lead)) + 2, through_value + 1, 3):
            reply = chat.bind_tools([WEATHER]).invoke("Hi", max_tokens=limit)
            assert (reply.tool_calls, reply.text, len(reply.invalid_tool_calls)) == ([], "", 1)


@pytest.mark.parametrize("are_controls", [True, False])
def test_schema_and_tools_together(name, are_controls):
    chat_format = templates.chat_format(name)
    lead, opener = after_reasoning(chat_format), format_of(chat_format).syntax.text_open
    answer = '{"name": "<tool_call> Ann", "age": 3}'
    schema = {
        "type": "object",
        "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    }
    replies = lead + as_written(chat_format, OSLO), lead + opener + answer
    with chat_on(templates.source(name), *replies, are_controls=are_controls) as chat:
        bound = chat.bind_tools(TOOLS, response_format=schema)
        assert calls_of(bound.invoke("Hi")) == [OSLO]
        assert bound.invoke("Hi").text == answer


def test_tool_choice_none_never_calls(name):
    chat_format = templates.chat_format(name)
    written = after_reasoning(chat_format) + as_written(chat_format, OSLO)
    with chat_on(templates.source(name), written, max_tokens=150) as chat:
        assert chat.bind_tools(TOOLS, tool_choice="none").invoke("Hi").tool_calls == []
