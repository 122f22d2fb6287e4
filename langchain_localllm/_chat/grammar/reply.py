"""The grammar of a whole reply: reasoning, then prose, a constrained answer or calls."""

from collections.abc import Mapping

from ..schema.answers import Answer, JsonAnswer
from ..schema.tools import Toolset
from ..syntax import ID, INDEX, ArgumentSyntax, CallSyntax, ReplyStart, ReplySyntax
from .arguments import argument_grammar
from .lark import ANYTHING, Lark, either, optional, quoted

_GAP = r"/[ \n]/? /[ \n]/?"


def reply_grammar(
    syntax: ReplySyntax,
    tools: Toolset,
    answer: Answer | None,
    controls: Mapping[str, int],
    start: ReplyStart,
) -> str | None:
    """Lark for llguidance, or None if the model may write anything."""
    if not tools.schemas and answer is None:
        return None
    return _ReplyGrammar(syntax, tools, answer, Lark(controls)).source(start)


class _ReplyGrammar:
    def __init__(
        self, syntax: ReplySyntax, tools: Toolset, answer: Answer | None, lark: Lark
    ) -> None:
        self._syntax = syntax
        self._tools = tools
        self._answer = answer
        self._lark = lark
        self._calls = syntax.calls if tools.callable_names else ()
        self._is_free = answer is None and not tools.must_call
        self._has_bare_prose = self._is_free and not syntax.text_open_is_required
        self._argument_rules: dict[tuple[ArgumentSyntax, str, bool], str] = {}

    def source(self, start: ReplyStart) -> str:
        lark, reasoning = self._lark, self._syntax.reasoning
        body = lark.rule(self._body(in_text=start.in_text))
        # Free text takes its own whitespace.
        gap = "" if self._has_bare_prose else _GAP
        direct = f"{gap if start.needs_space else ''} {body}"
        if reasoning is None or start.reasoning == "over":
            return lark.source(direct)
        thought = f"{lark.until(reasoning.close.strip() or reasoning.close)} {gap} {body}"
        if start.reasoning == "open":
            return lark.source(thought)
        opener = reasoning.open.strip()
        if self._has_bare_prose:
            return lark.source(either([f"{lark.leading(opener)} {thought}", direct]))
        lead = gap if start.needs_space else ""
        return lark.source(either([f"{lead} {lark.literal(opener)} {thought}", direct]))

    def _body(self, *, in_text: bool) -> str:
        lark, syntax = self._lark, self._syntax
        opener = "" if in_text else lark.literal(syntax.text_open)
        opener = opener if syntax.text_open_is_required else optional(opener)
        closer = optional(lark.literal(syntax.hidden[0])) if syntax.hidden else ""
        options = []
        if self._is_free:
            after_prose = [self._after_prose(call) for call in self._calls if call.trigger]
            options.append(f"{opener} {either([f'{self._prose()} {closer}', *after_prose])}")
        elif self._answer and not self._tools.must_call:
            options.append(f"{opener} {self._constrained(self._answer)} {closer}")
        for call in self._calls:
            if not self._has_bare_prose:
                options.append(self._section(call, like_json=self._answer is not None))
            elif not call.trigger:
                options.append(self._before_prose(call))
        return either(options)

    def _constrained(self, answer: Answer) -> str:
        if isinstance(answer, JsonAnswer):
            return self._lark.json(answer.schema.enforced)
        return self._lark.rule(f"%lark {{\n{answer.source}\n}}")

    def _prose(self) -> str:
        if self._calls:
            return ANYTHING
        # No call may be made, so none may be begun.
        calls = self._syntax.calls
        anywhere = [f"{ANYTHING} {quoted(call.trigger)}" for call in calls if call.trigger]
        at_start = [rf"/\s*/ {quoted(head)}" for call in calls for head in self._heads(call)]
        self._lark.define("PROSE", f"{ANYTHING} & ~({either(anywhere + at_start)} {ANYTHING})")
        return "PROSE"

    def _heads(self, call: CallSyntax) -> list[str]:
        """The shortest beginnings of an answer that can only be a call."""
        if call.is_known_by_name:
            return [call.opening + name + call.after_name for name in self._tools.schemas]
        return [call.trigger or call.opening.split(ID)[0].split(INDEX)[0]]

    def _after_prose(self, call: CallSyntax) -> str:
        return f"{self._lark.until(call.trigger)} {self._section(call, len(call.trigger))}"

    def _before_prose(self, call: CallSyntax) -> str:
        lark = self._lark
        if not call.is_known_by_name:
            [head] = self._heads(call)
            return f"{lark.leading(head)} {self._section(call, len(head))}"
        options = []
        for name, head in zip(self._tools.schemas, self._heads(call), strict=True):
            # The arguments' own grammar would open them again.
            inside = self._arguments(call, name, opened=call.after_name != call.name_close)
            options.append(f"{lark.leading(head)} {inside} {lark.literal(call.call_close)}")
        return f"{either(options)} {self._remainder(call)}"

    def _section(self, call: CallSyntax, written: int = 0, *, like_json: bool = False) -> str:
        """One or more calls, of whose opening `written` characters have been matched."""
        first = self._one_call(call, call.opening[written:], like_json=like_json)
        return f"{first} {self._remainder(call)}"

    def _remainder(self, call: CallSyntax) -> str:
        closer = self._lark.literal(call.section_close.rstrip())
        if not (call.parallel and self._tools.parallel):
            return closer
        return f"{self._one_call(call, call.separator + call.call_open)}* {closer}"

    def _one_call(self, call: CallSyntax, opening: str, *, like_json: bool = False) -> str:
        lark = self._lark
        if like_json:
            heads = {n: opening + n + call.name_close for n in self._tools.callable_names}
            opening = ""
        else:
            heads = {name: name + call.name_close for name in self._tools.callable_names}
        named = (
            f"{lark.literal(head, like_json=like_json)} {self._arguments(call, name)}"
            for name, head in heads.items()
        )
        return lark.rule(f"{lark.literal(opening)} {either(named)} {lark.literal(call.call_close)}")

    def _arguments(self, call: CallSyntax, name: str, *, opened: bool = False) -> str:
        key = (call.arguments, name, opened)
        if key not in self._argument_rules:
            grammar = argument_grammar(
                self._lark, call.arguments, self._tools.schemas[name], opened
            )
            self._argument_rules[key] = self._lark.rule(grammar)
        return self._argument_rules[key]
