"""The small conversations that probe a template, and helpers to compare their renderings."""

import re
from collections.abc import Sequence
from itertools import takewhile

from ..prompt.template import RenderError, Template
from ..schema.tools import ToolDefinition
from ..syntax import ATOM, MULTI_TOKEN_TAG
from ..turns import Call, Turn

# Placeholders: words that no template contains.
QUESTION, ANSWER, THOUGHT, RESULT, PURPOSE = "askq", "answerq", "thoughtq", "resultq", "useq"
FOLLOW_UP = "nextq"
ARGUMENTS = {"keyqa": "valueqa", "keyqb": "valueqb", "keyqc": 4711}
PROBE_CALLS = (Call("toolqa", ARGUMENTS, "idqaidqa7"), Call("toolqb", ARGUMENTS, "idqbidqb8"))

PROBE_TOOLS: list[ToolDefinition] = [
    {
        "type": "function",
        "function": {
            "name": call.name,
            "description": PURPOSE,
            "parameters": {
                "type": "object",
                "properties": {
                    key: {"type": "integer" if value == 4711 else "string", "description": "about"}
                    for key, value in call.arguments.items()
                },
                "required": list(call.arguments),
            },
        },
    }
    for call in PROBE_CALLS
]

_TAG_OR_ATOM = re.compile(f"{MULTI_TOKEN_TAG}|{ATOM.pattern}", re.DOTALL)


def render_conversation(
    template: Template, turns: Sequence[Turn], tools: Sequence[ToolDefinition], **variables: bool
) -> str:
    """Render a question followed by `turns`. Return "" if the template refuses them."""
    try:
        return template.render([Turn("user", QUESTION), *turns], tools, **variables)
    except RenderError:
        return ""


def render_reply(
    template: Template,
    *turns: Turn,
    tools: Sequence[ToolDefinition] = PROBE_TOOLS,
    **variables: bool,
) -> str:
    """Render from the question on. Without `turns`, the text ends with the generation prompt."""
    text = render_conversation(template, turns, tools, add_generation_prompt=not turns, **variables)
    return text[text.find(QUESTION) :]


def common_start(a: str, b: str) -> str:
    """Return the common prefix, without splitting a marker or a word."""
    return "".join(_shared(ATOM.findall(a), ATOM.findall(b)))


def common_end(a: str, b: str) -> str:
    """Return the common suffix, without splitting a marker, a word or a tag of several tokens."""
    return "".join(_shared(_TAG_OR_ATOM.findall(a)[::-1], _TAG_OR_ATOM.findall(b)[::-1])[::-1])


def _shared(a: list[str], b: list[str]) -> list[str]:
    return [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))]
