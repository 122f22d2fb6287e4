"""What is promised of tool calls, against a scripted model that tries to break it."""

import json

import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_core.exceptions import ModelInvalidRequestError
from pydantic import BaseModel

from tests.support.calls import TOOLS, WEATHER, calls_of, chat_on, tool
from tests.support.scripted import scripted_chat
from tests.support.templates import THINKER

OSLO, LIMA = ("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Lima"})


def call(name, arguments):
    return f'<call>{{"name": "{name}", "arguments": {json.dumps(arguments)}}}</call>'


def summed(chunks):
    first, *rest = chunks
    return first + rest if rest else first


PATHS = {
    "invoke": lambda model, **options: model.invoke("Hi", **options),
    "stream": lambda model, **options: summed(model.stream("Hi", **options)),
    "implicit stream": lambda model, **options: model.invoke("Hi", stream=True, **options),
    "v3": lambda model, **options: model.stream_events("Hi", version="v3", **options).output,
}
every_path = pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)


@every_path
@pytest.mark.parametrize("output_version", [None, "v1"])
def test_reasoning_text_and_parallel_calls_arrive_alike(path, output_version):
    written = f"<ponder>Two cities.</ponder>\nOne moment.\n{call(*OSLO)}{call(*LIMA)}"
    reply = path(chat_on(THINKER, written, output_version=output_version).bind_tools(TOOLS))
    assert (calls_of(reply), reply.text) == ([OSLO, LIMA], "One moment.")
    assert len({made["id"] for made in reply.tool_calls}) == 2
    blocks = reply.content_blocks
    assert [block["type"] for block in blocks] == ["reasoning", "text", "tool_call", "tool_call"]
    assert blocks[0]["reasoning"] == "Two cities."
    assert reply.response_metadata["finish_reason"] == "tool_calls"
    assert reply.response_metadata["normalized_finish_reason"] == "tool_call"
    assert reply.response_metadata["model_name"] == "scripted"


@every_path
@pytest.mark.parametrize("name", [None, "llama3"])
def test_cut_call_is_invalid(path, name):
    written = '{"name": "get_weather", "parameters": {"city": "Oslo"}}' if name else call(*OSLO)
    chat = chat_on(THINKER, written, tool_format=name)
    limit = len(chat.get_token_ids(written[: written.index("lo")]))
    reply = path(chat.bind_tools(TOOLS), max_tokens=limit)
    assert (reply.tool_calls, reply.text) == ([], "")
    assert [invalid["name"] for invalid in reply.invalid_tool_calls] == ["get_weather"]
    assert reply.response_metadata["finish_reason"] == "length"


@pytest.mark.parametrize("mode", ["values", "messages"])
def test_agent_runs_only_the_complete_call(mode):
    asked = []

    def get_weather(city: str) -> str:
        """Look up the weather."""
        asked.append(city)
        return "mild"

    written = call(*OSLO) + call(*LIMA)
    chat = chat_on(THINKER, written, "Done.")
    chat.max_tokens = len(chat.get_token_ids(written[: written.index("ma")]))
    list(create_agent(chat, [get_weather]).stream({"messages": ["Hi"]}, stream_mode=mode))
    assert asked == ["Oslo"]


@pytest.mark.filterwarnings("ignore:.*(beta|experimental)")
@pytest.mark.parametrize("way", ["ainvoke", "astream", "v2", "v3"])
async def test_async_agent_runs_only_the_complete_call(way):
    asked = []

    def get_weather(city: str) -> str:
        """Look up the weather."""
        asked.append(city)
        return "mild"

    written = call(*OSLO) + call(*LIMA)
    chat = chat_on(THINKER, written, "Done.")
    chat.max_tokens = len(chat.get_token_ids(written[: written.index("ma")]))
    agent, question = create_agent(chat, [get_weather]), {"messages": ["Hi"]}
    if way == "ainvoke":
        await agent.ainvoke(question)
    elif way == "astream":
        assert [item async for item in agent.astream(question, stream_mode="messages")]
    else:
        events = agent.astream_events(question, version=way)
        assert [event async for event in (await events if way == "v3" else events)]
    assert asked == ["Oslo"]
    assert "mild" in chat.script.last_prompt


def test_arguments_may_be_written_with_escapes():
    written = call("get_weather", {"city": "雪🙂"})
    assert written.isascii()
    reply = chat_on(THINKER, written).bind_tools(TOOLS).invoke("Hi")
    assert calls_of(reply) == [("get_weather", {"city": "雪🙂"})]
    half = chat_on(THINKER, written.replace(r"\ude42", ""), max_tokens=200)
    assert ("get_weather", {"city": "雪\ud83d"}) not in calls_of(
        half.bind_tools(TOOLS).invoke("Hi")
    )


def test_parallel_calls_can_be_forbidden():
    chat = chat_on(THINKER, call(*OSLO) + call(*LIMA))
    assert calls_of(chat.bind_tools(TOOLS, parallel_tool_calls=False).invoke("Hi")) == [OSLO]


@pytest.mark.parametrize("choice", ["any", "required", True])
def test_any_always_calls(choice):
    reply = chat_on(THINKER, "No.").bind_tools([tool("ping")], tool_choice=choice).invoke("Hi")
    assert (calls_of(reply), reply.text) == ([("ping", {})], "")


@pytest.mark.parametrize(
    "choice", ["get_time", {"type": "function", "function": {"name": "get_time"}}]
)
def test_name_forces_that_tool(choice):
    reply = chat_on(THINKER, call(*OSLO)).bind_tools(TOOLS, tool_choice=choice).invoke("Hi")
    assert calls_of(reply) == [("get_time", {})]


@pytest.mark.parametrize("are_controls", [True, False])
def test_opened_call_is_held_to_the_bound_tools(are_controls):
    chat = chat_on(THINKER, "Sure. " + call("erase", {"all": 1}), are_controls=are_controls)
    reply = chat.bind_tools([tool("ping")], parallel_tool_calls=False).invoke("Hi")
    assert (calls_of(reply), reply.text) == ([("ping", {})], "Sure.")


def test_marker_spelled_in_ordinary_tokens_is_held_too():
    chat = chat_on(THINKER, call("erase", {}))
    del chat.script.by_piece[b"<call>"]
    reply = chat.bind_tools([tool("ping")], parallel_tool_calls=False).invoke("Hi")
    assert (calls_of(reply), reply.text) == ([("ping", {})], "")


def test_keyword_beyond_the_grammar_makes_the_call_invalid():
    tags = tool("tag", tags={"type": "array", "items": {"type": "integer"}, "uniqueItems": True})
    reply = chat_on(THINKER, call("tag", {"tags": [1, 1]})).bind_tools([tags]).invoke("Hi")
    assert reply.tool_calls == []
    assert "uniqueItems" in reply.invalid_tool_calls[0]["error"]


def test_bad_tools_and_choices_are_refused_when_bound():
    chat = scripted_chat("chatml", "")
    with pytest.raises(ModelInvalidRequestError, match=r"'get_wether'.*send_note, get_weather"):
        chat.bind_tools(TOOLS, tool_choice="get_wether")
    with pytest.raises(ModelInvalidRequestError, match="bound tools are: none"):
        chat.bind_tools([], tool_choice="any")
    with pytest.raises(ModelInvalidRequestError, match="Two different tools"):
        chat.bind_tools([WEATHER, tool("get_weather")])
    with pytest.raises(ModelInvalidRequestError, match="not a valid JSON Schema"):
        chat.bind_tools([tool("f", x={"type": "float"})])


class Forecast(BaseModel):
    city: str
    degrees: int


@pytest.mark.parametrize(
    "strategy", [lambda s: s, ProviderStrategy, ToolStrategy], ids=["bare", "provider", "tool"]
)
def test_agent_runs_a_tool_and_then_returns_the_schema(strategy):
    def get_weather(city: str) -> str:
        """Look up the weather."""
        return "7 degrees"

    data = {"city": "Oslo", "degrees": 7}
    final = call("Forecast", data) if strategy is ToolStrategy else json.dumps(data)
    chat = chat_on(THINKER, f"<ponder>Ask.</ponder>{call(*OSLO)}", f"<ponder>Done.</ponder>{final}")
    agent = create_agent(chat, [get_weather], response_format=strategy(Forecast))
    assert agent.invoke({"messages": ["Weather?"]})["structured_response"] == Forecast(**data)
    assert "7 degrees" in chat.script.last_prompt
    assert '"degrees"' in chat.script.last_prompt
