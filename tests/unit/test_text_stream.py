"""Stop strings and characters that span tokens."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from langchain_localllm._runtime.output.stop_strings import StopStrings
from tests.support.scripted import scripted_llm


@given(
    st.lists(st.text("abc", max_size=4)),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_stop_strings_never_leak_under_any_chunking(pieces, stops):
    text = "".join(pieces)
    ends = [
        (end, end - len(s)) for end in range(len(text) + 1) for s in stops if text[:end].endswith(s)
    ]
    matcher, shown = StopStrings(stops), ""
    for piece in pieces:
        if not matcher.found:
            shown += matcher.feed(piece)
    assert shown + matcher.flush() == (text[: min(ends)[1]] if ends else text)
    assert matcher.found == bool(ends)


def test_partial_stop_is_released_at_the_end():
    assert scripted_llm("one ST").invoke("Hi", stop=["STOP"]) == "one ST"


def test_characters_split_over_tokens_arrive_whole():
    assert [chunk for chunk in scripted_llm("a雪🙂").stream("Hi") if chunk] == ["a", "雪", "🙂"]


def test_character_cut_by_the_limit_is_marked():
    assert scripted_llm("a雪").invoke("Hi", max_tokens=2) == "a\ufffd"


@pytest.mark.parametrize(("minimum", "text"), [(0, "a"), (2, "a.b")])
def test_stop_string_counts_only_after_min_tokens(minimum, text):
    assert scripted_llm("a.b.c").invoke("Hi", stop=".", min_tokens=minimum) == text
