"""Chooses a chat model's template, and probes each one once."""

from __future__ import annotations

import weakref
from pathlib import Path

from langchain_localllm._chat.conversation import Conversation
from langchain_localllm._chat.styles import STYLES
from langchain_localllm._models.options import read_text
from langchain_localllm._runtime.loaded import ModelFacts
from langchain_localllm._runtime.vocabulary import Vocabulary

_Key = tuple[str | None, str | None]
_conversations: weakref.WeakKeyDictionary[Vocabulary, dict[_Key, Conversation]]
_conversations = weakref.WeakKeyDictionary()


def template_text(template: str | Path) -> str:
    """Jinja text or a style's name as it is, and a file's contents."""
    if isinstance(template, str) and (template in STYLES or "{{" in template or "{%" in template):
        return template
    if not Path(template).expanduser().is_file():
        raise ValueError(
            f"{str(template)!r} is not Jinja text, a file, or one of: {', '.join(STYLES)}."
        )
    return read_text(Path(template))


def conversation_for(
    facts: ModelFacts, template: str | None, tool_format: str | None
) -> Conversation:
    vocabulary = facts.vocabulary
    known = _conversations.setdefault(vocabulary, {})
    if (template, tool_format) not in known:
        templates = {"default": template} if template else facts.chat_templates
        if not templates and tool_format in STYLES:
            templates = {"default": tool_format}
        if not templates:
            raise ValueError(
                "This model has no chat template. Pass `chat_template`: Jinja text, its file, or "
                f"one of {', '.join(STYLES)}. For plain completion, use an LLM class."
            )
        known[template, tool_format] = Conversation(
            templates, vocabulary.bos_token, vocabulary.eos_token, tool_format, vocabulary
        )
    return known[template, tool_format]
