"""In each argument syntax, the grammar takes what fits a schema and refuses what does not."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from langchain_localllm._chat.call_writer import _write_arguments
from langchain_localllm._chat.grammar.arguments import argument_grammar
from langchain_localllm._chat.grammar.lark import Lark
from langchain_localllm._chat.parse.arguments import read_arguments
from langchain_localllm._chat.parse.cursor import Cursor
from langchain_localllm._chat.schema.schema import Schema
from langchain_localllm._chat.syntax import (
    BraceArguments,
    CallSyntax,
    JsonArguments,
    PythonArguments,
    TaggedArguments,
)
from langchain_localllm._runtime.sampling.grammar import GrammarCompiler
from tests.support.scripted import ByteVocabulary

SYNTAXES = {
    "json": JsonArguments(),
    "multiline": JsonArguments(multiline=True),
    "python": PythonArguments(),
    "braces": BraceArguments("<q>"),
    "tags": TaggedArguments("<k=", " s>", " j>", "</k>"),
}
every_syntax = pytest.mark.parametrize("syntax", SYNTAXES.values(), ids=SYNTAXES)
VOCABULARY = ByteVocabulary(["<q>", "</k>"])
COMPILER = GrammarCompiler(VOCABULARY)
INT, TEXT = {"type": "integer"}, {"type": "string"}
CLOSED = {"type": "object", "additionalProperties": False}
TREE = {
    "type": "object",
    "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}},
    "required": ["kids"],
}


def accepts(syntax, source, text):
    lark = Lark(VOCABULARY.controls)
    start = argument_grammar(lark, CallSyntax(arguments=syntax), Schema.of(source), opened=False)
    grammar = COMPILER.compile(lark.source(lark.rule(start)))
    matcher = (grammar.wide or grammar.matcher).deep_copy()
    return matcher.consume_tokens(VOCABULARY.encode(text)) and matcher.is_accepting()


CASES = {
    "integer": ({**INT, "minimum": 1}, [1, 20], [0, -1, "1"]),
    "enum": ({"enum": ["a", "a b", 3, None]}, ["a", "a b", 3, None], ["b", 4]),
    "optional": ({"anyOf": [INT, {"type": "null"}]}, [1, None], [True, "x"]),
    "type list": ({"type": ["boolean", "string"]}, [False, "x"], [1]),
    "array": (
        {"type": "array", "items": INT, "minItems": 1, "maxItems": 3},
        [[1], [1, 2, 3]],
        [[], [1] * 4, ["x"]],
    ),
    "tuple": (
        {"type": "array", "prefixItems": [INT, TEXT], "items": False},
        [[1, "x"]],
        [["x", 1]],
    ),
    "map": ({"type": "object", "additionalProperties": INT}, [{}, {"a": 1, "b": 2}], [{"a": "x"}]),
    "nested": (
        {"properties": {"a": INT}, "required": ["a"], **CLOSED},
        [{"a": 1}],
        [{}, {"a": 1, "b": 2}],
    ),
    "recursive": ({"$ref": "#/$defs/tree"}, [{"kids": [{"kids": []}]}], [{"kids": [{}]}]),
    "all of": (
        {"allOf": [{"properties": {"a": INT}, "required": ["a"]}, {"properties": {"b": INT}}]},
        [{"a": 1, "b": 2}],
        [{"b": 2}],
    ),
    "anything": ({}, [1, "x", [None], {"a": [True]}], []),
}


@every_syntax
@pytest.mark.parametrize("case", CASES)
def test_values(syntax, case):
    node, good, bad = CASES[case]
    source = {
        "type": "object",
        "properties": {"x": node},
        "required": ["x"],
        "$defs": {"tree": TREE},
    }
    for value in good + bad:
        written = _write_arguments(syntax, {"x": value})
        assert accepts(syntax, source, written) == any(value is fit for fit in good), written


@every_syntax
def test_parameters_come_once_each_in_any_order(syntax):
    source = {**CLOSED, "properties": {"a": INT, "ab": INT, "c": INT}, "required": ["ab"]}

    def takes(*keys):
        return accepts(syntax, source, _write_arguments(syntax, dict.fromkeys(keys, 1)))

    assert takes("ab") and takes("c", "ab", "a") and takes("a", "ab")
    assert not (takes() or takes("a", "c") or takes("ab", "d"))
    twice = _write_arguments(syntax, {"ab": 1, "zz": 1}).replace("zz", "ab")
    assert not accepts(syntax, source, twice)


@every_syntax
def test_more_parameters_than_the_grammar_can_track(syntax):
    source = {**CLOSED, "properties": {f"p{n}": INT for n in range(80)}}
    assert accepts(syntax, source, _write_arguments(syntax, {"p3": 1, "p79": 2}))
    assert not accepts(syntax, source, _write_arguments(syntax, {"p80": 1}))


_KEYS = st.text("abc_é", min_size=1)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e6, 1e6) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=8,
)


@every_syntax
@given(arguments=st.dictionaries(_KEYS, _VALUES, max_size=3))
def test_what_is_written_reads_back(syntax, arguments):
    assert (
        read_arguments(
            CallSyntax(arguments=syntax), Cursor(_write_arguments(syntax, arguments)), None
        )
        == arguments
    )


@pytest.mark.parametrize(
    ("node", "text", "value"),
    [
        (TEXT, "02134", "02134"),
        (TEXT, "42", "42"),
        (TEXT, '{"a": 1}', '{"a": 1}'),
        (INT, "42", 42),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [TEXT, {"type": "null"}]}, "null", None),
        ({"anyOf": [TEXT, {"type": "null"}]}, "7", "7"),
    ],
)
def test_untyped_tags_take_their_type_from_the_schema(node, text, value):
    syntax = TaggedArguments("<k=", ">\n", ">\n", "\n</k>")
    source = {"type": "object", "properties": {"x": node}}
    written = f"<k=x>\n{text}\n</k>"
    assert read_arguments(CallSyntax(arguments=syntax), Cursor(written), Schema.of(source)) == {
        "x": value
    }
    assert accepts(syntax, source, written)


@pytest.mark.parametrize(
    ("schema", "form"),
    [
        (TEXT, "%s"),
        ({"anyOf": [TEXT, {"type": "null"}], "default": None}, "%s"),
        ({"type": "array", "items": TEXT}, '["a", %s]'),
    ],
)
def test_text_takes_unicode_escapes(schema, form):
    def takes(text):
        source = {"type": "object", "properties": {"x": schema}}
        return accepts(JsonArguments(), source, '{"x": ' + form % f'"{text}"' + "}")

    assert all(map(takes, ["", "雪🙂", r"\u96EA\ud83d\ude42", r"\"\\\/\n\u0001"]))
    assert not any(map(takes, [r"\ud83d", r"\ude42", r"\u96e", r"\x", "\n", '"']))


@pytest.mark.parametrize(
    ("node", "good", "bad"),
    [
        ({**INT, "minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"type": "array", "items": [INT], "additionalItems": False}, [1], [1, 2]),
        ({"$ref": "#/components/schemas/count"}, 1, "1"),
    ],
)
def test_older_drafts_and_openapi_components(node, good, bad):
    source = {"properties": {"x": node}, "components": {"schemas": {"count": INT}}}
    for value, fits in ((good, True), (bad, False)):
        assert (Schema.of(source).problem_with({"x": value}) is None) == fits
        assert accepts(JsonArguments(), source, json.dumps({"x": value})) == fits
