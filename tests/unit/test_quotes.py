"""`Quote` on a scripted engine: in every kind of schema, syntax and message."""

import json
from dataclasses import dataclass

import pytest
from langchain_core.exceptions import ContextOverflowError, ModelInvalidRequestError
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.tools import tool as as_tool
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from langchain_localllm import ChatFormat, Quote
from langchain_localllm._chat.call_writer import write_calls
from langchain_localllm._chat.schema.quotes import MOST_QUOTABLE
from langchain_localllm._chat.schema.tools import define_tool
from langchain_localllm._chat.turns import Call
from tests.support import scripted
from tests.support.calls import (
    NATIVE,
    PLAIN,
    after_reasoning,
    chat_on,
    format_of,
    tool,
    written_call,
)
from tests.support.scripted import BOS, EOS, Script, scripted_chat
from tests.support.templates import THINKER, UNSEEN_TAGS, source

TEXT = 'Zoé said: "it\'s <b>late</b>",\r\nC:\\tmp 你好。🙂 The end.'
QUOTE = {"type": "string", "format": "quote"}
CITE = tool("cite", required=["line"], line=QUOTE, more={"type": "array", "items": QUOTE})
REAL = ["Qwen3-Coder", "google-gemma-4-31B-it", "LFM2.5-Instruct", "MiniMax-M3"]
SYNTAXES = ["json", *UNSEEN_TAGS, *REAL]


@pytest.fixture(autouse=True)
def model_goes_on_after_steering(monkeypatch):
    accept = scripted._ScriptSampler.accept

    def skipping(self, token):
        self._left = self._left[max(0, self._left.find(self._script.vocabulary.pieces[token])) :]
        accept(self, token)

    monkeypatch.setattr(scripted._ScriptSampler, "accept", skipping)


def template_of(name):
    return {"json": THINKER, **UNSEEN_TAGS}.get(name) or source(name)


def calling(name, *arguments, tools=(CITE,)):
    """A model that wants to call the first tool once with each of these arguments."""
    chat_format = ChatFormat.from_template(template := template_of(name), BOS, EOS)
    calls = [Call(tools[0]["function"]["name"], one, "a1b2c3d4e") for one in arguments]
    text = after_reasoning(chat_format) + write_calls(format_of(chat_format).syntax.calls[0], calls)
    return chat_on(template, text, max_tokens=500).bind_tools(tools, tool_choice="any")


class Answer(BaseModel):
    text: str
    evidence: list[Quote]


def answering(reply, messages=TEXT, schema=Answer):
    with scripted_chat(PLAIN, reply if isinstance(reply, str) else json.dumps(reply)) as chat:
        found = chat.with_structured_output(schema, include_raw=True).invoke(messages)
    return found["parsed"], found["raw"].response_metadata


@pytest.mark.parametrize("ascii_only", [False, True])
def test_every_run_gets_through_with_its_place(ascii_only):
    runs = [TEXT[at : at + 7] for at in range(len(TEXT) - 6)] + [TEXT]
    reply = json.dumps({"text": "Free text", "evidence": runs}, ensure_ascii=ascii_only)
    answer, metadata = answering(reply)
    assert answer.evidence == runs and metadata["interventions"] == []
    assert metadata["quotes"] == [
        {"path": f"/evidence/{n}", "message": 0, "start": (at := TEXT.find(r)), "end": at + len(r)}
        for n, r in enumerate(runs)
    ]


@pytest.mark.parametrize("wanted", ["Zoé sang", "Nothing like it", ""])
def test_invented_quotation_is_steered_onto_the_text(wanted):
    answer, metadata = answering({"text": "a", "evidence": [wanted]})
    assert answer.evidence[0] and answer.evidence[0] in TEXT
    assert metadata["interventions"][0]["kind"] == "steered"
    assert metadata["interventions"][0]["path"] == "/evidence/0"


def test_model_may_find_nothing():
    class Finding(BaseModel):
        best: Quote | None
        others: list[Quote]

    found, metadata = answering({"best": None, "others": []}, schema=Finding)
    assert found == Finding(best=None, others=[])
    assert metadata["quotes"] == metadata["interventions"] == []


def test_length_bounds_hold():
    class Short(BaseModel):
        line: Quote = Field(min_length=3, max_length=5)

    assert answering({"line": "Zoé said"}, schema=Short)[0].line == "Zoé s"


def test_only_users_and_tools_are_quoted():
    document = {"type": "text-plain", "mime_type": "text/plain", "text": "a deed", "title": "T"}
    messages = [
        SystemMessage("Rules"),
        HumanMessage(["One. ", document, {"type": "text", "text": "Two."}]),
        AIMessage("Guess", tool_calls=[{"name": "look", "args": {}, "id": "1"}]),
        ToolMessage("cut \ud83d found", tool_call_id="1"),
    ]
    _, metadata = answering({"text": "", "evidence": ["Two", "deed", "found"]}, messages)
    assert metadata["quotes"] == [
        {"path": "/evidence/0", "message": 1, "start": 5, "end": 8},
        {"path": "/evidence/1", "message": 1, "block": 1, "start": 2, "end": 6},
        {"path": "/evidence/2", "message": 3, "start": 6, "end": 11},
    ]
    for other in ("Rules", "Guess", "Two.cut"):
        answer, _ = answering({"text": "", "evidence": [other]}, messages)
        assert answer.evidence[0] != other


def test_every_kind_of_schema():
    @dataclass
    class Plain:
        line: Quote

    class Typed(TypedDict):
        line: Quote

    def cite(line: Quote) -> None:
        """Cite a line."""

    for schema in (Plain, Typed, CITE):
        assert answering({"line": "said"}, schema=schema)[1]["quotes"][0]["start"] == 4
    for schema in (Plain, Typed, cite, as_tool(cite), CITE):
        name = define_tool(schema)["function"]["name"]
        with scripted_chat(NATIVE, written_call(name, {"line": "said"})) as chat:
            reply = chat.bind_tools([schema], tool_choice="any").invoke(TEXT)
        assert reply.response_metadata["quotes"][0]["start"] == 4


@pytest.mark.parametrize("name", SYNTAXES)
def test_calls_in_every_syntax(name):
    arguments = {"line": TEXT[4:-5], "more": ["it's", "The end."]}
    reply = calling(name, arguments).invoke(TEXT)
    assert [call["args"] for call in reply.tool_calls] == [arguments]
    found = {q["path"]: TEXT[q["start"] : q["end"]] for q in reply.response_metadata["quotes"]}
    assert found == {"/0/line": TEXT[4:-5], "/0/more/0": "it's", "/0/more/1": "The end."}
    reply = calling(name, {"line": "The enZ"}).invoke("The end.")
    assert reply.tool_calls[0]["args"]["line"] in "The end."
    assert "/0/line" in [record.get("path") for record in reply.response_metadata["interventions"]]


def test_stream_ends_with_the_places():
    with scripted_chat(PLAIN, '{"text": "a", "evidence": ["said"]}') as chat:
        *_, last = chat.bind(response_format=Answer).stream(TEXT)
    assert last.response_metadata["quotes"] == [
        {"path": "/evidence/0", "message": 0, "start": 4, "end": 8}
    ]


def test_call_that_no_grammar_held_is_checked():
    with scripted_chat(NATIVE, '{"name": "cite", "arguments": {"line": "Made up"}}') as chat:
        model = chat.bind_tools([CITE], review_calls=False)
        assert not model.invoke(TEXT).tool_calls
        assert model.invoke("Made up it is.").tool_calls


def test_too_much_text_or_none_is_refused():
    with pytest.raises(ContextOverflowError, match="at most 64,000"):
        answering("", [HumanMessage("a" * MOST_QUOTABLE), HumanMessage("b")])
    with pytest.raises(ModelInvalidRequestError, match="no text to quote"):
        answering("", [SystemMessage(TEXT), HumanMessage("")])


def test_longest_text_can_be_quoted(monkeypatch):
    monkeypatch.setattr(Script, "context_length", 2 * MOST_QUOTABLE)
    text = "".join(f"{n * n:b}" for n in range(4000))[: MOST_QUOTABLE - 2] + "é!"
    with scripted_chat(PLAIN, '{"text": "", "evidence": ["é!"]}') as chat:
        reply = chat.invoke(text, response_format=Answer)
    assert reply.response_metadata["quotes"][0]["end"] == MOST_QUOTABLE
