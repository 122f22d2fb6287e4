"""The grammar of a tool's arguments in each syntax, and of a JSON answer."""

from collections.abc import Sequence

from ..schema.schema import Schema
from ..schema.shapes import ANYTHING, Shape
from ..syntax import CallSyntax, ElementArguments, JsonArguments, PythonArguments, TaggedArguments
from .elements import ElementGrammar
from .lark import Lark, either, quoted
from .tagged import TaggedGrammar
from .values import ValueGrammar

_ENDS_OF_KEYWORD = r"\s:=,(){}\[\]\x22'<>\\"


def argument_grammar(lark: Lark, call: CallSyntax, schema: Schema, opened: bool) -> str:
    """Return the grammar of a tool's arguments. With `opened`, it omits the first bracket."""
    roots = schema.shape.of_type("object") or ANYTHING.of_type("object")
    values = ValueGrammar(lark, syntax := call.arguments)

    def keyword(names: Sequence[str], is_other: bool, shape: Shape) -> str:
        return f'{values.bare_key(names, is_other, _ENDS_OF_KEYWORD)} "=" {values.of(shape)}'

    match syntax:
        case PythonArguments():
            members = (values.members(root, keyword, values.comma) for root in roots)
            return f'{"" if opened else quoted("(")} {either(members)} ")"'
        case TaggedArguments():
            return TaggedGrammar(lark, syntax, call.call_close).arguments(roots)
        case ElementArguments():
            return ElementGrammar(lark, syntax).arguments(roots)
        case _:
            return either(values.object(root, opened=opened) for root in roots)


def answer_grammar(lark: Lark, schema: Schema) -> str:
    """Return the grammar of a JSON answer.

    Required keys keep the schema's order, since a later value may build on an earlier one.
    """
    # Whoever lists `properties` and no `type` wants an object, though any other value is valid.
    forms = [
        form
        for form in schema.shape.forms
        if form.type == "object" or form.values_of("type") or not form.values_of("properties")
    ]
    values = ValueGrammar(lark, JsonArguments(), keeps_order=True)
    return lark.rule(values.of_forms(forms or schema.shape.forms))
