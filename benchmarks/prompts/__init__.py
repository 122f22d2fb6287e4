"""The texts that the workloads send. All are model-written, and no test may use them.

Tune on `first` if you must. `second` only checks that a gain holds on other prompts.
"""

from dataclasses import dataclass
from importlib import import_module

NAMES = ("first", "second")


@dataclass(frozen=True)
class PromptSet:
    story: str
    """A request for more than 128 tokens."""
    topics: tuple[str, ...]
    """16 topics."""
    long_question: str
    """A template with {topic}."""
    short_question: str
    """A template with {topic}."""
    roles: tuple[str, ...]
    """One for the shared system prompt, then one for each of three agents."""
    introduction: str
    """A template with {role}."""
    rule: str
    """A template of about 25 tokens, with any of {number}, {role}, {topic}, {count}, {other}."""
    extraction: str
    """The system prompt for `records`."""
    schema: dict
    records: tuple[str, ...]
    rewrites: tuple[str, ...]
    """Requests to repeat a text with a small change: prose, code, and a list or table."""
    agent: str
    """The system prompt for `tools`."""
    tools: tuple[dict, ...]
    opening_request: str
    """Sent before the timing starts, so that the tools have been read."""
    requests: tuple[str, ...]


def load(name):
    return import_module(f"{__name__}.{name}").PROMPTS


def object_schema(**properties):
    """Return a schema that requires each property, given as a type's name or as a schema."""
    schemas = {k: {"type": v} if isinstance(v, str) else v for k, v in properties.items()}
    return {"type": "object", "properties": schemas, "required": list(schemas)}


def tool(name, description, /, **parameters):
    """Return a tool in OpenAI's shape."""
    function = {"name": name, "description": description, "parameters": object_schema(**parameters)}
    return {"type": "function", "function": function}
