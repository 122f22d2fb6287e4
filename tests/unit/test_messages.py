"""The shapes in which messages arrive."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    ChatMessage,
    HumanMessage,
    ToolMessage,
)

from langchain_localllm import ChatFormat
from langchain_localllm._chat.prompt.escaping import ESCAPE
from tests.support.calls import chat_on
from tests.support.templates import THINKER

FORMAT = ChatFormat.from_template(THINKER)
CALL = {"name": "f", "args": {"x": 1}, "id": "one"}
USE = {"type": "tool_use", "name": "f", "input": {"x": 1}, "id": "one"}


@pytest.mark.parametrize(
    "message",
    [
        AIMessage([{"type": "tool_call", **CALL}], tool_calls=[CALL]),
        AIMessage([USE], tool_calls=[CALL]),
        AIMessage([USE]),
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
