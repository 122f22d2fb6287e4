"""Finds a template's format, from the probe and the families' records."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..family import Family
from ..prompt.history import History
from ..prompt.render import TemplateFormat
from ..prompt.sandbox import within
from ..prompt.template import RenderError, Template
from ..prompt.tool_display import ToolDisplay
from ..syntax import MARKER, CallSyntax, ReplySyntax
from ..turns import Turn
from .families import FALLBACK, FAMILIES
from .probe import ProbeResult, probe
from .samples import PROBE_TOOLS
from .styles import STYLES, Style

PROBED = "probed"


@within(seconds=5)
def detect_format(
    source: str, bos_token: str, eos_token: str, name: str | None, image_token: str = ""
) -> TemplateFormat:
    """Return a template's format. `source` is Jinja text or a style, `name` a `tool_format`."""
    check_tool_format(name)
    style = STYLES.get(source) or Style(source)
    found = probe(
        replace(Template.compile(style.template, bos_token, eos_token), image_token=image_token)
    )
    own = _own_format(found)
    misses_own_calls = not (name or style.tool_format) and _misses_calls(found, own)
    name = name or style.tool_format or own
    family = FAMILIES.get(name) or Family(found.syntax)
    if family.result_role == "tool" and (
        own == FALLBACK or _renders_results_as_user(found.template)
    ):
        family = replace(family, result_role=None)
    # Templates disagree on ids that the model makes up, so such calls are always written by us.
    writes_calls = found.writes_calls and name == own and not family.id_pattern
    shows_tools = found.shows_tools and name == own != FALLBACK
    syntax = _merge_syntaxes(found.syntax, family.syntax, style.stops)
    syntax = replace(syntax, calls=(*syntax.calls, *_without_wrapper(syntax.calls[0])))
    stops = (*found.syntax.stops, *style.stops) if family.stops_only_with_tools else syntax.stops
    plain = syntax if own in FAMILIES and FAMILIES[own].always_applies else found.syntax
    return TemplateFormat(
        template=found.template,
        tool_format=name,
        family=family,
        history=History(found.template, family, PROBE_TOOLS, writes_calls=writes_calls),
        syntax=syntax,
        syntax_without_tools=replace(plain, calls=(), stops=stops),
        tool_display=ToolDisplay(found.template) if shows_tools else None,
        writes_calls=writes_calls,
        misses_own_calls=misses_own_calls,
        reasons_in_text=found.reasons_in_text and not family.syntax.reasoning,
        markup="\n".join([found.template.source, found.markup, syntax.literals(), *syntax.stops]),
    )


def check_tool_format(name: str | None) -> None:
    if name is not None and name not in FAMILIES:
        raise ValueError(f"There is no tool_format {name!r}. Choose from: {', '.join(FAMILIES)}.")


def _own_format(found: ProbeResult) -> str:
    """Return the name of the tool format that the template itself implies."""

    def named(sign: Callable[[Family], str]) -> str | None:
        signs = {name: sign(family) for name, family in FAMILIES.items()}
        present = [name for name, text in signs.items() if text and text in found.template.source]
        return max(present, key=lambda name: len(signs[name]), default=None)

    if name := named(lambda family: family.known_by):
        return name
    if calls := found.syntax.calls:
        return next((n for n, f in FAMILIES.items() if f.syntax.calls[0] == calls[0]), PROBED)
    return (found.shows_tools and named(lambda family: family.implied_by)) or FALLBACK


def _misses_calls(found: ProbeResult, own: str) -> bool:
    """Whether the template has a call syntax that neither the probe nor a family describes."""
    if own == PROBED or FAMILIES[own].known_by:
        return False
    return found.has_unknown_calls or (found.shows_tools and own == FALLBACK)


def _renders_results_as_user(template: Template) -> bool:
    """Whether a result renders as a user's message does, which makes a model call again."""
    before = [Turn("user", "Question"), Turn("assistant", "Reply")]
    try:
        result, message = (
            template.render([*before, Turn(role, "Text")], PROBE_TOOLS) for role in ("tool", "user")
        )
    except RenderError:
        return False
    return result == message


def _merge_syntaxes(found: ReplySyntax, family: ReplySyntax, stops: Sequence[str]) -> ReplySyntax:
    """Merge the probed syntax with a family's.

    A family with its own reasoning markers lays out the whole reply. Any other brings only its
    calls and stops.
    """
    base = family if family.reasoning else replace(found, calls=family.calls)
    if family.preamble and found.preamble:  # A template may vary its family's call header.
        base = replace(base, calls=(*base.calls, *_new_calls(found.calls, base.calls)))
    every = dict.fromkeys([*found.stops, *family.stops, *stops])
    return replace(base, stops=tuple(stop for stop in every if stop not in base.hidden))


def _new_calls(calls: Sequence[CallSyntax], known: Sequence[CallSyntax]) -> list[CallSyntax]:
    """Return the call syntaxes whose headers are not among the known ones."""
    forms = {(call.opening, call.name_close, call.parallel) for call in known}
    return [call for call in calls if (call.opening, call.name_close, call.parallel) not in forms]


def _without_wrapper(call: CallSyntax) -> list[CallSyntax]:
    """Return the syntax without its outer tag, which models often omit, if it has an inner one."""
    wrapped = re.fullmatch(rf"((?:{MARKER})\s*)(<[^<>]*>?[^<>]*)", call.opening)
    if not wrapped or call.only_at_start:
        return []
    if call.section_open:
        bare = replace(call, section_open="", section_close="")
        return (
            [replace(bare, wrapper=(call.section_open, call.section_close))]
            if call.call_open.startswith("<")
            else []
        )
    closer = re.fullmatch(rf"(?s)(.*?(?:{MARKER}))(\s*(?:{MARKER}))", call.call_close)
    if not closer:
        return []
    return [
        replace(call, call_open=wrapped[2], call_close=closer[1], wrapper=(wrapped[1], closer[2]))
    ]
