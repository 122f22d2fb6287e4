"""The kind of reply that a request asks for, which prompt, grammar, drafts and parsers all read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .schema.answers import Answer, JsonAnswer
from .schema.tools import Toolset
from .syntax import ReplySyntax


@dataclass(frozen=True)
class ReplyPlan:
    """Allows prose, a constrained answer, calls, or either kind of answer or else calls."""

    tools: Toolset = field(default_factory=lambda: Toolset.of(()))
    answer: Answer | None = None
    """The constraint on the answer. Without one, an answer is prose."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """The chat template's variables. The remaining fields are the chat options of their names."""
    reasoning: bool | None = None
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    continue_final_message: bool = False
    stream_tool_calls: bool = False
    review_calls: bool = True
    fenced_calls: bool = False
    return_prompt: bool = False

    @property
    def may_call(self) -> bool:
        return bool(self.tools.callable_names)

    @property
    def may_answer(self) -> bool:
        return not self.tools.must_call

    @property
    def may_write_prose(self) -> bool:
        return self.may_answer and not self.answer

    @property
    def json_answer(self) -> JsonAnswer | None:
        return self.answer if isinstance(self.answer, JsonAnswer) else None

    def has_bare_prose(self, syntax: ReplySyntax) -> bool:
        """Whether the reply may be prose with no marker before it."""
        return self.may_write_prose and not syntax.text_open_is_required
