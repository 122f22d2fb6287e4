"""Which calls are withdrawn, with a scripted model that is as sure of each reply as it is told."""

from threading import get_ident

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from langchain_localllm._chat.formatter import Formatter
from tests.support.calls import calls_of
from tests.support.scripted import Unsure, Wary, scripted_chat

PLAIN = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
NATIVE = "{% if tools %}<|system|>{{ tools | tojson }} Use <tool_call>.<|end|>{% endif %}" + PLAIN


def get_order(order_id: str) -> str:
    """Get an order."""


def call(order_id):
    arguments = f'{{"order_id": "{order_id}"}}'
    return f'<tool_call>\n{{"name": "get_order", "arguments": {arguments}}}\n</tool_call>'


def opinion(name):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{}}}}\n</tool_call>'


ANSWER, CALL = opinion("answer_general_question"), opinion("get_order")


def ask(question, *replies, template=NATIVE, **options):
    """The reply, and the prompt of each request that it took."""
    with scripted_chat(template, *replies, temperature=0) as chat:
        reply = chat.bind_tools([get_order], **options).invoke(question)
        return reply, [*map(chat.script.vocabulary.decode, chat.script.prompts)]


@pytest.mark.parametrize("order_id", ["A-1001", "the last one", "2025-03-01", "1200", "59.9139"])
def test_a_sure_call_takes_one_request(order_id):
    reply, prompts = ask("Where is a-1001?", call(order_id))
    assert (calls_of(reply), len(prompts)) == ([("get_order", {"order_id": order_id})], 1)


def test_a_hesitant_guess_is_withdrawn_and_the_same_prompt_answered():
    reply, prompts = ask("Hi!", Unsure(call("blue")), "Hello.")
    assert (reply.text, reply.tool_calls, reply.invalid_tool_calls) == ("Hello.", [], [])
    assert prompts == prompts[:1] * 2
    assert reply.response_metadata["finish_reason"] == "stop"
    assert reply.usage_metadata["output_tokens"] == len("Hello.") + 1
    assert reply.usage_metadata["input_token_details"] == {"cache_read": 0}


@pytest.mark.parametrize(
    ("second", "is_kept"), [(ANSWER, False), (CALL, True), (Unsure(ANSWER), True)]
)
@pytest.mark.parametrize("first", [Wary(call("blue")), call("123456"), call("ann@example.com")])
def test_one_doubt_is_settled_by_a_second_opinion(first, second, is_kept):
    reply, prompts = ask("Why is the sky blue?", first, second, "Scattering.")
    assert (bool(reply.tool_calls), reply.text) == (is_kept, "" if is_kept else "Scattering.")
    assert ["answer_general_question" in prompt for prompt in prompts[:2]] == [False, True]


def test_a_call_that_was_less_likely_than_prose_needs_no_second_opinion():
    reply, prompts = ask("Why is the sky blue?", Unsure(call("blue")), "Scattering.")
    assert (reply.text, reply.tool_calls, len(prompts)) == ("Scattering.", [], 2)


def test_the_answer_may_go_on_to_call_but_not_begin_with_it():
    reply, _ = ask("Hi!", Unsure(call("blue")), "I will look." + call("blue"))
    assert (reply.text, len(reply.tool_calls)) == ("I will look.", 1)
    assert ask("Hi!", Unsure(call("blue")), call("blue"), max_tokens=99)[0].text[0] not in "<\n"


def test_the_second_opinion_reads_only_the_last_exchange():
    talk = [SystemMessage("Rules."), HumanMessage("Long ago."), AIMessage("Indeed.")]
    talk += [HumanMessage("Order blue is late."), AIMessage("Shall I look?"), HumanMessage("Yes.")]
    _, [_, second] = ask(talk, Wary(call("blue")), CALL)
    assert [message.text in second for message in talk] == [True, False, False, True, True, True]


@pytest.mark.parametrize(
    "options", [{"review_calls": False}, {"tool_choice": "any"}, {"tool_choice": "get_order"}]
)
def test_a_call_that_was_asked_for_stands(options):
    reply, prompts = ask("Hi!", Unsure(call("blue")), "Hello.", **options)
    assert (len(reply.tool_calls), len(prompts)) == (1, 1)


def test_a_call_after_a_result_stands():
    asked = AIMessage("", tool_calls=[{"name": "get_order", "args": {"order_id": "1"}, "id": "a"}])
    talk = [HumanMessage("Hi!"), asked, ToolMessage("None.", tool_call_id="a")]
    assert ask(talk, Unsure(call("blue")), "Hello.")[0].tool_calls


@pytest.mark.parametrize("streams_calls", [False, True])
async def test_no_stream_shows_a_withdrawn_call(streams_calls):
    replies = [Unsure(call("blue")), "Hello."] * 2
    with scripted_chat(NATIVE, *replies, temperature=0, stream_tool_calls=streams_calls) as chat:
        bound = chat.bind_tools([get_order])
        for chunks in ([*bound.stream("Hi!")], [chunk async for chunk in bound.astream("Hi!")]):
            assert [chunk.text for chunk in chunks if chunk.text] == [*"Hello."]
            assert not any(chunk.tool_call_chunks for chunk in chunks)
            assert sum(bool(chunk.usage_metadata) for chunk in chunks) == 1


async def test_a_second_opinion_is_not_prepared_on_the_event_loop(monkeypatch):
    threads, render = [], Formatter.render
    monkeypatch.setattr(Formatter, "render", lambda *a: threads.append(get_ident()) or render(*a))
    with scripted_chat(NATIVE, call("123456"), CALL, temperature=0) as chat:
        await chat.bind_tools([get_order]).ainvoke("Hi!")
    assert len(threads) == 2 and get_ident() not in threads


def test_under_our_instructions_a_withdrawn_call_is_answered_without_tools():
    reply, prompts = ask("Hi!", Unsure(call("blue")), "Hello.", template=PLAIN)
    assert reply.text == "Hello." and prompts[-1].endswith("<s><|user|>Hi!<|end|><|assistant|>")


def test_under_our_instructions_sure_prose_is_not_asked_twice():
    reply, [prompt] = ask("Refund it.", "Which order?", template=PLAIN)
    assert reply.text == "Which order?" and "get_order" in prompt


@pytest.mark.parametrize(
    ("second", "sees_tools"), [(CALL, True), (Unsure(CALL), False), (ANSWER, False)]
)
def test_under_our_instructions_wavering_prose_sees_only_tools_it_wants(second, sees_tools):
    with scripted_chat(PLAIN, second, "Hello.", temperature=0) as chat:
        chat.script.first_thought = Unsure("Sorry, no tool does that.")
        assert chat.bind_tools([get_order]).invoke("Hi!").text == "Hello."
        assert ("get_order" in chat.script.last_prompt) == sees_tools


@pytest.mark.filterwarnings("error:A call was cut off")
def test_calls_before_a_cut_one_are_reviewed_too():
    twice = Unsure(call("blue") + "\n" + call("red"))
    reply, _ = ask("Hi!", twice, "Hello.", max_tokens=len(call("blue")))
    assert (reply.text, reply.tool_calls, reply.invalid_tool_calls) == ("Hello.", [], [])


def find_order(email: str) -> str:
    """Find a customer's order."""


def search(email):
    return call(email).replace("get_order", "find_order").replace("order_id", "email")


@pytest.mark.parametrize("streams_calls", [False, True])
@pytest.mark.parametrize(
    ("order_id", "options", "is_kept"),
    [
        ("12345", {}, False),
        ("ORD-123", {"tool_choice": "any"}, False),
        ("12345", {"review_calls": False}, True),
        ("7741", {}, True),
        ("123-B", {}, True),
    ],
)
def test_a_call_that_needs_an_earlier_ones_result_waits(order_id, options, is_kept, streams_calls):
    text, question = search("a@b.org") + "\n" + call(order_id), "I am a@b.org, of flat 123-b."
    with scripted_chat(NATIVE, text, stream_tool_calls=streams_calls, temperature=0) as chat:
        bound = chat.bind_tools([get_order, find_order], **options)
        first, *others = bound.stream(question)
        for reply in (bound.invoke(question), sum(others, first)):
            names = [name for name, _ in calls_of(reply)]
            assert names == ["find_order", "get_order"][: 1 + is_kept]
            assert not reply.invalid_tool_calls


@pytest.mark.parametrize(
    ("replies", "called"),
    [
        ([CALL, call("7741")], [("get_order", {"order_id": "7741"})]),
        ([opinion("find_order")] * 2, [("find_order", {"email": "user@example.com"})]),
        ([CALL, call("12345"), ANSWER, "Which?"], []),
    ],
)
def test_a_placeholder_gives_way_to_a_tool_that_came_a_close_second(replies, called):
    with scripted_chat(NATIVE, search("user@example.com"), *replies, temperature=0) as chat:
        assert calls_of(chat.bind_tools([get_order, find_order]).invoke("Where is 7741?")) == called
