"""From messages and options to a prompt, and to the way in which its reply is read."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages import BaseMessage

from langchain_localllm._chat.answers import Answer, JsonAnswer
from langchain_localllm._chat.dialect import Dialect
from langchain_localllm._chat.families import FALLBACK, FAMILIES
from langchain_localllm._chat.guard import END, Guard, Prompt
from langchain_localllm._chat.instructions import JSON_REMINDER, TOOL_REMINDER, schema_instructions
from langchain_localllm._chat.parser import Start
from langchain_localllm._chat.styles import STYLES, Style
from langchain_localllm._chat.syntax import ReplySyntax
from langchain_localllm._chat.template import Template
from langchain_localllm._chat.tools import Toolset
from langchain_localllm._chat.turns import Turn, join, to_turns, with_instructions
from langchain_localllm._runtime.vocabulary import Vocabulary

_REASONING_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True)
class Ask:
    """Everything beside the messages that shapes a prompt."""

    tools: Toolset
    answer: Answer | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    reasoning: bool | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool = False


@dataclass(frozen=True)
class Exchange:
    """A prompt, and how to read the reply to it."""

    prompt: Prompt
    syntax: ReplySyntax
    start: Start


class Conversation:
    """Builds prompts for one model. `ChatFormat` shows a small part of this to users."""

    def __init__(
        self,
        templates: Mapping[str, str],
        bos_token: str,
        eos_token: str,
        tool_format: str | None = None,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        check_tool_format(tool_format)

        def dialect(source: str) -> Dialect:
            style = STYLES.get(source) or Style(source)
            template = Template(style.template, bos_token, eos_token)
            return Dialect(template, tool_format or style.tool_format, style.stops)

        self.plain = dialect(templates.get("default") or next(iter(templates.values())))
        self.with_tools = dialect(templates["tool_use"]) if "tool_use" in templates else self.plain
        markup = self.plain.markup + self.with_tools.markup
        self._guard = Guard(_markers(vocabulary, markup) if vocabulary else ())

    def prepare(self, messages: Sequence[BaseMessage], ask: Ask) -> Exchange:
        protect = self._guard.protect
        turns = to_turns(messages, self._guard)
        # With tool_choice="none" the model is not shown what it may not use.
        tools = protect(ask.tools.definitions if ask.tools.callable_names else ())
        uses_tools = bool(tools) or any(turn.calls for turn in turns)
        dialect = self.with_tools if uses_tools else self.plain
        if ask.continue_final_message:
            last = turns[-1]
            if last.role != "assistant" or last.calls:
                raise ModelInvalidRequestError(
                    "continue_final_message needs the last message to be an AIMessage of text."
                )
            turns[-1] = replace(last, text=last.text + END)
        if tools and dialect.tool_format == FALLBACK and not ask.tools.must_call:
            # On earlier requests too, or the cached prefix would end at the one before.
            turns = [
                replace(turn, text=join(turn.text, TOOL_REMINDER)) if turn.role == "user" else turn
                for turn in turns
            ]
        if isinstance(ask.answer, JsonAnswer) and not ask.tools.must_call:
            told = schema_instructions(protect(ask.answer.schema.source), has_tools=bool(tools))
            turns = with_instructions(turns, told)
            if tools and turns[-1].role == "tool" and dialect.quotes_results:
                turns.append(Turn("user", JSON_REMINDER))
        syntax = dialect.syntax if ask.tools.schemas or uses_tools else dialect.syntax_without_tools
        syntax = syntax if ask.tools.schemas else replace(syntax, calls=())
        dialect.check_variables(ask.variables)
        variables = protect({**_reasoning_variables(dialect, ask), **ask.variables})
        prompt = self._guard.resolve(dialect.render(turns, tools, variables))
        if ask.continue_final_message:
            return Exchange(prompt, syntax, Start("over", in_text=True))
        start = Start.after(prompt.text, syntax)
        return _switch_reasoning(Exchange(prompt, syntax, start), ask)


def check_tool_format(name: str | None) -> None:
    if name is not None and name not in FAMILIES:
        raise ValueError(f"There is no tool_format {name!r}. Choose from: {', '.join(FAMILIES)}.")


def _markers(vocabulary: Vocabulary, markup: str) -> list[str]:
    """The tokens that a message must not produce. Added tokens such as `<table>` are plain text."""
    return [
        text
        for text, token in vocabulary.added.items()
        if len(text) > 1
        and not text.isspace()
        and (token in vocabulary.control_ids or text in markup or re.search("[|\uff5c]", text))
    ]


def _reasoning_variables(dialect: Dialect, ask: Ask) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if ask.reasoning is not None:
        variables = dict.fromkeys(_REASONING_SWITCHES, ask.reasoning)
    if ask.reasoning_effort is not None:
        if not dialect.template.reads("reasoning_effort"):
            raise ModelInvalidRequestError(
                "This model's template has no `reasoning_effort`. Use `reasoning` to switch "
                "reasoning on or off, and `reasoning_budget` to cap it."
            )
        variables["reasoning_effort"] = ask.reasoning_effort
    return variables


def _switch_reasoning(exchange: Exchange, ask: Ask) -> Exchange:
    """Where the template has no switch, the prompt ends with reasoning that is already over."""
    reasoning, state = exchange.syntax.reasoning, exchange.start.reasoning
    if ask.reasoning and reasoning is None:
        raise ModelInvalidRequestError(
            "reasoning=True needs a model whose template has reasoning markers. This one has none."
        )
    if ask.reasoning is not False or reasoning is None or state == "over":
        return exchange
    text = exchange.prompt.text + (reasoning.open if state == "possible" else "") + reasoning.close
    start = Start("over", needs_space=not text[-1].isspace())
    return replace(exchange, prompt=replace(exchange.prompt, text=text), start=start)
