"""Real chat templates from CHAT_TEMPLATES_DIR, and small ones of our own."""

import os
from functools import cache
from pathlib import Path

import pytest

from langchain_localllm import ChatFormat
from tests.support.scripted import BOS, EOS

_FOLDER = os.environ.get("CHAT_TEMPLATES_DIR")
NAMES = sorted(path.stem for path in Path(_FOLDER).glob("*.jinja")) if _FOLDER else []

needs_templates = pytest.mark.skipif(not NAMES, reason="CHAT_TEMPLATES_DIR is not set")


def source(name):
    if name not in NAMES:
        pytest.skip(f"CHAT_TEMPLATES_DIR has no {name}")
    return (Path(_FOLDER) / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def chat_format(name):
    return ChatFormat.from_template(source(name), BOS, EOS)


def made_up(calls, before="", after=""):
    """A template that no model has. `calls` writes `c`, the function of each call."""
    return (
        "{% if tools %}<|tools|>{{ tools | tojson }}<|done|>{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<ponder>{{ m.reasoning_content }}</ponder>{% endif %}"
        "{{ m.content }}"
        f"{{% if m.tool_calls %}}{before}"
        f"{{% for call in m.tool_calls %}}{{% set c = call.function %}}{calls}{{% endfor %}}"
        f"{after}{{% endif %}}<|done|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|turn|>assistant\n"
        "{% if enable_thinking is false %}<ponder></ponder>{% endif %}{% endif %}"
    )


THINKER = made_up('<call>{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}</call>')
