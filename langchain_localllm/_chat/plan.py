"""The kind of reply that a request asks for, which prompt, grammar, drafts and parsers all read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from .schema.answers import Answer, JsonAnswer
from .schema.quotes import Source
from .schema.tools import Toolset
from .syntax import ReplySyntax


@dataclass(frozen=True)
class ReplyPlan:
    """Allows prose, a constrained answer, calls, or either kind of answer or else calls."""

    tools: Toolset = field(default_factory=lambda: Toolset.of(()))
    answer: Answer | None = None
    """The constraint on the answer. Without one, an answer is prose."""
    choices: Sequence[str] = ()
    """The options that the answer is one of, if the prompt should offer them."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """The chat template's variables. The fields up to `sources` are the chat options."""
    reasoning: bool | None = None
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    continue_final_message: bool = False
    stream_tool_calls: bool = False
    review_calls: bool = True
    fenced_calls: bool = False
    return_prompt: bool = False
    sources: Sequence[Source] | None = None
    """The text that a `Quote` may come from, once it is known. None if no schema has one."""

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

    @property
    def has_quotes(self) -> bool:
        callable_schemas = (self.tools.schemas[name] for name in self.tools.callable_names)
        in_answer = self.json_answer is not None and self.json_answer.schema.has_quotes
        return in_answer or any(schema.has_quotes for schema in callable_schemas)

    def quoting(self, sources: Sequence[Source]) -> Self:
        """Return a plan whose schemas accept as a `Quote` only what stands in `sources`."""
        texts, answer = [source.text for source in sources], self.answer
        if isinstance(answer, JsonAnswer):
            answer = replace(answer, schema=answer.schema.quoting(texts))
        schemas = {name: schema.quoting(texts) for name, schema in self.tools.schemas.items()}
        tools = replace(self.tools, schemas=schemas)
        return replace(self, tools=tools, answer=answer, sources=sources)

    def without_calls(self) -> Self:
        return replace(self, tools=replace(self.tools, callable_names=()))

    def has_bare_prose(self, syntax: ReplySyntax) -> bool:
        """Whether the reply may be prose with no marker before it."""
        return self.may_write_prose and not syntax.text_open_is_required
