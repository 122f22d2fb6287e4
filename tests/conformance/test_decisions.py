"""DecisionModel on the real engines."""

import math
import pickle

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelChoice, ModelRouterMiddleware
from langchain_core.decisions import Choice, Noul
from langchain_core.language_models import GenericFakeChatModel

from langchain_localllm import DecisionModel
from langchain_localllm._langchain.questions import scoring_prompt
from tests.support.models import NATIVE_TOOLS

CAPITAL = "What is the capital of France?"


@pytest.mark.short
def test_probabilities_are_the_models_own(engine):
    """They are compared with a reply under no grammar, since vLLM reports masked ones."""
    if not engine.follows_instructions:
        pytest.skip("This model never answers Yes or No by itself.")
    text, expected = "The soup was cold, and I want my money back.", {}
    asked = ["Is this about football?", "Is the customer unhappy?", "Was the soup cold?"]
    questions = {str(index): Noul(instructions=one) for index, one in enumerate(asked)}
    with engine.chat(**engine.exact()) as chat, DecisionModel(chat) as decider:
        found = decider.invoke({"state": text, "questions": questions}).nouls
        for name, question in questions.items():
            reply = chat.invoke(
                scoring_prompt(name, question).messages(text), max_tokens=1, logprobs=100
            )
            [first] = reply.response_metadata["raw_logprobs"]["content"]
            top = {one["token"]: math.exp(one["logprob"]) for one in first["top_logprobs"]}
            expected[name] = top["Yes"] / (top["Yes"] + top["No"])
    assert {name: one.noul for name, one in found.items()} == pytest.approx(expected, abs=0.02)
    assert any(abs(p - 0.5) > 0.05 for p in expected.values())  # Masked, each would be one half.


@pytest.mark.short
def test_the_order_of_options_does_not_matter_and_the_text_is_read_once(engine):
    text = "France is a country in Europe. " * 8
    questions = {
        "one": Choice(instructions=CAPITAL, criteria=dict.fromkeys(["Paris", "Buenos Aires"])),
        "other": Choice(instructions=CAPITAL, criteria=dict.fromkeys(["Buenos Aires", "Paris"])),
        "yes": Noul(instructions="Is France in Europe?"),
    }
    with engine.chat(**engine.exact()) as chat, DecisionModel(chat) as decider:
        found = decider.invoke({"state": text, "questions": questions})
        messages = scoring_prompt("yes", questions["yes"]).messages(text)
        prompt_tokens = chat.get_num_tokens_from_messages(messages)
    one, other = found.choices["one"], found.choices["other"]
    assert one.probabilities == pytest.approx(other.probabilities, abs=0.02)
    if engine.name in ("llamacpp", "transformers"):
        assert found.usage["input_tokens"] < 2.5 * prompt_tokens  # Six times, if none were shared.


async def test_router_middleware(engine):
    if engine.name != "llamacpp":
        pytest.skip("One engine shows it, and Granite is slow on the others.")
    topics = {"cooking": "Food and recipes", "programming": "Code and software"}
    choices = {
        name: ModelChoice(model=GenericFakeChatModel(messages=iter([name])), criteria=criteria)
        for name, criteria in topics.items()
    }
    with engine.chat(NATIVE_TOOLS) as chat, DecisionModel(chat) as decider:
        router = ModelRouterMiddleware(
            choices=choices, instructions="Which expert should answer?", classifier=decider
        )
        agent = create_agent(choices["cooking"].model, middleware=[router])
        code = agent.invoke({"messages": ["How do I reverse a list in Python?"]})
        food = await agent.ainvoke({"messages": ["How long should I boil an egg?"]})
        with pickle.loads(pickle.dumps(decider)) as stored:
            sure = {"q": Noul(instructions="Is this about food?")}
            assert (
                stored.invoke({"state": "Boil the pasta.", "questions": sure}).nouls["q"].noul > 0.5
            )
    assert [state["messages"][-1].text for state in (code, food)] == ["programming", "cooking"]
