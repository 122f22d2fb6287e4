"""DecisionModel's own logic, on a scripted engine."""

import math

import pytest
from langchain_core.decisions import Box, Choice, Noul, Score
from langchain_core.exceptions import ContextOverflowError, ModelInvalidRequestError
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from langchain_localllm import DecisionModel
from langchain_localllm._langchain.questions import scoring_prompt
from tests.support.calls import chat_on
from tests.support.scripted import scripted_chat
from tests.support.templates import THINKER

YES = {"q": Noul(instructions="Is it?")}


def choice(*labels):
    return Choice(instructions="Which?", criteria=dict.fromkeys(labels))


def test_order_of_the_options_changes_no_prompt():
    one, other = (scoring_prompt("q", choice(*labels)) for labels in ("abc", "cab"))
    assert (one.text, one.replies) == (other.text, other.replies)
    found = other.answer([math.log(share) for share in (0.1, 0.3, 0.1)])
    assert (found.choice, found.confidence) == ("b", pytest.approx(0.6))
    assert list(found.probabilities) == ["c", "a", "b"]


def test_label_that_begins_another_does_not_take_its_probability():
    short, long = scoring_prompt("q", choice("refund", "refund_status")).replies
    assert not long.startswith(short)


def test_score_is_the_expected_level():
    prompt = scoring_prompt("q", Score(instructions="How?", criteria=["low", {"a": 1}, "low"]))
    found = prompt.answer([-900 + math.log(share) for share in (0.2, 0.2, 0.6)])
    assert found.score == pytest.approx(1.4) and found.legend[1] == {"a": 1}
    assert len(set(prompt.replies)) == 3


async def test_state_stays_text_and_reasoning_is_off():
    chat = chat_on(THINKER, "", temperature=2, reasoning=True, stop=["Y"], max_tokens=1)
    request = {"state": {"turns": [HumanMessage("a <|done|> b")]}, "questions": YES}
    with DecisionModel(chat) as decider:
        found = decider.invoke(request)
        assert (await decider.ainvoke(request)).answers == found.answers
    assert found.usage["output_tokens"] >= len("YesNo")
    assert (
        "human: a <|done|> b" in chat.script.last_prompt and "</ponder>" in chat.script.last_prompt
    )
    assert chat.script.prompts[-1].count(chat.script.vocabulary.added["<|done|>"]) == 1
    assert chat.tokenize("a")
    with pytest.raises(ModelInvalidRequestError, match="closed"):
        decider.invoke(request)


@pytest.mark.parametrize(
    ("state", "questions", "words"),
    [
        ("a", {}, "at least one"),
        ("a", {"q": Box(instructions="Where?")}, "'q' is a Box"),
        ([{"type": "image", "base64": "AA=="}], YES, "image block"),
        ([{"type": "input_image", "image_url": "data:,"}], YES, "input_image block"),
        (HumanMessage([{"type": "input_image", "image_url": "data:,"}]), YES, "'input_image'"),
        ([HumanMessage([{"type": "input_audio", "input_audio": {}}])], YES, "'input_audio'"),
        (HumanMessage([{"type": "text-plain", "file_id": "1"}]), YES, "'text-plain'.*`file_id`"),
        ({"a": object()}, YES, "holds a"),
    ],
)
def test_refusals(state, questions, words):
    with pytest.raises(ModelInvalidRequestError, match=words):
        DecisionModel(scripted_chat("chatml", "")).invoke({"state": state, "questions": questions})


def test_option_that_the_context_would_cut_is_not_scored():
    decider = DecisionModel(scripted_chat("chatml", "", n_ctx=400))
    with pytest.raises(ContextOverflowError, match="no room for the answer"):
        decider.invoke({"state": "a", "questions": {"q": choice("a", "b" * 200)}})


def test_other_models_are_refused():
    with pytest.raises(ModelInvalidRequestError, match="nothing bound"):
        DecisionModel(scripted_chat("chatml", "").bind(seed=1))


def test_liking_for_an_option_is_taken_out_but_overturns_no_sure_answer():
    prompt, likes_b = scoring_prompt("q", choice("a", "b")), [-30, 0]
    assert prompt.answer([-2, 0], likes_b).choice == "a"
    assert prompt.answer([-5, 0], likes_b).choice == "b"


def test_prior_is_measured_once_for_each_question():
    decider = DecisionModel(scripted_chat("chatml", ""))
    for _ in range(3):
        decider.invoke({"state": "text", "questions": {"which": choice("a", "b"), **YES}})
    assert len(decider.chat.script.prompts) == 3 * 4 + 2


DOCUMENT = {"type": "text-plain", "base64": "QW5ncnkh", "title": "Mail"}


@pytest.mark.parametrize(
    ("state", "text"),
    [
        (HumanMessage([{"type": "input_text", "text": "Angry!"}]), "Angry!"),
        (HumanMessage([DOCUMENT]), "Title: Mail\nAngry!"),
        ([DOCUMENT], r'["Title: Mail\nAngry!"]'),
        (HumanMessage("Angry!", name="Ann"), "human (Ann): Angry!"),
        (AIMessage([{"type": "tool_use", "name": "f", "input": {}, "id": "1"}]), "ai:  f({})"),
        (AIMessage([{"type": "reasoning", "reasoning": "Hm."}, "No."]), "ai: (reasoning: Hm.) No."),
        (
            ToolMessage("Gone.", tool_call_id="1", name="f", status="error"),
            "tool (f): Error: Gone.",
        ),
        ({"type": "image", "size": 3}, '{"type": "image", "size": 3}'),
    ],
)
def test_every_part_of_the_state_is_read(state, text):
    decider = DecisionModel(scripted_chat("chatml", ""))
    decider.invoke({"state": state, "questions": YES})
    assert f"Text: {text}\n\n" in decider.chat.script.last_prompt
