"""The grammar of free text, whose code spans may quote the markers of calls."""

import re
from collections.abc import Mapping, Sequence

from langchain_localllm._runtime.vocabulary import any_of

from ..code_spans import FENCES, INDENT, INLINE, OPEN_INLINE, Fence
from ..syntax import CallSyntax, ReplySyntax
from .lark import ANYTHING, Lark, either, quoted


class ProseGrammar:
    """Builds the rules of free text.

    Each span of code begins and ends with a lazy lexeme, which wins over the text around it.
    """

    def __init__(
        self,
        lark: Lark,
        controls: Mapping[str, int],
        calls: Sequence[CallSyntax],
        closer: str,
        after_triggers: Sequence[tuple[str, str]],
    ) -> None:
        """`closer` may end the text. `after_triggers` has the calls that each trigger opens."""
        self._lark = lark
        self._controls = any_of(controls)
        self._triggers = list(dict.fromkeys(call.trigger for call in calls if call.trigger))
        self._markers = self._controls.findall(ReplySyntax(calls=tuple(calls)).literals())
        self._closer = closer
        self._after_triggers = after_triggers
        self._terminals: dict[str, str] = {}

    def without_code(self, banned_starts: Sequence[str]) -> str:
        """Return the grammar of text in which every trigger begins a call.

        The text may begin with none of `banned_starts`.
        """
        calls = [f"{self._lark.until(trigger)} {rest}" for trigger, rest in self._after_triggers]
        return either([f"{self._text(banned_starts)} {self._closer}", *calls])

    def with_code(self, banned_starts: Sequence[str]) -> str:
        """Return the grammar of text in which a trigger begins a call, except inside code."""
        if not self._triggers:
            return self.without_code(banned_starts)
        lark = self._lark
        name = lark.new_name()
        lark.define(name, self._from_prose((), name))
        return self._from_prose(banned_starts, name) if banned_starts else name

    def _from_prose(self, banned_starts: Sequence[str], prose: str) -> str:
        """Return the grammar of text up to a call, the end or code, after which `prose` follows."""
        lark, text = self._lark, self._text(banned_starts)
        no_backtick = self._terminal(f"{text} & ~({ANYTHING} {quoted('`')})")
        options = [self.without_code(banned_starts)]
        options.append(f"{lark.lazy(f'{no_backtick} /{INLINE}/')} {prose}")
        for fence in FENCES:
            openings = [rf'({text} "\n")? /{INDENT}{fence.at_line_start}/']
            openings += [f"{no_backtick} /{fence.in_line}/"] if fence.in_line else []
            opening = lark.lazy(either(openings) + self._not_in_trigger(fence))
            options.append(f"{opening} {self._in_fence(fence, prose)}")
        quoting = [self._ending_in(f"{text} /{OPEN_INLINE}/", t) for t in self._triggers]
        closed = f"{lark.until('`')} {prose}"
        unclosed = f"{self._terminal(ANYTHING)} {self._closer}"
        inside = lark.text_with("\n".join(self._markers))
        options.append(f"{either(quoting)} {inside} {either([closed, unclosed])}")
        return either(options)

    def _not_in_trigger(self, fence: Fence) -> str:
        """Return a lexeme's suffix that keeps a fence inside a trigger from opening code."""
        found = (re.match(f"(?s).*{fence.at_line_start}", trigger) for trigger in self._triggers)
        return "".join(f" & ~({ANYTHING} {quoted(match[0])})" for match in found if match)

    def _in_fence(self, fence: Fence, prose: str) -> str:
        lark = self._lark
        closed = f"{ANYTHING} {quoted(fence.run)}"
        still_open = self._terminal(f"{ANYTHING} & ~({closed})")
        markers = either(map(lark.literal, self._markers))
        ends = [
            f"{lark.lazy(f'{ANYTHING} /{fence.closing}/')} {prose}",
            f"{self._terminal(ANYTHING)} {self._closer}",
            *(f"{self._ending_in(closed, t)} {rest}" for t, rest in self._after_triggers),
        ]
        return lark.rule(f"{f'({still_open} {markers})*' if self._markers else ''} {either(ends)}")

    def _ending_in(self, before: str, trigger: str) -> str:
        """Return the grammar of `before` and then `trigger`, in control or ordinary tokens."""
        spelled = self._lark.lazy(f"{before} {quoted(trigger)}")
        if not (control := self._controls.search(trigger)):
            return spelled
        head, rest = trigger[: control.start()], trigger[control.start() :]
        lead = self._terminal(f"{before} {quoted(head)}" if head else before)
        return either([spelled, f"{lead} {self._lark.literal(rest)}"])

    def _text(self, banned_starts: Sequence[str]) -> str:
        """Return the terminal of free text. If no call is allowed, it contains no trigger."""
        banned = [rf"/\s*/ {quoted(head)}" for head in banned_starts]
        if not self._after_triggers:
            banned += [f"{ANYTHING} {quoted(trigger)}" for trigger in self._triggers]
        return self._terminal(
            f"{ANYTHING} & ~({either(banned)} {ANYTHING})" if banned else ANYTHING
        )

    def _terminal(self, body: str) -> str:
        if body not in self._terminals:
            self._terminals[body] = self._lark.new_name().upper()
            self._lark.define(self._terminals[body], body)
        return self._terminals[body]
