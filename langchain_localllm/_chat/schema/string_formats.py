"""Patterns for a string's `format`. Each accepts all that the validators of tools accept."""

from collections.abc import Mapping
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from .nodes import map_subschemas, subschemas

_DAY = "(0[1-9]|[12][0-9])"
_DATE = f"[0-9]{{4}}-(02-{_DAY}|(0[469]|11)-({_DAY}|30)|(0[13578]|1[02])-({_DAY}|3[01]))"
_MINUTES = "([01][0-9]|2[0-3]):[0-5][0-9]"
_SECONDS = ":([0-5][0-9]|60)"
_LOCAL_TIME = f"{_MINUTES}({_SECONDS}([.,][0-9]+)?)?"
_TIME = f"{_LOCAL_TIME}([Zz]|[-+][0-2][0-9](:?[0-5][0-9])?)?"
_HAS_ZONE = ":.*[-+Zz]"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"

FIXED_FORMATS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}[Tt]{_MINUTES}{_SECONDS}([.][0-9]+)?([Zz]|[-+]{_MINUTES})$",
    "iso-date-time": f"^{_DATE}([Tt _]{_TIME})?$",
    "date-time-local": f"^{_DATE}([Tt _]{_LOCAL_TIME})?$",
    "uuid": f"^(urn:uuid:|[{{])?{_HEX}{{8}}(-?{_HEX}{{4}}){{3}}-?{_HEX}{{12}}[}}]?$",
    "ipv4": f"^{_BYTE}([.]{_BYTE}){{3}}$",
}
"""Patterns of the formats that a grammar enforces."""

# In a grammar, a rule such as "has an @" would keep a model writing until it wrote one.
CHECKED_FORMATS = {
    **FIXED_FORMATS,
    "date": f"^{_DATE}([Tt _]00:00(:00([.]0+)?)?[Zz]?)?$",
    "email": r"\S@\S",
    "uri": r"^\s*[a-zA-Z][a-zA-Z0-9+.-]*:",
    "ipv6": r"^[0-9a-fA-F]*:[0-9a-fA-F:.]+(%.+)?$",
    "hostname": r"^[^\s/]+$",
    "uri-template": r"^([^{}]|\{[^{}]+\})*+$",
    "json-pointer": "^(/|$)",
}
"""Patterns of the formats that validation checks."""


class ZoneAwareGenerator(GenerateJsonSchema):
    """Pydantic's schema generator, extended to say whether a datetime must have a time zone."""

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        rules = {"naive": {"format": "date-time-local"}, "aware": {"pattern": _HAS_ZONE}}
        return {**super().datetime_schema(schema), **rules.get(schema.get("tz_constraint"), {})}


def has_zone_rule(schema: dict[str, Any]) -> bool:
    """Whether `ZoneAwareGenerator` has added a rule, which LangChain's conversion would lose."""
    return any(
        node.get("format") == "date-time-local" or node.get("pattern") == _HAS_ZONE
        for node in subschemas(schema)
    )


def with_optional_zones(node: Any, _keyword: str = "") -> Any:
    """Rename `date-time` to `iso-date-time`: Python's datetime needs no zone, unlike RFC 3339's."""
    result = map_subschemas(node, with_optional_zones)
    if isinstance(result, dict) and result.get("format") == "date-time":
        result["format"] = "iso-date-time"
    return result


def is_from_pydantic(schema: Mapping[str, Any]) -> bool:
    """Whether a dict is a class's schema, as `create_agent` and OpenAI's client pass them on.

    Pydantic names no draft, and gives a title to each class and to each date or list of dates.
    """
    properties = [
        value
        for node in subschemas(dict(schema))
        if isinstance(node.get("properties"), dict)
        for value in node["properties"].values()
        if any(part.get("format") == "date-time" for part in subschemas(value))
    ]
    return "$schema" not in schema and bool(properties) and all("title" in p for p in properties)
