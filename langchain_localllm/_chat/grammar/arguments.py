"""The grammar of a tool's arguments, from its schema, in each syntax.

Parameters may come in any order. With a fixed one, a model that begins with a later parameter
would lose the optional ones before it.
"""

from collections.abc import Callable, Mapping
from typing import Any

from ..call_writer import to_json, write_literal
from ..schema.schema import Node, Schema, resolve
from ..syntax import ArgumentSyntax, BraceArguments, JsonArguments, PythonArguments, TaggedArguments
from .lark import Lark, either, has_unicode_escapes, optional, quoted

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MOST_TRACKED = 64  # llguidance remembers the parameters seen in the bits of one word.
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_ANNOTATIONS = {"title", "description", "$schema", "examples"}
_BARE_KEY = r"/[^\s:=,(){}\[\]\x22'<>]+/"
_SINGLE_QUOTED = r"/'([^'\\\n]|\\[\\'\x22nrt])*'/"
_FREE_STRING = {"type", "default", *_ANNOTATIONS}
# A character as \uXXXX is either no surrogate, or a whole pair.
_DOUBLE_QUOTED = (
    r"/\x22([^\x22\\\x00-\x1f]|\\[\x22\\\/bfnrt]|\\u(?i:[0-9a-ce-f][0-9a-f]{3}|d[0-7][0-9a-f]{2})"
    r"|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2}))*\x22/"
)


def argument_grammar(lark: Lark, syntax: ArgumentSyntax, schema: Schema, opened: bool) -> str:
    """With `opened`, the first bracket has been matched already."""
    values = _Values(lark, syntax, schema)
    root = schema.enforced
    match syntax:
        case PythonArguments():
            members = values.members(root, lambda key, node: f'{key} "=" {values.of(node)}')
            return f'{"" if opened else quoted("(")} {members} ")"'
        case TaggedArguments():
            return values.members(root, values.tagged, lark.literal(syntax.separator))
        case JsonArguments(multiline=False) if not opened and not _is_plain_object(root):
            return lark.json(root, syntax.comma, syntax.colon)
        case _:
            return values.object(root, opened=opened)


def _is_plain_object(node: Node) -> bool:
    is_closed = node.get("additionalProperties") is False
    is_small = len(node.get("properties", ())) <= _MOST_TRACKED
    return is_closed and is_small and set(node) <= _PLAIN_OBJECT | _ANNOTATIONS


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
    def __init__(self, lark: Lark, syntax: ArgumentSyntax, schema: Schema) -> None:
        self._lark = lark
        self._syntax = syntax
        self._schema = schema
        self._rules: dict[str, str] = {}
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
        if self._is_json and (has_unicode_escapes() or not _is_free_text(node)):
            return self._lark.json(self._schema.standalone(node), *self._separators)
        key = to_json(node)
        if key not in self._rules:  # Named before it is built, since it may contain itself.
            self._rules[key] = self._lark.new_name()
            options = (self._simple(option) for option in self._options(node))
            self._lark.define(self._rules[key], either(options))
        return self._rules[key]

    def object(self, node: Node, *, opened: bool = False) -> str:
        def member(key: str, value: Any) -> str:
            quotes = {BraceArguments: [""], PythonArguments: ['"', "'"]}.get(
                type(self._syntax), ['"']
            )
            name = either(f"{quote} {key} {quote}" for quote in map(self._lark.literal, quotes))
            return f"{name} {self._colon} {self.of(value)}"

        members = self.members(node, member, in_quotes=True)
        return f'{"" if opened else quoted("{")} {self._gap} {members} {self._gap} "}}"'

    def members(
        self,
        node: Node,
        member: Callable[[str, Any], str],
        separator: str | None = None,
        *,
        in_quotes: bool = False,
    ) -> str:
        """Each property at most once and in any order, with all that are required."""
        lark = self._lark
        separator = self._comma if separator is None else separator
        escapes = in_quotes and not isinstance(self._syntax, BraceArguments)
        properties = {k: v for k, v in node.get("properties", {}).items() if v is not False}
        required = [name for name in node.get("required", ()) if name in properties]
        names = [*required, *(name for name in properties if name not in required)]
        items = [
            member(lark.literal(to_json(name)[1:-1] if escapes else name), properties[name])
            for name in names
        ]
        if len(items) > _MOST_TRACKED or not items:
            if not items and (other := node.get("additionalProperties", True)) is not False:
                items = [member(r"/[^\x22'\\\n]+/" if escapes else _BARE_KEY, other)]
            item = items and lark.rule(either(items))
            return optional(f"{item} ({separator} {item})*") if item else ""
        first, more = lark.new_name(), lark.new_name()
        options = [
            f"{lark.rule(item)} {more}::set_bit({bit}) %if bit_clear({bit})"
            for bit, item in enumerate(items)
        ]
        lark.define(f"{first}::_", "\n  | ".join(options))
        go_on = f"{separator} {first}::_ %if not(is_ones([0:{len(items)}]))"
        end = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        lark.define(f"{more}::_", f"{go_on}\n  | {end}")
        return f"{first}::0x0" if required else optional(f"{first}::0x0")

    def tagged(self, key: str, node: Any) -> str:
        lark, syntax = self._lark, self._syntax
        assert isinstance(syntax, TaggedArguments)
        closer = syntax.value_close.strip()
        options = self._options(node)
        strings = [option for option in options if option["type"] == "string"]
        others = [option for option in options if option["type"] != "string"]
        forms = [
            lark.literal(syntax.string_open + option["const"] + syntax.value_close)
            if "const" in option
            else f"{lark.literal(syntax.string_open)} {lark.until(closer)} "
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

    def _options(self, node: Any, seen: tuple[str, ...] = ()) -> list[Node]:
        """The schema as alternatives that have one type each and no references or unions."""
        node = dict(node) if isinstance(node, Mapping) else {}
        if reference := node.pop("$ref", None):
            target = resolve(self._schema.enforced, reference)
            merged = {**target, **node} if isinstance(target, Mapping) else node
            return [] if reference in seen else self._options(merged, (*seen, reference))
        if parts := node.pop("allOf", None):
            return self._options({**self._merged(parts, seen), **node}, seen)
        if branches := node.pop("anyOf", None) or node.pop("oneOf", None):
            merged_branches = [{**node, **b} if isinstance(b, Mapping) else node for b in branches]
            return [option for branch in merged_branches for option in self._options(branch, seen)]
        if "const" in node or "enum" in node:
            constants = [node["const"]] if "const" in node else node["enum"]
            return [{"type": _type_of(value), "const": value} for value in constants]
        types = node.get("type") or ("object" if "properties" in node else _TYPES)
        return [{**node, "type": kind} for kind in ([types] if isinstance(types, str) else types)]

    def _merged(self, parts: list[Any], seen: tuple[str, ...]) -> Node:
        if len(parts) == 1 and isinstance(parts[0], Mapping):
            return dict(parts[0])
        merged: Node = {}
        for options in (self._options(part, seen) for part in parts):
            if len(options) == 1:
                properties = {**merged.get("properties", {}), **options[0].get("properties", {})}
                required = [*merged.get("required", ()), *options[0].get("required", ())]
                merged |= {**options[0], "properties": properties, "required": required}
        return merged

    def _simple(self, node: Node) -> str:
        lark, syntax = self._lark, self._syntax
        kind = node["type"]
        if "const" in node or kind in ("boolean", "null"):
            usual = [True, False] if kind == "boolean" else [None]
            values = [node["const"]] if "const" in node else usual
            forms = [write_literal(syntax, value) for value in values]
            if isinstance(syntax, PythonArguments) and kind == "string":
                forms.append(repr(node["const"]))
            if isinstance(syntax, BraceArguments) and kind == "null":
                forms.append("None")  # What Gemma's template prints.
            return either(map(lark.literal, forms))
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
            scalar = lark.json(self._schema.standalone(node))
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


def _type_of(value: Any) -> str:
    kinds = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return kinds.get(type(value), "number")
