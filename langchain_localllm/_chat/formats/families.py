"""The named tool formats, including the few that probing a template cannot find."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from ..call_writer import to_json
from ..family import Family
from ..prompt.instructions import TOOL_REMINDER
from ..prompt.template import ExtraInputs, Messages
from ..schema.tools import ToolDefinition
from ..syntax import (
    INDEX,
    BraceArguments,
    CallSyntax,
    PythonArguments,
    ReplySyntax,
    Span,
    TaggedArguments,
)
from . import older_families as older


def _calls(*calls: CallSyntax, stops: tuple[str, ...] = ()) -> ReplySyntax:
    return ReplySyntax(calls=calls, stops=stops)


def _object(before: str = "", after: str = "", key: str = "arguments") -> CallSyntax:
    """Return the syntax of a call that is one JSON object, between `before` and `after`."""
    return CallSyntax(
        call_open=before + '{"name": "', name_close=f'", "{key}": ', call_close="}" + after
    )


def _listed(call: CallSyntax, before: str, after: str = "") -> CallSyntax:
    """Return the syntax of such calls in a bracketed list."""
    return replace(call, section_open=before + "[", separator=", ", section_close="]" + after)


_HERMES = replace(_object("<tool_call>\n", "\n</tool_call>"), separator="\n")
_LLAMA3 = replace(_object(key="parameters"), parallel=False)
_PYTHON = CallSyntax(arguments=PythonArguments())
_HARMONY_TURN = "<|end|><|start|>assistant"
# The recipient comes after the channel or before it, and calls stray onto the analysis channel.
_HARMONY_HEADS = [
    head
    for channel in ("<|channel|>commentary", "<|channel|>analysis")
    for kind in (" <|constrain|>json", "<|constrain|>json", " json", " code", "")
    for head in (
        (f"{channel} to=functions.", f"{kind}<|message|>"),
        (" to=functions.", f"{channel}{kind}<|message|>"),
    )
]

FAMILIES = {
    "generic": Family(
        _calls(_listed(_object(), "<tool_call>", "</tool_call>"), _HERMES),
        result_role=None,
        reminder=TOOL_REMINDER,
    ),
    "hermes": Family(_calls(_HERMES), implied_by="<tool_call>"),
    "llama3": Family(
        _calls(_LLAMA3, replace(_LLAMA3, section_open="<|python_tag|>"), stops=("<|eom_id|>",))
    ),
    "mistral": Family(_calls(_listed(_object(), "[TOOL_CALLS]"))),
    "granite": Family(_calls(_listed(_object(), "<|tool_call|>")), implied_by="<|tool_call|>"),
    "lfm2": Family(
        _calls(_listed(_PYTHON, "<|tool_call_start|>", "<|tool_call_end|>")),
        implied_by="List of tools: ",
    ),
    "qwen3-coder": Family(
        _calls(
            CallSyntax(
                call_open="<tool_call>\n<function=",
                name_close=">\n",
                arguments=TaggedArguments("<parameter=", ">\n", ">\n", "\n</parameter>\n"),
                call_close="</function>\n</tool_call>",
                separator="\n",
            )
        )
    ),
    "gemma4": Family(
        _calls(
            CallSyntax(
                call_open="<|tool_call>call:",
                arguments=BraceArguments('<|"|>'),
                call_close="<tool_call|>",
            ),
            stops=("<|tool_response>",),
        )
    ),
    "kimi": Family(
        _calls(
            CallSyntax(
                section_open="<|tool_calls_section_begin|>",
                call_open="<|tool_call_begin|>functions.",
                name_close=f":{INDEX}<|tool_call_argument_begin|>",
                call_close="<|tool_call_end|>",
                section_close="<|tool_calls_section_end|>",
            )
        ),
        id_pattern="functions.{name}:{index}",
        known_by="<|tool_call_argument_begin|>",  # The tool's name is inside the call's id.
    ),
    "harmony": Family(
        ReplySyntax(
            reasoning=Span("<|channel|>analysis<|message|>", _HARMONY_TURN),
            preamble=Span("<|channel|>commentary<|message|>", _HARMONY_TURN),
            text_open="<|channel|>final<|message|>",
            text_open_is_required=True,
            hidden=("<|end|>", "<|start|>assistant"),
            calls=tuple(
                CallSyntax(call_open=opener, name_close=closer, parallel=False, only_at_start=True)
                for opener, closer in _HARMONY_HEADS
            ),
            stops=("<|call|>", "<|return|>"),
        ),
        always_applies=True,
        known_by="<|channel|>analysis",
    ),
    "glm4": Family(
        _calls(CallSyntax(name_close="\n", parallel=False), stops=("<|user|>", "<|observation|>")),
        result_role="observation",
        calls_follow_role=True,
        implied_by="item['tools']",
    ),
    "chatglm3": Family(
        _calls(older.CHATGLM3_CALL, stops=("<|user|>", "<|observation|>")),
        older.present_chatglm3,
        result_role="observation",
        calls_follow_role=True,
    ),
    "internlm2": Family(
        _calls(older.INTERNLM2_CALL),
        older.present_internlm2,
        result_role="environment name=<|plugin|>",
    ),
    "qwen-react": Family(older.REACT, older.present_react, stops_only_with_tools=True),
    "gorilla": Family(_calls(*older.GORILLA_CALLS), older.present_gorilla, result_role=None),
}

FALLBACK = "generic"


def _tools_in_a_message(messages: Messages, tools: Sequence[ToolDefinition]) -> dict[str, Any]:
    opening = [{"role": "system", "content": "", "tools": tools}] if tools else []
    return {"messages": opening + messages}


def _tools_as_text(_: Messages, tools: Sequence[ToolDefinition]) -> dict[str, Any]:
    return {"functions": to_json(tools, indent=4), "datetime": f"{datetime.now():%b %d %Y}"}


# The inputs that a template needs, keyed by text in its source.
EXTRA_INPUTS: dict[str, ExtraInputs] = {
    "item['tools']": _tools_in_a_message,  # GLM-4
    "functools[": _tools_as_text,  # FireFunction
}
ANSWER_TAGS = {"<response>": "</response>"}
"""Tags around a reasoning model's answer that a template mentions but never renders."""
