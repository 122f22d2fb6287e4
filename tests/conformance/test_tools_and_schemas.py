"""Grammars on the real engines, with a model too small to get them right by itself."""

import enum
import re
from typing import Annotated, Literal

import pytest
import regex
from langchain_core.exceptions import OutputParserException
from langchain_core.runnables import RunnableLambda
from pydantic import BaseModel, Field

from langchain_localllm import OutputLengthError
from tests.support.calls import CLOCK, WEATHER, calls_of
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
    """Each run gives an instance, is cut, or writes a number that validation then refuses."""

    def is_valid(run):
        schema = SCHEMAS[run % len(SCHEMAS)]
        structured = chat.with_structured_output(schema, temperature=1.5, max_tokens=256, seed=run)
        try:
            assert isinstance(structured.invoke(PROSE[run % len(PROSE)]), schema)
        except OutputLengthError:
            return False
        except OutputParserException as error:
            assert re.search(r"\d is not of type 'integer'", str(error))
            return False
        return True

    return sum(RunnableLambda(is_valid).batch(list(range(runs)), {"max_concurrency": 32}))


@pytest.mark.slow_on("transformers")
def test_tiny_model_asked_for_prose_keeps_to_the_schema(engine, chat):
    if not engine.follows_instructions:
        pytest.skip("The next test has it.")
    # One run in six gives an error, and rounding decides which. The test of 200 holds that rate.
    assert valid_share(chat, 8) >= 5


@pytest.mark.slow
def test_model_that_follows_no_instructions_keeps_to_the_schema(engine, chat):
    if engine.follows_instructions:
        pytest.skip("The test above has it.")
    assert valid_share(chat, 8) >= 1


@pytest.mark.slow
def test_200_hot_runs_are_valid_cut_or_refused(engine, chat):
    if not engine.follows_instructions:
        pytest.skip("distilgpt2 does not know when to end a string.")
    valid = valid_share(chat, 200)
    print(f"{valid} of 200 valid on {chat.provider}")
    assert valid >= 150  # Three standard deviations below that rate.


@pytest.mark.short
@pytest.mark.trained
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


@pytest.mark.short
@pytest.mark.trained
def test_forced_call_is_the_same_streamed_and_invalid_when_cut(engine, chat):
    bound = chat.bind_tools([WEATHER], tool_choice="get_weather", max_tokens=60)
    whole = bound.invoke("Weather in Oslo?")
    first, *rest = bound.stream("Weather in Oslo?")
    [(name, arguments)] = calls_of(whole)
    assert calls_of(first + rest) == [("get_weather", arguments)] and name == "get_weather"
    assert arguments == {"city": "Oslo"} or not engine.follows_instructions
    cut = bound.invoke("Weather in Oslo?", max_tokens=whole.usage_metadata["output_tokens"] - 8)
    assert (cut.tool_calls, cut.text, len(cut.invalid_tool_calls)) == ([], "", 1)


@pytest.mark.short
def test_regex_choices_and_grammar(llm, chat):
    for model in (llm, chat | (lambda reply: reply.text)):
        # `re` knows only the digits of the Unicode release that this Python was built with.
        assert regex.fullmatch(r"\d{3}-[xy]", model.invoke("Hi", regex=r"\d{3}-[xy]"))
        assert model.invoke("Hi", choices=["north", "south"]) in ("north", "south")
        assert model.invoke("Hi", grammar='root ::= "(" [ab] ")"', temperature=2, top_p=0.5) in (
            "(a)",
            "(b)",
        )


@pytest.mark.short
@pytest.mark.trained
def test_answer_under_a_grammar_can_end_with_any_stop_token(llm):
    [end] = llm.tokenize(" the")
    options = {"regex": "(ab)+", "stop_token_ids": [end], "logit_bias": {end: 100}}
    assert llm.invoke("Letters:", **options) == "ab"


@pytest.mark.short
def test_reasoning_budget_and_a_schema(engine):
    template = THINKER + "{% if add_generation_prompt %}<ponder>{% endif %}"
    with engine.chat(chat_template=template, reasoning_budget=6, max_tokens=60) as chat:
        result = chat.with_structured_output(Cat, include_raw=True).invoke("Describe a cat.")
    assert isinstance(result["parsed"], Cat)
    assert [block["type"] for block in result["raw"].content_blocks] == ["reasoning", "text"]
