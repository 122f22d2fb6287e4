"""Grammars on the real engines, with a model too small to get them right by itself."""

import enum
import re
import secrets
from typing import Annotated, Literal

import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_core.runnables import RunnableLambda
from pydantic import BaseModel, Field

from langchain_localllm import OutputLengthError
from tests.support.calls import CLOCK, WEATHER, calls_of
from tests.support.models import LARGE
from tests.support.templates import THINKER


class Mood(enum.Enum):
    GLAD = "glad"
    SAD = "sad"


class Person(BaseModel):
    name: str
    age: int


class Review(BaseModel):
    stars: int = Field(ge=1, le=5)
    mood: Mood
    summary: str | None = None


class Cat(BaseModel):
    kind: Literal["cat"]
    indoor: bool


class Dog(BaseModel):
    kind: Literal["dog"]
    weight: float


class Home(BaseModel):
    owner: Person
    pet: Cat | Dog


class Tree(BaseModel):
    label: str
    left: "Tree | None" = None


class Basket(BaseModel):
    items: list[str]
    total: float


class Code(BaseModel):
    code: Annotated[str, Field(pattern=r"^[A-Z]{2}-[0-9]{3}$")]
    pair: tuple[int, bool]


class Scores(BaseModel):
    scores: dict[str, int]


SCHEMAS = [Person, Review, Home, Tree, Basket, Code, Scores, Dog]
PROSE = [
    "Write a poem about rain.",
    "Tell me a story.",
    "Explain tides.",
    "Describe a city.",
    "Say hello.",
]


def valid_share(chat, runs):
    """Each run must give an instance or a length error."""

    def is_valid(run):
        schema = SCHEMAS[run % len(SCHEMAS)]
        structured = chat.with_structured_output(schema, temperature=1.5, max_tokens=256, seed=run)
        try:
            assert isinstance(structured.invoke(PROSE[run % len(PROSE)]), schema)
        except OutputLengthError:
            return False
        return True

    return sum(RunnableLambda(is_valid).batch(list(range(runs)), {"max_concurrency": 32}))


def test_tiny_model_asked_for_prose_keeps_to_the_schema(chat):
    assert valid_share(chat, 8) >= 6


@pytest.mark.slow
def test_200_hot_runs_are_valid_or_cut(chat):
    valid = valid_share(chat, 200)
    print(f"{valid} of 200 valid on {chat.provider}")
    assert valid >= 180


def test_tool_choice_is_enforced(chat):
    def names(choice):
        bound = chat.bind_tools([WEATHER, CLOCK], tool_choice=choice, parallel_tool_calls=False)
        return [name for name, _ in calls_of(bound.invoke("Hello!", max_tokens=60))]

    assert len(names("any")) == 1
    assert (names("get_weather"), names("get_time"), names("none")) == (
        ["get_weather"],
        ["get_time"],
        [],
    )


def test_forced_call_is_the_same_streamed_and_invalid_when_cut(chat):
    bound = chat.bind_tools([WEATHER], tool_choice="get_weather", max_tokens=60)
    whole = bound.invoke("Weather in Oslo?")
    first, *rest = bound.stream("Weather in Oslo?")
    assert calls_of(whole) == calls_of(first + rest) == [("get_weather", {"city": "Oslo"})]
    cut = bound.invoke("Weather in Oslo?", max_tokens=whole.usage_metadata["output_tokens"] - 8)
    assert (cut.tool_calls, cut.text, len(cut.invalid_tool_calls)) == ([], "", 1)


def test_regex_choices_and_grammar(llm, chat):
    for model in (llm, chat | (lambda reply: reply.text)):
        assert re.fullmatch(r"\d{3}-[xy]", model.invoke("Hi", regex=r"\d{3}-[xy]"))
        assert model.invoke("Hi", choices=["north", "south"]) in ("north", "south")
        assert model.invoke(
            "Hi", grammar='root ::= "(" [ab] ")"', temperature=2, typical_p=0.5
        ) in ("(a)", "(b)")


def test_reasoning_budget_and_a_schema(engine):
    template = THINKER + "{% if add_generation_prompt %}<ponder>{% endif %}"
    with engine.chat(chat_template=template, reasoning_budget=6, max_tokens=60) as chat:
        result = chat.with_structured_output(Cat, include_raw=True).invoke("Describe a cat.")
    assert isinstance(result["parsed"], Cat)
    assert [block["type"] for block in result["raw"].content_blocks] == ["reasoning", "text"]


@pytest.fixture(scope="module")
def large(engine):
    with engine.chat(**engine.load_options(LARGE), max_tokens=120) as chat:
        yield chat


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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
