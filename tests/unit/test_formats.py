"""Call syntaxes: ones that no table knows, the named ones, and the older families."""

import re

import pytest
from langchain.agents import create_agent
from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from langchain_localllm import ChatFormat
from langchain_localllm._chat.formats.families import FAMILIES
from langchain_localllm._chat.formats.styles import STYLES
from tests.support import templates
from tests.support.calls import (
    HARD,
    TOOLS,
    WEATHER,
    as_written,
    calls_of,
    chat_on,
    check_hard_calls,
    round_of,
)
from tests.support.templates import THINKER, made_up

OSLO = ("get_weather", {"city": "Oslo"})
_EACH = "{% for k, v in c.arguments.items() %}"
UNSEEN = {
    "object": made_up(
        '{"tool": "{{ c.name }}", "input": {{ c.arguments | tojson }}}{{ "; " if not loop.last }}',
        before="<|act|>",
        after="<|/act|>",
    ),
    "name then JSON": made_up("@@run {{ c.name }} #{{ call.id }} => {{ c.arguments | tojson }} @@"),
    "compact JSON": made_up(
        "[DO]{{ c.name }}[WITH]{{ c.arguments | tojson(separators=[',', ':']) }}"
    ),
    "tags": made_up(
        '<use tool="{{ c.name }}">' + _EACH + '<arg name="{{ k }}">'
        "{{ v if v is string else v | tojson }}</arg>{% endfor %}</use>",
        before="<uses>",
        after="</uses>",
    ),
    "python": made_up(
        "{{ c.name }}(" + _EACH + "{{ k }}={{ v | tojson if v is string else v }}"
        '{{ ", " if not loop.last }}{% endfor %}){{ ", " if not loop.last }}',
        before="<|py|>[",
        after="]<|/py|>",
    ),
    "python, unescaped": made_up(
        "{{ c.name }}(" + _EACH + """{{ k }}={{ '"' ~ v ~ '"' if v is string else v }}"""
        '{{ ", " if not loop.last }}{% endfor %}){{ ", " if not loop.last }}',
        before="[",
        after="]",
    ),
    **templates.UNSEEN_TAGS,
}


@pytest.mark.parametrize("name", UNSEEN)
def test_syntax_is_found_in_an_unseen_template(name):
    assert ChatFormat.from_template(UNSEEN[name]).tool_format == "probed"
    check_hard_calls(UNSEEN[name])


UNREADABLE = {
    "renders calls": made_up("<act>{{ c.arguments.values() | join(';') }} to {{ c.name }}</act>"),
    "only shows tools": made_up(""),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_call_syntax_that_cannot_be_found_is_reported_when_tools_are_bound(name):
    bound = chat_on(UNREADABLE[name], "Hello.").bind_tools(TOOLS)
    with pytest.warns(UserWarning, match="own syntax for tool calls.*'generic'.*`tool_format`"):
        assert bound.invoke("Hi").text == "Hello."


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", UNREADABLE)
def test_nothing_is_reported_without_tools_or_with_a_chosen_format(name):
    assert "Hi" in ChatFormat.from_template(UNREADABLE[name]).render(["Hi"])
    chosen = ChatFormat.from_template(UNREADABLE[name], tool_format="generic")
    assert "send_note" in chosen.render(["Hi"], TOOLS)
    assert "send_note" in ChatFormat.from_template("chatml").render(["Hi"], TOOLS)


def test_format_can_be_inspected():
    found = ChatFormat.from_template(THINKER)
    assert (
        found.call_example == '<call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</call>'
    )
    assert found.reasoning_markers == ("<ponder>", "</ponder>")
    assert "probed" in repr(found)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("template", [THINKER, "chatml"], ids=["with tools", "without"])
def test_any_named_format_overrides_any_template(name, template):
    chat_format = ChatFormat.from_template(template, tool_format=name)
    assert chat_format.tool_format == name
    assert "Send a note to an address." in chat_format.render(["Hi"], TOOLS)
    written = as_written(chat_format, ("send_note", HARD))
    with chat_on(template, written, tool_format=name) as chat:
        assert calls_of(chat.bind_tools(TOOLS).invoke("Hi")) == [("send_note", HARD)]


def test_unknown_format_lists_the_names():
    with pytest.raises(ValueError, match=r"'qwen'.*hermes.*gorilla"):
        ChatFormat.from_template("chatml", tool_format="qwen")


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>[{"name": "get_weather", "arguments": {"city": "Oslo"}}]</tool_call>',
        '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>',
        '<tool_call>[\n{"arguments":{"city":"Oslo"},"name":"get_weather"}\n]</tool_call>\n',
    ],
)
def test_fallback_reads_a_list_or_one_object_to_a_tag(text):
    reply = ChatFormat.from_template("chatml").parse(text)
    assert (calls_of(reply), reply.text) == ([OSLO], "")


def test_empty_list_is_no_call():
    reply = ChatFormat.from_template("chatml").parse("<tool_call>[]</tool_call> Hello.", TOOLS)
    assert (reply.tool_calls, reply.invalid_tool_calls, reply.text) == ([], [], "Hello.")


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ('{"name": "rm", "arguments": {}}', "no tool named 'rm'"),
        ('{"name": "get_weather", "arguments": {"city": 7}}', "not of type 'string'"),
        ('{"name": "get_weather", "arguments": {"city": NaN}}', "not valid JSON"),
        ('{"name": "get_weather", "arguments": ' + "[" * 100_000, "malformed"),
    ],
    ids=["unknown tool", "wrong type", "NaN", "deep"],
)
def test_call_that_does_not_fit_is_invalid(call, reason):
    reply = ChatFormat.from_template(THINKER).parse(f"<call>{call}</call>", TOOLS)
    assert reply.tool_calls == []
    assert reason in reply.invalid_tool_calls[0]["error"]


def test_python_calls_are_never_evaluated(tmp_path):
    target = tmp_path / "made"
    text = f"<|py|>[get_weather(city=open({str(target)!r}, 'w').name)]<|/py|>"
    reply = ChatFormat.from_template(UNSEEN["python"]).parse(text, TOOLS)
    assert reply.invalid_tool_calls and not reply.tool_calls and not target.exists()


def get_weather(city: str) -> str:
    """Look up the weather."""
    return f"7 degrees in {city}"


OLDER = {
    "chatglm3": (
        'get_weather\n```python\ntool_call(city="Oslo")\n```<|observation|>',
        "\nIt is cold.<|user|>",
        "<s>[gMASK]sop<|system|>\n",
        "<|user|>\nWeather?<|assistant|>",
        'get_weather\n```python\ntool_call(city="Oslo")\n```'
        "<|observation|>\n7 degrees in Oslo<|assistant|>",
    ),
    "internlm2": (
        '<|action_start|><|plugin|>\n{"name": "get_weather", "parameters": {"city": "Oslo"}}'
        "<|action_end|><|im_end|>",
        "It is cold.<|im_end|>",
        "<s><|im_start|>system name=<|plugin|>\n[",
        "]<|im_end|>\n<|im_start|>user\nWeather?<|im_end|>\n<|im_start|>assistant\n",
        '<|action_start|><|plugin|>\n{"name": "get_weather", "parameters": {"city": "Oslo"}}'
        "<|action_end|><|im_end|>\n<|im_start|>environment name=<|plugin|>\n7 degrees in Oslo"
        "<|im_end|>\n<|im_start|>assistant\n",
    ),
    "qwen-react": (
        'Thought: Ask.\nAction: get_weather\nAction Input: {"city": "Oslo"}\nObservation: hot',
        " I know.\nFinal Answer: It is cold.<|im_end|>",
        "<s><|im_start|>user\n",
        "Question: Weather?<|im_end|>\n<|im_start|>assistant\n",
        'Thought: Ask.\nAction: get_weather\nAction Input: {"city": "Oslo"}\n'
        "Observation: 7 degrees in Oslo\nThought:",
    ),
}


@pytest.mark.parametrize("name", OLDER)
def test_older_family_full_round(name):
    call, answer, start, end, continuation = OLDER[name]
    with chat_on(name, call, answer) as chat:
        state = create_agent(chat, [get_weather]).invoke({"messages": ["Weather?"]})
        pieces = chat.script.vocabulary.pieces
        first, second = (b"".join(pieces[t] for t in ids).decode() for ids in chat.script.prompts)
    assert first.startswith(start) and first.endswith(end)
    assert "Look up the weather." in first
    assert calls_of(state["messages"][1]) == [OSLO]
    assert second == first + continuation
    assert state["messages"][-1].text == "It is cold."


def test_react_stops_before_it_invents_an_observation():
    with chat_on("qwen-react", "Thought: Hm.\nIt depends.\nObservation: hot") as chat:
        assert chat.bind_tools([WEATHER]).invoke("Weather?").text == "It depends."


def test_gorilla_prompt_and_call():
    ride = {
        "name": "uber.ride",
        "parameters": {"properties": {"loc": {"type": "string"}, "time": {"type": "integer"}}},
    }
    with chat_on("gorilla", 'uber.ride(loc="berkeley", time=10)') as chat:
        reply = chat.bind_tools([ride]).invoke("A ride")
        prompt = chat.script.last_prompt
    assert prompt.startswith('<s>USER: <<question>> A ride <<function>> [{"name": "uber.ride", ')
    assert prompt.endswith("}]\nASSISTANT: ")
    assert calls_of(reply) == [("uber.ride", {"loc": "berkeley", "time": 10})]


def test_shipped_template_lays_out_an_older_familys_turns():
    shipped = "{% for m in messages %}<|{{ m.role }}|>\n {{ m.content }}{% endfor %}<|assistant|>"
    prompt = ChatFormat.from_template(shipped, tool_format="chatglm3").render(round_of(OSLO), TOOLS)
    assert "<|user|>\n Please do it.<|assistant|>get_weather\n```python" in prompt


PLAIN = {
    "chatml": "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nA<|im_end|>\n"
    "<|im_start|>assistant\nB<|im_end|>\n<|im_start|>user\nC<|im_end|>\n<|im_start|>assistant\n",
    "llama2": "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nA [/INST] B </s><s>[INST] C [/INST]",
    "alpaca": "S\n\n### Instruction:\nA\n\n### Response:\nB</s>"
    "### Instruction:\nC\n\n### Response:\n",
    "vicuna": "S USER: A ASSISTANT: B</s>USER: C ASSISTANT:",
    "baichuan": "S<reserved_102>A<reserved_103>B<reserved_102>C<reserved_103>",
    "baichuan2": "S<reserved_106>A<reserved_107>B<reserved_106>C<reserved_107>",
    "falcon": "System: S\nUser: A\nFalcon: B\nUser: C\nFalcon:",
}


@pytest.mark.parametrize("name", PLAIN)
def test_plain_style(name):
    messages = [SystemMessage("S"), HumanMessage("A"), AIMessage("B"), HumanMessage("C")]
    assert ChatFormat.from_template(name, "<s>", "</s>").render(messages) == PLAIN[name]


@pytest.mark.parametrize("name", STYLES)
def test_style_keeps_tools_and_history(name):
    prompt = ChatFormat.from_template(name).render(
        [SystemMessage("Be brief."), *round_of(OSLO)], TOOLS
    )
    assert all(word in prompt for word in ("Be brief.", "send_note", "Oslo", "result0"))


def test_plain_style_stops_at_the_next_turn():
    with chat_on("falcon", " Hello.\nUser: more") as chat:
        assert chat.invoke("Hi").text == "Hello."


@pytest.mark.parametrize("name", ["mistral-instruct-v0.3", "Mistral-Small-3.2-24B-Instruct-2506"])
def test_any_ids_pair_up_on_a_mistral_template(name):
    ids = ["call_" + "0f" * 12, "abc123", "3f2b8c1e-9d4a-4e6b-8a7c-5d1e2f3a4b5c"]
    calls = [
        {"name": "get_weather", "args": {"city": f"city{n}"}, "id": i} for n, i in enumerate(ids)
    ]
    results = [ToolMessage(f"result{n}", tool_call_id=i) for n, i in reversed(list(enumerate(ids)))]
    prompt = templates.chat_format(name).render(
        ["Hi", AIMessage("", tool_calls=calls), *results], TOOLS
    )
    for n in range(3):
        [call] = [
            part
            for part in re.split(r'\[TOOL_CALLS\]|\{"name"', prompt.split("[TOOL_RESULTS]")[0])
            if f"city{n}" in part
        ]
        [result] = [part for part in prompt.split("[TOOL_RESULTS]") if f"result{n}" in part]
        [shared] = set(re.findall(r"\b[0-9a-f]{9}\b", call))
        assert shared in result


@pytest.mark.parametrize(
    "head",
    [
        "<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.get_weather<|message|>",
        " to=functions.get_weather<|channel|>commentary json<|message|>",
    ],
)
@pytest.mark.parametrize("are_controls", [True, False])
def test_harmony_recipient_before_or_after_the_channel(head, are_controls):
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    written = thought + head + '{"city": "Oslo"}<|call|>'
    with chat_on(
        templates.source("openai-gpt-oss-120b"), written, are_controls=are_controls
    ) as chat:
        reply = chat.bind_tools(TOOLS).invoke("Hi", reasoning_effort="low")
        assert "Reasoning: low" in chat.script.last_prompt
    assert (calls_of(reply), reply.additional_kwargs) == ([OSLO], {"reasoning_content": "Hm."})


def test_llama_json_is_text_without_tools():
    text = '{"name": "get_weather", "parameters": {"city": "Oslo"}}'
    with chat_on(templates.source("meta-llama-Llama-3.1-8B-Instruct"), text) as chat:
        assert chat.invoke("Hi").text == text


def test_template_that_drops_a_message_is_refused():
    with pytest.raises(ModelInvalidRequestError, match="leaves out"):
        ChatFormat.from_template("{{ messages[-1].content }}").render(
            ["one", AIMessage("two"), "three"]
        )


def test_template_runs_in_a_sandbox():
    with pytest.raises(ModelInvalidRequestError, match="unsafe"):
        ChatFormat.from_template("{{ messages.__class__.__base__.__subclasses__() }}").render(
            ["Hi"]
        )


def test_invalid_jinja_names_its_line():
    with pytest.raises(ModelInvalidRequestError, match="Line 2"):
        ChatFormat.from_template("{{ messages }}\n{% if %}")
