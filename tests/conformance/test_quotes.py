"""Quotations and confidence on the real engines."""

import json
import random

import pytest
from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages import AIMessage, HumanMessage
from pydantic import BaseModel, Field

from langchain_localllm import Quote
from langchain_localllm._chat.schema.quotes import MOST_QUOTABLE
from tests.support.calls import PLAIN
from tests.support.processes import ROOT

PARTS = ['"No,"', "it's", "\n", "\r\n", "\t", "C:\\new", "café", "e\u0301", "北京是首都。", "🙂"]
PARTS += ["<|im_end|>", "\\u0041", "}]", "The key", "is under", "the pot.", "\x00", "\u2028"]


class Evidence(BaseModel):
    first: Quote = Field(min_length=6, max_length=20)
    second: Quote | None = Field(max_length=12)


def check_quotes(chat, seed):
    chance = random.Random(seed)
    one, other = (" ".join(chance.sample(PARTS, 6)) for _ in range(2))
    messages = [HumanMessage(one), AIMessage("Go on."), HumanMessage(other)]
    # So hot that the grammar alone keeps the model on the text.
    sampling = {"temperature": 2, "top_k": 0, "top_p": 1, "seed": seed, "max_tokens": 200}
    reply = chat.invoke(messages, response_format=Evidence, **sampling)
    values = {
        f"/{key}": value for key, value in json.loads(reply.text).items() if value is not None
    }
    found = {
        quote["path"]: messages[quote["message"]].text[quote["start"] : quote["end"]]
        for quote in reply.response_metadata["quotes"]
    }
    assert found == values and len(found["/first"]) >= 6
    assert all(quote["message"] != 1 for quote in reply.response_metadata["quotes"])


@pytest.mark.short
def test_quotation_equals_the_source_at_its_place(chat):
    check_quotes(chat, 0)


@pytest.mark.short
def test_text_of_the_largest_size_can_be_quoted(engine):
    """The template shows the model little of it, since only the grammar is under test."""
    pages = sorted((ROOT / "docs").glob("*.md"))
    text = "".join(page.read_text("utf-8") for page in pages)[:MOST_QUOTABLE]
    with engine.chat(chat_template=PLAIN.replace("m.content", "m.content[:50]")) as chat:
        reply = chat.invoke(text, response_format=Evidence, max_tokens=100)
    first = reply.response_metadata["quotes"][0]
    assert len(text) == MOST_QUOTABLE
    assert text[first["start"] : first["end"]] == json.loads(reply.text)["first"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 13))
def test_quotations_of_random_texts(chat, seed):
    check_quotes(chat, seed)


@pytest.mark.short
def test_forced_value_has_the_models_own_low_probability(chat, engine):
    if engine.name in ("vllm", "aphrodite"):  # They score a token after the grammar's mask.
        with pytest.raises(ModelInvalidRequestError, match="has no `field_confidence`"):
            chat.invoke("Hi", field_confidence=True)
        return
    schema = {"properties": {"capital": {"const": "Zebra"}}, "required": ["capital"]}
    options = {"response_format": schema, "field_confidence": True, "max_tokens": 30}
    reply = chat.invoke("What is the capital of France?", **options)
    assert 0 < reply.response_metadata["confidence"]["/capital"] < 0.9
    reply = chat.invoke("What is the capital of France?", choices=["Zebra"], field_confidence=True)
    assert 0 < reply.response_metadata["confidence"][""] < 0.001
