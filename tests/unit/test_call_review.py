"""The choice between calling and answering, on a model that is as sure of a reply as it is told."""

from threading import get_ident

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from langchain_localllm import create_chat_completion
from langchain_localllm._chat.formatter import Formatter
from langchain_localllm._chat.schema.tools import define_tool
from tests.support.calls import NATIVE, PLAIN, calls_of, written_call
from tests.support.scripted import Unsure, Wary, scripted_chat
from tests.unit.test_reasoning import THINKER


def get_order(order_id: str) -> str:
    """Get an order."""


def refund(amount_in_cents: int) -> str:
    """Pay money back."""


def call(order_id):
    return written_call("get_order", {"order_id": order_id})


ANSWER, CALL = written_call("ask_general_knowledge", {}), written_call("get_order", {})
WITHDRAWN = {"kind": "withdrawn_call", "call": {"name": "get_order", "args": {"order_id": "blue"}}}
WITHHELD = {"kind": "withheld_tools"}


def model(*replies, opinion=ANSWER, template=NATIVE):
    chat = scripted_chat(template, *replies, temperature=0)
    chat.script.opinion = opinion
    return chat


def ask(chat, question="Hi!", **options):
    return chat.bind_tools([get_order, refund], **options).invoke(question)


def records(reply):
    return reply.response_metadata["interventions"]


@pytest.mark.parametrize("order_id", ["A-1001", "12345", "user@example.com", "北京"])
def test_a_sure_call_takes_one_request_whatever_its_values_look_like(order_id):
    reply = ask(chat := model(call(order_id)))
    assert (calls_of(reply), records(reply)) == ([("get_order", {"order_id": order_id})], [])
    assert (len(chat.script.prompts), chat.script.opinion_prompts) == (1, [])


@pytest.mark.parametrize("options", [{}, {"tool_choice": "any"}, {"stream_tool_calls": True}])
@pytest.mark.parametrize("sureness", [str, Unsure])
def test_later_calls_are_never_dropped(sureness, options):
    text = sureness(call("7741") + "\n" + written_call("refund", {"amount_in_cents": 1230}))
    reply = ask(model(text, opinion=CALL), "Get 7741 and refund $12.30.", **options)
    assert calls_of(reply)[1:] == [("refund", {"amount_in_cents": 1230})]


@pytest.mark.parametrize("template", [NATIVE, PLAIN])
def test_a_withdrawn_call_is_recorded_and_the_message_answered_without_tools(template):
    chat = model(Unsure(call("blue")), "Hello.", template=template)
    reply = ask(chat, return_prompt=True)
    assert (reply.text, reply.tool_calls, reply.invalid_tool_calls) == ("Hello.", [], [])
    assert records(reply) == [WITHDRAWN, WITHHELD]
    assert reply.response_metadata["prompt"] == "<|user|>Hi!<|end|><|assistant|>"
    assert reply.response_metadata["finish_reason"] == "stop"
    assert reply.usage_metadata["input_tokens"] == len(chat.script.prompts[-1])
    assert reply.usage_metadata["output_tokens"] == len("Hello.") + 1
    assert reply.usage_metadata["input_token_details"] == {"cache_read": 0}


@pytest.mark.parametrize("opinion", [CALL, Unsure(ANSWER)])
def test_an_unsure_call_stands_unless_the_second_opinion_is_sure(opinion):
    reply = ask(chat := model(Unsure(call("blue")), "Hello.", opinion=opinion))
    assert (len(reply.tool_calls), records(reply), len(chat.script.opinion_prompts)) == (1, [], 1)


@pytest.mark.parametrize(("opinion", "sees_tools"), [(CALL, True), (ANSWER, False)])
def test_prose_keeps_the_tools_if_it_is_about_one(opinion, sees_tools):
    reply = ask(chat := model("Which order?", opinion=opinion))
    assert (reply.text, records(reply)) == ("Which order?", [] if sees_tools else [WITHHELD])
    assert ("get_order" in chat.script.last_prompt) == sees_tools


def test_the_side_that_the_model_leaned_to_comes_first_in_the_second_opinion():
    for reply, first in (("Hello.", "ask_general_knowledge"), (Wary(call("blue")), "get_order")):
        ask(chat := model(reply, opinion=CALL))
        assert chat.script.opinion_prompts[0].split('"name": "')[1].startswith(first)


@pytest.mark.parametrize("opinion", [CALL, ANSWER])
def test_the_second_opinion_runs_nothing_after_its_choice(opinion):
    ask(chat := model(Unsure(call("blue")), "Hello.", opinion=opinion))
    entries = [entry for step in chat.script.steps for entry in step]
    decode = chat.script.vocabulary.decode
    *_, last = (e for e in entries if "ask_general" in decode(e.request.prompt.tokens))
    written = last.position + len(last.tokens) - len(last.request.prompt)
    assert 0 < written <= opinion.index('"name": "') + len('"name": "')


def test_prose_may_go_on_to_call():
    reply = ask(model("I will look." + call("blue"), opinion=CALL))
    assert (reply.text, len(reply.tool_calls)) == ("I will look.", 1)


def test_a_long_conversation_is_not_read_again_for_prose():
    talk = [HumanMessage("Long ago. " * 200), AIMessage("Indeed."), HumanMessage("Thanks.")]
    assert ask(chat := model("Welcome."), talk).text == "Welcome."
    assert (len(chat.script.prompts), chat.script.opinion_prompts) == (1, [])
    assert ask(model(Unsure(call("blue")), "Welcome."), talk).text == "Welcome."


@pytest.mark.parametrize(
    ("first", "opinion", "calls"),
    [(call("blue"), ANSWER, 1), (Unsure(call("blue")), ANSWER, 0), (Unsure(call("blue")), CALL, 1)],
    ids=["sure", "withdrawn", "confirmed"],
)
@pytest.mark.parametrize("options", [{}, {"stream_tool_calls": True}, {"logprobs": True}])
async def test_the_choice_is_the_same_however_the_reply_is_read(first, opinion, calls, options):
    def bound():
        return model(first, "Hello.", opinion=opinion).bind_tools([get_order], **options)

    streams = [[*bound().stream("Hi!")], [chunk async for chunk in bound().astream("Hi!")]]
    for reply in (bound().invoke("Hi!"), *(sum(chunks[1:], chunks[0]) for chunks in streams)):
        assert (len(reply.tool_calls), reply.text) == (calls, "" if calls else "Hello.")
        assert not reply.invalid_tool_calls and bool(records(reply)) != bool(calls)
    assert [sum(bool(chunk.usage_metadata) for chunk in chunks) for chunks in streams] == [1, 1]
    request = {"messages": [{"role": "user", "content": "Hi!"}], "tools": [define_tool(get_order)]}
    chat = model(first, "Hello.", opinion=opinion)
    *_, last = create_chat_completion(chat, stream=True, **request, **options)
    assert last["choices"][0]["finish_reason"] == ("tool_calls" if calls else "stop")


def test_the_second_opinion_reads_only_the_last_exchange():
    talk = [SystemMessage("Rules."), HumanMessage("Long ago."), AIMessage("Indeed.")]
    talk += [HumanMessage("Order blue is late."), AIMessage("Shall I look?"), HumanMessage("Yes.")]
    ask(chat := model(Unsure(call("blue")), opinion=CALL), talk)
    [second] = chat.script.opinion_prompts
    assert [message.text in second for message in talk] == [True, False, False, True, True, True]


@pytest.mark.parametrize(
    "options", [{"review_calls": False}, {"tool_choice": "any"}, {"tool_choice": "get_order"}]
)
def test_a_call_that_was_asked_for_stands(options):
    reply = ask(chat := model(Unsure(call("blue")), "Hello."), **options)
    assert (len(reply.tool_calls), chat.script.opinion_prompts) == (1, [])


def test_a_reply_after_a_result_or_after_reasoning_stands():
    asked = AIMessage("", tool_calls=[{"name": "get_order", "args": {"order_id": "1"}, "id": "a"}])
    talk = [HumanMessage("Hi!"), asked, ToolMessage("None.", tool_call_id="a")]
    assert ask(model(Unsure(call("blue")), "Hello."), talk).tool_calls
    thinker = model(Unsure("<ponder>Hm.</ponder>Which order?"), template=THINKER)
    assert (ask(thinker).text, thinker.script.opinion_prompts) == ("Which order?", [])


async def test_a_second_opinion_is_not_prepared_on_the_event_loop(monkeypatch):
    threads, render = [], Formatter.render
    monkeypatch.setattr(Formatter, "render", lambda *a: threads.append(get_ident()) or render(*a))
    await model(Unsure(call("blue")), "Hello.").bind_tools([get_order]).ainvoke("Hi!")
    assert len(threads) == 3 and get_ident() not in threads


@pytest.mark.filterwarnings("error:A call was cut off")
def test_a_cut_call_is_withdrawn_with_those_before_it():
    twice = Unsure(call("blue") + "\n" + call("red"))
    reply = ask(model(twice, "Hello."), max_tokens=len(call("blue")))
    assert (reply.text, reply.tool_calls, reply.invalid_tool_calls) == ("Hello.", [], [])
    assert [record["kind"] for record in records(reply)[:2]] == ["withdrawn_call"] * 2
