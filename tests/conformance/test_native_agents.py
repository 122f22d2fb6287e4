"""Agents on Granite and SmolLM3, whose own templates have tools."""

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain.agents.structured_output import ToolStrategy
from langchain_core.tools import ToolException, tool
from pydantic import BaseModel

from benchmarks.conversation import replies_at
from benchmarks.conversation_cases import OFFICE
from benchmarks.extraction import METHODS, misses
from benchmarks.extraction_cases import Booking
from tests.support.calls import calls_of
from tests.support.models import NATIVE_TOOLS, REASONING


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


BUDGET = 48
REASONING_MODES = {
    "off": {"reasoning": False},
    "capped": {"reasoning_budget": BUDGET},
    "on": {"reasoning": True},
}


@pytest.fixture(
    params=[
        "granite",
        *(
            pytest.param(mode, id=f"smollm3-{mode}", marks=pytest.mark.slow)
            for mode in REASONING_MODES
        ),
    ]
)
def model(request, engine):
    if request.param == "granite":
        yield request.getfixturevalue("granite")
        return
    if engine.name != "llamacpp":
        pytest.skip("Unquantised, SmolLM3 takes hours on a CPU.")
    with engine.chat(REASONING, max_tokens=1500, **REASONING_MODES[request.param]) as chat:
        yield chat


def check_reasoning(model, messages, may_skip_it=False):
    replies = [message for message in messages if message.type == "ai"]
    thoughts = [reply.additional_kwargs.get("reasoning_content") for reply in replies]
    is_on = bool(model.reasoning or model.reasoning_budget)
    assert any(thoughts) == is_on or (is_on and may_skip_it)
    assert [r.text for r in replies if "think>" in r.text or "tool_call>" in r.text] == []
    if model.reasoning_budget:
        counts = [reply.usage_metadata["output_token_details"]["reasoning"] for reply in replies]
        assert max(counts) <= BUDGET + 4  # And its closing marker.


def run(model, question, **options):
    return create_agent(model, TOOLS, **options).invoke(
        {"messages": [question]}, {"recursion_limit": 9}
    )


def calls_in(messages):
    return [calls_of(message) for message in messages if message.type == "ai"]


IN_TURN = "Find the order of ann@example.com, and then tell me where it is now."
IN_PARALLEL = "Where are orders 4417 and 1111 now?"


@pytest.mark.parametrize("question", [IN_TURN, IN_PARALLEL])
def test_parallel_calls_are_those_of_the_weights_alone(engine, granite, question):
    """Granite invents arguments for both questions. No call is dropped for the look of a value."""
    reply = granite.bind_tools(TOOLS, return_prompt=True).invoke(question)
    with engine.llm(NATIVE_TOOLS, max_tokens=150, skip_special_tokens=False) as llm:
        alone = granite.chat_format.parse(llm.invoke(reply.response_metadata["prompt"]))
    assert calls_of(reply) == calls_of(alone) and len(reply.tool_calls) == 2


@wrap_model_call
def one_call_at_a_time(request, handler):
    return handler(request.override(model_settings={"parallel_tool_calls": False}))


def test_two_tools_in_turn_streamed(model):
    """Allowed parallel calls, a small model guesses the second one's argument."""
    streaming = model.model_copy(update={"stream_tool_calls": True})
    agent = create_agent(streaming, TOOLS, middleware=[one_call_at_a_time])
    question = {"messages": [IN_TURN]}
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
    assert "Bergen" in messages[-1].text and sum(bool(chunk.text) for chunk in chunks) > 1
    assert sum(bool(chunk.tool_call_chunks) for chunk in chunks) > 6
    check_reasoning(model, messages)


@pytest.mark.slow
@pytest.mark.parametrize("model", REASONING_MODES, indirect=True)
def test_parallel_calls_and_a_tools_error(model):
    messages = run(model, IN_PARALLEL)["messages"]
    assert calls_in(messages)[0] == [("track_order", {"order_number": n}) for n in (4417, 1111)]
    assert [message.status for message in messages[2:4]] == ["success", "error"]
    prompt = model.chat_format.render(messages[:-1], TOOLS)
    assert "Lima" in prompt and "There is no order 1111." in prompt
    assert "1111" in messages[-1].text
    check_reasoning(model, messages)


def test_final_response_format(model):
    state = run(model, "Where is order 4417 now?", response_format=Whereabouts)
    assert state["structured_response"] == Whereabouts(order_number=4417, city="Lima")
    check_reasoning(model, state["messages"], may_skip_it=True)


@pytest.mark.slow_on("transformers")
def test_final_response_format_as_a_tool(granite):
    """Granite skips the lookup and invents the city, as its weights do without a grammar."""
    state = run(granite, "Where is order 4417 now?", response_format=ToolStrategy(Whereabouts))
    assert state["structured_response"].order_number == 4417


@pytest.mark.slow_on("transformers")
def test_tools_that_are_bound_do_not_stop_it_talking(granite):
    bound = granite.bind_tools(OFFICE.tools, max_tokens=32)
    for reply in bound.batch(["Hello there.", "What is a PDF?"]):
        assert reply.text and not reply.tool_calls
    assert calls_of(bound.invoke("Find notes.txt.")) == [("find_file", {"name": "notes.txt"})]


@pytest.mark.slow
def test_it_talks_and_calls_when_it_should(granite):
    def calls(**options):
        groups = replies_at(OFFICE, granite, **options)
        return [sum(bool(reply.tool_calls) for reply in replies) for replies in groups]

    (idle, wanted), (idle_unreviewed, wanted_unreviewed) = calls(), calls(review_calls=False)
    assert idle < idle_unreviewed and wanted == wanted_unreviewed >= 18


@pytest.mark.slow
def test_the_default_method_of_structured_output_is_not_the_weaker(granite):
    default, as_call = (misses(granite, Booking, method, 20).count([]) for method in METHODS)
    assert default >= as_call > 0
