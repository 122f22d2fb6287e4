"""Hands turns and tools to a template in the form that it takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from langchain_localllm._chat.call_writer import to_json
from langchain_localllm._chat.template import Template
from langchain_localllm._chat.tools import ToolDefinition
from langchain_localllm._chat.turns import Turn

# Templates disagree on what to call it.
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Renderer:
    template: Template
    arguments_as_text: bool = False
    no_text: str | None = ""
    """The `content` of a turn that only has calls."""
    no_tools: tuple[()] | None = None

    def render(
        self,
        turns: Sequence[Turn],
        tools: Sequence[ToolDefinition] = (),
        *,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        messages = [self._message(turn) for turn in turns]
        source = self.template.source
        if tools and "item['tools']" in source:  # GLM-4 looks for them in a message.
            messages.insert(0, {"role": "system", "content": "", "tools": tools})
        if "functools[" in source:  # FireFunction wants them as text, and the date.
            today = datetime.now().strftime("%b %d %Y")
            variables = {"functions": to_json(tools, indent=4), "datetime": today, **variables}
        return self.template.render(
            messages,
            tools=list(tools) or self.no_tools,
            add_generation_prompt=add_generation_prompt,
            **variables,
        )

    def _message(self, turn: Turn) -> dict[str, Any]:
        message: dict[str, Any] = {"role": turn.role, "content": turn.text}
        if turn.name:
            message["name"] = turn.name
        if turn.call_id:
            message["tool_call_id"] = turn.call_id
        if turn.reasoning:
            message |= dict.fromkeys(_REASONING_KEYS, turn.reasoning)
        if turn.calls:
            message["content"] = turn.text or self.no_text
            write = to_json if self.arguments_as_text else dict
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": write(call.arguments)},
                }
                for call in turn.calls
            ]
        return message
