"""Learns how a template writes a reply by rendering small conversations and comparing them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from ..parse.calls import read_section
from ..prompt.template import Template
from ..schema.tools import Toolset
from ..syntax import ATOM, MARKER, CallSyntax, ReplySyntax, Span, first_marker
from ..turns import Call, Turn
from .families import ANSWER_TAGS, EXTRA_INPUTS
from .probe_arguments import with_value_rules
from .probe_calls import infer_call_syntax
from .probe_reasoning import (
    closes_unopened_reasoning,
    keeps_reasoning_in_text,
    mentioned_reasoning,
    rendered_reasoning,
    without_reasoning,
)
from .samples import (
    ANSWER,
    FOLLOW_UP,
    PROBE_CALLS,
    PROBE_TOOLS,
    PURPOSE,
    QUESTION,
    RESULT,
    common_end,
    common_start,
    render_conversation,
    render_reply,
)

_HARD_ARGUMENTS = {
    "keyqa": "a \"b\" \\ 'c'\n雪",
    "keyqb": {"inner": [1.5, True, "d"]},
    "keyqc": 4711,
}
_ANSWERED = Turn("assistant", ANSWER)


@dataclass(frozen=True)
class ProbeResult:
    template: Template
    """The template, set to take its input in the form that it needs."""
    syntax: ReplySyntax
    shows_tools: bool
    writes_calls: bool
    """Whether the template renders past calls correctly, whatever their arguments."""
    has_unknown_calls: bool
    """Whether the template renders calls in a syntax that the probe could not find."""
    reasons_in_text: bool
    """Whether past reasoning reaches the model only as a part of its turn's text."""
    markup: str
    """A rendering that shows which markers the template uses."""


@dataclass(frozen=True)
class _CallTurn:
    """How an assistant's turn of calls differs from a turn of text."""

    calls: str
    header: str
    """What precedes both, from the question on."""
    space_after_calls: str
    text_open: str
    text_close: str = ""
    stop: str = ""
    """The end token of a turn of calls, where it has its own."""


def probe(template: Template) -> ProbeResult:
    """Find the syntax of the replies that a template renders."""
    template = _with_input_form(template)
    rendered = rendered_reasoning(template)
    reasoning = rendered or mentioned_reasoning(template)
    syntax = ReplySyntax(
        reasoning=reasoning,
        closes_unopened=bool(reasoning and closes_unopened_reasoning(template, reasoning)),
    )
    writes_calls, text_close = False, ""
    if found := _find_calls(template, reasoning):
        template, call, turn = found
        syntax = _with_calls(template, syntax, call, turn)
        writes_calls, text_close = _round_trips(template, call, reasoning), turn.text_close
    elif reasoning:
        syntax = _with_answer_tags(template, syntax)
    results = [Turn("assistant", calls=PROBE_CALLS[:1]), Turn("tool", RESULT, call_id="idqaidqa7")]
    return ProbeResult(
        template=template,
        syntax=_with_turn_end(template, syntax, text_close),
        shows_tools=PURPOSE in render_conversation(template, [], PROBE_TOOLS),
        writes_calls=writes_calls,
        has_unknown_calls=not found and _renders_calls(template),
        reasons_in_text=bool(
            reasoning and not rendered and keeps_reasoning_in_text(template, reasoning)
        ),
        markup=render_conversation(template, results, PROBE_TOOLS),
    )


def _with_input_form(template: Template) -> Template:
    """Return the template, set to take messages and tools in a form that it accepts."""
    inputs = (inputs for sign, inputs in EXTRA_INPUTS.items() if sign in template.source)
    template = replace(template, extra_inputs=next(inputs, None))
    if not render_reply(template, tools=()):
        template = replace(template, no_tools=())
    if QUESTION not in render_reply(template, tools=()):
        listed = replace(template, text_as_parts=True)
        template = listed if QUESTION in render_reply(listed, tools=()) else template
    if not render_reply(template, _ANSWERED, tools=()):
        padded = replace(template, needs_reasoning_field=True)
        template = padded if render_reply(padded, _ANSWERED, tools=()) else template
    return template


def _renders_calls(template: Template) -> bool:
    turn = Turn("assistant", calls=PROBE_CALLS[:1])
    variants = (replace(template, arguments_as_text=as_text) for as_text in (False, True))
    return any("valueqa" in render_reply(variant, turn) for variant in variants)


def _find_calls(
    template: Template, reasoning: Span | None
) -> tuple[Template, CallSyntax, _CallTurn] | None:
    for calls, as_text in product((PROBE_CALLS, PROBE_CALLS[:1]), (False, True)):
        found = []
        for no_text in ("", None):
            variant = replace(template, arguments_as_text=as_text, no_text=no_text)
            turn = _call_turn(variant, calls, reasoning)
            syntax = infer_call_syntax(turn.calls, calls)
            if syntax and _reads_back(turn.calls, syntax, calls):
                found.append((variant, syntax, turn))
        if found:  # The wrong kind of empty content adds "None" or a whole empty message.
            variant, syntax, turn = min(found, key=lambda candidate: len(candidate[2].calls))
            return variant, _with_value_rules(variant, syntax), turn
    return None


def _with_value_rules(template: Template, syntax: CallSyntax) -> CallSyntax:
    def render(arguments: Mapping[str, Any]) -> str:
        call = replace(PROBE_CALLS[0], arguments=arguments)
        return render_reply(template, Turn("assistant", calls=(call,)))

    return replace(syntax, arguments=with_value_rules(syntax.arguments, render))


def _call_turn(template: Template, calls: Sequence[Call], reasoning: Span | None) -> _CallTurn:
    """Render a turn of calls and a turn of text, and separate what they share from the rest."""
    prompt = without_reasoning(render_reply(template), reasoning)
    answered = without_reasoning(render_reply(template, _ANSWERED), reasoning)
    called = render_reply(template, Turn("assistant", calls=tuple(calls)))
    written = without_reasoning(called, reasoning).rstrip()
    before, _, after = answered.rstrip().partition(ANSWER)
    header = common_start(before, written)
    if header.startswith(prompt) and header.removeprefix(prompt).strip():
        header = prompt  # The model writes the rest, though both kinds of turn begin with it.
    # Some templates end a turn of text only when another turn follows it.
    ending = common_end(after or first_marker(_after_answer(template)), written)
    written = written.removeprefix(header).removesuffix(ending)
    text_open, text_close = before.removeprefix(header), after.removesuffix(ending).strip()
    space = written[len(written.rstrip()) :] + ending.removesuffix(ending.lstrip())
    turn = _CallTurn(written, header, space, text_open)
    last = ATOM.findall(written)[-1] if written else ""
    if text_close and not ending and re.fullmatch(MARKER, last):
        return replace(turn, calls=written.removesuffix(last), stop=last)
    if not (text_open.strip() and text_close):
        return turn
    # The calls may follow an empty text, which is no part of them.
    return replace(turn, calls=written.removeprefix(text_open + text_close), text_close=text_close)


def _reads_back(written: str, syntax: CallSyntax, calls: Sequence[Call]) -> bool:
    section = read_section(written, [syntax], Toolset.of(()))
    expected = [replace(call, id="") for call in calls]
    return section.calls == expected and section.is_closed and not written[section.end :].strip()


def _round_trips(template: Template, syntax: CallSyntax, reasoning: Span | None) -> bool:
    calls = [replace(PROBE_CALLS[0], arguments=_HARD_ARGUMENTS)]
    return _reads_back(_call_turn(template, calls, reasoning).calls, syntax, calls)


def _with_calls(
    template: Template, syntax: ReplySyntax, call: CallSyntax, turn: _CallTurn
) -> ReplySyntax:
    text_open = turn.text_open.lstrip()
    one_call = _call_turn(template, PROBE_CALLS[:1], syntax.reasoning).calls.strip()
    preamble = _find_preamble(template, syntax.reasoning, turn, one_call) if text_open else None
    # A call that begins as text does can be told from it only where a channel begins.
    has_channels = bool(preamble or (call.trigger and text_open.startswith(call.trigger)))
    calls = [replace(call, only_at_start=has_channels)]
    if not (has_channels or call.opening) and call.separator.strip():
        # The generation prompt holds the first call's opener. After prose, the model writes it.
        calls.append(replace(call, section_open=call.separator))
    if one_call and not one_call.endswith(call.section_close.strip()):
        # The template closes the section only after several calls.
        calls.append(replace(calls[0], section_close="", parallel=False))
    hidden = [turn.text_close]
    if preamble and preamble.close != turn.text_close:
        hidden += preamble.close.partition(first_marker(preamble.close))[1:]
    return replace(
        syntax,
        calls=tuple(calls),
        text_open=text_open,
        text_open_is_required=bool(text_open) and (has_channels or not call.opening),
        preamble=preamble,
        hidden=tuple(filter(None, hidden)),
        space_after_calls=turn.space_after_calls,
        stops=(turn.stop, _stop_before_result(template, call)),
    )


def _find_preamble(
    template: Template, reasoning: Span | None, turn: _CallTurn, one_call: str
) -> Span | None:
    """Return the markers around text that precedes a call, if that text has its own channel."""
    both = render_reply(template, Turn("assistant", ANSWER, calls=PROBE_CALLS[:1]))
    before, _, after = both.partition(ANSWER)
    opener = without_reasoning(before, reasoning).removeprefix(turn.header).strip()
    closer, found, _ = after.partition(one_call) if one_call else ("", "", "")
    # Some templates show such text as reasoning, which leaves no opener here.
    if opener and found and first_marker(closer):
        return Span(opener, closer.strip())
    # Others drop it. If reasoning ends by starting a new message, so can text.
    if reasoning and (restart := reasoning.close.partition(first_marker(reasoning.close))[2]):
        return Span(turn.text_open.lstrip(), reasoning.close) if restart in turn.header else None
    return None


def _stop_before_result(template: Template, syntax: CallSyntax) -> str:
    """Return the marker that follows a call. Some models end a call by opening the result."""
    call = PROBE_CALLS[0]
    text = render_reply(
        template, Turn("assistant", calls=(call,)), Turn("tool", RESULT, call_id=call.id)
    )
    closer = syntax.closer
    after_arguments = text.rpartition("4711")[2]
    match = re.search(rf"{re.escape(closer)}\s*({MARKER})", after_arguments) if closer else None
    return match[1] if match else ""


def _with_answer_tags(template: Template, syntax: ReplySyntax) -> ReplySyntax:
    """Add the markers around the answer, for a reasoning template without a call syntax."""
    if tag := next((tag for tag in ANSWER_TAGS if tag in template.source), None):
        return replace(syntax, text_open=tag, hidden=(ANSWER_TAGS[tag],))
    prompt = without_reasoning(render_reply(template), syntax.reasoning)
    answered = without_reasoning(render_reply(template, _ANSWERED), syntax.reasoning)
    before, found, _ = answered.partition(ANSWER)
    is_rendered = found and before.startswith(prompt)
    return replace(syntax, text_open=before.removeprefix(prompt).strip() if is_rendered else "")


def _after_answer(template: Template) -> str:
    """Return the markup between an answer and the text of the user's next message."""
    text = render_reply(template, _ANSWERED, Turn("user", FOLLOW_UP))
    return text.partition(ANSWER)[2].partition(FOLLOW_UP)[0]


def _with_turn_end(template: Template, syntax: ReplySyntax, text_close: str) -> ReplySyntax:
    """Add what ends a turn: the first marker after the answer that no reply has inside it."""
    inner = set(re.findall(MARKER, syntax.literals())) - {template.special_tokens["eos_token"]}
    after = _after_answer(template)
    stop, turn_close = "", ""
    if first_marker(after):
        markers = (match for match in re.finditer(MARKER, after) if match[0] not in inner)
        if match := next(markers, None):
            stop, turn_close = match[0], after[: match.start()].strip()
        elif role := re.match(rf"(?:{MARKER}|\s)+\w+", after):
            # Each marker may also be followed by more of the reply, but not by the user's role.
            last_turn_end = render_reply(template, _ANSWERED).partition(ANSWER)[2]
            stop, turn_close = role[0], common_start(after, last_turn_end)
    turn_close = turn_close.removeprefix(text_close)
    hidden = dict.fromkeys([*syntax.hidden, turn_close, turn_close.strip()])
    stops = (stop for stop in dict.fromkeys([stop, *syntax.stops]) if stop not in inner)
    return replace(
        syntax,
        turn_close=turn_close,
        hidden=tuple(filter(None, hidden)),
        stops=tuple(filter(None, stops)),
    )
