"""Finds the markers that a template puts around reasoning."""

import re
from dataclasses import replace

from ..prompt.template import Template
from ..syntax import MARKER, Span, first_marker
from ..turns import Turn
from .samples import ANSWER, FOLLOW_UP, PROBE_CALLS, QUESTION, THOUGHT, common_start, render_reply

_COMMON_MARKERS = (
    Span("<think>", "</think>"),
    Span("[THINK]", "[/THINK]"),
    Span("<seed:think>", "</seed:think>"),
)
# An opening and a closing tag of three tokens each, with the same name in the middle.
_NAMED_TAGS = re.compile(
    rf"((?:{MARKER})(\w+)({MARKER})\s*){THOUGHT}(\s*(?:{MARKER})\2\3)",
)
_SINGLE_MARKERS = re.compile(rf"((?:{MARKER})\w*\s*){THOUGHT}(\s*(?:{MARKER}))")


def rendered_reasoning(template: Template) -> Span | None:
    """Return the markers around a message's reasoning, or None if the template omits it."""
    for turn in (Turn("assistant", ANSWER), Turn("assistant", calls=PROBE_CALLS[:1])):
        text = render_reply(template, replace(turn, reasoning=THOUGHT), enable_thinking=True)
        if match := _NAMED_TAGS.search(text):
            return Span(match[1], match[4])
        if match := _SINGLE_MARKERS.search(text):
            return _with_headers(template, text, Span(match[1], match[2]))
    return None


def mentioned_reasoning(template: Template) -> Span | None:
    """Return a common pair of reasoning markers that the template's source mentions."""
    return next((pair for pair in _COMMON_MARKERS if pair.close in template.source), None)


def keeps_reasoning_in_text(template: Template, reasoning: Span) -> bool:
    """Whether reasoning inside a message's text is rendered once, and unchanged."""
    thought = Turn("assistant", f"{reasoning.open}{THOUGHT}{reasoning.close}{ANSWER}")
    text = render_reply(template, thought, Turn("user", FOLLOW_UP), enable_thinking=True)
    return thought.text in text and text.count(reasoning.close) == 1


def closes_unopened_reasoning(template: Template, reasoning: Span) -> bool:
    """Whether a reply without reasoning begins with the closing marker alone."""
    prompt, answered = render_reply(template), render_reply(template, Turn("assistant", ANSWER))
    is_left_open = prompt.rstrip().endswith(reasoning.open.strip())
    return not is_left_open and answered.startswith(prompt + reasoning.close.strip())


def without_reasoning(text: str, reasoning: Span | None) -> str:
    """Remove the reasoning markers that a template writes even when there is no reasoning."""
    if reasoning is None:
        return text
    opener, closer = (re.escape(marker.strip()) for marker in (reasoning.open, reasoning.close))
    text = re.sub(rf"{opener}\s*(?:{closer}\s*)?", "", text)
    # A closer that ends every kind of message, the user's too, has to stay.
    ends_messages = re.match(rf"{QUESTION}\s*{re.escape(first_marker(reasoning.close))}", text)
    is_header = first_marker(reasoning.close) != reasoning.close.strip()
    return text if ends_messages or is_header else re.sub(rf"{closer}\s*", "", text)


def _with_headers(template: Template, text: str, nearest: Span) -> Span:
    """Widen the markers next to the reasoning to all that the model writes around it.

    Where reasoning is a message of its own, it opens with a header such as a recipient, and
    closes by starting the next message.
    """
    prompt = render_reply(template, enable_thinking=True)
    before, _, after = text.partition(THOUGHT)
    cue = prompt.removeprefix(before) if prompt.startswith(before) else ""
    if cue.strip() and nearest.close.strip() not in cue:
        return replace(nearest, open=cue)  # Only the generation prompt opens the reasoning.
    plain = render_reply(template, Turn("assistant", ANSWER), enable_thinking=True)
    header = common_start(prompt, plain)
    text_open = plain.partition(ANSWER)[0].removeprefix(header)
    between = after.partition(ANSWER)[0]
    if not (ANSWER in after and text_open.strip() and between.endswith(text_open)):
        return nearest
    opener, closer = before.removeprefix(header), between.removesuffix(text_open)
    return Span(_wider(nearest.open, opener), _wider(nearest.close, closer))


def _wider(marker: str, candidate: str) -> str:
    return candidate if len(candidate.strip()) > len(marker.strip()) else marker
