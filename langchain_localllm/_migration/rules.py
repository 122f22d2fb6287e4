"""Rules that rename, convert or refuse other packages' arguments, and the code to apply them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from langchain_localllm._common.checks import set_once

Rule = Callable[[Any], Mapping[str, Any]]
"""Maps an old argument's value to our options. It must be idempotent."""


@dataclass(frozen=True)
class Renamed:
    name: str
    unset_at: Any = None

    def __call__(self, value: Any) -> dict[str, Any]:
        return {self.name: None if value == self.unset_at else value}


@dataclass(frozen=True)
class Refused:
    advice: str
    allowed: tuple[Any, ...] = ()
    """The values that are accepted, because they ask for what happens anyway."""

    def __call__(self, value: Any) -> dict[str, Any]:
        if value is not None and value not in self.allowed:
            raise ValueError(self.advice)
        return {}


def in_model_kwargs(name: str) -> Rule:
    return lambda value: {} if value is None else {"model_kwargs": {name: value}}


@dataclass(frozen=True)
class Aliases:
    rules: Mapping[str, Rule]
    bundles: Mapping[str, Callable[[Any, dict[str, Any]], Mapping[str, Any]]] = field(
        default_factory=dict
    )
    """Unpackers for arguments that hold several options, such as `pipeline_kwargs`. Each gets the
    options given by name and may pop some. Named options override bundles, as later bundles do."""
    lifts_model_kwargs: bool = False
    """Whether the old class took named options inside `model_kwargs` too."""

    def translate(self, values: Mapping[str, Any], fields: Collection[str]) -> dict[str, Any]:
        """Return the options that a constructor's arguments stand for. `fields` are our names."""
        named: dict[str, Any] = {}
        for name, value in self._flatten(values, fields):
            if name not in self.bundles:
                for option in self._apply(name, value).items():
                    set_once(named, *option)
        defaults: dict[str, Any] = {}
        for name, unpack in self.bundles.items():
            if values.get(name) is not None:
                defaults |= unpack(values[name], named)
        return {**defaults, **named}

    def _flatten(self, values: Mapping[str, Any], fields: Collection[str]) -> list[tuple[str, Any]]:
        inner = values.get("model_kwargs")
        if not self.lifts_model_kwargs or not isinstance(inner, Mapping):
            return list(values.items())
        lifted = {n: inner[n] for n in inner if n in self.rules or n in fields}
        lifted.pop("model_kwargs", None)  # sentence-transformers has one of its own.
        rest = {name: value for name, value in inner.items() if name not in lifted}
        outer = {**values, "model_kwargs": rest}
        if not rest and "model_kwargs" not in fields:  # As in a call, which has no such option.
            del outer["model_kwargs"]
        return [*outer.items(), *lifted.items()]

    def _apply(self, name: str, value: Any) -> Mapping[str, Any]:
        if name == "model_kwargs" and value is None:
            return {}
        try:
            return self.rules[name](value) if name in self.rules else {name: value}
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"`{name}` cannot be used here. {error}") from None
