"""Calls as models really write them arrive as they were meant, and nothing else is a call."""

import pytest
from langchain_core.exceptions import ModelInvalidRequestError

from tests.support import templates
from tests.support.calls import (
    TOOLS,
    WEATHER,
    after_reasoning,
    as_written,
    calls_of,
    chat_on,
    parse_in_pieces,
    tool,
)
from tests.support.templates import THINKER
from tests.unit.test_tools import LIMA, OSLO, call, summed

QWEN, QWEN3, CODER = "Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "Qwen3-Coder"
GPT_OSS, GEMMA, LFM = "openai-gpt-oss-120b", "gemma4-e2b", "LFM2.5-Instruct"
BARE = '{"name": "get_weather", "arguments": {"city": "Oslo"}}'
TAGGED = "<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n</function>"
HARMONY = ' to=functions.get_weather <|constrain|>json<|message|>{"city": "Oslo"}'
TEXT, INT = {"type": "string"}, {"type": "integer"}
# One for each way of writing arguments.
EACH_SYNTAX = [
    QWEN,
    CODER,
    GEMMA,
    LFM,
    GPT_OSS,
    "GLM-4.6",
    "deepseek-ai-DeepSeek-V3.2",
    "CohereForAI-c4ai-command-r-plus-tool_use",
]


def replies(name, written, tools=(WEATHER,), **options):
    """The reply parsed whole and by characters, and invoked and streamed under the grammar."""
    found, template = templates.chat_format(name), templates.source(name)
    lead = after_reasoning(found)
    prompt = found.render(["Hi"], tools)
    fences = {"fenced_calls": options.get("fenced_calls", False)}
    yield found.parse(lead + written, tools, prompt, **fences)
    yield parse_in_pieces(found, lead + written, tools, prompt, **fences)
    for are_controls in (True, False):
        with chat_on(template, lead + written, are_controls=are_controls, max_tokens=400) as chat:
            bound = chat.bind_tools(tools, **options)
            yield bound.invoke("Hi")
            yield summed(bound.stream("Hi", stream_tool_calls=are_controls))


@pytest.mark.parametrize(
    ("name", "written", "text"),
    [
        (CODER, TAGGED + "\n</tool_call>", ""),
        (CODER, TAGGED, ""),
        (CODER, f"I will look.\n\n{TAGGED}\n</tool_call>", "I will look."),
        ("Qwen3.5-4B", TAGGED + "\n</tool_call>", ""),
        (QWEN, BARE, ""),
        (QWEN, f"{BARE}\n</tool_call>", ""),
        (QWEN, '{"arguments": {"city": "Oslo"}, "name": "get_weather"}', ""),
        ("mistralai-Mistral-Nemo-Instruct-2407", f"[{BARE}]", ""),
        (LFM, '[get_weather(city="Oslo")]', ""),
        (QWEN3, f"<think>\nI need it.\n<tool_call>\n{BARE}\n</tool_call>", ""),
        (GPT_OSS, f"<|channel|>analysis{HARMONY}", ""),
        (
            GPT_OSS,
            f"<|channel|>commentary<|message|>I will check.<|end|><|start|>assistant"
            f"<|channel|>commentary{HARMONY}",
            "I will check.",
        ),
    ],
)
def test_call_that_the_model_means_is_not_lost(name, written, text):
    for reply in replies(name, written):
        assert (calls_of(reply), reply.text, reply.invalid_tool_calls) == ([OSLO], text, [])


@pytest.mark.parametrize(
    ("name", "written"),
    [
        (QWEN, f"```json\n{BARE}\n```"),
        (QWEN, f"```xml\n<tool_call>\n{BARE}\n</tool_call>\n```"),
        ("meta-llama-Llama-3.1-8B-Instruct", f"```json\n{BARE}\n```"),
    ],
)
def test_call_in_a_code_fence_is_text_unless_asked_for(name, written):
    for reply in replies(name, written):
        assert (reply.text, reply.tool_calls, reply.invalid_tool_calls) == (written, [], [])
    for reply in replies(name, written, fenced_calls=True):
        assert (calls_of(reply), reply.text) == ([OSLO], "")
        record = {"kind": "recovered_call", "call_id": reply.tool_calls[0]["id"]}
        assert reply.response_metadata["interventions"] == [record]


@pytest.mark.parametrize(
    "written",
    [
        f"It would be {BARE}",
        f"{BARE} is how I would ask.",
        BARE.replace("get_weather", "get_wealth"),
        BARE.replace('"Oslo"', "7"),
        BARE[:-1] + ', "result": "Rain"}',
        '{"name": "Ann", "age": 3}',
        "```python\nprint(1)\n```",
    ],
)
def test_unmarked_text_that_is_not_wholly_a_valid_call_stays_text(written):
    for reply in replies(QWEN, written):
        assert (reply.text, reply.tool_calls, reply.invalid_tool_calls) == (written, [], [])


@pytest.mark.parametrize("separator", ["\n", ",\n", ", "])
def test_unmarked_calls_one_after_another(separator):
    written = separator.join([BARE, BARE.replace("Oslo", "Lima")])
    for reply in replies(QWEN, written):
        assert (reply.text, calls_of(reply)) == ("", [OSLO, ("get_weather", {"city": "Lima"})])


@pytest.mark.parametrize("options", [{"tool_choice": "none"}, {"max_tokens": len(BARE)}])
def test_unmarked_call_that_is_forbidden_or_cut_stays_text(options):
    reply = chat_on(THINKER, BARE + " no").bind_tools([WEATHER], **options).invoke("Hi")
    assert not reply.tool_calls and reply.text.startswith(BARE)


@pytest.mark.parametrize("are_controls", [True, False])
def test_call_in_reasoning_that_is_closed_or_cut_is_only_a_thought(are_controls):
    thought = f"Perhaps {call(*OSLO)}"
    chat = chat_on(THINKER, f"<ponder>{thought}</ponder>No need.", are_controls=are_controls)
    limit = len(chat.get_token_ids(f"<ponder>{thought}"))
    for options, text in (({}, "No need."), ({"max_tokens": limit}, "")):
        reply = chat.bind_tools(TOOLS).invoke("Hi", **options)
        assert (reply.text, reply.tool_calls, reply.invalid_tool_calls) == (text, [], [])
        assert reply.additional_kwargs["reasoning_content"] == thought


def schema_tool(**parameters):
    return {
        "type": "function",
        "function": {"name": "act", "parameters": {"type": "object", **parameters}},
    }


FILTER = {"type": "object", "properties": {"city": TEXT, "year": INT}}
AS_WRITTEN = {
    "nested order": (tool("act", filter=FILTER), {"filter": {"year": 2020, "city": "Oslo"}}),
    "order in a list": (
        tool("act", all={"anyOf": [{"type": "array", "items": FILTER}, {"type": "null"}]}),
        {"all": [{"year": 1, "city": "Oslo"}, {"city": "Lima"}]},
    ),
    "closing tags": (
        tool("act", note=TEXT, n=INT),
        {"note": "End with </parameter> and </arg_value>, go on.", "n": 1},
    ),
    "odd keys": (
        tool("act", headers={"type": "object"}),
        {"headers": {"Content Type": "a", "it's": True, "x-y.z": None}},
    ),
    "further keys": (
        schema_tool(properties={"city": TEXT}, additionalProperties=True),
        {"unit": "C", "city": "Oslo", "ci": "a", "city2": "b"},
    ),
    "decimal step": (tool("act", price={"type": "number", "multipleOf": 0.01}), {"price": 19.99}),
    "root union": (
        schema_tool(
            oneOf=[
                {"properties": {"zip": TEXT}, "required": ["zip"]},
                {"properties": {"id": INT}, "required": ["id"]},
            ]
        ),
        {"zip": "10115"},
    ),
    "int64": (tool("act", n={**INT, "minimum": -(2**63), "maximum": 2**63 - 1}), {"n": 2**62}),
    "javascript": (
        tool("act", a={**TEXT, "pattern": "^[^]*$"}, b={**TEXT, "pattern": r"^[^\0]+$"}),
        {"a": "x y", "b": "z"},
    ),
    "null keywords": (
        schema_tool(properties={"a": {**TEXT, "enum": None}}, required=None),
        {"a": "x"},
    ),
    "no properties": (schema_tool(properties=None), {}),
}


@pytest.mark.parametrize("name", EACH_SYNTAX)
@pytest.mark.parametrize("case", AS_WRITTEN)
def test_what_fits_the_schema_arrives_as_written(name, case):
    definition, arguments = AS_WRITTEN[case]
    written = as_written(templates.chat_format(name), ("act", arguments))
    for reply in replies(name, written, [WEATHER, definition]):
        assert calls_of(reply) == [("act", arguments)]


def test_python_syntax_takes_jsons_words():
    written = '<|tool_call_start|>[act(meta={"on": true, "off": null})]<|tool_call_end|>'
    for reply in replies(LFM, written, [tool("act", meta={"type": "object"})]):
        assert calls_of(reply) == [("act", {"meta": {"on": True, "off": None}})]


def test_answer_keeps_an_optional_key_that_comes_late():
    chat = chat_on(THINKER, '{"year": 2020, "city": "Oslo"}')
    assert chat.with_structured_output(FILTER).invoke("Hi") == {"year": 2020, "city": "Oslo"}


@pytest.mark.parametrize(
    ("case", "arguments"),
    [("decimal step", {"price": 19.995}), ("int64", {"n": 2**63}), ("javascript", {"b": "\0"})],
)
def test_what_breaks_the_schema_is_still_invalid(case, arguments):
    reply = chat_on(THINKER, "").chat_format.parse(call("act", arguments), [AS_WRITTEN[case][0]])
    assert not reply.tool_calls and len(reply.invalid_tool_calls) == 1


@pytest.mark.parametrize("name", [*EACH_SYNTAX, "moonshotai-Kimi-K2"])
@pytest.mark.parametrize("odd", ["maps:weather", "maps.v2/get-weather"])
def test_odd_name_parses_with_and_without_tools(name, odd):
    found = templates.chat_format(name)
    written = as_written(found, (odd, {"city": "Oslo"}))
    for tools in (None, [tool(odd, city=TEXT)]):
        assert calls_of(found.parse(written, tools)) == [(odd, {"city": "Oslo"})]


def test_tool_choice_as_on_hosted_models():
    chat = chat_on(THINKER, call(*OSLO) + call(*LIMA))

    def calls(**options):
        return calls_of(chat.bind_tools(TOOLS, **options).invoke("Hi"))

    assert calls(tool_choice=False) == [OSLO, LIMA]
    assert calls(tool_choice="get_weather", parallel_tool_calls=True) == [OSLO, LIMA]
    assert calls(tool_choice="get_weather") == [OSLO]
    allowed = {
        "mode": "required",
        "tools": [{"type": "function", "function": {"name": "get_time"}}],
    }
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    assert calls(tool_choice=choice, parallel_tool_calls=False) == [("get_time", {})]


def test_odd_tool_is_refused_by_name():
    chat = chat_on(THINKER, "")
    with pytest.raises(ModelInvalidRequestError, match="tool 'odd'"):
        chat.bind_tools([WEATHER, tool("odd", a={"type": "text"})])
    with pytest.raises(ModelInvalidRequestError, match="named 'get_weather'"):
        chat.bind_tools([WEATHER, tool("get_weather", required=["city"], city=INT)])


def test_tool_that_contradicts_itself_fails_no_other():
    odd = tool("odd", required=["n"], n={**INT, "minimum": 3, "maximum": 1})
    assert calls_of(chat_on(THINKER, call(*OSLO)).bind_tools([WEATHER, odd]).invoke("Hi")) == [OSLO]


def test_cut_call_warns():
    with pytest.warns(UserWarning, match="max_tokens"):
        chat_on(THINKER, call(*OSLO)).bind_tools(TOOLS).invoke("Hi", max_tokens=40)
