"""A JSON Schema of a tool or an answer, checked and ready for grammars and validation."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from copy import copy
from functools import lru_cache
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

from .dialects import to_draft_2020
from .nodes import Node, resolve, subschemas, without_nulls
from .quotes import QUOTE_FORMAT
from .shapes import Catalog


class Schema:
    def __init__(self, source: Node) -> None:
        # jsonschema is slow to import.
        from .validation import Validator, check_schema

        self.source = source
        draft = str(source.get("$schema"))
        root = _with_targets_as_definitions(to_draft_2020(source, draft), draft)
        check_schema(root)
        self._validator = Validator(root)
        self.shape = Catalog(root).shape([root])
        self.has_quotes = any(node.get("format") == QUOTE_FORMAT for node in subschemas(root))
        self._quotable: Sequence[str] | None = None

    @staticmethod
    def of(source: Mapping[str, Any]) -> Schema:
        try:
            return _cached(json.dumps(source, allow_nan=False))
        except (TypeError, ValueError, RecursionError) as error:
            raise ModelInvalidRequestError(f"A schema must be plain JSON: {error}") from None

    def quoting(self, texts: Sequence[str]) -> Schema:
        """Return a copy that accepts a `Quote` only if it stands in one of `texts`."""
        bound = copy(self)
        bound._quotable = texts
        return bound

    def problem_with(self, value: Any) -> str | None:
        """Return why `value` does not fit the schema, or None if it does."""
        return self._validator.problem_with(value, quotable=self._quotable)

    def accepts_property(self, key: str, value: Any) -> bool:
        """Whether `value` is valid under `key`. Branches that list the key decide, if any do."""
        forms = self.shape.of_type("object")
        naming = [form for form in forms if key in form.keys]
        return any(
            self._validator.problem_with(value, {"allOf": list(form.value_at(key).nodes)}) is None
            for form in naming or forms
        )


@lru_cache(maxsize=1024)
def _cached(source: str) -> Schema:
    return Schema(without_nulls(json.loads(source)))


def _with_targets_as_definitions(root: Node, draft: str) -> Node:
    """Return `root` with stray `$ref` targets, such as OpenAPI's components, put in `$defs`."""
    known, names = {id(node) for node in subschemas(root)}, dict[str, str]()
    unseen, moved = [root], {}
    while unseen:
        for node in subschemas(unseen.pop()):
            if not isinstance(reference := node.get("$ref"), str):
                continue
            if reference not in names and id(target := resolve(root, reference)) not in known:
                names[reference] = name = f"moved-{len(names)}"
                moved[name] = to_draft_2020(without_nulls(target), draft)
                unseen.append(moved[name])
            if reference in names:
                node["$ref"] = f"#/$defs/{names[reference]}"
    return {**root, "$defs": {**root.get("$defs", {}), **moved}} if moved else root
