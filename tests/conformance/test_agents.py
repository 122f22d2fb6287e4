"""Agents on SmolLM2-1.7B, the smallest model that chooses tools well."""

import secrets

import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from pydantic import BaseModel

from tests.support.calls import CLOCK, WEATHER, calls_of
from tests.support.models import LARGE

pytestmark = pytest.mark.slow


@pytest.fixture
def large(engine):
    if not engine.follows_instructions:
        pytest.skip("distilgpt2 is not tuned to follow instructions, so it cannot choose a tool.")
    with engine.chat(LARGE, max_tokens=120) as chat:
        yield chat


async def test_agents_streamed_answer_uses_the_tools_result(large):
    code = str(10000 + secrets.randbelow(90000))

    def get_door_code(room: str) -> str:
        """Get the door code of a room."""
        return code

    events = create_agent(large, [get_door_code]).astream_events(
        {"messages": ["What is the door code of the library?"]}, version="v2"
    )
    texts = [e["data"]["chunk"].text async for e in events if e["event"] == "on_chat_model_stream"]
    assert code in "".join(texts) and len(list(filter(None, texts))) > 5


def test_model_chooses_either_tool_both_or_neither(large):
    bound = large.bind_tools([WEATHER, CLOCK])
    weather, time, both, neither = bound.batch(
        [
            "What is the weather in Oslo?",
            "What time is it?",
            "What is the weather in Oslo and in Lima?",
            "Write a haiku about cats.",
        ]
    )
    assert calls_of(weather) == [("get_weather", {"city": "Oslo"})]
    assert calls_of(time) == [("get_time", {})]
    assert [args["city"] for _, args in calls_of(both)] == ["Oslo", "Lima"]
    assert not neither.tool_calls and neither.text


@pytest.mark.parametrize("strategy", [ProviderStrategy, ToolStrategy])
def test_agent_runs_a_tool_and_then_returns_the_schema(large, strategy):
    class Forecast(BaseModel):
        """The final answer."""

        city: str
        degrees: int

    def get_temperature(city: str) -> str:
        """Get the current temperature in a city."""
        return "17 degrees"

    agent = create_agent(large, [get_temperature], response_format=strategy(Forecast))
    state = agent.invoke({"messages": ["What is the temperature in Oslo?"]}, {"recursion_limit": 8})
    assert state["structured_response"] == Forecast(city="Oslo", degrees=17)
