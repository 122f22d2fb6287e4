"""The NAME=VALUE arguments that give a model its options."""

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])


def model_options(command: Command) -> Command:
    """Give a command the argument `options`, a dict of its NAME=VALUE arguments."""
    argument = click.argument(
        "options",
        nargs=-1,
        metavar="[NAME=VALUE]...",
        callback=lambda _ctx, _parameter, given: parse_options(given),
    )
    return argument(command)


def parse_options(given: Sequence[str]) -> dict[str, Any]:
    if wrong := [text for text in given if "=" not in text]:
        raise click.BadParameter(f"Write {wrong[0]!r} as name=value, such as n_ctx=4096.")
    return {name: _json_or_text(value) for name, value in (text.split("=", 1) for text in given)}


def _json_or_text(value: str) -> Any:
    try:
        return json.loads(value)
    except ValueError:
        return value
