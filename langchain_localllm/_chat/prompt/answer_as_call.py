"""Asks for a JSON answer as a call's arguments, where a model has learnt to fill in a schema."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ..plan import ReplyPlan
from ..schema.tools import ToolDefinition
from ..syntax import ID, INDEX, NAME, JsonArguments
from .instructions import without_titles
from .render import TemplateFormat


@dataclass(frozen=True)
class AnswerAsCall:
    tool: ToolDefinition
    opening: str
    """The call up to its arguments, with which the prompt ends."""
    closing: str
    """The call after its arguments. Allowed, since the JSON's last token often runs into it."""

    @classmethod
    def of(cls, plan: ReplyPlan, chosen: TemplateFormat) -> AnswerAsCall | None:
        """Return the call that stands for the answer, or None if plan or syntax rules it out."""
        syntax, answer = chosen.syntax, plan.json_answer
        if not (answer and chosen.tool_display and syntax.calls) or plan.may_call:
            return None
        # A model that reasons first could not be given the opening of a call.
        if (syntax.reasoning and plan.reasoning is not False) or plan.continue_final_message:
            return None
        call, parameters = syntax.calls[0], without_titles(answer.schema.source)
        closing = (call.call_close + call.section_close).rstrip()
        # Without a marker, the closing could not be told from the end of the JSON.
        is_plain = call.arguments == JsonArguments() and call.closer and not syntax.hidden
        has_slots = {ID, INDEX, NAME} & {*call.opening, *call.name_close}
        if not is_plain or syntax.text_open or has_slots:
            return None
        if parameters.get("type") != "object" or not parameters.get("properties"):
            return None
        title, description = parameters.pop("title", ""), parameters.pop("description", "")
        name = title if re.fullmatch(r"\w{1,64}", title) else "answer"
        function = {"name": name, "description": description, "parameters": parameters}
        opening = (call.opening + name + call.name_close).rstrip(" ")
        return cls({"type": "function", "function": function}, opening, closing)
