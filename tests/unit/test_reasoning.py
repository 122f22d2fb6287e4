"""Reasoning: kept out of the text, counted, switched and capped."""

import pytest
from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages import AIMessage

from tests.support import templates
from tests.support.calls import TOOLS, calls_of, chat_on, format_of, round_of
from tests.support.templates import THINKER
from tests.unit.test_tools import OSLO, call, every_path

ALWAYS_THINKS = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}{% endfor %}"
    "{{ '<|assistant|><think>\n' }}"
)


def thought_of(message):
    return "".join(b["reasoning"] for b in message.content_blocks if b["type"] == "reasoning")


@every_path
def test_reasoning_is_a_block_with_its_token_count(path):
    reply = path(chat_on(THINKER, "<ponder>\nabc\n</ponder>\n\nYes."))
    assert (thought_of(reply), reply.text) == ("abc", "Yes.")
    assert reply.usage_metadata["output_token_details"] == {"reasoning": 7}
    assert reply.usage_metadata["output_tokens"] == 14


@every_path
def test_reasoning_that_is_closed_twice(path):
    reply = path(chat_on(THINKER, "<ponder>abc</ponder>\n</ponder>\nIt ends with </ponder>."))
    assert (thought_of(reply), reply.text) == ("abc", "It ends with </ponder>.")


@every_path
def test_reply_that_ends_mid_thought(path):
    reply = path(chat_on(ALWAYS_THINKS, "abcdef</think>Yes."), max_tokens=3)
    assert (thought_of(reply), reply.text) == ("abc", "")


@every_path
def test_agent_whose_reasoning_takes_every_token_is_told(path):
    bound = chat_on(ALWAYS_THINKS, "abcdef</think>Yes.").bind_tools(TOOLS)
    with pytest.warns(UserWarning, match="all 3 tokens.*`reasoning_budget`.*`max_tokens`"):
        assert path(bound, max_tokens=3).text == ""


@pytest.mark.filterwarnings("error:Reasoning took")
def test_reply_that_is_cut_after_its_reasoning_is_no_cause_for_a_warning():
    bound = chat_on(ALWAYS_THINKS, "a</think>Yes, it is so.").bind_tools(TOOLS)
    reply = bound.invoke("Hi", max_tokens=6)
    assert reply.text.startswith("Y") and reply.response_metadata["finish_reason"] == "length"


def test_switch_reaches_the_template():
    chat = chat_on(THINKER, "Yes.", reasoning=False)
    chat.invoke("Hi")
    assert chat.script.last_prompt.endswith("<ponder></ponder>")
    chat.invoke("Hi", reasoning=True)
    assert chat.script.last_prompt.endswith("assistant\n")


def test_switch_works_on_a_template_that_has_none():
    chat = chat_on(ALWAYS_THINKS, "\n\nYes.")
    assert chat.invoke("Hi", reasoning=False).text == "Yes."
    assert chat.script.last_prompt.endswith("<think>\n</think>")


@pytest.mark.parametrize("option", [{"reasoning": True}, {"reasoning_effort": "low"}])
def test_option_that_the_model_lacks_is_refused(option):
    with pytest.raises(ModelInvalidRequestError, match="reasoning"):
        chat_on("chatml", "").invoke("Hi", **option)


@pytest.mark.parametrize("are_controls", [True, False])
@pytest.mark.parametrize(
    ("template", "opener", "kept"), [(THINKER, "<ponder>", 9), (ALWAYS_THINKS, "", 10)]
)
def test_budget_closes_the_reasoning(template, opener, kept, are_controls):
    chat = chat_on(template, opener + "x" * 50, are_controls=are_controls, reasoning_budget=10)
    reply = chat.invoke("Hi", choices=["yes"])
    assert (thought_of(reply), reply.text) == ("x" * kept, "yes")


@pytest.mark.parametrize(
    ("thought", "kept"),
    [
        ("One. And then two. And three and more", "One. And then two."),
        ("One. And then 2.5 or more of them", "One. And then 2.5 or mor"),
    ],
)
def test_budget_prefers_the_end_of_a_sentence(thought, kept):
    reply = chat_on(ALWAYS_THINKS, thought).invoke("Hi", reasoning_budget=24, choices=["yes"])
    assert (thought_of(reply), reply.text) == (kept, "yes")


def test_reasoning_that_loops_is_closed():
    doubt = "Wait, no, it is a number. "
    chat = chat_on(THINKER, "<ponder>" + doubt * 30, max_tokens=400)
    reply = chat.invoke("Hi", choices=["yes"])
    assert (thought_of(reply), reply.text) == ((doubt * 4).strip(), "yes")
    reply = chat.invoke("Hi", choices=["yes"], stop_on_repetition=True)
    assert (reply.response_metadata["finish_reason"], reply.text) == ("repetition", "")


def test_data_in_reasoning_and_words_in_an_answer_may_repeat():
    data, song = "[0, 1], " * 40, "La la land. " * 40
    reply = chat_on(THINKER, f"<ponder>{data}.</ponder>{song}", max_tokens=1000).invoke("Hi")
    assert (thought_of(reply), reply.text) == (f"{data}.", song)


def test_budget_never_splits_a_character():
    reply = chat_on(ALWAYS_THINKS, "雪" * 9).invoke("Hi", reasoning_budget=4, choices=["yes"])
    assert thought_of(reply) == "雪雪"


@pytest.mark.parametrize(
    "written",
    ["A long answer, with no thought.", "<ponder>a</ponder>A long answer, with no thought."],
)
def test_budget_leaves_the_answer_alone(written):
    assert (
        chat_on(THINKER, written).invoke("Hi", reasoning_budget=5).text
        == "A long answer, with no thought."
    )


def test_forced_call_may_follow_reasoning():
    chat = chat_on(THINKER, f"<ponder>Ask.</ponder>\n\n{call(*OSLO)}")
    reply = chat.bind_tools(TOOLS, tool_choice="any").invoke("Hi")
    assert (thought_of(reply), calls_of(reply)) == ("Ask.", [OSLO])


@pytest.mark.parametrize(
    "earlier",
    [
        AIMessage("Yes.", additional_kwargs={"reasoning_content": "Because."}),
        AIMessage(
            [{"type": "reasoning", "reasoning": "Because."}, {"type": "text", "text": "Yes."}]
        ),
        AIMessage([{"type": "thinking", "thinking": "Because."}, "Yes."]),
    ],
)
def test_earlier_reasoning_reaches_the_template(earlier):
    assert "<ponder>Because.</ponder>Yes." in chat_on(THINKER, "").chat_format.render(
        ["Hi", earlier, "So?"]
    )


@pytest.mark.parametrize(
    ("before", "kept"), [("", "<think>\nPlan two.\n</think>\n<tool_call>"), ("<think></think>", "")]
)
def test_an_agent_keeps_its_plan_where_the_template_has_no_field_for_it(before, kept):
    template = (
        "Think between <think> and </think>.{% for m in messages %}<|{{ m.role }}|>"
        f"{{% if m.role == 'assistant' %}}{before}{{% endif %}}"
        "{{ m.content }}<|end|>{% endfor %}<|assistant|>"
    )
    earlier, latest = round_of(OSLO), round_of(OSLO)
    earlier[1].additional_kwargs["reasoning_content"] = "Plan one."
    latest[1].additional_kwargs["reasoning_content"] = "Plan two."
    prompt = chat_on(template, "").chat_format.render(
        [*earlier, AIMessage("Rain."), *latest], TOOLS
    )
    assert kept in prompt and prompt.count("Plan") == bool(kept)


def test_template_variables_merge_and_unread_ones_warn():
    chat = chat_on(
        "{{ a }}{{ b }}{{ messages[0].content }}", "", chat_template_kwargs={"a": 1, "b": 2}
    )
    chat.invoke("Hi", chat_template_kwargs={"b": 3})
    assert chat.script.last_prompt == "<s>13Hi"
    with pytest.warns(UserWarning, match="does not read 'c'"):
        chat.invoke("Hi", chat_template_kwargs={"c": 3})


@pytest.mark.parametrize(
    "name",
    [
        "Qwen-Qwen3-0.6B",
        "Qwen3.5-4B",
        "deepseek-ai-DeepSeek-V3.1",
        "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
        "GLM-4.6",
        "google-gemma-4-31B-it",
        "Kimi-K2-Thinking",
        "SmolLM3-3B",
        "openai-gpt-oss-120b",
        "mistralai-Ministral-3-14B-Reasoning-2512",
        "CohereForAI-c4ai-command-r7b-12-2024-tool_use",
        *templates.NEWER,
    ],
)
def test_real_template_with_a_schema_and_thinking_on_off_and_capped(name):
    chat_format = templates.chat_format(name)
    syntax = format_of(chat_format).syntax
    schema = {"type": "object", "properties": {"n": {"const": True}}, "required": ["n"]}
    schema["additionalProperties"] = False  # Or the script would write its thought as a key.
    answer = syntax.text_open + '{"n": true}'
    with chat_on(templates.source(name), answer) as chat:
        reply = chat.invoke("Hi", reasoning=False, response_format=schema)
        assert (thought_of(reply), reply.text) == ("", '{"n": true}')
        chat.invoke("Hi", reasoning=True, max_tokens=1)
        prompt = chat.script.last_prompt
        opener = (
            "" if prompt.rstrip().endswith(syntax.reasoning.open.strip()) else syntax.reasoning.open
        )
        chat.script.replies[0] = opener + "z" * 40 + syntax.reasoning.close + answer
        reply = chat.invoke("Hi", reasoning=True, response_format=schema)
        assert (thought_of(reply), reply.text) == ("z" * 40, '{"n": true}')
        reply = chat.invoke("Hi", reasoning=True, response_format=schema, reasoning_budget=20)
        assert 5 < len(thought_of(reply)) <= 20 and reply.text == '{"n": true}'


@pytest.mark.parametrize(("template", "opener"), [(THINKER, "<ponder>"), (ALWAYS_THINKS, "")])
@pytest.mark.parametrize("stop", ["DONE", "\n"])
def test_stops_apply_after_reasoning(template, opener, stop):
    closer = "</ponder>" if opener else "</think>"
    chat = chat_on(template, f"{opener}\nI end with DONE.\n{closer}\n\nOslo {stop} more")
    reply = chat.invoke("Hi", stop=[stop])
    assert (thought_of(reply), reply.text) == ("I end with DONE.", "Oslo ")
    assert chat.invoke("Hi", stop=[closer]).text == ""


def test_stops_apply_at_once_where_the_model_does_not_reason():
    assert chat_on(THINKER, "<b>Oslo</b>").invoke("Hi", stop=["</b"]).text == "<b>Oslo"


@pytest.mark.parametrize("template", [THINKER, "chatml"])
def test_no_effort_is_no_reasoning(template):
    chat = chat_on(template, "Yes.")
    chat.invoke("Hi", reasoning_effort="none"), chat.invoke("Hi", reasoning=False)
    assert chat.script.prompts[0] == chat.script.prompts[1]


def test_budget_closes_on_a_line_of_its_own(requests):
    chat = chat_on(templates.source("SmolLM3-3B"), "<think>\n" + "z" * 40)
    chat.invoke("Hi", reasoning_budget=10, max_tokens=20)
    assert chat.detokenize(requests[0].reasoning.closing_tokens) == "\n</think>"


@templates.needs_templates
@pytest.mark.parametrize("are_controls", [True, False])
def test_after_a_budget_a_call_keeps_its_marker(are_controls, requests):
    source = templates.source("SmolLM3-3B")
    chat = chat_on(source, "<think>\n" + "z" * 40, are_controls=are_controls, reasoning_budget=10)
    chat.bind_tools(TOOLS).invoke("Hi", max_tokens=20)
    body = '{"name": "get_weather", "arguments": {"city": "Oslo"}}'
    marked = f"<tool_call>\n{body}\n</tool_call>"

    def may_follow(text):
        matcher = requests[0].reasoning.answer_grammar.matcher.deep_copy()
        return (
            matcher.consume_tokens(chat.script.vocabulary.encode(text)) and matcher.is_accepting()
        )

    assert all(map(may_follow, [marked, f"\n{marked}\n{marked}", "\n\nHi {", f"Well. {marked}"]))
    assert not any(map(may_follow, [body, f"\n{body}", marked.replace("city", "town")]))


def test_after_a_budget_the_answers_own_grammar_holds():
    chat = chat_on(THINKER, "<ponder>" + "x" * 9 + "</ponder>{", reasoning_budget=10, max_tokens=20)
    assert "{" not in chat.bind_tools(TOOLS).invoke("Hi").text[:1]
    assert chat.bind_tools(TOOLS).invoke("Hi", reasoning_budget=15).text == "{"
