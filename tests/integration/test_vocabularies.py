"""Real templates on real vocabularies, with scripted weights."""

from copy import copy
from functools import cache

import pytest
from langchain.agents import create_agent
from langchain_core.messages import HumanMessage

from langchain_localllm._engines.llama_cpp import native
from langchain_localllm._engines.llama_cpp.vocabulary import LlamaVocabulary
from tests.support import templates
from tests.support.calls import HARD, TOOLS, after_reasoning, as_written, calls_of
from tests.support.models import vocabulary_file
from tests.support.scripted import scripted_chat

PAIRS = {
    "qwen35": "Qwen3.5-4B",
    "gemma-4": "google-gemma-4-31B-it",
    "llama-bpe": "meta-llama-Llama-3.1-8B-Instruct",
    "qwen2": "Qwen-Qwen2.5-7B-Instruct",
    "phi-3": "microsoft-Phi-3.5-mini-instruct",
    "llama-spm": "llama-2-chat",
    "command-r": "CohereForAI-c4ai-command-r-plus-tool_use",
}
every_pair = pytest.mark.parametrize("name", PAIRS)


@cache
def vocabulary(name):
    native.initialize()
    return LlamaVocabulary(native.Weights(vocabulary_file(name), {"vocab_only": True}))


def chat_with(name, *replies):
    own = copy(vocabulary(name))  # It is closed with the model.
    return scripted_chat(templates.source(PAIRS[name]), *replies, vocabulary=own)


@every_pair
def test_full_round(name):
    def send_note(note: str, zip: str, code: str, count: int, urgent: bool, address: dict) -> str:
        """Send a note."""
        return "receipt 8841"

    chat_format = templates.chat_format(PAIRS[name])
    lead = after_reasoning(chat_format)
    with chat_with(
        name, lead + as_written(chat_format, ("send_note", HARD)), lead + "Sent 你好."
    ) as chat:
        _, asked, _, answer = create_agent(chat, [send_note]).invoke({"messages": ["Send it."]})[
            "messages"
        ]
        assert "receipt 8841" in chat.script.last_prompt and "02134" in chat.script.last_prompt
    assert (calls_of(asked), asked.text) == ([("send_note", HARD)], "")
    assert (answer.text, answer.response_metadata["finish_reason"]) == ("Sent 你好.", "stop")


@every_pair
def test_prompt_ids_are_the_tokenizers_with_one_bos(name):
    words = vocabulary(name)
    messages = [HumanMessage("Is a < b in <table>[0]?")]
    with chat_with(name, "") as chat:
        chat.bind_tools(TOOLS).invoke(messages, max_tokens=1)
        [ids], own = chat.script.prompts, words.encode(chat.chat_format.render(messages, TOOLS))
    assert ids in (own, [*words.start_ids, *own])
    for bos in words.start_ids:
        assert ids[0] == bos and ids.count(bos) == 1


@every_pair
def test_markers_in_a_message_stay_text_and_keep_their_spelling(name):
    words = vocabulary(name)
    source = templates.source(PAIRS[name])
    markers = {
        t: text
        for text, t in words.added.items()
        if text.strip() and (text in source or t in words.control_ids)
    }
    hostile = "x".join(list(markers.values())[-400:] + list(markers.values())[:400])
    with chat_with(name, "") as chat:
        chat.invoke("x", max_tokens=1)
        chat.invoke(f"x{hostile}x", max_tokens=1)
        harmless, attacked = ([t for t in ids if t in markers] for ids in chat.script.prompts)
        assert attacked == harmless
        assert hostile in chat.script.last_prompt


@every_pair
@pytest.mark.parametrize("rest", ["_columns", ".calculate", "-based", '"}', "\n\n  x"])
def test_forced_text_is_split_as_it_is_after_a_word(name, rest):
    words = vocabulary(name)
    assert words.encode("modify") + words.encode_inside(rest) == words.encode("modify" + rest)
