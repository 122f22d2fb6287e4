"""The grammar of a whole reply: reasoning, then prose, a constrained answer or calls."""

import re
from collections.abc import Mapping

from langchain_core.exceptions import ModelInvalidRequestError

from ..plan import ReplyPlan
from ..schema.answers import Answer, JsonAnswer
from ..syntax import MARKER, ArgumentSyntax, CallSyntax, ReplyStart, ReplySyntax, Span, first_marker
from .arguments import answer_grammar, argument_grammar
from .lark import Lark, either, in_class, optional
from .prose import ProseGrammar

_GAP = r"/[ \n]/? /[ \n]/?"


def reply_grammar(
    plan: ReplyPlan,
    syntax: ReplySyntax,
    start: ReplyStart,
    controls: Mapping[str, int],
    *,
    after_cut: bool = False,
) -> str | None:
    """Return Lark for llguidance, or None if the model may write anything."""
    if not (plan.tools.schemas or plan.answer):
        return None
    try:
        grammar = _ReplyGrammar(plan, syntax, controls)
        if after_cut and grammar.may_lose_marker:
            return grammar.marked_or_prose()
        return grammar.source(start)
    except RecursionError:
        raise ModelInvalidRequestError(
            "The schema is too large: its references lead too far. Simplify it."
        ) from None


class _ReplyGrammar:
    def __init__(self, plan: ReplyPlan, syntax: ReplySyntax, controls: Mapping[str, int]) -> None:
        self._plan, self._tools = plan, plan.tools
        self._syntax = syntax
        self._controls = controls
        self._lark = Lark(controls, (source.text for source in plan.sources or ()))
        self._calls = syntax.calls if plan.may_call else ()
        self._has_bare_prose = plan.has_bare_prose(syntax)
        self._argument_rules: dict[tuple[ArgumentSyntax, str, bool], str] = {}

    def source(self, start: ReplyStart) -> str:
        """Return the grammar of a reply that begins at `start`."""
        lark, reasoning = self._lark, self._syntax.reasoning
        body = self._body(in_text=start.in_text)
        # Free text already matches leading whitespace.
        gap = "" if self._has_bare_prose else _GAP
        direct = f"{gap if start.needs_space else ''} {body}"
        if reasoning is None or start.reasoning == "over":
            return lark.source(direct)
        thought = self._thought(
            f"{lark.until(reasoning.close.strip() or reasoning.close)} {gap} {body}"
        )
        if start.reasoning == "open":
            return lark.source(thought)
        lead = gap if start.needs_space else ""

        def at_start(marker: str) -> str:
            text = marker.strip()
            return lark.leading(text) if self._has_bare_prose else f"{lead} {lark.literal(text)}"

        options = [f"{at_start(reasoning.open)} {thought}", direct]
        if self._syntax.closes_unopened:
            options.append(f"{at_start(reasoning.close)} {gap} {body}")
        return lark.source(either(options))

    @property
    def may_lose_marker(self) -> bool:
        """Whether a call without its marker would pass as prose."""
        has_markers = bool(self._calls) and all(call.trigger for call in self._calls)
        return has_markers and self._has_bare_prose and not self._syntax.text_open

    def marked_or_prose(self) -> str:
        """Return the grammar after cut reasoning: a marked call, or prose with no first "{".

        A model that is cut off tends to start its call at the JSON, where no rule would hold it.
        """
        lark = self._lark
        marked = [
            f"{lark.leading(call.trigger)} {self._section(call, len(call.trigger))}"
            for call in self._calls
        ]
        first = in_class({"{", *(call.trigger[0] for call in self._calls)})
        prose = rf"/\s*[^\s{first}]/ {self._body(in_text=True)}"
        return lark.source(either([*marked, prose]))

    def _thought(self, closed: str) -> str:
        """Return the grammar of reasoning, which may also end with a call and no closer."""
        lark, calls = self._lark, [call for call in self._calls if call.trigger and call.closer]
        markers, reasoning = ReplySyntax(calls=tuple(calls)).literals(), self._syntax.reasoning
        # If calls share a token with the closer, free text after that token would hide the closer.
        if not calls or (
            reasoning and first_marker(reasoning.close) in re.findall(MARKER, markers)
        ):
            return closed
        unclosed = [lark.ending_with(call.closer) for call in calls]
        return f"{lark.text_with(markers)} {either([closed, *unclosed])}"

    def _body(self, *, in_text: bool) -> str:
        """Return the rule for all that follows the reasoning."""
        turn_close = optional(self._lark.literal(self._syntax.turn_close))
        return self._lark.rule(f"{self._text_or_calls(in_text=in_text)} {turn_close}")

    def _text_or_calls(self, *, in_text: bool) -> str:
        lark, syntax, plan = self._lark, self._syntax, self._plan
        opener = lark.literal(syntax.text_open)
        opener = opener if syntax.text_open_is_required else optional(opener)
        closer = optional(lark.literal(syntax.answer_closer))
        texts = []
        if plan.may_write_prose:
            texts.append(self._prose(closer))
        elif plan.answer and plan.may_answer:
            texts.append(f"{self._constrained(plan.answer)} {closer}")
        opened = [f"{opener} {text}" for text in texts]
        options = list(texts if in_text else opened)
        if self._has_bare_prose:
            return either(
                options + [self._untriggered_calls(c) for c in self._calls if not c.trigger]
            )
        # A required call must have its outer tag.
        whole = [call for call in self._calls if not any(call.wrapper) or plan.may_answer]
        calls = [self._section(call, like_json=self._begins_like_json(call)) for call in whole]
        if syntax.preamble and (then := opened + calls if plan.may_write_prose else calls):
            options.append(self._preamble(syntax.preamble, either(then), in_text=in_text))
        # Where the prompt has opened the text, the model must close it before it calls.
        return either(options if in_text and syntax.shares_text_channel else options + calls)

    def _preamble(self, markers: Span, then: str, *, in_text: bool) -> str:
        """Return the grammar of text in its own channel, and of the `then` that follows it."""
        lark, is_shared = self._lark, self._syntax.shares_text_channel
        opener = "" if in_text and is_shared else lark.literal(markers.open)
        # Text in the answer's channel would be taken for the constrained answer, so it is empty.
        is_empty = is_shared and self._plan.answer is not None
        text = lark.literal(markers.close) if is_empty else lark.until(markers.close)
        rest = lark.rule(f"{_GAP} {then}")
        may_end = is_shared and self._plan.may_write_prose
        return f"{opener} {text} {optional(rest) if may_end else rest}"

    def _begins_like_json(self, call: CallSyntax) -> bool:
        """Whether a call begins with a bracket, as a constrained answer may."""
        return self._plan.answer is not None and call.opening.startswith(("{", "["))

    def _constrained(self, answer: Answer) -> str:
        if isinstance(answer, JsonAnswer):
            return answer_grammar(self._lark, answer.schema)
        return self._lark.rule(f"%lark {{\n{answer.source}\n}}")

    def _prose(self, closer: str) -> str:
        """Return the grammar of free text, and of the calls that a trigger begins in it."""
        calls = self._syntax.calls
        after = [(call.trigger, self._after_trigger(call)) for call in self._calls if call.trigger]
        prose = ProseGrammar(self._lark, self._controls, calls, closer, after)
        unmarked = [] if self._calls else [call for call in calls if not call.trigger]
        banned = [head for call in unmarked for head in self._heads(call)]
        return (prose.without_code if self._plan.fenced_calls else prose.with_code)(banned)

    def _heads(self, call: CallSyntax) -> list[str]:
        """Return the shortest beginnings of an answer that can only be a call."""
        if call.is_known_by_name:
            return [call.opening + n + call.for_tool(n).after_name for n in self._tools.schemas]
        return [call.head]

    def _after_trigger(self, call: CallSyntax) -> str:
        fence = optional(self._lark.literal("\n```")) if self._plan.fenced_calls else ""
        return self._lark.rule(f"{self._section(call, len(call.trigger))} {fence}")

    def _untriggered_calls(self, call: CallSyntax) -> str:
        """Return the grammar of calls without a trigger, whose opening must win over prose."""
        lark = self._lark
        if not call.is_known_by_name:
            [head] = self._heads(call)
            return f"{lark.leading(head)} {self._section(call, len(head))}"
        options = []
        for name in self._tools.callable_names:
            named = call.for_tool(name)
            head = call.opening + name + named.after_name
            # The head includes the opening bracket, so the arguments must not repeat it.
            inside = self._arguments(call, name, opened=call.after_name != call.name_close)
            options.append(f"{lark.leading(head)} {inside} {lark.literal(named.call_close)}")
        return f"{either(options)} {self._further_calls(call)}"

    def _section(self, call: CallSyntax, written: int = 0, *, like_json: bool = False) -> str:
        """Return the grammar of a section of calls, after its first `written` characters."""
        first = self._one_call(call, call.opening[written:], like_json=like_json)
        return f"{first} {self._further_calls(call)}"

    def _further_calls(self, call: CallSyntax) -> str:
        """Return the grammar of all that follows a section's first call."""
        # If this whitespace could only be a separator, writing it would force another call.
        space = optional(self._lark.literal(self._syntax.space_after_calls))
        closer = f"{self._lark.literal(call.section_close.rstrip())} {space}"
        if not (call.parallel and self._tools.parallel):
            return closer
        openings = dict.fromkeys(call.separator + w + call.call_open for w in ("", call.wrapper[0]))
        return f"{either(self._one_call(call, opening) for opening in openings)}* {closer}"

    def _one_call(self, call: CallSyntax, opening: str, *, like_json: bool = False) -> str:
        lark = self._lark
        shared, repeated = ("", opening) if like_json else (opening, "")
        options = []
        for name in self._tools.callable_names:
            named = call.for_tool(name)
            head = lark.literal(repeated + name + named.name_close, like_json=like_json)
            closer = lark.rule(lark.literal(named.call_close)) if named.call_close else ""
            options.append(f"{head} {self._arguments(call, name)} {closer}")
        wrapper = optional(lark.literal(call.wrapper[1]))
        return lark.rule(f"{lark.literal(shared)} {lark.rule(either(options))} {wrapper}")

    def _arguments(self, call: CallSyntax, name: str, *, opened: bool = False) -> str:
        key = (call.arguments, name, opened)
        if key not in self._argument_rules:
            grammar = argument_grammar(
                self._lark, call.for_tool(name), self._tools.schemas[name], opened
            )
            self._argument_rules[key] = self._lark.rule(grammar)
        return self._argument_rules[key]
