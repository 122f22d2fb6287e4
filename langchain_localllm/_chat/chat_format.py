"""`ChatFormat`: a model's prompts and replies as text, without loading the model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, convert_to_messages

from langchain_localllm._common import public

from .call_writer import write_calls
from .formatter import Formatter
from .parse.message import MessageParser
from .plan import ReplyPlan
from .schema.tools import Toolset
from .syntax import ReplyStart
from .turns import Call


@public
class ChatFormat:
    """A model's way of writing conversations, tool calls and reasoning, without an engine.

    Get one from `ChatFormat.from_template`, or from a chat model's `chat_format`.
    """

    def __init__(self, _formatter: Formatter) -> None:
        self._formatter = _formatter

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
        return cls(Formatter(template, bos_token, eos_token, tool_format))

    @property
    def tool_format(self) -> str:
        """The call syntax's name, or "probed" for one that only the template describes."""
        return self._formatter.with_tools.tool_format

    @property
    def call_example(self) -> str:
        """A call as this model writes it."""
        call = Call("get_weather", {"city": "Oslo"}, "a1b2c3d4e")
        return write_calls(self._formatter.with_tools.syntax.calls[0], [call])

    @property
    def reasoning_markers(self) -> tuple[str, str] | None:
        """The markers that open and close the model's reasoning, or None if it has none."""
        reasoning = self._formatter.plain.syntax_without_tools.reasoning
        return (reasoning.open.strip(), reasoning.close.strip()) if reasoning else None

    def render(
        self, messages: Sequence[Any], tools: Sequence[Any] | None = None, **template_kwargs: Any
    ) -> str:
        """Return the prompt that asks the model for its next reply."""
        continues = template_kwargs.pop("continue_final_message", False)
        toolset = Toolset.of(tools or ())
        plan = ReplyPlan(toolset, variables=template_kwargs, continue_final_message=continues)
        return self._formatter.render(convert_to_messages(messages), plan)[0].text

    def parse(
        self,
        text: str,
        tools: Sequence[Any] | None = None,
        prompt: str = "",
        *,
        fenced_calls: bool = False,
    ) -> AIMessage:
        """Parse what the model wrote after `prompt`, up to its end-of-turn token.

        `tools` gives arguments their types, and makes a call that does not fit them invalid.
        A call inside a code fence is text, unless `fenced_calls` is set.
        """
        syntax = self._formatter.with_tools.syntax.for_prompt(prompt)
        plan = ReplyPlan(Toolset.of(tools or ()), fenced_calls=fenced_calls)
        parser = MessageParser(plan, syntax, ReplyStart.after(prompt, syntax))
        last = {stop: text.rfind(stop) for stop in syntax.stops}
        ends = [at for stop, at in last.items() if at >= 0 and text[at:].strip() == stop.strip()]
        parser.feed(text[: min(ends, default=None)])
        parser.finish()
        return parser.message(response_metadata={"interventions": parser.interventions})

    def __repr__(self) -> str:
        return (
            f"ChatFormat(tool_format={self.tool_format!r}, call_example={self.call_example!r}, "
            f"reasoning_markers={self.reasoning_markers!r})"
        )
