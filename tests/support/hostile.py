"""Inputs as a careless or hostile caller sends them. Each is made from its number alone."""

import copy
import json
import random

from langchain_core.exceptions import ModelError, OutputParserException

from langchain_localllm import ChatFormat, create_chat_completion
from tests.support.templates import THINKER

NAMED_ERRORS = (ModelError, OutputParserException)

_JUNK = [
    *(None, True, False, 0, -1, 1, 3, 0.01, 1e308, 2**63, -(10**30), 10**9, 70_000),
    *(
        "",
        "a",
        "#",
        "#/$defs/a",
        "#/properties/a",
        "\0",
        "\ud83d",
        "雪",
        "<|done|>",
        '"',
        "\n",
        "a" * 3000,
    ),
    *("string", "object", "array", "integer", "auto", "function", "{}", "[", "user", "tool"),
    *([], {}, [None], [[]], ["a", "a"], [{}], {"a": None}, {"type": "text"}, {"$ref": "#"}),
]
_KEYS = [
    "a",
    "b",
    "name",
    "type",
    "a b",
    "",
    "$ref",
    "properties",
    "x:y",
    "雪",
    '"',
    "<call>",
    "\n",
    "/",
]
_TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
_SCALAR_KEYWORDS = [
    *("minimum", "maximum", "exclusiveMinimum", "multipleOf", "minLength", "maxLength"),
    *("minItems", "maxItems", "const", "default", "minProperties", "maxProperties"),
    *("uniqueItems", "format", "description", "title", "enum", "required", "$id", "$schema"),
    *("$ref", "$anchor", "$dynamicRef", "dependentRequired", "x-guidance", "nullable"),
]
_NESTING_KEYWORDS = [
    *("items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames"),
    *("unevaluatedProperties",),
]
_PATTERN_PIECES = [
    *(
        "a",
        "b",
        ".",
        "[a-z]",
        "[^]",
        r"\d",
        r"\w",
        r"\p{L}",
        r"\1",
        r"\b",
        r"\0",
        r"\u{1F642}",
        "^",
        "$",
    ),
    *(
        "(",
        ")",
        "(?:",
        "(?=",
        "(?<n>",
        "|",
        "*",
        "+",
        "?",
        "{2}",
        "{3,}",
        "{999}",
        "{0,70000}",
        "/",
        "\\",
        "[",
    ),
]
_LARK_PIECES = [
    *(
        '"a"',
        '"b"',
        '""',
        "start",
        "r",
        "T",
        "(",
        ")",
        "|",
        "*",
        "+",
        "?",
        "{2,9999}",
        "~",
        "&",
        "[",
        "]",
    ),
    *(
        "<[257]>",
        "<[0-99999]>",
        "</s>",
        "%json {}",
        "%ignore",
        "%lark {",
        "}",
        "\n",
        "r::_",
        "%if",
        "@1",
    ),
]
_JINJA_PIECES = [
    *(
        "messages",
        "tools",
        "m",
        "s",
        "n.v",
        "'a'",
        "99999",
        "10**7",
        "[s, s]",
        "{'a': s}",
        "range(99999)",
    ),
    *("messages[0].content", "s[::-1]", "f(s)", "loop", "self", "none", "cycler(s)", "joiner(s)"),
]
_JINJA_OPERATIONS = [
    *(f"({{}} {sign} {{}})" for sign in ("+", "~", "*", "**", "%", "//", "in", "==", "or")),
    *(
        f"({{}} | {name})"
        for name in [
            "list",
            "upper",
            "tojson",
            "string",
            "sort",
            "unique",
            "length",
            "urlize",
            "wordwrap",
            "pprint",
            "sum",
        ]
    ),
    *(
        f"({{}} | {name}({{}}))"
        for name in [
            "join",
            "center",
            "indent",
            "batch",
            "slice",
            "format",
            "round",
            "truncate",
            "map",
            "attr",
        ]
    ),
    *(
        f"({{}}).{name}({{}})"
        for name in [
            "join",
            "split",
            "ljust",
            "zfill",
            "format",
            "encode",
            "translate",
            "strip",
            "to_bytes",
        ]
    ),
    *(
        "({}).replace({}, {})",
        "({})[{}]",
        "({}).__class__",
        "strftime_now({})",
        "raise_exception({})",
    ),
]
_JINJA_STATEMENTS = [
    *(
        "{{ @ }}",
        "{% set s = @ %}",
        "{% set n.v = @ %}",
        "{% if @ %}#{% endif %}",
        "{% for m in @ %}#{% endfor %}",
    ),
    *(
        "{% for a in range(99999) %}#{% endfor %}",
        "{% macro f(s) %}#{% endmacro %}",
        "{% set s %}#{% endset %}",
    ),
    *(
        "{% include @ %}",
        "{% for m in @ recursive %}{{ loop(@) }}{% endfor %}",
        "{% filter upper %}#{% endfilter %}",
    ),
    *("{% break %}", "{% extends @ %}", "{{ @", "<think></think>", "<tool_call>"),
]


def _pattern(rng):
    text = "".join(rng.choices(_PATTERN_PIECES, k=rng.randint(1, 6)))
    for _ in range(rng.choice([0, 0, 0, 1, 2, 4, 400])):
        text = f"({text}){rng.choice(['+', '*', '{99}', '', '{1,999}'])}"
    return text


def _schema(rng, depth=3):
    node = {"type": rng.choice([*_TYPES, rng.sample(_TYPES, 2)])} if rng.random() < 0.7 else {}
    for _ in range(rng.randint(0, 3)):
        kind = rng.randrange(7 if depth else 3)
        if kind == 0 and rng.random() < 0.1:
            node[rng.choice(_SCALAR_KEYWORDS)] = rng.choice(_JUNK)
        elif kind == 0:
            node[rng.choice(_SCALAR_KEYWORDS[:12])] = rng.choice([1, 2, 999, 10**6, 2**63])
        elif kind == 1:
            node["pattern"] = _pattern(rng)
        elif kind == 2:
            node["$ref"] = rng.choice(["#", "#/$defs/a", "#/$defs/b"])
        elif kind == 3:
            node[rng.choice(_NESTING_KEYWORDS)] = rng.choice([_schema(rng, depth - 1), False])
        elif kind == 4:
            branches = [_schema(rng, depth - 1) for _ in range(rng.randint(1, 3))]
            node[rng.choice(["anyOf", "oneOf", "allOf", "prefixItems"])] = branches
        elif kind == 5:
            node["patternProperties"] = {_pattern(rng): _schema(rng, depth - 1)}
        else:
            node |= _object(rng, depth - 1)
    return node


def _object(rng, depth):
    properties = {key: _schema(rng, depth) for key in rng.sample(_KEYS, rng.randint(0, 4))}
    return {"properties": properties, "required": [k for k in properties if rng.random() < 0.5]}


def _whole_schema(rng):
    root = {"type": "object", **_object(rng, 2), **(_schema(rng) if rng.random() < 0.3 else {})}
    return {**root, "$defs": {"a": _schema(rng), "b": _schema(rng)}}


def _spoilt(rng, value):
    """A copy in which one value, at any depth, is junk or missing."""
    holder = {"": copy.deepcopy(value)}
    parent, key = holder, ""
    while (
        isinstance(parent[key], dict | list)
        and parent[key]
        and (parent is holder or rng.random() < 0.75)
    ):
        parent = parent[key]
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
    if parent is not holder and rng.random() < 0.15:
        del parent[key]
    else:
        parent[key] = rng.choice(_JUNK)
    return holder[""]


def _tool(rng):
    name = rng.choice(["f", "f", "g", "a.b:c", "雪 x", '"', "<call>"])
    return {"type": "function", "function": {"name": name, "parameters": _whole_schema(rng)}}


def _expression(rng, depth):
    if not depth or rng.random() < 0.3:
        return rng.choice(_JINJA_PIECES)
    return rng.choice(_JINJA_OPERATIONS).format(*(_expression(rng, depth - 1) for _ in range(3)))


def _statements(rng, depth):
    text = "".join(rng.choices(_JINJA_STATEMENTS, k=rng.randint(1, 3))) if depth else ""
    return "".join(
        _expression(rng, 2) if sign == "@" else _statements(rng, depth - 1) if sign == "#" else sign
        for sign in text
    )


def send_schema(rng, chat):
    chat.with_structured_output(_whole_schema(rng)).invoke("Hi")


def send_tools(rng, chat):
    tools = [_tool(rng) for _ in range(rng.randint(1, 2))]
    tools = [_spoilt(rng, one) for one in tools] if rng.random() < 0.3 else tools
    bound = chat.bind_tools(tools, tool_choice=rng.choice([None, "any"]))
    list(bound.stream("Hi", stream_tool_calls=True))


def send_grammar(rng, chat):
    def body():
        pieces = [*_LARK_PIECES, f"/{_pattern(rng)}/", f"%json {json.dumps(_whole_schema(rng))}"]
        text = " ".join(
            rng.choices(pieces, [9] * 6 + [1] * (len(pieces) - 8) + [9, 5], k=rng.randint(1, 4))
        )
        count = rng.choice([0, 0, 0, 3, 20, 5000])
        return rng.choice(["(" * count + text + ")" * count, text + rng.choice("*+?") * count])

    count = rng.choice([1, 30, 900, 5000])
    link = rng.choice(['{0}{1}: "a" {0}{2}', "{0}{1}: {0}{2} {0}{2}", '{0}{1}: {0}{2}* | "a"'])
    name = rng.choice("rT")
    chain = "\n".join(link.format(name, n, n + 1) for n in range(count))
    options = [
        {"regex": _pattern(rng)},
        {"grammar": f"start: {body()}\nr: {body()}\nT: {body()}"},
        {"grammar": f"root ::= {body()}\nr ::= {body()}"},
        {"grammar": f'start: {name}0\n{chain}\n{name}{count}: "b"'},
        {"grammar": f'root: r0\n{chain.replace("T", "r")}\nr{count}: "b"'.replace(":", " ::=")},
    ]
    chat.invoke("Hi", **rng.choice(options))


def send_template(rng, chat):
    start = "{% set s, n = 'ab' * " + rng.choice(["1", "10**5", "10**7"]) + ", namespace(v='a') %}"
    own = _statements(rng, 3)
    found = ChatFormat.from_template(start + rng.choice([own, THINKER + own]))
    found.parse(found.call_example, prompt=found.render(["Hi"], [_tool(rng)]))


def send_request(rng, chat):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": "Hi", "name": "ann"},
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning": "Hm."},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "ok"}]},
    ]
    function = {
        "name": "f",
        "description": "d",
        "parameters": {"properties": {"a": {"type": "integer"}}},
    }
    fields = {
        "tools": [{"type": "function", "function": function}],
        "functions": [function],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {
            "type": "json_schema",
            "json_schema": {"schema": function["parameters"]},
        },
        "stream_options": {"include_usage": True},
        "logit_bias": {"5": 1},
        "chat_template_kwargs": {"enable_thinking": True},
        "stop_on_repetition": {"repeats": 2},
        "stop": ["x"],
        **dict.fromkeys(
            ["n", "seed", "top_logprobs", "top_k", "reasoning_budget", "min_tokens", "best_of"], 2
        ),
        **dict.fromkeys(
            ["temperature", "top_p", "frequency_penalty", "dry_multiplier", "repetition_penalty"],
            0.5,
        ),
        **dict.fromkeys(
            ["stream", "logprobs", "parallel_tool_calls", "continue_final_message"], True
        ),
    }
    request = {"messages": messages, **{name: fields[name] for name in rng.sample(list(fields), 4)}}
    for _ in range(rng.randint(1, 2)):
        request = _spoilt(rng, request) if request else request
    list(create_chat_completion(chat, **request))


SENDERS = [send_schema, send_tools, send_grammar, send_template, send_request]


def send(number, chat):
    """Whether it was answered. It may be refused, but only by name."""
    try:
        SENDERS[number % len(SENDERS)](random.Random(number), chat)
    except NAMED_ERRORS as error:
        assert "engine" not in str(error)[:12], error
        return False
    return True
