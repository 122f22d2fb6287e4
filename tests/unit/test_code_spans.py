"""A call inside Markdown code is an example: the parser leaves it text, and the grammar free."""

from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from langchain_localllm import ChatFormat
from langchain_localllm._chat.grammar.reply import reply_grammar
from langchain_localllm._chat.parse.calls import InvalidCall
from langchain_localllm._chat.parse.parser import ReplyParser, Text
from langchain_localllm._chat.plan import ReplyPlan
from langchain_localllm._chat.schema.tools import Toolset
from langchain_localllm._chat.syntax import ReplyStart
from langchain_localllm._chat.turns import Call
from langchain_localllm._runtime.sampling.grammar import GrammarCompiler
from tests.support.calls import WEATHER, format_of
from tests.support.scripted import ByteVocabulary, markers_in
from tests.support.templates import THINKER, made_up

OSLO = Call("get_weather", {"city": "Oslo"})
BARE = '{"name": "get_weather", "arguments": {"city": "Oslo"}}'
FORMATS = {
    name: ChatFormat.from_template(THINKER, tool_format=name)
    for name in ("hermes", "qwen3-coder", "mistral", "llama3", "chatglm3")
}
FORMATS["fence after a word"] = ChatFormat.from_template(
    made_up(
        '{"tool": "{{ c.name }}", "with": {{ c.arguments | tojson }}}{{ ", " if not loop.last }}',
        before="Run:\n```json\n[",
        after="]\n```",
    )
)
MARKED = ["hermes", "qwen3-coder", "mistral"]
EXAMPLES = [
    "```xml\nCALL\n```",
    "It would be:\n\n```\nCALL\nCALL\n```\n\nI have run nothing.",
    "Like so: ```json\nCALL\n```",
    '1. Send\n   ```xml title="a call"\n   CALL\n   ```\n2. Wait',
    "````markdown\n```\nCALL\n```\nCALL\n````\nThat is all.",
    "~~~\n```\nCALL\n~~~\nDone.",
    "```\nnever closed\nCALL",
    "Write `CALL` to call it.",
    "```CALL```",
]
CLOSED = [
    "```python\nprint(1)\n```\n",
    "```python\nprint(1)\n```",
    "~~~~\nCALL\n~~~~\nNow for real.\n",
    "I will run `ls`",
    "Not ``CALL`` but this:\n",
    "A stray ` or ``` is no code.\n",
]


def parts_of(name, pieces, tool_choice=None, *, cut=False, **options):
    plan = ReplyPlan(Toolset.of([WEATHER], tool_choice), **options)
    parser = ReplyParser(plan, format_of(FORMATS[name]).syntax, ReplyStart())
    return [part for piece in pieces for part in parser.feed(piece)] + parser.finish(cut=cut)


def read(name, text, *args, **options):
    """The text and the calls, which must be the same whole and by characters."""
    whole, by_characters = (
        (
            "".join(part.text for part in parts if isinstance(part, Text)),
            [part for part in parts if isinstance(part, Call | InvalidCall)],
        )
        for parts in (parts_of(name, pieces, *args, **options) for pieces in ([text], text))
    )
    assert whole == by_characters
    return whole


@cache
def _grammar(name, are_controls, tool_choice, fenced_calls):
    found, tools = format_of(FORMATS[name]), Toolset.of([WEATHER], tool_choice)
    vocabulary = ByteVocabulary(markers_in(found.markup), are_controls=are_controls)
    plan = ReplyPlan(tools, fenced_calls=fenced_calls)
    source = reply_grammar(plan, found.syntax, ReplyStart(), vocabulary.controls)
    compiler = GrammarCompiler(vocabulary)
    return vocabulary, compiler.compile(source)


def passes(name, text, tool_choice=None, *, fenced_calls=False):
    """Whether the grammar lets it through, which must not depend on the kind of the markers."""
    verdicts = set()
    for are_controls in (True, False):
        vocabulary, grammar = _grammar(name, are_controls, tool_choice, fenced_calls)
        matcher = grammar.matcher.deep_copy()
        verdicts.add(matcher.consume_tokens(vocabulary.encode(text)) and matcher.is_accepting())
    [verdict] = verdicts
    return verdict


@pytest.mark.parametrize("name", MARKED)
@pytest.mark.parametrize("example", EXAMPLES)
@pytest.mark.parametrize("tool_choice", ["auto", "none"])
def test_call_inside_code_stays_text(name, example, tool_choice):
    call = FORMATS[name].call_example
    for quoted in (call, call.replace("get_weather", "no_such_tool"), BARE):
        text = example.replace("CALL", quoted)
        assert read(name, text, tool_choice) == (text, [])
        assert passes(name, text, tool_choice)


@pytest.mark.parametrize("name", MARKED)
@pytest.mark.parametrize("before", CLOSED)
def test_call_after_closed_code_is_a_call_and_held_to_its_schema(name, before):
    call = FORMATS[name].call_example
    before = before.replace("CALL", call)
    text, [found] = read(name, before + call)
    assert (text, found, found.is_recovered) == (before.rstrip(), OSLO, False)
    assert passes(name, before + call)
    assert not passes(name, before + call.replace("get_weather", "no_such_tool"))


@pytest.mark.parametrize("name", MARKED)
def test_tool_choice_none_forbids_a_call_after_code(name):
    assert not passes(name, f"```\nx\n```\n{FORMATS[name].call_example}", "none")


def test_json_that_would_open_a_call_may_follow_code():
    call = FORMATS["llama3"].call_example
    assert not passes("llama3", call, "none")
    assert passes("llama3", f"`x` {call}", "none")


@given(st.lists(st.sampled_from(["`", "```", "~~~", "\n", " ", "a", "<tool_call>"]), max_size=12))
def test_grammar_never_holds_what_the_parser_reads_as_text(pieces):
    text = "".join(pieces) + "<tool_call> and so on"
    if read("hermes", text) == (text, []):
        assert passes("hermes", text)


@pytest.mark.parametrize("name", ["chatglm3", "fence after a word"])
def test_syntax_that_is_itself_a_fence_still_calls(name):
    call = FORMATS[name].call_example
    assert "```" in call
    assert read(name, call) == ("", [OSLO])
    assert passes(name, call) and not passes(name, call.replace("city", "town"))


@pytest.mark.parametrize("call", [FORMATS["hermes"].call_example, BARE])
def test_fenced_calls_makes_it_a_recovered_call(call):
    written = f"```json\n{call}\n```"
    text, [found] = read("hermes", written, fenced_calls=True)
    assert (text, found, found.is_recovered) == ("", OSLO, True)
    assert passes("hermes", written, fenced_calls=True)


def test_example_that_is_cut_in_its_marker_stays_text():
    assert read("hermes", "```\n<tool_c", cut=True) == ("```\n<tool_c", [])


def test_example_at_the_end_of_unclosed_reasoning_is_no_call():
    assert read("hermes", f"<ponder>As in\n```\n{FORMATS['hermes'].call_example}") == ("", [])


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("hermes", BARE),
        ("hermes", f"<ponder>Ask.\n{FORMATS['hermes'].call_example}"),
        ("qwen3-coder", FORMATS["qwen3-coder"].call_example.removeprefix("<tool_call>\n")),
    ],
    ids=["no markers", "unclosed reasoning", "no outer marker"],
)
def test_imperfect_call_is_marked_as_recovered(name, written):
    _, [found] = read(name, written)
    assert (found, found.is_recovered) == (OSLO, True)
