"""The grammar of arguments that are nested elements, such as `<city>Oslo</city>`."""

from collections.abc import Sequence
from dataclasses import replace

from ..schema.shapes import ANYTHING, Form, Shape
from ..syntax import ElementArguments, JsonArguments
from .lark import ANYTHING as ANY_TEXT
from .lark import Lark, either, optional, quoted
from .quotes import bare_strings
from .values import ValueGrammar

_ANY_KEY = r"/[^\x2f<>][^<>]*/"
_MOST_COUNTED = 1000


class ElementGrammar:
    """Tags are always spelled in ordinary tokens, even if a key makes one look like a marker."""

    def __init__(self, lark: Lark, syntax: ElementArguments) -> None:
        self._lark = lark
        self._syntax = syntax
        self._values = ValueGrammar(lark, JsonArguments())
        self._suffix = optional(lark.literal(syntax.suffix))
        self._root_tag_start = f'{lark.literal(syntax.prefix)} "<"'
        # Inside a value a tag competes with free text, over which only a lazy lexeme wins.
        spelled = lark.lazy(quoted(syntax.prefix + "<"))
        self._tag_start = lark.rule(either([spelled, self._root_tag_start]))

    def arguments(self, roots: Sequence[Form]) -> str:
        """Return the grammar of a call's arguments, which have one of these object forms."""
        return either(self._object(root, self._root_tag_start, len(roots) > 1) for root in roots)

    def _children(self, shape: Shape, forms: Sequence[Form]) -> str:
        def build() -> str:
            in_union = len(forms) > 1
            return either(
                self._array(form, in_union)
                if form.type == "array"
                else self._object(form, self._tag_start, in_union)
                for form in forms
            )

        return self._lark.recursive((self._syntax, shape), build)

    def _object(self, form: Form, tag_start: str, in_union: bool) -> str:
        """In a union any value may be written: one branch's free text would shut out another's."""

        def member(names: Sequence[str], is_other: bool, shape: Shape) -> str:
            listed = either(map(quoted, names))
            key = (f"{_ANY_KEY} & ~{listed}" if names else _ANY_KEY) if is_other else listed
            name = "" if is_other else names[0]
            return self._element(tag_start, key, name, ANYTHING if in_union else shape)

        return self._values.members(self._with_nulls_optional(form), member, "")

    def _with_nulls_optional(self, form: Form) -> Form:
        """Where the syntax omits nulls, return the form with its nullable keys optional."""
        if not (self._syntax.omits_null and (omissible := form.required_nullable)):
            return form
        required = [key for key in form.keys if key in form.required and key not in omissible]
        return replace(form, parts=tuple({**part, "required": required} for part in form.parts))

    def _array(self, form: Form, in_union: bool) -> str:
        name, (least, most) = self._syntax.item, form.counts("Items")

        def item(index: int) -> str:
            shape = ANYTHING if in_union else form.item_at(index)
            return self._lark.rule(self._element(self._tag_start, quoted(name), name, shape))

        listed = max(form.prefix_length, 1)
        fewest = min(max(least - listed, 0), _MOST_COUNTED)
        is_counted = most is not None and most <= _MOST_COUNTED
        body = f"{item(listed)}{{{fewest},{most - listed if most and is_counted else ''}}}"
        if most is not None and most <= listed:
            listed, body = most, ""
        for index in reversed(range(listed)):
            body = self._lark.rule(f"{item(index)} {body}")
            body = body if index < least else optional(body)
        return body

    def _element(self, tag_start: str, key: str, name: str, shape: Shape) -> str:
        """`key` is the pattern of the tag's name, and `name` that name if it is known."""
        lark, shape = self._lark, shape if shape.forms else ANYTHING
        tag_end = f'{lark.terminal(key)} ">"'
        strings = shape.of_type("string")
        known = bare_strings(lark, strings)
        takes_any_text = bool(strings) and not known
        contents = []
        containers = [form for form in shape.forms if form.type in ("array", "object")]
        if containers and self._syntax.item:
            children = self._children(shape, containers)
            # The lazy start of a tag wins over free text, so an empty text must be allowed here.
            contents.append(optional(children) if takes_any_text else children)
        if not takes_any_text:
            others = [form for form in shape.forms if form.type != "string"]
            contents += [self._values.of_forms(others)] if others else []
            contents += [quoted(constant) for form in strings for constant in form.constants]
            contents += [""] if shape.of_type("null") else []
        endings = [f'{either(contents)} {self._tag_start} "/" {tag_end}'] if contents else []
        if any(not form.constants for form in strings):
            endings.append(self._text_and_closing_tag(known or [ANY_TEXT], name, tag_end))
        return f"{tag_start} {tag_end} {lark.rule(either(endings))} {self._suffix}"

    def _text_and_closing_tag(self, texts: list[str], name: str, tag_end: str) -> str:
        lark, prefix = self._lark, self._syntax.prefix
        if prefix:
            return f"{lark.one_of_until(texts, prefix + '</')} {tag_end}"
        # Without a prefix, the text may hold closing tags of other names.
        closer = lark.lazy(f"{either(texts)} {quoted(f'</{name}>' if name else '</')}")
        return closer if name else f"{closer} {tag_end}"
