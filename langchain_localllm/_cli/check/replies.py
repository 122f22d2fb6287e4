"""The checks that chat with the model: a plain answer, a tool call and a schema."""

import json
import warnings
from contextlib import closing
from typing import Any

import jsonschema
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage

from langchain_localllm._session.language_models import ChatSession

from .results import Result, verdict

_GREEDY = {"temperature": 0, "n": 1, "max_tokens": 64, "reasoning_budget": 0}
_QUESTIONS = {
    "What is the capital of France?": "paris",
    "My name is Amara. What is my name?": "amara",
    "Which day of the week comes after Monday?": "tuesday",
}
_WEATHER = {
    "name": "get_weather",
    "description": "Look up the current weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
_FORECAST = "17 degrees and foggy"
_PERSON = {
    "title": "Person",
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


def check_answer(session: ChatSession) -> Result:
    """Ask what any chat model knows. One miss is allowed, since a sound model can be weak."""
    replies = {q: _read_until(session, q, expected) for q, expected in _QUESTIONS.items()}
    wrong = [(q, text) for q, text in replies.items() if _QUESTIONS[q] not in text.lower()]
    summary = f"{len(replies) - len(wrong)} of {len(replies)} easy questions answered"
    return verdict(len(wrong) <= 1, summary, "\n".join(f"{q} {text!r:.100}" for q, text in wrong))


def check_tool_call(session: ChatSession) -> Result:
    """Make the model call a tool, and see that the call and its result reach the next prompt."""
    question = HumanMessage("What is the weather in Oslo?")
    once = {"tool_choice": _WEATHER["name"], "parallel_tool_calls": False}
    reply = _ask(session, [question], tools=[_WEATHER], **once)
    if not reply.tool_calls:
        written = reply.invalid_tool_calls or reply.text
        return Result("FAILED", "the reply holds no valid call", f"{written!r:.300}")
    call = reply.tool_calls[0]
    if "oslo" not in call["args"]["city"].lower():
        return Result("FAILED", "the call has a wrong argument", f"{call['args']!r:.300}")
    history = [question, reply, ToolMessage(_FORECAST, tool_call_id=call["id"])]
    after = _ask(session, history, tools=[_WEATHER], max_tokens=1, return_prompt=True)
    prompt = after.response_metadata["prompt"]
    since_question = prompt.rpartition(question.text)[2]
    if _FORECAST not in since_question or "oslo" not in since_question.lower():
        return Result("FAILED", "the template leaves out the call or its result", repr(prompt))
    return Result("ok", "called, parsed, and shown to the model with its result")


def check_schema(session: ChatSession) -> Result:
    question = HumanMessage("Amara is 34 years old. Give her name and age.")
    text = _ask(session, [question], response_format=_PERSON).text
    try:
        jsonschema.validate(person := json.loads(text), _PERSON)
    except (ValueError, jsonschema.ValidationError):
        return Result("FAILED", "the reply does not fit the schema", f"{text!r:.300}")
    if "amara" not in person["name"].lower() or person["age"] != 34:
        return Result("FAILED", "the reply has wrong values", f"{text!r:.300}")
    return Result("ok", "valid JSON with the right values")


def _read_until(session: ChatSession, question: str, expected: str) -> str:
    text = ""
    with closing(session.stream([HumanMessage(question)], _GREEDY)) as chunks:
        for chunk in chunks:
            if expected in (text := text + chunk.text).lower():
                break
    return text


def _ask(session: ChatSession, messages: list[BaseMessage], **options: Any) -> AIMessage:
    with warnings.catch_warnings():
        # Its advice is to raise `max_tokens`, which here is ours and not the user's.
        warnings.filterwarnings("ignore", "A call was cut off")
        reply: AIMessage = session.generate(messages, _GREEDY | options).generations[0].message
    return reply
