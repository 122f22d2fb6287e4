"""What a tool's own validator accepts, the model may write, and the user gets it unchanged."""

import datetime
import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.exceptions import OutputParserException
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool as as_tool
from pydantic import (
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    NaiveDatetime,
    create_model,
)

from langchain_localllm._chat.call_writer import _write_arguments
from langchain_localllm._chat.parse.arguments import read_arguments
from langchain_localllm._chat.parse.cursor import Cursor
from langchain_localllm._chat.schema.schema import Schema
from langchain_localllm._chat.syntax import CallSyntax
from tests.support.calls import NATIVE, PLAIN, WEATHER, calls_of, tool, written_call
from tests.support.instances import REFUSED, as_answer, as_call
from tests.support.scripted import Unsure, scripted_chat
from tests.unit.test_argument_grammar import INT, SYNTAXES, TEXT, accepts

both_ways = pytest.mark.parametrize("write", [as_answer, as_call])


@pytest.fixture(scope="module")
def chat():
    with scripted_chat(NATIVE, "", temperature=0) as model:
        yield model


_KEYS = st.sampled_from(["a", "ab", "b", "é", "x_1", "名"])
_NUMBERS = st.integers(-(10**6), 10**6) | st.floats(allow_nan=False, allow_infinity=False)
_VALUES = st.recursive(
    st.none() | st.booleans() | _NUMBERS | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=8,
)
_PATTERNS = [r"^[\w ]+$", r"\d", r"^\S*$", r"^.{0,8}$", r"^(?!x)[^a]*$", r"(?i)^[^A]", r"\W|^$"]


def _rules_about(draw, value):
    """Rules that are near the value, and so often true of it."""
    if isinstance(value, dict):
        listed = draw(st.permutations([*value, "unused"]))[: draw(st.integers(0, 5))]
        return {
            "type": "object",
            "properties": {key: draw(_schemas_of(value.get(key))) for key in listed},
            "required": draw(st.permutations(list(value)))[: draw(st.integers(0, 4))],
            "additionalProperties": draw(st.sampled_from([True, False, TEXT])),
            "patternProperties": {"^a": draw(_schemas_of(value.get("a")))},
            "minProperties": len(value),
            "maxProperties": len(value),
        }
    if isinstance(value, list):
        return {
            "type": "array",
            "prefixItems": [draw(_schemas_of(item)) for item in value[:2]] or [True],
            "items": {"anyOf": [draw(_schemas_of(item)) for item in value] or [False]},
            "minItems": len(value),
            "maxItems": len(value),
            "uniqueItems": True,
        }
    if isinstance(value, str):
        lengths = {"minLength": len(value), "maxLength": len(value)}
        patterns = [*_PATTERNS, f"^{re.escape(value[:2])}"]
        return {"type": "string", "pattern": draw(st.sampled_from(patterns)), **lengths}
    if value is None or isinstance(value, bool):
        return {"type": ["null", "boolean"]}
    gap = draw(st.sampled_from([0, 0.5, 1, 1000]))
    return {
        "type": "integer" if isinstance(value, int) and draw(st.booleans()) else "number",
        draw(st.sampled_from(["minimum", "exclusiveMinimum"])): value - gap,
        draw(st.sampled_from(["maximum", "exclusiveMaximum"])): value + gap,
    }


@st.composite
def _schemas_of(draw, value):
    rules = list(_rules_about(draw, value).items())
    first, second = (dict(rule for rule in rules if draw(st.booleans())) for _ in "12")
    rivals = [INT, TEXT, {"type": "object", "additionalProperties": INT}, {"required": ["b"]}]
    rival = draw(st.sampled_from(rivals))
    combined = [
        first,
        {"allOf": [first, second]},
        {"anyOf": [rival, first]},
        {**second, "oneOf": [first, rival]},
        {"enum": [value, draw(_VALUES)]},
    ]
    fitting = [s for s in combined if jsonschema.Draft202012Validator(s).is_valid(value)]
    return draw(st.sampled_from(fitting or [{}]))


@st.composite
def _valid_pairs(draw):
    value = draw(_VALUES)
    source = {"type": "object", "properties": {"x": draw(_schemas_of(value))}, "required": ["x"]}
    return source, {"x": value}


@settings(max_examples=150)
@given(_valid_pairs())
def test_a_valid_value_can_be_written_in_every_syntax(pair):
    source, value = pair
    for syntax in SYNTAXES.values():
        text = _write_arguments(syntax, value)
        assert accepts(syntax, source, text), text
        assert (
            read_arguments(CallSyntax(arguments=syntax), Cursor(text), Schema.of(source)) == value
        )


@both_ways
@settings(max_examples=60)
@given(pair=_valid_pairs())
def test_a_valid_value_reaches_the_user(chat, write, pair):
    source, value = pair
    assert write(chat, source, value) == value


def _object(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


_CONTACTS = {
    "$defs": {"mail": _object("email", email=TEXT), "tel": _object("phone", phone=TEXT)},
    "oneOf": [{"$ref": "#/$defs/mail"}, {"$ref": "#/$defs/tel"}],
}
_PLACE = {"anyOf": [_object("city", city=TEXT), {"type": "object", "additionalProperties": INT}]}


@both_ways
@pytest.mark.parametrize(
    ("source", "value"),
    [
        (_object(where=_PLACE), {"where": {"city": "Oslo"}}),
        (
            {**_object(phone=TEXT, city=TEXT, country=TEXT), "minProperties": 1},
            {"city": "Oslo", "phone": "1"},
        ),
        (
            {**_object(name=TEXT, age=INT), "patternProperties": {"^x-": TEXT}},
            {"age": 3, "name": "Ann"},
        ),
        ({**_object("text", text=TEXT), **_CONTACTS}, {"text": "Hi", "phone": "1"}),
        (_CONTACTS, {"phone": "1"}),
        (_object(key={"enum": ["a", "\x7f"]}), {"key": "\x7f"}),
        (_object(limit={**INT, "nullable": True}), {"limit": None}),
        (_object(sort={"type": "array", "enum": ["new", "old"]}), {"sort": ["old"]}),
    ],
)
def test_unions_key_orders_and_dialects(chat, write, source, value):
    assert write(chat, source, value) == value


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
@pytest.mark.parametrize(
    ("kind", "field", "text", "expected"),
    [
        (float, Field(gt=0), "3e-4", 0.0003),
        (float, Field(ge=0, le=1), "5E-1", 0.5),
        (int, Field(ge=1), "2.5e6", 2_500_000),
        (HttpUrl, ..., '"https://ru.wikipedia.org/wiki/Байкал"', None),
        (str, Field(pattern=r"^[\w ]+$"), '"Jörg Müller"', "Jörg Müller"),
        (datetime.time, ..., '"06:45"', datetime.time(6, 45)),
        (NaiveDatetime, ..., '"2027-03-01T06:45:00"', datetime.datetime(2027, 3, 1, 6, 45)),
    ],
)
def test_pydantic_gets_what_the_model_meant(chat, method, kind, field, text, expected):
    model, text = create_model("Act", x=(kind, field)), f'{{"x": {text}}}'
    is_call = method == "function_calling"
    chat.script.replies[0] = written_call("Act", text) if is_call else text
    result = chat.with_structured_output(model, method=method, include_raw=True).invoke("Go.")
    assert result["parsed"].x == (expected or HttpUrl(json.loads(text)["x"]))
    assert result["raw"].response_metadata["interventions"] == []


@pytest.mark.parametrize("wrap", [lambda function: function, as_tool])
@pytest.mark.parametrize("zone", ["", "Z", "+02:00"])
@pytest.mark.parametrize("kind", [NaiveDatetime, AwareDatetime, datetime.datetime])
def test_a_datetime_has_a_zone_as_its_type_demands(chat, wrap, zone, kind):
    def alarm(at: kind) -> None:
        """Set an alarm."""

    value = {"at": f"2027-03-01T06:45:00{zone}"}
    reply = chat.chat_format.parse(written_call("alarm", value), [wrap(alarm)])
    is_valid = kind is not (NaiveDatetime if zone else AwareDatetime)
    assert calls_of(reply) == [("alarm", value)] * is_valid
    assert "Set an alarm." in chat.chat_format.render(["Go."], [wrap(alarm)])


def test_a_tool_with_an_odd_parameter_costs_the_others_nothing(chat):
    odd = [
        tool("sort", order={"type": "array", "enum": ["newest", "oldest"]}),
        tool("never", required=["n"], n={**INT, "minimum": 2, "maximum": 1}),
        tool("match", code={**TEXT, "pattern": r"^(a)\1(?<=a)$", "maxLength": 0}),
    ]
    chat.script.replies[0] = written_call("get_weather", {"city": "Oslo"})
    reply = chat.bind_tools([*odd, WEATHER]).invoke("Weather in Oslo?")
    assert calls_of(reply) == [("get_weather", {"city": "Oslo"})]


@both_ways
@pytest.mark.parametrize(
    ("node", "value"),
    [
        ({"type": "number", "maximum": 1}, 3.0),
        ({**INT, "multipleOf": 5}, 12),
        (INT, 2.5),
        ({"format": "regex"}, "["),
        ({"format": "uri-template"}, "/users/{"),
        ({"format": "email"}, "Ann"),
    ],
)
def test_a_value_that_breaks_a_later_check_is_refused_and_not_changed(chat, write, node, value):
    assert write(chat, _object(x=node), {"x": value}) is REFUSED


@pytest.mark.parametrize("sureness", [str, Unsure])
def test_only_a_model_that_is_sure_of_an_unlisted_key_writes_it(chat, sureness):
    chat.script.replies[0] = sureness('{"n": 1, "zone": 2}')
    reply = chat.invoke("Go.", response_format=_object("n", n={"const": 1}), max_tokens=50)
    kinds = {record["kind"] for record in reply.response_metadata["interventions"]}
    assert json.loads(reply.text) == {"n": 1}
    assert kinds == {"dropped_key" if sureness is str else "steered"}


@pytest.mark.parametrize(
    ("steps", "may_widen"),
    [
        ([(" ", "{"), (None, '"')], True),
        ([("H", "{"), (None, '"')], False),
        ([("H", "\n"), (None, "{"), (None, '"')], False),
        ([(None, "\n"), ("H", "{"), (None, '"')], False),
        ([(None, "\n"), (None, "{"), (None, '"')], True),
        ([(None, "{"), ("H", '"')], False),
    ],
    ids=repr,
)
def test_a_model_that_meant_to_write_other_text_gets_no_unlisted_key(chat, steps, may_widen):
    """A step has the preferred token, if it was forbidden, and the written one."""
    vocabulary = chat._session.lease().info.vocabulary
    run = chat._session.start([HumanMessage("Go.")], {"response_format": _object("n", n=INT)})
    matcher = run._replies[0].request.grammar.start(())
    for preferred, written in steps:
        if preferred:
            matcher.note_forbidden(*vocabulary.encode(preferred))
        matcher.accept(*vocabulary.encode(written))
    [other] = vocabulary.encode("z")
    assert not matcher.allowed()[other] and matcher.allows_if_sure(other) == may_widen


def test_an_answer_cannot_copy_its_schema():
    options = {"response_format": {"description": "A count.", **_object("n", n=INT)}}
    with scripted_chat(PLAIN, "", temperature=0) as chat:
        first = chat.invoke("Go.", **options, max_tokens=1, return_prompt=True)
        shown = first.response_metadata["prompt"].partition("schema:\n")[2]
        chat.script.replies[0] = shown[: json.JSONDecoder().raw_decode(shown)[1]]
        reply = chat.invoke("Go.", **options, max_tokens=120, logprobs=True)
    written = "".join(e["token"] for e in reply.response_metadata["raw_logprobs"]["content"])
    assert shown.startswith('{"properties"') and written.startswith("{")
    assert '"properties' not in written


def test_a_model_that_writes_only_unlisted_keys_is_brought_to_a_required_one():
    source = _object("city", city=TEXT)
    for syntax in SYNTAXES.values():
        for keys in (["a", "b", "city", "c", "d", "e"], ["a", "b", "c", "city"]):
            text = _write_arguments(syntax, dict.fromkeys(keys, "x"))
            assert accepts(syntax, source, text) == (keys[2] == "city")


def test_required_keys_of_an_answer_keep_their_order(chat):
    class Verdict(BaseModel):
        reasoning: str
        verdict: str
        model_config = ConfigDict(extra="forbid")

    chat.script.replies[0] = '{"verdict": "yes", "reasoning": "because"}'
    with pytest.raises(OutputParserException) as raised:
        chat.with_structured_output(Verdict, max_tokens=12).invoke("Go.")
    assert raised.value.llm_output == '{"reasoning"'
