"""Collects the text that a `Quote` may come from: the user's messages and the tools' results."""

import re
from collections.abc import Iterator, Sequence

from langchain_core.exceptions import ContextOverflowError, ModelInvalidRequestError
from langchain_core.messages import BaseMessage

from ..plan import ReplyPlan
from ..schema.quotes import MOST_QUOTABLE, Source
from .messages import quotable_texts

# The prompt shows a lone surrogate as U+FFFD, so no quotation can cross one.
_WHOLE_CHARACTERS = re.compile("[^\ud800-\udfff]+")


def with_sources(plan: ReplyPlan, messages: Sequence[BaseMessage]) -> ReplyPlan:
    """Return the plan with the text that its schemas may quote, if any has a `Quote`."""
    if not plan.has_quotes:
        return plan
    sources = [source for pair in enumerate(messages) for source in _sources_in(*pair)]
    if (size := sum(len(source.text) for source in sources)) > MOST_QUOTABLE:
        raise ContextOverflowError(
            f"The user's and the tools' text has {size:,} characters, and a Quote can come from at "
            f"most {MOST_QUOTABLE:,}. Give fewer passages, or ask about each part in its own call."
        )
    if not sources and plan.json_answer and plan.json_answer.schema.has_quotes:
        raise ModelInvalidRequestError(
            "The schema has a Quote, and there is no text to quote. Put the text in a user's "
            "message or a tool's result."
        )
    return plan.quoting(sources)


def _sources_in(index: int, message: BaseMessage) -> Iterator[Source]:
    offset = 0
    for block, text, is_plain in quotable_texts(message):
        start, place = (offset, None) if is_plain else (0, block)
        for run in _WHOLE_CHARACTERS.finditer(text):
            yield Source(run[0], index, start + run.start(), place)
        offset += len(text) if is_plain else 0
