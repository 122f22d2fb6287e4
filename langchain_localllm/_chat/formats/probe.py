"""Learns how a template writes a reply by rendering small conversations and comparing them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from ..parse.calls import read_section
from ..prompt.template import RenderError, Template
from ..schema.tools import ToolDefinition
from ..syntax import ATOM, MARKER, CallSyntax, ReplySyntax, Span
from ..turns import Call, Turn
from .families import ANSWER_TAGS, EXTRA_INPUTS
from .probe_calls import PROBE_CALLS, common_end, common_start, infer_call_syntax

_QUESTION, _ANSWER, _THOUGHT, _RESULT, _PURPOSE = "askq", "answerq", "thoughtq", "resultq", "useq"
_AWKWARD = {"keyqa": "a \"b\" \\ 'c'\n雪", "keyqb": {"inner": [1.5, True, "d"]}, "keyqc": 4711}
_REASONING_PAIRS = (
    Span("<think>", "</think>"),
    Span("[THINK]", "[/THINK]"),
    Span("<seed:think>", "</seed:think>"),
)

PROBE_TOOLS: list[ToolDefinition] = [
    {
        "type": "function",
        "function": {
            "name": call.name,
            "description": _PURPOSE,
            "parameters": {
                "type": "object",
                "properties": {
                    key: {"type": "integer" if value == 4711 else "string", "description": "about"}
                    for key, value in call.arguments.items()
                },
                "required": list(call.arguments),
            },
        },
    }
    for call in PROBE_CALLS
]


@dataclass(frozen=True)
class ProbeResult:
    template: Template
    syntax: ReplySyntax
    shows_tools: bool
    writes_calls: bool
    """Whether past calls can be left to the template, whatever their arguments."""
    reasons_in_text: bool
    """Whether past reasoning reaches the model only as a part of its turn's text."""
    markup: str
    """Renderings that show which markers the template uses."""


@dataclass(frozen=True)
class _CallTurn:
    """An assistant's turn of calls, set against one of text."""

    calls: str
    text_open: str
    text_close: str
    stop: str


def probe(template: Template) -> ProbeResult:
    inputs = (inputs for sign, inputs in EXTRA_INPUTS.items() if sign in template.source)
    template = replace(template, extra_inputs=next(inputs, None))
    if not _reply(template, tools=()):
        template = replace(template, no_tools=())
    if _QUESTION not in _reply(template, tools=()):
        listed = replace(template, text_as_parts=True)
        template = listed if _QUESTION in _reply(listed, tools=()) else template
    shown_reasoning = _find_reasoning(template)
    named_reasoning = (pair for pair in _REASONING_PAIRS if pair.close in template.source)
    reasoning = shown_reasoning or next(named_reasoning, None)
    answered = _reply(template, Turn("assistant", _ANSWER), Turn("user", "?"))
    stops = [_marker_after(_ANSWER, answered)]
    syntax = ReplySyntax(reasoning=reasoning)
    writes_calls = False
    if found := _find_calls(template, reasoning):
        template, call, turn = found
        stops += [turn.stop, _stop_before_result(template, call)]
        syntax = _with_calls(syntax, call, turn)
        writes_calls = _round_trips(template, call, reasoning)
    elif reasoning and (tag := next((t for t in ANSWER_TAGS if t in template.source), None)):
        syntax = replace(syntax, text_open=tag, hidden=(ANSWER_TAGS[tag],))
    stops = [stop for stop in dict.fromkeys(stops) if stop and stop not in syntax.hidden]
    results = [Turn("assistant", calls=PROBE_CALLS[:1]), Turn("tool", _RESULT, call_id="idqaidqa7")]
    return ProbeResult(
        template=template,
        syntax=replace(syntax, stops=tuple(stops)),
        shows_tools=_PURPOSE in _whole(template, [], PROBE_TOOLS, add_generation_prompt=True),
        writes_calls=writes_calls,
        reasons_in_text=bool(
            reasoning and not shown_reasoning and _keeps_in_text(template, reasoning)
        ),
        markup=_whole(template, results, PROBE_TOOLS, add_generation_prompt=True),
    )


def _whole(
    template: Template, turns: Sequence[Turn], tools: Sequence[ToolDefinition], **variables: bool
) -> str:
    try:
        return template.render([Turn("user", _QUESTION), *turns], tools, **variables)
    except RenderError:
        return ""


def _reply(
    template: Template,
    *turns: Turn,
    tools: Sequence[ToolDefinition] = PROBE_TOOLS,
    **variables: bool,
) -> str:
    """What follows the question. Without turns, that is the generation prompt."""
    whole = _whole(template, turns, tools, add_generation_prompt=not turns, **variables)
    return whole[whole.find(_QUESTION) :]


def _marker_after(placeholder: str, text: str) -> str:
    match = re.search(rf"{placeholder}\s*({MARKER})", text)
    return match[1] if match else ""


def _find_reasoning(template: Template) -> Span | None:
    for turn in (Turn("assistant", _ANSWER), Turn("assistant", calls=PROBE_CALLS[:1])):
        text = _reply(template, replace(turn, reasoning=_THOUGHT), enable_thinking=True)
        if match := re.search(rf"((?:{MARKER})\w*\s*){_THOUGHT}(\s*(?:{MARKER}))", text):
            return Span(match[1], match[2])
    return None


def _keeps_in_text(template: Template, reasoning: Span) -> bool:
    """Other templates cut it out, or put reasoning of their own before it."""
    thought = Turn("assistant", f"{reasoning.open}{_THOUGHT}{reasoning.close}{_ANSWER}")
    text = _reply(template, thought, Turn("user", "?"), enable_thinking=True)
    return thought.text in text and text.count(reasoning.close) == 1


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
        if found:  # The wrong kind of empty content adds "None" or a whole empty turn.
            return min(found, key=lambda candidate: len(candidate[2].calls))
    return None


def _call_turn(template: Template, calls: Sequence[Call], reasoning: Span | None) -> _CallTurn:
    def without_reasoning(text: str) -> str:
        if reasoning is None:
            return text
        opener, closer = (re.escape(marker.strip()) for marker in (reasoning.open, reasoning.close))
        return re.sub(rf"(?:{opener}\s*)?{closer}\s*", "", text)

    answered = without_reasoning(_reply(template, Turn("assistant", _ANSWER)))
    before, _, after = answered.partition(_ANSWER)
    written = without_reasoning(_reply(template, Turn("assistant", calls=tuple(calls))))
    header = common_start(before, written)
    written = written.removeprefix(header)
    ending = common_end(after.rstrip(), written.rstrip())
    written = written.rstrip().removesuffix(ending)
    text_open, text_close = before.removeprefix(header), after.rstrip().removesuffix(ending).strip()
    last = ATOM.findall(written)[-1] if written else ""
    if text_close and not ending and re.fullmatch(MARKER, last):
        # A turn of calls has an end token of its own.
        return _CallTurn(written.removesuffix(last), text_open, "", stop=last)
    return _CallTurn(written, text_open, text_close if text_open.strip() else "", stop="")


def _reads_back(written: str, syntax: CallSyntax, calls: Sequence[Call]) -> bool:
    section = read_section(written, [syntax], None)
    expected = [replace(call, id="") for call in calls]
    return section.calls == expected and section.is_closed and not written[section.end :].strip()


def _round_trips(template: Template, syntax: CallSyntax, reasoning: Span | None) -> bool:
    calls = [replace(PROBE_CALLS[0], arguments=_AWKWARD)]
    return _reads_back(_call_turn(template, calls, reasoning).calls, syntax, calls)


def _stop_before_result(template: Template, syntax: CallSyntax) -> str:
    """Some models end their calls by opening the result's turn."""
    call = PROBE_CALLS[0]
    text = _reply(
        template, Turn("assistant", calls=(call,)), Turn("tool", _RESULT, call_id=call.id)
    )
    closer = ATOM.findall((syntax.call_close + syntax.section_close).strip())
    if not closer or not re.fullmatch(MARKER, closer[-1]):
        return ""
    return _marker_after(re.escape(closer[-1]), text.partition("4711")[2].rpartition("4711")[2])


def _with_calls(syntax: ReplySyntax, call: CallSyntax, turn: _CallTurn) -> ReplySyntax:
    calls = [call]
    if not call.opening and call.separator.strip():
        # The generation prompt holds the first call's opener. After prose, the model writes it.
        calls.append(replace(call, section_open=call.separator))
    text_open = turn.text_open.lstrip()
    return replace(
        syntax,
        calls=tuple(calls),
        text_open=text_open,
        text_open_is_required=bool(text_open) and not call.opening,
        hidden=(turn.text_close,) if turn.text_close else (),
    )
