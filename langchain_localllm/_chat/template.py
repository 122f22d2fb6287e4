"""A model's Jinja chat template, run in a sandbox with what template authors expect to find."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._chat.guard import ESCAPE
from langchain_localllm._chat.sandbox import RunawayTemplateError, Sandbox

_GUARD_IN_ASCII = json.dumps(ESCAPE).strip('"')
_JSON_ESCAPE = re.compile(r"\\(?:u....|.)")


class RenderError(ModelInvalidRequestError):
    """The template refused its input, or failed on it."""


class Template:
    def __init__(self, source: str, bos_token: str, eos_token: str) -> None:
        self.source = source.removeprefix("\ufeff")
        self.eos_token = eos_token
        self._tokens = {"bos_token": bos_token, "eos_token": eos_token}
        try:
            self._compiled = _environment().compile_bounded(self.source)
        except TemplateSyntaxError as error:
            raise ModelInvalidRequestError(
                f"Line {error.lineno} of the chat template is not valid Jinja: {error.message} "
                "Correct it, or pass another `chat_template`."
            ) from None

    def reads(self, variable: str) -> bool:
        return any(
            re.search(rf"(?<![\w.'\"<|/]){re.escape(variable)}\b", code)
            for code in re.findall(r"\{[{%].*?[%}]\}", self.source, re.DOTALL)
        )

    def render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        given = {**self._tokens, **variables, "messages": messages}
        try:
            return Sandbox.render_bounded(self._compiled, given)
        except RunawayTemplateError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RenderError(
                f"The chat template cannot render these messages: {error}. "
                "Change them, or pass another `chat_template`."
            ) from error


class _GenerationTag(Extension):
    """Marks the tokens to train on. It has no effect on the text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    text = json.dumps(value, ensure_ascii=ensure_ascii, default=str, **options)
    if ensure_ascii:
        return _JSON_ESCAPE.sub(
            lambda match: ESCAPE if match[0] == _GUARD_IN_ASCII else match[0], text
        )
    return text


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


@cache
def _environment() -> Sandbox:
    environment = Sandbox(
        {"tojson": _to_json},
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[loopcontrols, _GenerationTag],
    )
    environment.globals["raise_exception"] = _raise
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment
