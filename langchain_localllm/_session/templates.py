"""Chooses a chat model's template, and probes each one once."""

from pathlib import Path
from typing import cast

from langchain_localllm._chat.formats.styles import STYLES
from langchain_localllm._chat.formatter import Formatter
from langchain_localllm._common.checks import read_text

from .streams import LeasedModel


def template_text(template: str | Path) -> str:
    """Return Jinja text or a style's name unchanged, or else the contents of the named file."""
    if isinstance(template, str) and (template in STYLES or "{{" in template or "{%" in template):
        return template
    if not Path(template).expanduser().is_file():
        raise ValueError(
            f"{str(template)!r} is not Jinja text, a file, or one of: {', '.join(STYLES)}."
        )
    if not (text := read_text(Path(template))).strip():
        raise ValueError(f"{template} is empty. Save the template in it.")
    return text


def formatter_for(model: LeasedModel, template: str | None, tool_format: str | None) -> Formatter:
    """Return the formatter of `template`, or else of the model's own. It is kept with the model."""
    info, cache, key = model.info, model.lease.cache, (Formatter, template, tool_format)
    if formatter := cast(Formatter | None, cache.get(key)):
        return formatter
    templates = template or info.chat_templates or (tool_format in STYLES and tool_format)
    if not templates:
        raise ValueError(
            "This model has no chat template. Pass `chat_template`: Jinja text, its file, or "
            f"one of {', '.join(STYLES)}. For plain completion, use an LLM class."
        )
    bos, eos = info.vocabulary.bos_token, info.vocabulary.eos_token
    formatter = cache[key] = Formatter(templates, bos, eos, tool_format, info)
    return formatter
