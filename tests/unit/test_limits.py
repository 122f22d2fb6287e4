"""Input past a limit is refused by name, in a process whose memory and CPU time are capped."""

import itertools
import json
import sys
import time

import pytest
from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import StructuredTool
from langchain_core.tools import tool as as_tool
from pydantic import create_model

from langchain_localllm import ChatFormat
from langchain_localllm._chat.schema.schema import Schema
from tests.support.calls import tool
from tests.support.processes import assert_runs
from tests.support.scripted import ByteVocabulary, scripted_chat, scripted_llm

HUGE = 100_000_000


def nested(depth):
    schema = {"type": "string"}
    for _ in range(depth):
        schema = {"type": "object", "properties": {"a": schema}}
    return schema


def doubling(times):
    """Small as it is, and of size 2**times with its references written out."""

    def pair(n):
        return {"type": "object", "properties": {k: {"$ref": f"#/$defs/d{n}"} for k in "ab"}}

    definitions = {f"d{n + 1}": pair(n) for n in range(times)}
    return {"title": "t", **pair(times), "$defs": {"d0": {"type": "string"}, **definitions}}


def ring(count):
    def link(n):
        return {"type": "object", "properties": {"next": {"$ref": f"#/$defs/d{n % count}"}}}

    return {"title": "t", **link(0), "$defs": {f"d{n}": link(n + 1) for n in range(count)}}


def chain_of_rules(count, name="r"):
    rules = "".join(f'{name}{n}: "a" {name}{n + 1}\n' for n in range(count))
    return f'start: {name}0\n{rules}{name}{count}: "b"'


def as_mcp_tool(schema):
    return StructuredTool(name="t", description="", args_schema=schema, func=print)


def under_components(schema):
    text = json.dumps({**schema, "components": {"schemas": schema["$defs"]}, "$defs": {}})
    return json.loads(text.replace("#/$defs/", "#/components/schemas/"))


ONE_LONG_TEXT = {
    "properties": {f"p{n}": {"$ref": "#/$defs/d"} for n in range(30)},
    "$defs": {"d": {"description": "x" * 500_000}},
}


def called(arguments):
    calls = [{"name": "t", "args": arguments, "id": "1"}]
    return ["Hi", AIMessage("", tool_calls=calls), ToolMessage("ok", tool_call_id="1")]


PAST_A_LIMIT = {
    "10,000,000": [
        lambda llm, chat: llm.invoke("x" * HUGE),
        lambda llm, chat: llm.tokenize("x" * HUGE),
        lambda llm, chat: llm.invoke("x", regex="x" * 20_000_000),
        lambda llm, chat: chat.invoke("<" * HUGE),
        lambda llm, chat: chat.invoke(["<" * 1_000_000] * 100),
        lambda llm, chat: chat.invoke(called({"a": "<" * HUGE})),
    ],
    "schema is too large": [
        lambda llm, chat: chat.with_structured_output(nested(5000)),
        lambda llm, chat: chat.invoke("x", response_format=nested(40)),
        lambda llm, chat: chat.with_structured_output({"enum": list(range(60_000))}),
        lambda llm, chat: chat.with_structured_output(doubling(60)),
        lambda llm, chat: chat.bind_tools([doubling(60)]),
        lambda llm, chat: chat.bind_tools([as_mcp_tool(under_components(doubling(60)))]),
        lambda llm, chat: chat.bind_tools([as_mcp_tool(ONE_LONG_TEXT)]),
        lambda llm, chat: chat.invoke("x", response_format=ring(3000)),
        lambda llm, chat: llm.invoke("x", grammar=f"start: %json {json.dumps(ring(3000))}"),
        lambda llm, chat: chat.bind_tools([tool("t", a={"description": "x" * HUGE})]),
    ],
    "others in a row": [
        lambda llm, chat: llm.invoke("x", grammar=chain_of_rules(3000)),
        lambda llm, chat: chat.invoke("x", grammar=chain_of_rules(30_000, "T")),
        lambda llm, chat: llm.invoke("x", grammar=f"start: %lark {{{chain_of_rules(3000)}}}"),
    ],
    "limit is 1,024": [lambda llm, chat: chat.bind_tools([tool(f"t{n}") for n in range(1025)])],
    "stop=": [
        lambda llm, chat: llm.invoke("x", stop=["x"] * 257),
        lambda llm, chat: llm.invoke("x", stop=["x" * HUGE]),
    ],
    "n=1025": [lambda llm, chat: llm.generate(["x"], n=1025)],
}
RUNAWAY_TEMPLATES = [
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "{% for a in range(99999) %}{{ 'x' * 99999 }}{% endfor %}",
    "{% macro f() %}{% for a in range(99999) %}{{ 'x' * 9999 }}{% endfor %}{% endmacro %}{{ f() }}",
    "{% set s = 'a' * 30000000 %}{% for a in range(99999) %}{% set t = s.upper() %}{% endfor %}",
    "{% set s = 'a' * 30000000 %}{% for a in range(99999) %}{{ 'ab' in s }}{% endfor %}",
    "{% set s, n = 'a' * 900000, namespace(all=[]) %}{% for a in range(99999) %}"
    "{% set n.all = n.all + [s ~ a] %}{% endfor %}",
    "{{ 'x' * 10**10 }}",
    "{{ 9 ** (9 ** 9) }}",
    "{{ 'x'.ljust(10**10) }}",
    "{{ 'x' | center(10**10) }}",
    "{{ '%9999999999s' % 'x' }}",
    "{{ '{:9999999999}'.format('x') }}",
    "{{ ('x' * 10**6).replace('x', 'x' * 10**6) }}",
    "{{ range(99999) | join('x' * 10**6) }}",
    *(
        "{% set n = namespace(v='x') %}{% for a in range(64) %}"
        f"{{% set n.v = {double} %}}{{% endfor %}}{{{{ n.v }}}}"
        for double in ("n.v ~ n.v", "n.v + n.v", "[n.v, n.v]")
    ),
]


def refuse_all_past_a_limit():
    llm, chat = scripted_llm("ok"), scripted_chat("chatml", "ok")
    tokenize = ByteVocabulary._tokenize

    def only_if_short(self, text):
        assert len(text) < 100_000
        return tokenize(self, text)

    ByteVocabulary._tokenize = only_if_short
    for match, attempts in PAST_A_LIMIT.items():
        for attempt in attempts:
            with pytest.raises(Exception, match=match) as refusal:
                attempt(llm, chat)
            assert refusal.type.__module__ == "langchain_core.exceptions"
            assert len(str(refusal.value)) < 500
    assert llm.invoke("Hi") == chat.invoke("Hi").text == "ok"


def refuse_all_runaway_templates():
    for template in RUNAWAY_TEMPLATES:
        with pytest.raises(ModelInvalidRequestError, match="steps, or builds"):
            ChatFormat.from_template(template).render(["Hi"])


@pytest.mark.skipif(sys.platform != "linux", reason="The caps are Linux's.")
@pytest.mark.parametrize("attempts", [refuse_all_past_a_limit, refuse_all_runaway_templates])
def test_under_caps(attempts):
    assert_runs(f"""
        import resource, psutil
        from {__name__} import {attempts.__name__} as attempts
        room = psutil.Process().memory_info().data + (1 << 30)
        resource.setrlimit(resource.RLIMIT_DATA, (room, room))
        resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
        attempts()
    """)


def test_chains_within_the_limits_work():
    assert scripted_llm("", grammar=chain_of_rules(990)).invoke("x") == "a" * 990 + "b"
    chat = scripted_chat("chatml", '{"next": {}}', '<tool_call>[{"name": "t", "arguments": {}}]')
    assert chat.with_structured_output(ring(100)).invoke("Hi") == {"next": {}}
    assert chat.bind_tools([ring(100)], tool_choice="t").invoke("Hi").tool_calls


def test_types_that_refer_to_each_other_bind_as_any_kind_of_tool():
    names = [f"T{n}" for n in range(12)]
    fields = {name.lower(): (f"{name} | None", None) for name in names}
    types = {name: create_model(name, **fields) for name in names}
    for model in types.values():
        model.model_rebuild(_types_namespace=types)

    first = types[names[0]]

    def function(value: first) -> None:
        """Take it."""

    chat = scripted_chat("chatml", "ok")
    for kind in (as_mcp_tool(first.model_json_schema()), as_tool(function), function):
        assert chat.bind_tools([kind]).invoke("Hi").text == "ok"
        assert len(chat.script.last_prompt) < 20_000 and '"t11"' in chat.script.last_prompt


@pytest.mark.parametrize("pattern", ["^([a-z]+_?)+$", "^(a|aa|a_|_a|[a-z_])+$"])
@pytest.mark.parametrize("closing", ["additionalProperties", "unevaluatedProperties"])
def test_pattern_that_backtracks_costs_only_its_own_call(pattern, closing):
    key = "a" * 60 + "_line1"
    schema = {"properties": {key: {"type": "string"}}, "patternProperties": {pattern: {}}}
    definition = {"name": "t", "parameters": {**schema, closing: False}}
    written = f'<tool_call>[{{"name": "t", "arguments": {{"{key}": "x"}}}}]</tool_call>'
    reply = ChatFormat.from_template("chatml").parse(written, [definition])
    assert reply.tool_calls or "seconds" in reply.invalid_tool_calls[0]["error"]


def test_key_patterns_are_still_checked():
    schema = Schema.of(
        {"patternProperties": {"^x": {"type": "integer"}}, "additionalProperties": False}
    )
    assert [bool(schema.problem_with(v)) for v in ({"xa": 1}, {"xa": ""}, {"y": 1})] == [
        False,
        True,
        True,
    ]


def test_real_use_is_well_within_the_limits():
    chat = scripted_chat("chatml", "ok")
    tools = [tool(f"t{n}", a={"type": "string"}) for n in range(128)]
    assert chat.bind_tools(tools).invoke("Hi", stop=[f"stop{n}" for n in range(256)]).text == "ok"
    assert scripted_chat("chatml", "{}").with_structured_output(nested(25)).invoke("Hi") == {}


@pytest.mark.parametrize("code", ["{{ messages.__class__.__mro__ }}", "{{ messages.pop() }}"])
def test_template_cannot_reach_out_or_change_its_input(code):
    with pytest.raises(ModelInvalidRequestError, match="unsafe"):
        ChatFormat.from_template(code).render(["Hi"])


def test_template_reads_the_same_with_crlf_and_a_bom(tmp_path):
    source = "{% for m in messages %}\n{{ m.role }}: {{ m.content }}\n{% endfor %}\nassistant:\n"
    (path := tmp_path / "шаблон 1.jinja").write_text(source, "utf-8-sig", newline="\r\n")
    prompts = {
        scripted_chat(source, "ok", chat_template=given).chat_format.render(["Hi"])
        for given in (source, path, path.read_bytes().decode())
    }
    assert prompts == {"user: Hi\nassistant:"}


@pytest.mark.skipif(sys.platform != "linux", reason="The caps are Linux's.")
def test_hostile_input_gets_an_answer_or_a_named_error():
    """The short form of `make fuzz`."""
    from tests.fuzz_inputs import outcomes

    assert {outcome for _, outcome in outcomes(range(100))} == {"answered", "refused"}


def test_repetition_limits_of_any_size_only_turn_the_stop_off():
    limits = {"repeats": 10**30, "min_tokens": 10**30, "same_token": 10**30}
    llm = scripted_llm("ab" * 100, max_tokens=300)
    assert llm.invoke("x", stop_on_repetition=limits) == "ab" * 100


def test_tool_with_a_parameter_named_ref_can_be_bound_twice():
    odd = tool("f", **{"$ref": {"type": "string"}})
    assert scripted_chat("chatml", "Hello").bind_tools([odd, odd]).invoke("Hi").text == "Hello"


def test_probing_a_slow_template_has_one_deadline(monkeypatch):
    """Each render takes a second here, which by itself is allowed."""
    clock = itertools.count(step=0.5)
    monkeypatch.setattr(time, "thread_time", lambda: next(clock))
    with pytest.raises(ModelInvalidRequestError, match="more than 5 seconds"):
        ChatFormat.from_template("chatml")


def test_terminals_that_double_are_refused_before_they_are_compiled():
    def doubling(count):
        rules = (f"r{n} ::= r{n + 1} r{n + 1}" for n in range(count))
        return "\n".join(["root ::= r0", *rules, f'r{count} ::= "b"'])

    assert scripted_llm("a").invoke("x", grammar=doubling(3)) == "b" * 8
    with pytest.raises(ModelInvalidRequestError, match="100,000 parts"):
        scripted_llm("a").invoke("x", grammar=doubling(900))


@pytest.mark.parametrize("name", ["wordwrap", "urlize", "title", "unique | list", "sort"])
def test_slow_filter_on_a_long_text_is_refused_before_it_runs(name):
    def template(count):
        return f"{{% set s = ('ab' * {count}) | {name} %}}{{{{ messages[0].content }}}}"

    assert ChatFormat.from_template(template(100)).render(["Hi"]) == "Hi"
    with pytest.raises(ModelInvalidRequestError, match="steps"):
        ChatFormat.from_template(template(10**6))


@pytest.mark.parametrize(
    "options",
    [{"best_of": 65}, {"logprobs": 101}, {"choices": ["a"] * 100_001}],
    ids=lambda options: next(iter(options)),
)
def test_option_past_its_limit(options):
    with pytest.raises(ModelInvalidRequestError, match=f"{next(iter(options))}.* not valid"):
        scripted_llm("a").invoke("x", **options)


def test_template_past_its_length():
    with pytest.raises(ModelInvalidRequestError, match="250,000 characters"):
        ChatFormat.from_template("{{ messages }}" + " " * 250_000)
