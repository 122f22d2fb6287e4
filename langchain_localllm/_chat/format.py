"""The chat layer's public face."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, convert_to_messages

from langchain_localllm._chat.call_writer import write_calls
from langchain_localllm._chat.conversation import Ask, Conversation
from langchain_localllm._chat.parser import ReplyParser, Start
from langchain_localllm._chat.reply import ReplyBuilder
from langchain_localllm._chat.tools import Toolset
from langchain_localllm._chat.turns import Call


class ChatFormat:
    """A model's way of writing conversations, tool calls and reasoning, without an engine.

    Get one from `ChatFormat.from_template`, or from a chat model's `chat_format`.
    """

    def __init__(self, _conversation: Conversation) -> None:
        self._conversation = _conversation

    @classmethod
    def from_template(
        cls,
        template: str,
        bos_token: str = "",
        eos_token: str = "",
        *,
        tool_format: str | None = None,
    ) -> ChatFormat:
        """Find the format of a Jinja chat template, or of a prompt style given by its name."""
        return cls(Conversation({"default": template}, bos_token, eos_token, tool_format))

    @property
    def tool_format(self) -> str:
        """The call syntax's name, or "probed" for one that only the template describes."""
        return self._conversation.with_tools.tool_format

    @property
    def call_example(self) -> str:
        """A call as this model writes it."""
        call = Call("get_weather", {"city": "Oslo"}, "a1b2c3d4e")
        return write_calls(self._conversation.with_tools.syntax.calls[0], [call])

    @property
    def reasoning_markers(self) -> tuple[str, str] | None:
        """What opens and closes the model's reasoning, if it reasons."""
        reasoning = self._conversation.plain.syntax_without_tools.reasoning
        return (reasoning.open.strip(), reasoning.close.strip()) if reasoning else None

    def render(
        self, messages: Sequence[Any], tools: Sequence[Any] | None = None, **template_kwargs: Any
    ) -> str:
        """The prompt that asks for the next reply."""
        continues = template_kwargs.pop("continue_final_message", False)
        ask = Ask(Toolset.of(tools or ()), None, template_kwargs, continue_final_message=continues)
        return self._conversation.prepare(convert_to_messages(messages), ask).prompt.text

    def parse(self, text: str, tools: Sequence[Any] | None = None, prompt: str = "") -> AIMessage:
        """Read what the model wrote after `prompt`, up to its end-of-turn token.

        `tools` gives arguments their types, and makes a call that does not fit them invalid.
        """
        syntax = self._conversation.with_tools.syntax
        schemas = Toolset.of(tools).schemas if tools else None
        parser = ReplyParser(syntax, Start.after(prompt, syntax), schemas)
        ends = [
            at
            for stop in syntax.stops
            if (at := text.rfind(stop)) >= 0 and text[at:].strip() == stop.strip()
        ]
        reply = ReplyBuilder()
        reply.add(parser.feed(text[: min(ends, default=None)]) + parser.finish())
        return reply.message()

    def __repr__(self) -> str:
        return (
            f"ChatFormat(tool_format={self.tool_format!r}, call_example={self.call_example!r}, "
            f"reasoning_markers={self.reasoning_markers!r})"
        )
