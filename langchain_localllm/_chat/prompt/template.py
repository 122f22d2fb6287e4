"""A model's Jinja chat template, run in a sandbox with the functions that transformers gives it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from langchain_core.exceptions import ModelInvalidRequestError

from ..call_writer import to_json
from ..schema.tools import ToolDefinition
from ..turns import Turn
from .escaping import ESCAPE, IMAGE, image_code
from .sandbox import RunawayTemplateError, Sandbox, reset_steps

_ESCAPE_IN_ASCII = json.dumps(ESCAPE).strip('"')
_LONGEST_SOURCE = 250_000
_JSON_ESCAPE = re.compile(r"\\(?:u....|.)")
# Templates read a message's reasoning under different keys.
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

Messages = list[dict[str, Any]]
ExtraInputs = Callable[[Messages, Sequence[ToolDefinition]], Mapping[str, Any]]
"""The variables that a template wants beside the usual ones, or instead of them."""


class RenderError(ModelInvalidRequestError):
    """The template refused its input, or failed on it."""


@dataclass(frozen=True)
class Template:
    """A compiled template, and the form in which it takes turns and tools."""

    source: str
    compiled: jinja2.Template
    special_tokens: Mapping[str, str]
    extra_inputs: ExtraInputs | None = None
    arguments_as_text: bool = False
    no_text: str | None = ""
    """The `content` of a turn that only has calls."""
    no_tools: tuple[()] | None = None
    text_as_parts: bool = False
    """Whether a message's content must be a list, as for some vision models."""
    needs_reasoning_field: bool = False
    """Whether each assistant message must have a reasoning field, even an empty one."""
    image_token: str = ""
    """The template's token for an image. Unset, an image stays in the text of its message."""

    @classmethod
    def compile(cls, source: str, bos_token: str, eos_token: str) -> Template:
        source = source.removeprefix("\ufeff")
        if len(source) > _LONGEST_SOURCE:
            raise ModelInvalidRequestError(
                f"`chat_template` has over {_LONGEST_SOURCE:,} characters. Pass a shorter one."
            )
        try:
            compiled = _environment().compile_bounded(source)
        except TemplateSyntaxError as error:
            raise ModelInvalidRequestError(
                f"Line {error.lineno} of the chat template is not valid Jinja: {error.message} "
                "Correct it, or pass another `chat_template`."
            ) from None
        except (SyntaxError, RecursionError, ValueError) as error:  # Python's own limits
            raise ModelInvalidRequestError(
                f"The chat template cannot be compiled ({error!s:.200}). Pass another."
            ) from None
        return cls(source, compiled, {"bos_token": bos_token, "eos_token": eos_token})

    def reads(self, variable: str) -> bool:
        """Whether the template's code mentions this variable."""
        return any(
            re.search(rf"(?<![\w.'\"<|/]){re.escape(variable)}\b", code)
            for code in re.findall(r"\{[{%].*?[%}]\}", self.source, re.DOTALL)
        )

    def render(
        self, turns: Sequence[Turn], tools: Sequence[ToolDefinition] = (), **variables: Any
    ) -> str:
        """Return the prompt's text. Raise `RenderError` if the template refuses or fails."""
        codes = [code for turn in turns for code in IMAGE.findall(turn.text)]
        if codes and self.image_token:
            with suppress(RenderError):
                text = self._render(turns, tools, variables, lists_images=True)
                first, *rest = text.split(self.image_token)
                if len(rest) == len(codes):
                    return first + "".join(map(str.__add__, codes, rest))
            # The template takes images in some roles only, so write its image markup as text.
            wrapped = self._around_image().replace("\\", r"\\").replace(self.image_token, r"\g<0>")
            turns = [replace(turn, text=IMAGE.sub(wrapped, turn.text)) for turn in turns]
        return self._render(turns, tools, variables, lists_images=False)

    def _around_image(self) -> str:
        """Return the image token with the markup that the template puts around it."""
        with suppress(RenderError):
            text = self._render([Turn("user", f"zqa{image_code(0)}zqb")], (), {}, lists_images=True)
            if found := re.search(f"zqa(.*{re.escape(self.image_token)}.*)zqb", text, re.DOTALL):
                return found[1]
        return self.image_token

    def _render(
        self,
        turns: Sequence[Turn],
        tools: Sequence[ToolDefinition],
        variables: Mapping[str, Any],
        *,
        lists_images: bool,
    ) -> str:
        messages = [self._message(turn) for turn in turns]
        for message, turn in zip(messages, turns, strict=True):
            if lists_images and IMAGE.search(turn.text):
                message["content"] = _parts_of(turn.text)
            elif self.text_as_parts:
                message["content"] = [{"type": "text", "text": turn.text}]
        inputs = {"messages": messages, "tools": list(tools) or self.no_tools}
        extra = self.extra_inputs(messages, tools) if self.extra_inputs else {}
        given = {**self.special_tokens, "add_generation_prompt": True, **inputs, **extra}
        reset_steps()
        try:
            return self.compiled.render({**given, **variables})
        except RunawayTemplateError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RenderError(
                f"The chat template cannot render these messages: {error}. "
                "Change them, or pass another `chat_template`."
            ) from error.with_traceback(None)

    def _message(self, turn: Turn) -> dict[str, Any]:
        message: dict[str, Any] = {"role": turn.role, "content": turn.text}
        if turn.name:
            message["name"] = turn.name
        if turn.call_id:
            message["tool_call_id"] = turn.call_id
        if turn.reasoning or (self.needs_reasoning_field and turn.role == "assistant"):
            message |= dict.fromkeys(_REASONING_KEYS, turn.reasoning)
        if turn.calls:
            message["content"] = turn.text or self.no_text
            write = to_json if self.arguments_as_text else dict
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": write(call.arguments)},
                }
                for call in turn.calls
            ]
        return message


def _parts_of(text: str) -> list[dict[str, str]]:
    parts = []
    for piece in IMAGE.split(text):
        parts += [{"type": "text", "text": piece}] if piece else []
        parts.append({"type": "image"})
    return parts[:-1]


class _GenerationTag(Extension):
    """The `{% generation %}` tag, which marks the tokens to train on and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    text = json.dumps(value, ensure_ascii=ensure_ascii, default=str, **options)
    if not ensure_ascii:
        return text
    return _JSON_ESCAPE.sub(lambda found: found[0].replace(_ESCAPE_IN_ASCII, ESCAPE), text)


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


def named_templates(text: str) -> dict[str, str]:
    """Return the templates by name, from Jinja text or from a repository's JSON file."""
    try:
        config = json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        if re.search(r'"chat_template"\s*:', text):
            raise ModelInvalidRequestError(
                "`chat_template` is JSON that is cut short or damaged."
            ) from None
        return {"default": text}
    match config:
        case {"chat_template": str(template)}:
            return {"default": template}
        case {"chat_template": [_, *_] as listed} if all(_is_named(one) for one in listed):
            return {one["name"]: one["template"] for one in listed}
    raise ModelInvalidRequestError(
        '`chat_template` is JSON without a "chat_template" in it. Give Jinja text, or its file.'
    )


def _is_named(entry: Any) -> bool:
    return isinstance(entry, dict) and all(
        isinstance(entry.get(k), str) for k in ("name", "template")
    )
