"""`field_confidence`, on a scripted engine whose probabilities are known."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from langchain_localllm._chat.parse.leaves import json_spans
from tests.support import scripted
from tests.support.calls import NATIVE, PLAIN, WEATHER, tool, written_call
from tests.support.scripted import ByteVocabulary, scripted_chat
from tests.unit.test_quotes import SYNTAXES, calling

ANY = {"type": "json_object"}


@pytest.fixture
def doubts(monkeypatch):
    """Maps the text that a model has left to write to its probabilities for the next token."""
    table, wished = {}, scripted._ScriptSampler._wished

    def doubting(self, logits):
        left = self._left.decode(errors="replace")
        shares = next((shares for rest, shares in table.items() if left.startswith(rest)), None)
        if shares is None:
            return wished(self, logits)
        logits[:] = -100
        for piece, share in shares.items():
            logits[self._script.by_piece[piece.encode()][0]] = math.log(share)
        return logits

    monkeypatch.setattr(scripted._ScriptSampler, "_wished", doubting)
    return table


def confidence(reply, response_format=ANY, tokens=(), **options):
    vocabulary = ByteVocabulary(tokens, are_controls=False)
    with scripted_chat(PLAIN, reply, vocabulary=vocabulary, field_confidence=True) as chat:
        message = chat.invoke("Hi", response_format=response_format, **options)
    assert "logprobs" not in message.response_metadata and len(chat.script.prompts) == 1
    return message.response_metadata["confidence"]


def test_each_leaf_has_the_product_of_its_own_tokens(doubts):
    doubts |= {"X": {"X": 0.8, "x": 0.2}, "Y": {"Y": 0.75, "y": 0.25}, "K": {"K": 0.6, "k": 0.4}}
    doubts["]]"] = {"]": 0.7, "1": 0.3}
    found = confidence('{"Key": "雪XY", "a/b~": [true, null, {"c": "Y"}, []], "n": 5}')
    expected = {"/Key": 0.6, "/a~1b~0/0": 1, "/a~1b~0/1": 1, "/a~1b~0/2/c": 0.75, "/a~1b~0/3": 0.7}
    assert found == pytest.approx({**expected, "/n": 1}, abs=1e-4)


def test_value_that_the_grammar_forced_does_not_look_sure():
    properties = {"kind": {"enum": ["cat"]}, "pet": {"enum": ["cat", "cow"]}}
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    found = confidence('{"kind": "cat", "pet": "dog"}', schema)
    assert found["/kind"] > 0.99 and found["/pet"] < 0.01
    assert confidence('{"kind": "cow", "pet": "cat"}', schema)["/kind"] < 0.01


def test_what_follows_a_value_does_not_count(doubts):
    doubts['", "b'] = {'",': 0.5, '"}': 0.4, "s": 0.1}
    doubts[', "c'] = {",": 0.5, "}": 0.2, "0": 0.2, ".": 0.1}
    found = confidence('{"a": "cat", "b": 12, "c": 1}', tokens=['",', '"}'])
    assert found == pytest.approx({"/a": 0.9, "/b": 0.7, "/c": 1}, abs=1e-4)


def test_number_is_unsure_where_the_model_wanted_none(doubts):
    doubts[" 7"] = {" null": 0.75, " ": 0.25}
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    assert confidence('{"n": 7}', schema, [" null"]) == pytest.approx({"/n": 0.25}, abs=1e-4)


def test_sampling_options_change_nothing(doubts):
    doubts["X"] = {"X": 0.3, "x": 0.7}
    found = confidence('{"a": "X"}', logit_bias={ord("X"): 5}, temperature=0.1)
    assert found == pytest.approx({"/a": 0.3}, abs=1e-4)


def test_choices_prose_and_a_cut_answer(doubts):
    doubts["yes"] = {"y": 0.6, "n": 0.4}
    assert confidence("yes", None, choices=["yes", "no"]) == pytest.approx({"": 0.6}, abs=1e-4)
    assert confidence("Hello", None) == confidence('{"a": "long"}', max_tokens=8) == {}


def test_dropped_key_does_not_shift_the_others(doubts):
    doubts["X"] = {"X": 0.8, "x": 0.2}
    schema = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
    assert confidence('{"extra": 1, "a": "X"}', schema) == pytest.approx({"/a": 0.8}, abs=1e-4)


@pytest.mark.parametrize("name", SYNTAXES)
def test_calls_in_every_syntax(doubts, name):
    doubts |= {"Q": {"Q": 0.8, "q": 0.2}, "7": {"7": 0.6, "1": 0.4}}
    numbers = {"type": "array", "items": {"type": "integer"}}
    note = tool("note", required=["to"], to={"type": "string"}, days=numbers)
    model = calling(name, {"to": "é Q", "days": [5, 7]}, {"to": "QQ"}, tools=[note])
    found = model.invoke("Hi", field_confidence=True).response_metadata["confidence"]
    expected = {"/0/to": 0.8, "/0/days/0": 1, "/0/days/1": 0.6, "/1/to": 0.64}
    if name == "elements of JSON, named call":  # It has one call to a turn.
        del expected["/1/to"]
    assert found == pytest.approx(expected, abs=1e-4)


def test_reviewed_call_and_its_stream(doubts):
    doubts["Q"] = {"Q": 0.8, "q": 0.2}
    with scripted_chat(NATIVE, written_call("get_weather", {"city": "Quito"})) as chat:
        *_, last = chat.bind_tools([WEATHER], field_confidence=True).stream("Hi")
    assert last.response_metadata["confidence"] == pytest.approx({"/0/city": 0.8}, abs=1e-4)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | st.text('a"\\{,] é\n')
KEYS = st.text('k":[', max_size=3)


@given(st.recursive(SCALARS, lambda v: st.lists(v) | st.dictionaries(KEYS, v), max_leaves=12))
def test_each_span_of_json_holds_its_value(value):
    spans = json_spans(text := json.dumps(value, indent=1))
    unseen = [((), value)]
    for path, item in unseen:
        assert json.loads(text[slice(*spans[path])]) == item
        steps = range(len(item)) if isinstance(item, list) else item if type(item) is dict else ()
        unseen += [((*path, step), item[step]) for step in steps]
    assert len(spans) == len(unseen)
