"""Agents on Granite, whose own template has tools.

Where it is expected to fail, the model invents a value that it should have looked up first.
"""

import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_core.tools import ToolException, tool
from pydantic import BaseModel

from tests.support.calls import calls_of
from tests.support.models import NATIVE_TOOLS


@tool
def find_order(email: str) -> str:
    """Find the number of a customer's order."""
    return "order_number: 8203"


@tool
def track_order(order_number: int) -> str:
    """Get the city where an order is now."""
    if order_number not in (8203, 4417):
        raise ToolException(f"There is no order {order_number}.")
    return "Bergen" if order_number == 8203 else "Lima"


track_order.handle_tool_error = True
TOOLS = [find_order, track_order]


class Whereabouts(BaseModel):
    """The final answer."""

    order_number: int
    city: str


@pytest.fixture
def model(engine):
    if not engine.follows_instructions:
        pytest.skip("Granite has no GGML build.")
    with engine.chat(NATIVE_TOOLS, max_tokens=150) as chat:
        yield chat


def invents_a_value(test):
    return pytest.mark.slow(pytest.mark.xfail(raises=AssertionError, strict=True)(test))


def run(model, question, **options):
    return create_agent(model, TOOLS, **options).invoke(
        {"messages": [question]}, {"recursion_limit": 9}
    )


def calls_in(messages):
    return [calls_of(message) for message in messages if message.type == "ai"]


@invents_a_value
def test_two_tools_in_turn_streamed(model):
    agent = create_agent(model.model_copy(update={"stream_tool_calls": True}), TOOLS)
    question = {
        "messages": ["Find the order of ann@example.com, and then tell me where it is now."]
    }
    events = list(
        agent.stream(question, {"recursion_limit": 9}, stream_mode=["messages", "values"])
    )
    messages = events[-1][1]["messages"]
    assert calls_in(messages) == [
        [("find_order", {"email": "ann@example.com"})],
        [("track_order", {"order_number": 8203})],
        [],
    ]
    chunks = [data[0] for mode, data in events if mode == "messages" and data[0].type != "tool"]
    assert "Bergen" in messages[-1].text and sum(bool(chunk.text) for chunk in chunks) > 3
    assert sum(bool(chunk.tool_call_chunks) for chunk in chunks) > 6


@invents_a_value
def test_parallel_calls_and_a_tools_error(model):
    messages = run(model, "Where are orders 4417 and 1111 now?")["messages"]
    assert calls_in(messages)[0] == [("track_order", {"order_number": n}) for n in (4417, 1111)]
    assert [message.status for message in messages[2:4]] == ["success", "error"]
    assert "Lima" in messages[-1].text and "1111" in messages[-1].text


@pytest.mark.parametrize(
    "strategy",
    [
        ProviderStrategy,
        pytest.param(ToolStrategy, marks=[pytest.mark.slow, pytest.mark.xfail(strict=True)]),
    ],
)
def test_final_response_format(model, strategy):
    state = run(model, "Where is order 4417 now?", response_format=strategy(Whereabouts))
    assert state["structured_response"] == Whereabouts(order_number=4417, city="Lima")
