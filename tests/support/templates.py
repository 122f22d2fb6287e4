"""Real chat templates from CHAT_TEMPLATES_DIR, and small ones of our own."""

import os
from functools import cache
from pathlib import Path

import pytest

from langchain_localllm import ChatFormat
from tests.support.scripted import BOS, EOS

_FOLDER = os.environ.get("CHAT_TEMPLATES_DIR")
_PATHS = {path.stem: path for path in Path(_FOLDER).rglob("*.jinja")} if _FOLDER else {}
NAMES = sorted(_PATHS)
NEWER = ["Kimi-K3", "muse-glimmer", "thinkingmachines-Inkling", "MiniMax-M3", "IFM-K2-Horizon"]

needs_templates = pytest.mark.skipif(not NAMES, reason="CHAT_TEMPLATES_DIR is not set")


def source(name):
    if name not in NAMES:
        pytest.skip(f"CHAT_TEMPLATES_DIR has no {name}")
    return _PATHS[name].read_text(encoding="utf-8")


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


_EACH = "{% for k, v in c.arguments.items() %}"
_VALUE = "{{ v if v is string else v | tojson }}"
_XML = (
    "{% macro xml(v) %}{% if v is mapping %}"
    "{% for k, x in v.items() %}<{{ k }}>{{ xml(x) }}</{{ k }}>{% endfor %}"
    "{% elif v is string %}{{ v }}"
    "{% elif v is iterable %}{% for x in v %}<li>{{ xml(x) }}</li>{% endfor %}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
# Features of the newest real templates, in other combinations than those have.
UNSEEN_TAGS = {
    "nested elements": _XML + made_up('<run tool="{{ c.name }}">{{ xml(c.arguments) }}</run>'),
    "elements of JSON, named call": made_up(
        "<{{ c.name }}>\n" + _EACH + "<{{ k }}>" + _VALUE + "</{{ k }}>\n{% endfor %}"
        "</{{ c.name }}>",
        before="<|acts|>",
        after="<|/acts|>",
    ),
    "namespaced parameters": made_up(
        '<|ns|><use tool="{{ c.name }}">' + _EACH + '<|ns|><arg name="{{ k }}">'
        f"{_VALUE}<|ns|></arg>{{% endfor %}}<|ns|></use>"
    ),
    "name in a header": made_up(
        '<|to|>{{ c.name }}<|body|>{"fn": "{{ c.name }}", "in": {{ c.arguments | tojson }}}'
    ),
}

THINKER = made_up('<call>{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}</call>')
