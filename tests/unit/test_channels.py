"""Templates whose reasoning, text and calls each lie in a channel, and other newer layouts."""

import pytest
from langchain_core.messages import AIMessage

from tests.support import templates
from tests.support.calls import TOOLS, WEATHER, chat_on, round_of, tool
from tests.support.own_replies import ANSWER, OSLO, THOUGHT, check_own_replies, own_reply, parts_of
from tests.support.scripted import ByteVocabulary, markers_in, scripted_chat
from tests.support.templates import NEWER

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}

each_tokenization = pytest.mark.parametrize("are_controls", [True, False])


@pytest.mark.parametrize("name", NEWER)
def test_template_reads_back_its_own_replies(name):
    assert templates.chat_format(name).tool_format == "probed"
    check_own_replies(templates.source(name))


@each_tokenization
@pytest.mark.parametrize(
    "ending", ["", "<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>more"]
)
def test_markers_of_several_tokens_stay_out_of_plain_chat(ending, are_controls):
    written = f"Easy.<|close|>think<|sep|><|open|>response<|sep|>It is mild.{ending}"
    with chat_on(templates.source("Kimi-K3"), written, are_controls=are_controls) as chat:
        assert parts_of(chat.invoke("Weather?")) == ([], "It is mild.", "Easy.")
        assert "".join(chunk.text for chunk in chat.stream("Weather?")) == "It is mild."


def test_template_that_demands_a_reasoning_field_gets_an_empty_one():
    prompt = templates.chat_format("IFM-K2-Horizon").render(["Hi", AIMessage("Good day."), "Bye"])
    assert "<ifm|think>\n</ifm|think>Good day.<|ifm|im_end|>" in prompt


@pytest.mark.parametrize(("effort", "tag"), [("high", "think"), ("low", "think_faster")])
def test_reasoning_tag_may_depend_on_the_effort(effort, tag):
    written = f"{THOUGHT}</ifm|{tag}>{ANSWER}"
    with scripted_chat(templates.source("IFM-K2-Horizon"), written) as chat:
        for model in (chat, chat.bind_tools(TOOLS)):
            assert parts_of(model.invoke("Hi", reasoning_effort=effort)) == ([], ANSWER, THOUGHT)


@pytest.mark.parametrize("name", NEWER)
def test_reply_that_is_cut_anywhere_shows_no_markup(name):
    _, written = own_reply(templates.chat_format(name), text=ANSWER, reasoning=THOUGHT)
    with chat_on(templates.source(name), written) as chat:
        for limit in range(1, len(chat.script.vocabulary.encode(written)) + 1):
            _, text, thought = parts_of(chat.invoke("Hi", max_tokens=limit))
            assert ANSWER.startswith(text) and THOUGHT.startswith(thought), limit


@each_tokenization
@pytest.mark.parametrize("name", NEWER)
def test_own_call_and_own_json_pass_where_the_reply_is_constrained(name, are_controls):
    chat_format = templates.chat_format(name)
    _, call = own_reply(chat_format, OSLO)
    _, answer = own_reply(chat_format, text='{"n": 1}')
    with chat_on(templates.source(name), call, call, answer, are_controls=are_controls) as chat:
        assert parts_of(chat.bind_tools(TOOLS, tool_choice="any").invoke("Hi")) == ([OSLO], "", "")
        either = chat.bind_tools(TOOLS, response_format=SCHEMA)
        assert parts_of(either.invoke("Hi")) == ([OSLO], "", "")
        assert either.invoke("Hi").text == '{"n": 1}'


@each_tokenization
def test_prompt_that_opens_the_text_channel_still_allows_a_call(are_controls):
    chat_format = templates.chat_format("Kimi-K3")
    written = own_reply(chat_format, OSLO, text=ANSWER)[1].partition("<|open|>response<|sep|>")[2]
    with chat_on(templates.source("Kimi-K3"), written, are_controls=are_controls) as chat:
        for choice in ("auto", "any"):
            reply = chat.bind_tools([WEATHER], tool_choice=choice).invoke("Hi", reasoning=False)
            assert parts_of(reply) == ([OSLO], ANSWER, "")
        assert chat.script.last_prompt.endswith("<|sep|><|open|>response<|sep|>")


@pytest.mark.parametrize("name", NEWER)
def test_streamed_call_grows_and_is_never_sent_again(name):
    city = "a long name, with <b>tags</b> & more"
    _, written = own_reply(templates.chat_format(name), ("get_weather", {"city": city}))
    with chat_on(templates.source(name), written, stream_tool_calls=True) as chat:
        chunks = list(chat.bind_tools(TOOLS).stream("Hi"))
    assert sum(bool(chunk.tool_call_chunks) for chunk in chunks) > 5
    assert parts_of(sum(chunks[1:], chunks[0])) == ([("get_weather", {"city": city})], "", "")


@pytest.mark.parametrize("name", ["user", "self"])
def test_tool_may_have_the_name_of_a_channel(name):
    chat_format = templates.chat_format("muse-glimmer")
    replies = own_reply(chat_format, (name, {}))[1], own_reply(chat_format, text=ANSWER)[1]
    with chat_on(templates.source("muse-glimmer"), *replies) as chat:
        bound = chat.bind_tools([tool(name)])
        assert parts_of(bound.invoke("Hi")) == ([(name, {})], "", "")
        assert parts_of(bound.invoke("Hi")) == ([], ANSWER, "")


def test_answer_in_a_channel_is_not_taken_for_a_looping_call():
    song = "La la land. " * 99 + "End."
    _, written = own_reply(templates.chat_format("muse-glimmer"), text=song)
    with chat_on(templates.source("muse-glimmer"), written) as chat:
        assert chat.bind_tools(TOOLS).invoke("Sing.").text == song


def test_key_cannot_become_a_marker_where_keys_are_tags():
    source = templates.source("MiniMax-M3")
    vocabulary = ByteVocabulary(markers_in(source))
    assert {"]<]minimax[>[", "<mm:think>", "</mm:think>"} <= vocabulary.added.keys()
    with scripted_chat(source, "ok", vocabulary=vocabulary) as chat:

        def markers_given(key):
            chat.invoke(round_of(("note", {key: [{key: "x"}]})), max_tokens=1)
            assert f"<{key}>x]<]minimax[>[</{key}>" in chat.script.last_prompt
            return [token for token in chat.script.prompts[-1] if token >= 256]

        assert markers_given("mm:think") == markers_given("harmless")
