"""The stream parser gives one result for any chunking of any text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from langchain_localllm import ChatFormat
from langchain_localllm._chat.formats.families import FAMILIES
from langchain_localllm._chat.parse.parser import ReplyParser, Text
from langchain_localllm._chat.plan import ReplyPlan
from langchain_localllm._chat.schema.answers import LarkAnswer
from langchain_localllm._chat.schema.tools import Toolset
from langchain_localllm._chat.syntax import ATOM, ReplyStart
from tests.support import templates
from tests.support.calls import TOOLS, calls_of, format_of, parse_in_pieces
from tests.support.templates import THINKER

FORMATS = {name: ChatFormat.from_template(THINKER, tool_format=name) for name in FAMILIES}


def outcome(message):
    invalid = [(call["name"], call["args"]) for call in message.invalid_tool_calls]
    return message.text, message.additional_kwargs, calls_of(message), invalid


def replies_in(chat_format):
    """Lists of pieces: markup, parts of a call, code fences and words."""
    example, markup = chat_format.call_example, format_of(chat_format).syntax.literals()
    fragments = [example, *markup.split("\n"), *ATOM.findall(example), " ", "\n", "word", "<"]
    fragment = st.sampled_from(fragments) | st.integers(0, len(example)).map(lambda n: example[:n])
    return st.lists(fragment | st.sampled_from(["`", "```\n", " ", "word"]), max_size=8)


PROMPTS = st.sampled_from(["", "x", "<ponder>"])


@pytest.mark.parametrize("name", [*FORMATS, *templates.NEWER])
@given(data=st.data(), cut=st.booleans(), prompt=PROMPTS)
def test_chunking_does_not_matter(name, data, cut, prompt):
    chat_format = FORMATS.get(name) or templates.chat_format(name)
    pieces = data.draw(replies_in(chat_format))
    text = "".join(pieces)
    whole = outcome(parse_in_pieces(chat_format, [text], prompt=prompt, cut=cut))
    assert outcome(parse_in_pieces(chat_format, pieces, prompt=prompt, cut=cut)) == whole
    assert outcome(parse_in_pieces(chat_format, text, prompt=prompt, cut=cut)) == whole


@pytest.mark.parametrize("name", ["hermes", "llama3", "harmony", "qwen-react"])
@given(data=st.data(), flags=st.tuples(*[st.booleans()] * 3), prompt=PROMPTS)
def test_text_knows_where_it_stood(name, data, flags, prompt):
    syntax, (cut, is_prose, fenced_calls) = format_of(FORMATS[name]).syntax, flags
    pieces = data.draw(replies_in(FORMATS[name]))
    fed, start, tools = "".join(pieces), ReplyStart.after(prompt, syntax), Toolset.of(TOOLS)
    answer = None if is_prose else LarkAnswer("start: /.*/")
    plan = ReplyPlan(tools, answer, fenced_calls=fenced_calls)
    for way in (pieces, fed):
        parser = ReplyParser(plan, syntax, start)
        parts = [part for piece in way for part in parser.feed(piece)] + parser.finish(cut=cut)
        end = 0
        for part in (part for part in parts if isinstance(part, Text)):
            assert part.start >= end
            end = part.start + len(part.text)
            assert fed[part.start : end] == part.text


@pytest.mark.parametrize("length", [4, 30])
def test_cut_call_has_the_given_reason(length):
    chat_format = FORMATS["hermes"]
    parser = ReplyParser(ReplyPlan(Toolset.of(TOOLS)), format_of(chat_format).syntax, ReplyStart())
    parser.feed(chat_format.call_example[:length])
    assert [call.reason for call in parser.finish(cut=True, reason="it looped")] == ["it looped"]


@pytest.mark.parametrize("name", ["generic", "llama3", "glm4"])
@given(text=st.text(" \nab<>{}[]你"))
def test_prose_arrives_exactly_as_written(name, text):
    assert parse_in_pieces(FORMATS[name], text).text == text


def test_text_around_calls_is_kept():
    chat_format = FORMATS["hermes"]
    reply = chat_format.parse(f"Before.\n{chat_format.call_example}\nAfter.")
    assert (reply.text, len(reply.tool_calls)) == ("Before.\nAfter.", 1)
