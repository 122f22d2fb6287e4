"""The tool formats that have a name, and the few that a probe of the template cannot find."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from langchain_localllm._chat import older_families as older
from langchain_localllm._chat.syntax import (
    INDEX,
    BraceArguments,
    CallSyntax,
    PythonArguments,
    ReasoningSyntax,
    ReplySyntax,
    TaggedArguments,
)
from langchain_localllm._chat.tools import ToolDefinition
from langchain_localllm._chat.turns import Turn

Present = Callable[[Sequence[Turn], Sequence[ToolDefinition]], list[Turn]]


@dataclass(frozen=True)
class Family:
    syntax: ReplySyntax
    present: Present | None = None
    """Writes the tools, calls and results into the turns, for a family with a prompt of its own."""
    result_role: str | None = "tool"
    """The role that takes results. With None, they are quoted in a user's turn."""
    calls_follow_role: bool = False
    """Whether a call begins right after the role's marker, before the usual line break."""
    id_pattern: str = ""
    """How results name their calls, where the model makes up the ids."""


def _calls(*calls: CallSyntax, stops: tuple[str, ...] = ()) -> ReplySyntax:
    return ReplySyntax(calls=calls, stops=stops)


def _object(before: str = "", after: str = "", key: str = "arguments") -> CallSyntax:
    return CallSyntax(
        call_open=before + '{"name": "', name_close=f'", "{key}": ', call_close="}" + after
    )


def _listed(call: CallSyntax, before: str, after: str = "") -> CallSyntax:
    return replace(call, section_open=before + "[", separator=", ", section_close="]" + after)


_HERMES = replace(_object("<tool_call>\n", "\n</tool_call>"), separator="\n")
_LLAMA3 = replace(_object(key="parameters"), parallel=False)
_PYTHON = CallSyntax(arguments=PythonArguments())
_HARMONY_HEADS = [
    *(
        ("<|channel|>commentary to=functions.", f"{kind}<|message|>")
        for kind in (" <|constrain|>json", "<|constrain|>json", " json", "")
    ),
    *(
        (" to=functions.", f"<|channel|>commentary{kind}<|message|>")
        for kind in (" json", " <|constrain|>json", "")
    ),
]

FAMILIES = {
    "generic": Family(
        _calls(_listed(_object(), "<tool_call>", "</tool_call>"), _HERMES), result_role=None
    ),
    "hermes": Family(_calls(_HERMES)),
    "llama3": Family(
        _calls(_LLAMA3, replace(_LLAMA3, section_open="<|python_tag|>"), stops=("<|eom_id|>",))
    ),
    "mistral": Family(_calls(_listed(_object(), "[TOOL_CALLS]"))),
    "granite": Family(_calls(_listed(_object(), "<|tool_call|>"))),
    "lfm2": Family(_calls(_listed(_PYTHON, "<|tool_call_start|>", "<|tool_call_end|>"))),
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
    ),
    "harmony": Family(
        ReplySyntax(
            reasoning=ReasoningSyntax(
                "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
            ),
            text_open="<|channel|>final<|message|>",
            text_open_is_required=True,
            hidden=("<|end|>", "<|start|>assistant", "<|channel|>commentary<|message|>"),
            calls=tuple(
                CallSyntax(call_open=opener, name_close=closer, parallel=False, only_at_start=True)
                for opener, closer in _HARMONY_HEADS
            ),
            stops=("<|call|>", "<|return|>"),
        )
    ),
    "glm4": Family(
        _calls(CallSyntax(name_close="\n", parallel=False), stops=("<|user|>", "<|observation|>")),
        result_role="observation",
        calls_follow_role=True,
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
    "qwen-react": Family(older.REACT, older.present_react),
    "gorilla": Family(_calls(*older.GORILLA_CALLS), older.present_gorilla, result_role=None),
}

FALLBACK = "generic"

KNOWN_BY_TEMPLATE_TEXT = {
    # Channels are more than a call syntax.
    "<|channel|>analysis": "harmony",
    # The tool's name is inside the call's id.
    "<|tool_call_argument_begin|>": "kimi",
}
"""Checked before the probe."""

KNOWN_THOUGH_UNWRITTEN = {
    "<|tool_call|>": "granite",
    "List of tools: ": "lfm2",
    "item['tools']": "glm4",
    "<tool_call>": "hermes",
}
"""For templates that show tools to a model that calls them, but drop past calls."""
