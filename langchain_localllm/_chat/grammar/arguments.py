"""The grammar of a tool's arguments, from its schema, in each syntax.

Keys may come in any order, at every depth. With a fixed one, which is all that llguidance's own
JSON has, a model that begins with a later key would lose the optional ones before it.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ..call_writer import to_json, write_literal
from ..schema.alternatives import alternatives
from ..schema.nodes import Node
from ..schema.schema import Schema
from ..syntax import BraceArguments, CallSyntax, JsonArguments, PythonArguments, TaggedArguments
from .lark import Lark, either, has_unicode_escapes, optional, quoted

_MOST_TRACKED = 64  # llguidance remembers the parameters seen in the bits of one word.
_ANNOTATIONS = {"title", "description", "$schema", "examples"}
# What llguidance's own JSON enforces, and these rules would not.
_BEYOND_OUR_RULES = {
    "patternProperties",
    "minProperties",
    "maxProperties",
    "prefixItems",
    "contains",
}
# For keys that a schema does not name: the characters that would end one.
_KEY_ENDS: dict[str | type, str] = {
    '"': r"\x22\\\x00-\x1f",
    "'": r"'\\\x00-\x1f",
    PythonArguments: r"\s:=,(){}\[\]\x22'<>\\",
    BraceArguments: r":,{}\[\]\x22<>\n",
    TaggedArguments: r"\x22<>\n",
}
_SPACE = r" \n"
_SINGLE_QUOTED = r"/'([^'\\\n]|\\[\\'\x22nrt])*'/"
_FREE_STRING = {"type", "default", *_ANNOTATIONS}
# A character as \uXXXX is either no surrogate, or a whole pair.
_DOUBLE_QUOTED = (
    r"/\x22([^\x22\\\x00-\x1f]|\\[\x22\\\/bfnrt]|\\u(?i:[0-9a-ce-f][0-9a-f]{3}|d[0-7][0-9a-f]{2})"
    r"|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2}))*\x22/"
)


def argument_grammar(lark: Lark, call: CallSyntax, schema: Schema, opened: bool) -> str:
    """With `opened`, the first bracket has been matched already."""
    syntax, values = call.arguments, _Values(lark, call, schema)
    if isinstance(syntax, JsonArguments) and not opened:
        return values.of(schema.enforced)
    roots = [node for node in alternatives(schema.enforced, schema.enforced) if "const" not in node]
    match syntax:
        case PythonArguments():
            members = (values.members(root, values.keyword) for root in roots or [{}])
            return f'{"" if opened else quoted("(")} {either(members)} ")"'
        case TaggedArguments():
            separator = lark.literal(syntax.separator)
            return either(values.members(root, values.tagged, separator) for root in roots or [{}])
        case _:
            return either(values.object(root, opened=opened) for root in roots or [{}])


def answer_grammar(lark: Lark, schema: Schema) -> str:
    """Required keys keep the schema's order, since a later value may build on an earlier one."""
    return _Values(lark, CallSyntax(), schema, keeps_order=True).of(schema.enforced)


def _is_free_text(node: Any) -> bool:
    """Whether it is any string, perhaps optional or in a list."""
    if not isinstance(node, Mapping):
        return False
    keywords = set(node) - _FREE_STRING
    if keywords == {"anyOf"}:
        return all(_is_free_text(each) or each == {"type": "null"} for each in node["anyOf"])
    if keywords == {"items"} and node.get("type") == "array":
        return _is_free_text(node["items"])
    return not keywords and node.get("type") in ("string", ["string", "null"])


class _Values:
    def __init__(
        self, lark: Lark, call: CallSyntax, schema: Schema, *, keeps_order: bool = False
    ) -> None:
        self._lark = lark
        self._syntax = syntax = call.arguments
        self._call_close = call.call_close
        self._keeps_order = keeps_order
        self._schema = schema
        self._rules: dict[str, str] = {}
        self._unbuilt: list[tuple[str, Any]] = []
        is_multiline = isinstance(syntax, JsonArguments) and syntax.multiline
        self._gap = r"/[ \n]{1,64}/?" if is_multiline else ""
        match syntax:
            case JsonArguments():
                comma, colon = "," if is_multiline else syntax.comma, syntax.colon
            case BraceArguments():
                comma, colon = ",", ":"
            case _:
                comma, colon = ", ", ": "
        self._separators = comma, colon
        self._comma = f"{lark.literal(comma)} {self._gap}"
        self._colon = lark.literal(colon)
        self._is_json = isinstance(syntax, JsonArguments | TaggedArguments) and not is_multiline

    def of(self, node: Any) -> str:
        if self._is_json and not self._needs_our_rules(node):
            return self._lark.json(self._schema.standalone(node), *self._separators)
        key = to_json(node)
        if key not in self._rules:  # Named before it is built, since it may contain itself.
            self._rules[key] = self._lark.new_name()
            self._unbuilt.append((self._rules[key], node))
            if len(self._unbuilt) == 1:  # In a loop, since references can lead a long way.
                self._build_all()
        return self._rules[key]

    def _build_all(self) -> None:
        for name, node in self._unbuilt:
            options = alternatives(self._schema.enforced, node)
            self._lark.define(name, either(map(self._simple, options)))
        self._unbuilt.clear()

    def _needs_our_rules(self, node: Any) -> bool:
        if _is_free_text(node):
            return not has_unicode_escapes() and not self._keeps_order
        if not isinstance(node, dict) or not _BEYOND_OUR_RULES.isdisjoint(node):
            return False
        parts = self._schema.reachable_from(node)
        return any(self._has_free_order(part) for part in parts)

    def _has_free_order(self, node: Node) -> bool:
        names = node.get("properties", {}).keys()
        if self._keeps_order:
            return len(names) > 1 and not names <= set(node.get("required", ()))
        return bool(names)

    def keyword(self, key: str, node: Any) -> str:
        return f'{key} "=" {self.of(node)}'

    def object(self, node: Node, *, opened: bool = False) -> str:
        syntax = self._syntax
        quotes = ['"', "'"] if isinstance(syntax, PythonArguments) else ['"']
        quotes = ["", syntax.quote] if isinstance(syntax, BraceArguments) else quotes

        def member(key: str, value: Any) -> str:
            return f"{key} {self._colon} {self.of(value)}"

        members = self.members(node, member, quotes=quotes)
        return f'{"" if opened else quoted("{")} {self._gap} {members} {self._gap} "}}"'

    def members(
        self,
        node: Node,
        member: Callable[[str, Any], str],
        separator: str | None = None,
        *,
        quotes: Sequence[str] = ("",),
    ) -> str:
        """Each property at most once, with all that are required, and others if it takes them."""
        lark = self._lark
        separator = self._comma if separator is None else separator
        other = _other_properties(node)
        required = node.get("required", ())
        properties = dict.fromkeys(required, other) | node.get("properties", {})
        allowed = [
            name
            for name in {**node.get("properties", {}), **properties}
            if properties[name] is not False
        ]
        names = sorted(allowed, key=lambda name: name not in required)
        items = [
            lark.rule(member(either(self._key(n, q) for q in quotes), properties[n])) for n in names
        ]
        extra = []
        if other is not False:
            extra = [
                lark.rule(member(either(self._other_key(properties, q) for q in quotes), other))
            ]
        if len(items) > _MOST_TRACKED or not items:
            item = lark.rule(either(items + extra)) if items or extra else ""
            return optional(f"{item} ({separator} {item})*") if item else ""
        needed = sum(name in required for name in names)
        first, more = lark.new_name(), lark.new_name()
        options = [f"{item} {more}::_" for item in extra]
        for bit, item in enumerate(items):
            before = min(bit, needed) - 1
            # A small model that may open an inner object first opens one after another, for ever.
            waits = bit < needed or self._schema.may_recur_in(properties[names[bit]])
            condition = f"bit_clear({bit})"
            if self._keeps_order and waits and before >= 0:
                condition = f"and({condition}, bit_set({before}))"
            options.append(f"{item} {more}::set_bit({bit}) %if {condition}")
        lark.define(f"{first}::_", "\n  | ".join(options))
        go_on = f"{separator} {first}::_" + (
            "" if extra else f" %if not(is_ones([0:{len(items)}]))"
        )
        end = f'"" %if is_ones([0:{needed}])' if needed else '""'
        lark.define(f"{more}::_", f"{go_on}\n  | {end}")
        return f"{first}::0x0" if needed else optional(f"{first}::0x0")

    def _key(self, name: str, quote: str) -> str:
        return self._lark.literal(quote + _spelling(name, quote) + quote)

    def _other_key(self, named: Collection[str], quote: str) -> str:
        lark, keys = self._lark, [_spelling(name, quote) for name in named]
        ends = _KEY_ENDS.get(quote) or _KEY_ENDS[type(self._syntax)]
        escapes = r"|\\[\x22'\\]|\\u[0-9a-fA-F]{4}" if quote in _KEY_ENDS else ""
        # With the NUL, a key that goes on past a named one parts from it too.
        parting = lark.parting_from([f"{key}\0" for key in keys], ends, f"([^{ends}]{escapes})*")
        shorter = {key[:at] for key in keys for at in range(1, len(key))}.difference(keys)
        key = lark.rule(either([parting, *map(lark.literal, sorted(shorter))]))
        return f"{lark.literal(quote)} {key} {lark.literal(quote)}"

    def tagged(self, key: str, node: Any) -> str:
        lark, syntax = self._lark, self._syntax
        assert isinstance(syntax, TaggedArguments)
        closer = syntax.value_close.strip()
        options = alternatives(self._schema.enforced, node)
        strings = [option for option in options if option["type"] == "string"]
        others = [option for option in options if option["type"] != "string"]
        forms = [
            lark.literal(syntax.string_open + option["const"] + syntax.value_close)
            if "const" in option
            else f"{lark.literal(syntax.string_open)} {lark.until(closer)} "
            + f"{self._after_false_close(syntax)} "
            + lark.literal(syntax.value_close.partition(closer)[2])
            for option in strings
        ]
        takes_any_text = any("const" not in option for option in strings)
        if others and not (takes_any_text and syntax.string_open == syntax.json_open):
            # Some templates print these the way Python does, and their models have learnt it.
            words = {"boolean": ["True", "False"], "null": ["None"]}
            plain = [w for o in others if "const" not in o for w in words.get(o["type"], ())]
            value = self.of({"anyOf": others} if strings else node)
            values = either([value, *map(lark.literal, plain)])
            forms.append(
                f"{lark.literal(syntax.json_open)} {values} {lark.literal(syntax.value_close)}"
            )
        return f"{lark.literal(syntax.key_open)} {key} {either(forms)}"

    def _after_false_close(self, syntax: TaggedArguments) -> str:
        """A closing tag is part of a string, unless a parameter or the call's end follows it."""
        lark, closer = self._lark, syntax.value_close.strip()
        followers = [
            text.strip() for text in (syntax.separator + syntax.key_open, self._call_close, closer)
        ]
        more = f"{lark.parting_from(list(filter(None, followers)), _SPACE)} {lark.until(closer)}"
        return lark.rule(f"(/[{_SPACE}]/* {either([more, lark.literal(closer)])})*")

    def _simple(self, node: Node) -> str:
        lark, syntax = self._lark, self._syntax
        kind = node["type"]
        if "const" in node or kind in ("boolean", "null"):
            usual = [True, False] if kind == "boolean" else [None]
            values = [node["const"]] if "const" in node else usual
            forms = [write_literal(syntax, value) for value in values]
            if isinstance(syntax, PythonArguments) and kind == "string":
                forms.append(repr(node["const"]))
            if kind in ("boolean", "null") and isinstance(syntax, PythonArguments | BraceArguments):
                forms += [*map(to_json, values), *map(repr, values)]  # Models mix the spellings.
            return either(map(lark.literal, forms))
        if self._is_json and not _BEYOND_OUR_RULES.isdisjoint(node):
            return lark.json(self._schema.standalone(node), *self._separators)
        if kind == "object":
            return self.object(node)
        if kind == "array":
            return self._array(node)
        if kind == "string" and isinstance(syntax, BraceArguments):
            return f"{lark.literal(syntax.quote)} {lark.until(syntax.quote)}"
        is_free = kind == "string" and set(node) <= _FREE_STRING
        if is_free and not has_unicode_escapes():
            scalar = _DOUBLE_QUOTED
        else:
            scalar = lark.json(self._schema.standalone(node), *self._separators)
        return (
            either([scalar, _SINGLE_QUOTED]) if is_free and syntax == PythonArguments() else scalar
        )

    def _array(self, node: Node) -> str:
        items = node.get("items", True)
        if fixed := node.get("prefixItems") or (items if isinstance(items, list) else None):
            body = f" {self._comma} ".join(map(self.of, fixed))
        else:
            item, least, most = self.of(items), node.get("minItems", 0), node.get("maxItems")
            count = f"{{{max(0, least - 1)},{'' if most is None else most - 1}}}"
            body = (
                "" if most == 0 else item if most == 1 else f"{item} ({self._comma} {item}){count}"
            )
            body = body if least else optional(body)
        return f'"[" {self._gap} {body} {self._gap} "]"'


def _spelling(key: str, quote: str) -> str:
    return to_json(key)[1:-1] if quote in _KEY_ENDS else key


def _other_properties(node: Node) -> Any:
    """The schema of the keys that it does not name. Their patterns are checked afterwards."""
    other = node.get("additionalProperties", True)
    patterned = list(node.get("patternProperties", {}).values())
    return {"anyOf": patterned if other is False else [*patterned, other]} if patterned else other
