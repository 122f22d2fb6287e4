"""Input past a limit is refused by name, in a process whose memory and CPU time are capped."""

import sys

import pytest
from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages import AIMessage, ToolMessage

from langchain_localllm import ChatFormat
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
        lambda llm, chat: chat.bind_tools([tool("t", a={"description": "x" * HUGE})]),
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
