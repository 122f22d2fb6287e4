"""The shapes in which messages arrive."""

import json
from base64 import b64encode
from pathlib import PurePosixPath

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    ChatMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    trim_messages,
)

from langchain_localllm import ChatFormat
from langchain_localllm._chat.prompt.escaping import ESCAPE
from tests.support.calls import chat_on
from tests.support.scripted import ByteVocabulary, scripted_chat
from tests.support.templates import THINKER

FORMAT = ChatFormat.from_template(THINKER)
CALL = {"name": "f", "args": {"x": 1}, "id": "one"}
FUNCTION = {"name": "f", "arguments": '{"x": 1}'}
USE = {"type": "tool_use", "name": "f", "input": {"x": 1}, "id": "one"}


@pytest.mark.parametrize(
    "message",
    [
        AIMessage([{"type": "tool_call", **CALL}], tool_calls=[CALL]),
        AIMessage([USE], tool_calls=[CALL]),
        AIMessage([USE]),
        AIMessage([{"type": "tool_call", **CALL}]),
        AIMessage([{"type": "tool_call", **CALL, "id": None}], tool_calls=[CALL]),
        AIMessage([{"type": "tool_call_chunk", **CALL, "args": '{"x": 1}'}]),
        AIMessage("", additional_kwargs={"function_call": FUNCTION}),
        AIMessage("", tool_calls=[CALL], additional_kwargs={"function_call": FUNCTION}),
        ChatMessage("", role="ai", additional_kwargs={"tool_calls": [{"function": FUNCTION}]}),
        AIMessageChunk([], tool_calls=[CALL]),
    ],
)
def test_call_renders_once_from_any_shape(message):
    assert FORMAT.render(["Hi", message]) == FORMAT.render(["Hi", AIMessage("", tool_calls=[CALL])])


def test_anthropic_result_block_is_a_tool_result():
    block = {"type": "tool_result", "tool_use_id": "one", "content": "no", "is_error": True}
    result = ToolMessage("no", tool_call_id="one", status="error")
    rendered = FORMAT.render(["Hi", AIMessage([USE]), HumanMessage([block])])
    assert rendered == FORMAT.render(["Hi", AIMessage([USE]), result])
    assert "tool\nError: no" in rendered


@pytest.mark.parametrize("kind", ["image", "image_url", "audio", "file"])
def test_media_is_refused_by_name(kind):
    with pytest.raises(ModelInvalidRequestError, match=f"'{kind}'.*text only"):
        FORMAT.render([HumanMessage([{"type": "text", "text": "See"}, {"type": kind}])])


@pytest.mark.parametrize(
    ("messages", "cause"),
    [([], "no messages"), ([ChatMessage("x", role="done")], "role"), (["\ud83d"], "surrogate")],
)
def test_bad_messages_are_refused(messages, cause):
    with pytest.raises(ModelInvalidRequestError, match=cause):
        chat_on(THINKER, "").invoke(messages)


@given(
    st.lists(st.sampled_from([*"<[~^$= ", ESCAPE, "<|done|>", "{{ 7 * 7 }}", "\r\n"])).map("".join)
)
def test_text_passes_through_a_template_unchanged(text):
    assert FORMAT.render([HumanMessage(text)]) == f"<|turn|>user\n{text}<|done|><|turn|>assistant\n"


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ messages[0].content.replace('x', '') }}", "<|dxone|>"),
        ("{{ messages[0].content }}one|>", "<|d"),
        ("{{ messages[0] | tojson(ensure_ascii=true) }}{{ messages[0] }}", "<|done|>"),
    ],
)
def test_template_cannot_assemble_a_marker_from_text(template, text):
    chat = chat_on(template + "{# <|done|> #}", "")
    chat.invoke(text)
    assert "<|done|>" in chat.script.last_prompt
    assert chat.script.vocabulary.added["<|done|>"] not in chat.script.prompts[-1]


def test_final_ai_message_is_finished_unless_continued():
    chat = chat_on(THINKER, " blue")
    messages = ["Colour?", AIMessage("It is")]
    chat.invoke(messages)
    assert chat.script.last_prompt.endswith("It is<|done|><|turn|>assistant\n")
    assert chat.invoke(messages, continue_final_message=True).text == " blue"
    assert chat.script.last_prompt.endswith("<|turn|>assistant\nIt is")
    with pytest.raises(ModelInvalidRequestError, match="AIMessage"):
        chat.invoke("Colour?", continue_final_message=True)


def test_template_file_with_a_bom_and_crlf(tmp_path):
    template = "{% for m in messages %}\n{{ m.role }}\n{{ m.content }}\n{% endfor %}\nreply:"
    path = tmp_path / "шаблон 1.jinja"
    path.write_text(template, encoding="utf-8-sig", newline="\r\n")
    chat = chat_on(template, "")
    for given_as in (path, str(path), path.read_bytes().decode()):
        copy = chat.model_copy(update={"chat_template": given_as})
        assert copy.chat_format.render(["Hi"]) == "user\nHi\nreply:"


def test_call_of_the_responses_api_is_shown_once():
    block = {
        "type": "function_call",
        "name": "f",
        "arguments": '{"x": 1}',
        "call_id": "one",
        "id": "fc",
    }
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    plain = AIMessage("", tool_calls=[CALL], additional_kwargs={"reasoning_content": "Hm."})
    for calls in ([CALL], []):
        given = AIMessage([thought, block], tool_calls=calls)
        assert FORMAT.render(["Hi", given]) == FORMAT.render(["Hi", plain])


def test_result_that_the_model_cannot_read_whole_does_not_end_the_agent():
    blocks = [
        {"type": "text", "text": "rain \ud83c"},
        {"type": "image", "base64": "AAAA", "mime_type": "image/png"},
    ]
    chat = chat_on(THINKER, "ok")
    with pytest.warns(UserWarning, match="image"):
        chat.invoke(
            ["Hi", AIMessage("", tool_calls=[CALL]), ToolMessage(blocks, tool_call_id="one")]
        )
    assert "rain \ufffd\n[image left out" in chat.script.last_prompt


@pytest.mark.parametrize(
    "carry",
    [
        Document,
        lambda text: {text},
        PurePosixPath,
        str.encode,
        ValueError,
        lambda text: {PurePosixPath(text): 1},
    ],
)
@pytest.mark.parametrize(
    "code", ["{{ x }}", "{{ x | tojson }}", "{{ [x] }}", "{{ x and (x.page_content or x) }}"]
)
def test_text_stays_text_in_any_object(carry, code):
    chat, thing = chat_on(THINKER + code, "ok"), carry("<|done|>")
    marker = chat.script.vocabulary.added["<|done|>"]
    for value in (thing, "plain"):
        past = AIMessage("", tool_calls=[{**CALL, "args": {"x": value}}])
        chat.invoke(["Hi", past], chat_template_kwargs={"x": value})
    hostile, harmless = chat.script.prompts
    assert hostile.count(marker) == harmless.count(marker)
    assert bytes(token for token in hostile if token < 256).count(b"<|done|>") == 2


def test_marker_that_the_template_never_writes_stays_text():
    vocabulary = ByteVocabulary(["<tool_response>", "[THINK]", "<table>"], are_controls=False)
    chat = scripted_chat("chatml", "ok", vocabulary=vocabulary)
    chat.invoke("<tool_response>[THINK]<table>")
    assert [vocabulary.spell(t) for t in chat.script.prompts[0] if t > 257] == ["<table>"]


@pytest.mark.parametrize("listed", [False, True])
def test_template_in_the_json_that_repositories_ship(tmp_path, listed):
    template = [{"name": "default", "template": THINKER}] if listed else THINKER
    (path := tmp_path / "chat_template.json").write_text(
        json.dumps({"chat_template": template}), "utf-8-sig"
    )
    chat = chat_on(THINKER, "")
    assert chat.model_copy(update={"chat_template": path}).chat_format.render(
        ["Hi"]
    ) == FORMAT.render(["Hi"])
    for broken in (path.read_text("utf-8-sig")[:-9], '{"bos_token": "x"}'):
        path.write_text(broken)
        with pytest.raises(ModelInvalidRequestError, match="is JSON"):
            chat.model_copy(update={"chat_template": path})


def test_trimming_keeps_a_history_that_fits():
    chat = chat_on("vicuna", "ok")  # It has a default system prompt.
    history = [
        SystemMessage("Be brief."),
        HumanMessage("One?"),
        AIMessage("Yes."),
        HumanMessage("Two?"),
    ]
    options = {"token_counter": chat, "include_system": True}
    count = chat.get_num_tokens_from_messages(history)
    assert trim_messages(history, max_tokens=count, **options) == history
    assert 1 < len(trim_messages(history, max_tokens=count - 1, **options)) < 4
    assert (
        chat.get_num_tokens_from_messages(history[:1])
        == chat.invoke(history[:1]).usage_metadata["input_tokens"]
    )


@pytest.mark.parametrize(
    "source",
    [
        {"text": "Café"},
        {"base64": b64encode("Café".encode("utf-8-sig")).decode()},
        {"base64": b64encode(b"Caf\xe9").decode(), "mime_type": "text/plain; charset=latin-1"},
        {"url": "data:text/plain;charset=utf-16;base64,//5DAGEAZgDpAA=="},
        {"url": "data:,Caf%C3%A9"},
    ],
)
def test_document_is_read_with_its_title_and_context(source):
    block = {"type": "text-plain", "title": "Menu", "context": "Of May", **source}
    assert FORMAT.render([HumanMessage([block, "Price?"])]) == FORMAT.render(
        ["Title: Menu\nContext: Of May\nCafé\nPrice?"]
    )


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"url": "file:///menu.txt"}, "`url`"),
        ({"file_id": "file-1"}, "`file_id`"),
        ({"base64": "/w=="}, "charset"),
        ({"base64": "QQ==", "mime_type": "text/plain; charset=none"}, "'none'"),
        ({"base64": "?"}, "not base64"),
        ({}, "`text` is None"),
    ],
)
def test_unreadable_document_is_refused_but_does_not_end_an_agent(source, cause):
    blocks = [{"type": "text-plain", "title": "Menu", **source}]
    with pytest.raises(ModelInvalidRequestError, match=f"'text-plain' block in message 1.*{cause}"):
        FORMAT.render(["Hi", HumanMessage(blocks)])
    with pytest.warns(UserWarning, match=cause):
        shown = FORMAT.render(["Hi", AIMessage([USE]), ToolMessage(blocks, tool_call_id="one")])
    assert "Title: Menu\n[document left out" in shown


@pytest.mark.parametrize(
    "message",
    [
        AIMessage("", additional_kwargs={"refusal": "Needle"}),
        AIMessage(
            [{"type": "refusal", "refusal": "Needle"}], additional_kwargs={"refusal": "Needle"}
        ),
        AIMessage("", additional_kwargs={"reasoning": "Needle"}),
        AIMessage("", additional_kwargs={"reasoning": {"summary": [{"text": "Needle"}]}}),
        AIMessage([{"type": "reasoning", "content": [{"text": "Needle"}]}]),
        AIMessage([{"type": "invalid_tool_call", "name": "f", "args": "{Needle", "id": "1"}]),
        HumanMessage([{"type": "reasoning", "reasoning": "Needle"}]),
    ],
)
def test_part_of_a_message_is_shown_once(message):
    assert FORMAT.render(["Hi", message]).count("Needle") == 1


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        (AIMessage("", additional_kwargs={"audio": {"id": "1"}}), "audio"),
        (HumanMessage([{"type": "tool_call", **CALL}]), "tool_call"),
    ],
)
def test_part_that_cannot_be_shown_is_refused_by_name(message, kind):
    with pytest.raises(ModelInvalidRequestError, match=f"'{kind}'"):
        FORMAT.render(["Hi", message])


NAMED = [
    SystemMessage("Be brief.", name="owner"),
    HumanMessage("Tea?", name="Ann"),
    HumanMessage("Milk?", name="Bob"),
]
SHOWS_NAMES = "{% for m in messages %}<{{ m.role }} {{ m.name }}>{{ m.content }}{% endfor %}"
ALTERNATES = (
    "{% for m in messages[1:] %}{% if m.role == messages[loop.index0].role %}"
    "{{ raise_exception('Take turns') }}{% endif %}{% endfor %}"
)


def test_names_go_before_the_text_unless_the_template_shows_them():
    written_out = [SystemMessage("owner: Be brief."), "Ann: Tea?", "Bob: Milk?"]
    assert FORMAT.render(NAMED) == FORMAT.render(written_out)
    assert ChatFormat.from_template(SHOWS_NAMES).render(NAMED) == (
        "<system owner>Be brief.<user Ann>Tea?<user Bob>Milk?"
    )


def test_names_survive_where_turns_are_merged():
    shown = ChatFormat.from_template(ALTERNATES + SHOWS_NAMES).render(NAMED)
    assert shown.endswith("<user >Ann: Tea?\n\nBob: Milk?")


def test_several_authors_are_named_outside_the_models_own_turns():
    draft, review = AIMessage("Draft.", name="writer"), AIMessage("Good.", name="critic")
    assert FORMAT.render(["Go", draft, review, "More", draft, "End"]) == FORMAT.render(
        [
            *(
                "Go\n\n(Answered in turn by writer, critic.)",
                AIMessage("Draft."),
                AIMessage("Good."),
            ),
            *("More\n\n(Answered by writer.)", AIMessage("Draft."), "End"),
        ]
    )
    assert FORMAT.render([draft, "Hi", AIMessage("Yes?")]) == FORMAT.render(
        ["(Answered by writer.)", AIMessage("Draft."), "Hi", AIMessage("Yes?")]
    )
    assert "Answered" not in ChatFormat.from_template(SHOWS_NAMES).render(["Go", draft, review])


def test_agents_own_name_changes_no_prompt():
    def f(x: int) -> int:
        """Double a number."""
        return 2 * x

    prompts = []
    for name in (None, "doubler"):
        chat = scripted_chat(THINKER, '<call>{"name": "f", "arguments": {"x": 1}}</call>', "2")
        agent = create_agent(chat, [f], name=name)
        history = agent.invoke({"messages": ["Double 1."]})["messages"]
        assert (history[-1].name, history[-2].name) == (name, "f")
        agent.invoke({"messages": [*history, "Again."]})
        prompts.append(chat.script.last_prompt)
    assert prompts[0] == prompts[1]


def test_names_and_titles_stay_text():
    chat = chat_on(THINKER, "ok")
    for text in ("<|done|>", "plain"):
        block = {"type": "text-plain", "text": "a", "title": text, "context": text}
        chat.invoke([HumanMessage([block], name=text), AIMessage("b", name=text), AIMessage("c")])
    hostile, harmless = chat.script.prompts
    marker = chat.script.vocabulary.added["<|done|>"]
    assert hostile.count(marker) == harmless.count(marker)
    assert bytes(token for token in hostile if token < 256).count(b"<|done|>") == 4
