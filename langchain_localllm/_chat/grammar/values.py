"""The grammar of a value, from its shape, in JSON, Python or braces.

It accepts all that the schema accepts. llguidance's own JSON does not: it fixes the order of
keys, has no exponents within bounds, and reads patterns and formats more narrowly than tools do.
"""

from collections.abc import Callable, Sequence

from ..call_writer import to_json
from ..schema.quotes import is_quote
from ..schema.shapes import ANYTHING, Form, Shape
from ..syntax import ArgumentSyntax, BraceArguments, JsonArguments, PythonArguments
from .lark import Lark, either, optional, quoted
from .numbers import number_grammar
from .quotes import bare_strings, marked_quote
from .strings import JSON, PYTHON, any_string, known_strings, string_lexeme

_MOST_TRACKED = 64  # llguidance remembers the keys seen in the bits of one word.
_MOST_COUNTED = 1000
# Unlisted keys are dropped. A model that opens with more has lost the schema, and may never end.
_MOST_UNLISTED_FIRST = 2
# The prompt shows an answer's schema, and a model that writes these keys is copying it. Longer keys
# are ruled out too, or the model would be let in and then made to misspell one.
_SCHEMA_KEY = r'/"(properties|\$defs)(?s:.*)/'
_ENDS_OF_BRACE_KEY = r":,{}\[\]\x22<>\n"

Member = Callable[[Sequence[str], bool, Shape], str]
"""The grammar of a key and its value. The key is one of the names, or with True none of them."""


class ValueGrammar:
    def __init__(self, lark: Lark, syntax: ArgumentSyntax, *, keeps_order: bool = False) -> None:
        """With `keeps_order`, required keys come in the schema's order."""
        self._lark = lark
        self._syntax = syntax
        self._keeps_order = keeps_order
        self._quotings = PYTHON if isinstance(syntax, PythonArguments) else JSON
        is_multiline = isinstance(syntax, JsonArguments) and syntax.multiline
        # Whitespace is fixed or bounded, or a model could write it for ever.
        self._gap = r"/[ \n]{1,64}/?" if is_multiline else ""
        match syntax:
            case JsonArguments():
                comma, colon = "," if is_multiline else syntax.comma, syntax.colon
            case BraceArguments():
                comma, colon = ",", ":"
            case _:
                comma, colon = ", ", ": "
        self.comma = f"{lark.literal(comma)} {self._gap}"
        self._colon = lark.literal(colon)

    def of(self, shape: Shape) -> str:
        """Where no value fits, any may be written, and validation names the reason."""
        forms = shape.forms or ANYTHING.forms
        if all(form.type not in ("object", "array") for form in forms):
            return self._lark.rule(self.of_forms(forms))
        key = (self._syntax, self._keeps_order, shape)
        return self._lark.recursive(key, lambda: self.of_forms(forms))

    def of_forms(self, forms: Sequence[Form]) -> str:
        return either(map(self._form, forms))

    def object(self, form: Form, *, opened: bool = False) -> str:
        """With `opened`, the first brace has been matched already."""

        def member(names: Sequence[str], is_other: bool, shape: Shape) -> str:
            return f"{self._key(names, is_other, form)} {self._colon} {self.of(shape)}"

        members = self.members(form, member, self.comma)
        return f'{"" if opened else quoted("{")} {self._gap} {members} {self._gap} "}}"'

    def members(self, form: Form, member: Member, separator: str) -> str:
        """Return all required keys, and any others that the form allows.

        A key that the schema merely fails to forbid is only for a model that is sure of it.
        """
        every = self._members(form, member, separator, has_others=bool(form.other_keys.forms))
        if not (form.lists_its_keys and form.other_keys.forms):
            return every
        return self._lark.widening(self._members(form, member, separator, has_others=False), every)

    def _members(self, form: Form, member: Member, separator: str, *, has_others: bool) -> str:
        """Return the listed keys, each at most once, and with `has_others` any unlisted ones."""
        lark = self._lark
        required = [name for name in form.keys if name in form.required]
        others = [n for n, shape in form.keys.items() if n not in form.required and shape.forms]
        items = [lark.rule(member([name], False, form.keys[name])) for name in required + others]
        is_chain = self._keeps_order and (len(required) > _MOST_TRACKED or not others)
        count = len(required) if is_chain else _MOST_TRACKED
        items, loose = items[:count], items[count:]
        if has_others:
            loose.append(member(list(form.keys), True, form.other_keys))
        one_loose = lark.rule(either(loose)) if loose else ""
        is_bounded = required and has_others and len(loose) == 1 and form.lists_its_keys
        leading = f"{{0,{_MOST_UNLISTED_FIRST}}}" if is_bounded else "*"
        before = lark.rule(f"({one_loose} {separator}){leading}") if loose else ""
        after = lark.rule(f"({separator} {one_loose})*") if loose else ""
        items = [f"{item} {after}" for item in items]
        ways = [] if required or not loose else [f"{one_loose} {after}"]
        if items and is_chain:
            ways.append(f"{before} {f' {separator} '.join(items)}")
        elif items:
            ways.append(f"{before} {self._each_once(items, len(required), separator)}")
        body = either(ways) if ways else ""
        return body if required or form.counts("Properties")[0] else optional(body)

    def bare_key(self, names: Sequence[str], is_other: bool, ends: str) -> str:
        """A key without quotes, as one lexeme. `ends` is the class of characters that end it."""
        listed = either(map(quoted, names))
        if not is_other:
            return self._lark.terminal(listed)
        return self._lark.terminal(f"/[^{ends}]+/ & ~{listed}" if names else f"/[^{ends}]+/")

    def _each_once(self, items: Sequence[str], required: int, separator: str) -> str:
        """One or more items in any order. The first `required` must all come."""
        lark, required = self._lark, min(required, len(items))
        first, more = lark.new_name(), lark.new_name()
        options = []
        for bit, item in enumerate(items):
            condition = f"bit_clear({bit})"
            if self._keeps_order and 0 < bit < required:
                condition = f"and({condition}, bit_set({bit - 1}))"
            options.append(f"{item} {more}::set_bit({bit}) %if {condition}")
        lark.define(f"{first}::_", "\n  | ".join(options))
        go_on = f"{separator} {first}::_ %if not(is_ones([0:{len(items)}]))"
        end = f'"" %if is_ones([0:{required}])' if required else '""'
        lark.define(f"{more}::_", f"{go_on}\n  | {end}")
        return f"{first}::0x0"

    def _key(self, names: Sequence[str], is_other: bool, form: Form) -> str:
        lark, quotings = self._lark, self._quotings
        if isinstance(self._syntax, BraceArguments):
            bare = self.bare_key(names, is_other, _ENDS_OF_BRACE_KEY)
            quote = lark.literal(self._syntax.quote)
            return either([bare, f"{quote} {bare} {quote}"])
        if not is_other:
            return lark.terminal(known_strings(names, quotings))
        patterns: Sequence[str | None] = form.key_patterns or [None]
        allowed = either(lark.terminal(any_string(quotings, pattern)) for pattern in patterns)
        if self._keeps_order and form.lists_its_keys:
            allowed = f"{allowed} & ~{_SCHEMA_KEY}"
        return lark.terminal(f"{allowed} & ~{known_strings(names, quotings)}" if names else allowed)

    def _form(self, form: Form) -> str:
        lark, syntax = self._lark, self._syntax
        match form.type:
            case "object":
                return self.object(form)
            case "array":
                return self._array(form)
            case "integer" | "number":
                return number_grammar(form)
            case "string" if isinstance(syntax, BraceArguments):
                # Without escapes, its pattern and length are left to validation.
                quote, known = syntax.quote, bare_strings(lark, [form])
                text = lark.one_of_until(known, quote) if known else lark.until(quote)
                return f"{lark.literal(quote)} {text}"
            case "string":
                lexeme = string_lexeme(form, self._quotings)
                if is_quote(form) and lark.quotable:
                    rules = "" if lexeme == any_string(self._quotings) else f" & {lexeme}"
                    lexeme = marked_quote(lark, self._quotings) + rules
                return lark.terminal(lexeme)
        values = form.constants or ([True, False] if form.type == "boolean" else [None])
        # Outside JSON, models and templates mix its spellings with Python's.
        spellings = [to_json] if isinstance(syntax, JsonArguments) else [to_json, repr]
        return either(quoted(spell(value)) for spell in spellings for value in values)

    def _array(self, form: Form) -> str:
        least, most = form.counts("Items")
        fixed = form.prefix_length
        shapes = [form.item_at(index) for index in range(fixed + 1)]
        # An item that nothing fits ends the array.
        ends = [index for index, shape in enumerate(shapes) if not shape.forms]
        most = min([*ends, *([] if most is None or most > _MOST_COUNTED else [most])], default=None)
        least = min(least, _MOST_COUNTED if most is None else most)
        listed = max(fixed, 1) if most is None else min(max(fixed, 1), most)
        body = ""
        if listed != most:
            count = f"{{{max(0, least - listed)},{'' if most is None else most - listed}}}"
            body = f"({self.comma} {self.of(shapes[-1])}){count}"
        for index in reversed(range(listed)):
            body = self._lark.rule(f"{self.comma if index else ''} {self.of(shapes[index])} {body}")
            body = body if index < least else optional(body)
        return f'"[" {self._gap} {body} {self._gap} "]"'
