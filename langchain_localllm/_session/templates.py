"""Chooses a chat model's template, and probes each one once."""

from __future__ import annotations

import weakref
from pathlib import Path

from langchain_localllm._chat.formats.styles import STYLES
from langchain_localllm._chat.formatter import Formatter
from langchain_localllm._common.checks import read_text
from langchain_localllm._runtime.loaded import ModelInfo
from langchain_localllm._runtime.vocabulary import Vocabulary

_Key = tuple[str | None, str | None]
_formatters: weakref.WeakKeyDictionary[Vocabulary, dict[_Key, Formatter]]
_formatters = weakref.WeakKeyDictionary()


def template_text(template: str | Path) -> str:
    """Jinja text or a style's name as it is, and a file's contents."""
    if isinstance(template, str) and (template in STYLES or "{{" in template or "{%" in template):
        return template
    if not Path(template).expanduser().is_file():
        raise ValueError(
            f"{str(template)!r} is not Jinja text, a file, or one of: {', '.join(STYLES)}."
        )
    if not (text := read_text(Path(template))).strip():
        raise ValueError(f"{template} is empty. Save the template in it.")
    return text


def formatter_for(info: ModelInfo, template: str | None, tool_format: str | None) -> Formatter:
    vocabulary = info.vocabulary
    known = _formatters.setdefault(vocabulary, {})
    if (template, tool_format) not in known:
        templates = template or info.chat_templates or (tool_format in STYLES and tool_format)
        if not templates:
            raise ValueError(
                "This model has no chat template. Pass `chat_template`: Jinja text, its file, or "
                f"one of {', '.join(STYLES)}. For plain completion, use an LLM class."
            )
        known[template, tool_format] = Formatter(
            templates, vocabulary.bos_token, vocabulary.eos_token, tool_format, info
        )
    return known[template, tool_format]
