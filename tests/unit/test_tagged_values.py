"""In each syntax of tags, the arguments that a schema accepts pass the grammar and read back."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from langchain_localllm import ChatFormat
from langchain_localllm._chat.call_writer import write_calls
from langchain_localllm._chat.grammar.reply import reply_grammar
from langchain_localllm._chat.plan import ReplyPlan
from langchain_localllm._chat.schema.tools import Toolset
from langchain_localllm._chat.syntax import ReplyStart
from langchain_localllm._chat.turns import Call
from langchain_localllm._runtime.sampling.grammar import GrammarCompiler
from tests.support import templates
from tests.support.calls import calls_of, format_of, tool
from tests.support.own_replies import own_reply
from tests.support.scripted import BOS, EOS, ByteVocabulary, markers_in
from tests.support.templates import NEWER

_CDATA = templates.made_up(
    '<fn name="{{ c.name }}">{% for k, v in c.arguments.items() %}<arg name="{{ k }}">'
    "{% if v is not string %}{{ v | tojson }}{% elif '<' in v or '&' in v %}<![CDATA[{{ v }}]]>"
    "{% else %}{{ v }}{% endif %}</arg>{% endfor %}</fn>"
)
MADE_UP = {**templates.UNSEEN_TAGS, "CDATA": _CDATA}

KEYS = st.sampled_from(
    ["a", "ab", "item", "li", "名前", "two words", "a ", "R&D", "dc:title", "a/b"]
)
TEXTS = st.text(max_size=8) | st.sampled_from(
    ["42", "null", "[]", " padded\n", "<b>x</b>", "a < b && c", "]", '"quoted"', "🙂"]
)
SCALARS = st.one_of(
    st.tuples(st.just({"type": "string"}), TEXTS),
    st.tuples(st.just({"type": "integer"}), st.integers()),
    st.tuples(st.just({"type": "number"}), st.floats(allow_nan=False, allow_infinity=False)),
    st.tuples(st.just({"type": "boolean"}), st.booleans()),
    st.tuples(st.just({"type": ["integer", "null"]}), st.none() | st.integers()),
    st.tuples(st.just({"enum": ["7", "x<y", 8]}), st.sampled_from(["7", "x<y", 8])),
)


@st.composite
def objects(draw, values):
    members = draw(st.dictionaries(KEYS, values, max_size=3))
    properties = {key: schema for key, (schema, _) in members.items()}
    schema = {"type": "object", "properties": properties, "required": list(members)}
    return schema, {key: members[key][1] for key in draw(st.permutations(list(members)))}


def arrays(values):
    return st.builds(
        lambda pair, count: ({"type": "array", "items": pair[0]}, [pair[1]] * count),
        values,
        st.integers(0, 2),
    )


ARGUMENTS = objects(
    st.recursive(SCALARS, lambda inner: objects(inner) | arrays(inner), max_leaves=4)
)


@cache
def chat_format_of(name):
    source = MADE_UP.get(name) or templates.source(name)
    return ChatFormat.from_template(source, BOS, EOS)


@cache
def tokenizer_of(name, are_controls):
    """The made-up templates have tokens for their `<|...|>` markers only."""
    markers = markers_in(format_of(chat_format_of(name)).markup)
    markers = [marker for marker in markers if name in NEWER or "|" in marker]
    vocabulary = ByteVocabulary([m for m in markers if "item" not in m], are_controls=are_controls)
    return vocabulary, GrammarCompiler(vocabulary)


def passes_grammar(name, tools, prompt, reply, are_controls, choice="any"):
    syntax, (vocabulary, grammars) = (
        format_of(chat_format_of(name)).syntax,
        tokenizer_of(name, are_controls),
    )
    start = ReplyStart.after(prompt, syntax)
    source = reply_grammar(ReplyPlan(Toolset.of(tools, choice)), syntax, start, grammars.controls)
    matcher = grammars.compile(source).matcher.deep_copy()
    return matcher.consume_tokens(vocabulary.encode(reply)) and matcher.is_accepting()


def check_round_trip(name, schema, arguments, *, by_template=True):
    chat_format, tools = chat_format_of(name), [{"name": "act", "parameters": schema}]
    prompt, reply = own_reply(chat_format, ("act", arguments))
    if not by_template:
        reply = write_calls(format_of(chat_format).syntax.calls[0], [Call("act", arguments)])
    assert calls_of(chat_format.parse(reply, tools, prompt)) == [("act", arguments)], reply
    for are_controls in (True, False):
        assert passes_grammar(name, tools, prompt, reply, are_controls), (reply, are_controls)


@pytest.mark.parametrize("name", [*NEWER, *MADE_UP])
@settings(max_examples=25)
@given(case=ARGUMENTS)
def test_any_arguments_come_back_as_the_template_writes_them(name, case):
    check_round_trip(name, *case)


def _only(**properties):
    return tool("act", required=properties, **properties)["function"]["parameters"]


def _tagged_union(kind, value):
    return _only(kind={"const": kind}, value=value)


TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
TREE = {"type": "array", "items": {"anyOf": [WHOLE, {"$ref": "#/$defs/tree"}]}}
UNION = {"anyOf": [_tagged_union("text", TEXT), _tagged_union("whole", WHOLE)]}
OPEN_SCHEMAS = {
    "any value": (_only(a={}), {"a": {"x": [1, [True, "b"], {"y": "z"}], "名": "text"}}),
    "markup in text": (_only(a=TEXT, b=TEXT), {"a": "<b>x</b>", "b": ""}),
    "empty text or list": (_only(a={"anyOf": [TEXT, {"type": "array", "minItems": 1}]}), {"a": ""}),
    "empty, without a type": (
        _only(a={"properties": {"x": TEXT}}, b={"items": TEXT}),
        {"a": {}, "b": []},
    ),
    "any keys": ({"additionalProperties": TEXT}, {"x/y": "1", "b": ""}),
    "text or list": (_only(a={"anyOf": [TEXT, {"type": "array", "items": TEXT}]}), {"a": ["1"]}),
    "recursive": (
        {**_only(a={"$ref": "#/$defs/tree"}), "$defs": {"tree": TREE}},
        {"a": [[1, []], 2]},
    ),
    "type by another key": (_only(a=UNION), {"a": {"value": "5", "kind": "text"}}),
    "other branch": (_only(a=UNION), {"a": {"value": 5, "kind": "whole"}}),
    "bound decides": (_only(a={"anyOf": [{**WHOLE, "minimum": 9}, TEXT]}), {"a": "5"}),
    "tuple": (
        _only(a={"type": "array", "prefixItems": [TEXT, WHOLE], "maxItems": 2}),
        {"a": ["1", 1]},
    ),
}


@pytest.mark.parametrize("name", ["MiniMax-M3", "nested elements"])
@pytest.mark.parametrize("case", OPEN_SCHEMAS)
def test_elements_take_their_types_from_the_schema(name, case):
    check_round_trip(name, *OPEN_SCHEMAS[case])


def test_values_that_the_template_drops_can_be_written_as_json():
    schema = {"properties": {"a": {"type": ["string", "null"]}, "b": {}}}
    check_round_trip("MiniMax-M3", schema, {"a": None, "b": [[], {}]}, by_template=False)


def test_key_is_escaped_as_the_template_escapes_it():
    check_round_trip("Kimi-K3", _only(**{'say "hi" & go': TEXT}), {'say "hi" & go': "x"})


@pytest.mark.parametrize("name", NEWER)
@pytest.mark.parametrize("choice", ["auto", "any"])
@pytest.mark.parametrize(
    "arguments", [{}, {"a": ["x"]}, {"a": [1, 2, 3]}, {"a": []}, {"a": [1], "b": 1}]
)
def test_arguments_that_break_the_schema_are_kept_out(name, choice, arguments):
    schema = _only(a={"type": "array", "items": WHOLE, "minItems": 1, "maxItems": 2})
    tools = [{"name": "act", "parameters": {**schema, "additionalProperties": False}}]
    prompt, reply = own_reply(chat_format_of(name), ("act", arguments))
    assert not any(
        passes_grammar(name, tools, prompt, reply, flag, choice) for flag in (True, False)
    )
    assert chat_format_of(name).parse(reply, tools, prompt).tool_calls == []
