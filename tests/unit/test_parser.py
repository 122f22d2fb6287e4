"""The stream parser gives one result for any chunking of any text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from langchain_localllm import ChatFormat
from langchain_localllm._chat.formats.families import FAMILIES
from langchain_localllm._chat.syntax import ATOM
from tests.support.calls import calls_of, format_of, parse_in_pieces
from tests.support.templates import THINKER

FORMATS = {name: ChatFormat.from_template(THINKER, tool_format=name) for name in FAMILIES}


def outcome(message):
    invalid = [(call["name"], call["args"]) for call in message.invalid_tool_calls]
    return message.text, message.additional_kwargs, calls_of(message), invalid


@pytest.mark.parametrize("name", FORMATS)
@given(data=st.data(), cut=st.booleans(), prompt=st.sampled_from(["", "x", "<ponder>"]))
def test_chunking_does_not_matter(name, data, cut, prompt):
    chat_format = FORMATS[name]
    example, markup = chat_format.call_example, format_of(chat_format).syntax.literals()
    fragments = [example, *markup.split("\n"), *ATOM.findall(example), " ", "\n", "word", "<"]
    fragment = st.sampled_from(fragments) | st.integers(0, len(example)).map(lambda n: example[:n])
    pieces = data.draw(st.lists(fragment, max_size=8))
    text = "".join(pieces)
    whole = outcome(parse_in_pieces(chat_format, [text], prompt=prompt, cut=cut))
    assert outcome(parse_in_pieces(chat_format, pieces, prompt=prompt, cut=cut)) == whole
    assert outcome(parse_in_pieces(chat_format, text, prompt=prompt, cut=cut)) == whole


@pytest.mark.parametrize("name", ["generic", "llama3", "glm4"])
@given(text=st.text(" \nab<>{}[]你"))
def test_prose_arrives_exactly_as_written(name, text):
    assert parse_in_pieces(FORMATS[name], text).text == text


def test_text_around_calls_is_kept():
    chat_format = FORMATS["hermes"]
    reply = chat_format.parse(f"Before.\n{chat_format.call_example}\nAfter.")
    assert (reply.text, len(reply.tool_calls)) == ("Before.\nAfter.", 1)
