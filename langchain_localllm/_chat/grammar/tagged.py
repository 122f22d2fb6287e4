"""The grammar of arguments that each stand between tags: strings as they are, the rest as JSON."""

from collections.abc import Sequence

from ..schema.shapes import ANYTHING, Form, Shape
from ..syntax import TaggedArguments
from .lark import Lark, either, in_class, quoted
from .quotes import bare_strings
from .values import ValueGrammar

_ENDS_OF_KEY = r"\x22<>\n"
_SPACE = r" \n"
_NUMBERS = ("integer", "number")


class TaggedGrammar:
    def __init__(self, lark: Lark, syntax: TaggedArguments, call_close: str) -> None:
        self._lark = lark
        self._syntax = syntax
        self._call_close = call_close
        self._values = ValueGrammar(lark, syntax)
        self._closer = syntax.value_close.strip()

    def arguments(self, roots: Sequence[Form]) -> str:
        """Return the grammar of a call's arguments, which have one of these object forms."""
        lark = self._lark
        # Free text in one alternative would shut out another's JSON, since the lexer is greedy.
        may_clash = self._syntax.is_untyped and len(roots) > 1
        ends = _ENDS_OF_KEY + in_class(self._syntax.string_open[:1])

        def member(names: Sequence[str], is_other: bool, shape: Shape) -> str:
            key = self._values.bare_key([*map(self._syntax.escape_key, names)], is_other, ends)
            value = self._value(ANYTHING if may_clash or not shape.forms else shape)
            return f"{lark.literal(self._syntax.key_open)} {key} {value}"

        separator = lark.literal(self._syntax.separator)
        return either(self._values.members(root, member, separator) for root in roots)

    def _value(self, shape: Shape) -> str:
        lark, syntax = self._lark, self._syntax
        strings = shape.of_type("string")
        others = [form for form in shape.forms if form.type != "string"]
        known = bare_strings(lark, strings)
        takes_any_text = bool(strings) and not known
        options = [self._string(known)] if strings else []
        by_opener: dict[str, list[Form]] = {}
        for form in [] if takes_any_text and syntax.is_untyped else others:
            kinds = _NUMBERS if form.type in _NUMBERS else [form.type]
            for opener in dict.fromkeys(map(syntax.open_for, kinds)):
                by_opener.setdefault(opener, []).append(form)
        options += [
            f"{lark.literal(opener)} {self._values.of_forms(forms)} "
            + lark.literal(syntax.value_close)
            for opener, forms in by_opener.items()
        ]
        return lark.rule(either(options))

    def _string(self, known: list[str]) -> str:
        """Return the grammar of a string that is one of the `known` lexemes, or else any text."""
        lark, syntax, closer = self._lark, self._syntax, self._closer
        before, _, after = syntax.value_close.partition(closer)
        if not known:
            text = f"{lark.until(closer)} {self._after_false_close()}"
        else:
            if wrap := syntax.verbatim:
                known = known + [f"{quoted(wrap.open)} {k} {quoted(wrap.close)}" for k in known]
            padding = quoted(before) if before else ""
            text = lark.one_of_until([f"{lexeme} {padding}" for lexeme in known], closer)
        return f"{lark.literal(syntax.string_open)} {text} {lark.literal(after)}"

    def _after_false_close(self) -> str:
        """Return the rule for the rest of a string that contains its own closing tag.

        A closing tag ends the string only if a parameter or the end of the call follows it.
        """
        lark, syntax, closer = self._lark, self._syntax, self._closer
        followers = [
            text.strip() for text in (syntax.separator + syntax.key_open, self._call_close, closer)
        ]
        more = f"{lark.parting_from(list(filter(None, followers)), _SPACE)} {lark.until(closer)}"
        return lark.rule(f"(/[{_SPACE}]/* {either([more, lark.literal(closer)])})*")
