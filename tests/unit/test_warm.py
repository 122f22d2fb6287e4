"""Reading a prefix ahead of the first question, and the warning about text that is reread."""

import random
import warnings
from dataclasses import replace

import pytest

from langchain_localllm._runtime.prompt import Media, Prompt
from tests.support.scripted import ByteVocabulary, Script, ScriptedChat, Wary, scripted_chat

SYSTEM = ("system", "You run the front desk of a small hotel. " * 10)
RULES = " ".join(f"Rule {n}: charge {n * 7919 % 1000}." for n in range(30))


def book(room: str) -> None:
    """Book a room."""


def new_tokens(message):
    usage = message.usage_metadata
    return usage["input_tokens"] - usage["input_token_details"]["cache_read"]


@pytest.mark.parametrize("can_rewind", [True, False])
def test_each_first_question_reads_only_itself(can_rewind):
    script = Script(["Yes."], ByteVocabulary(["<|im_start|>", "<|im_end|>"]))
    script.can_rewind = can_rewind
    script.config = replace(script.config, needs_snapshots=not can_rewind, max_speculating=0)
    chat = ScriptedChat(script=script, model="scripted", chat_template="chatml")
    assert chat.warm([SYSTEM]) > 400 and chat.warm([SYSTEM]) < 20
    assert max(new_tokens(chat.invoke([SYSTEM, q])) for q in ("Any room?", "Cheap?")) < 30


def test_the_prompts_of_the_review_are_warmed_too():
    chat = scripted_chat("chatml", Wary("Hello."))
    chat.warm([SYSTEM], [book])
    before = chat.script.tokens_run
    chat.script.opinion_prompts.clear()
    chat.bind_tools([book]).invoke([SYSTEM, "Hi"])
    assert chat.script.opinion_prompts and chat.script.tokens_run - before < 350


def test_a_reply_without_the_tools_counts_the_cached_tokens_of_its_own_prompt():
    chat = scripted_chat("chatml", "Hello.")
    chat.script.opinion = '<tool_call>\n{"name": "ask_general_knowledge", "arguments": {}}'
    chat.warm([SYSTEM], [book])
    reply = chat.bind_tools([book]).invoke([SYSTEM, "Hi"])
    assert {"kind": "withheld_tools"} in reply.response_metadata["interventions"]
    assert 0 < new_tokens(reply) < 60


def test_a_schema_is_warmed_and_only_for_its_key():
    chat = scripted_chat("chatml", '{"a": 1}')
    shape = {"type": "object", "properties": {"a": {"type": "integer"}}}
    chat.warm([], response_format=shape, prompt_cache_key="ann")
    own, other = (chat.invoke("?", response_format=shape, prompt_cache_key=k) for k in ("ann", "b"))
    assert new_tokens(own) < 40 and new_tokens(other) == other.usage_metadata["input_tokens"]


@pytest.mark.parametrize(
    "ours", [{"response_format": {"type": "object", "required": ["a"]}}, {"tools": [book]}]
)
def test_our_instructions_stay_cached_when_the_system_prompt_changes(ours):
    chat = scripted_chat("chatml", '{"a": 1}', review_calls=False)
    chat.invoke([("system", "Noon."), "?"], **ours)
    second = chat.invoke([("system", "Dusk."), "?"], return_prompt=True, **ours)
    before, after = second.response_metadata["prompt"].split("Dusk.")
    assert len(before) > 100 and new_tokens(second) <= len("Dusk." + after)


def test_a_prefix_never_ends_with_an_image():
    prompt = Prompt([1, 2], Media("digest", [9, 9], None), [3, 4])
    lengths = [len(prompt.prefix(length)) for length in range(7)]
    assert lengths == [0, 1, 2, 2, 2, 5, 6]


def test_a_clock_before_a_long_text_is_located_once_and_nothing_is_quoted():
    chat = scripted_chat("chatml", "Yes.")
    with pytest.warns(UserWarning, match=r"character 9 of message 0 \(system\)") as caught:
        for minute in range(6):
            chat.invoke([("system", f"Time: 12:{minute}0. {RULES}"), "Hi"])
    [warning] = caught
    assert "12:" not in str(warning.message) and "Rule" not in str(warning.message)


@pytest.mark.parametrize(
    "call",
    [
        lambda n: ([("system", RULES), f"Time: 12:{n}0."], {}),
        lambda n: ([("system", f"Agent {n % 2}. {RULES}"), "Hi"], {}),
        lambda n: ([random.Random(n).randbytes(300).hex()], {}),
        lambda n: ([("system", f"{n}. {RULES}"), "Hi"], {"prompt_cache_key": str(n)}),
    ],
    ids=["the change is last", "two agents", "new texts", "other callers"],
)
def test_no_warning_where_no_text_could_have_been_kept(call):
    chat = scripted_chat("chatml", "Yes.")
    with warnings.catch_warnings(action="error"):
        for messages, options in map(call, range(6)):
            chat.invoke(messages, **options)
