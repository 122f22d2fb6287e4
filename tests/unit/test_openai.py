"""Every response and chunk is valid for the `openai` package's own types."""

import json

import pytest
from langchain_core.exceptions import ContextOverflowError, ModelInvalidRequestError
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from langchain_localllm import create_chat_completion, create_completion
from langchain_localllm._server.text_logprobs import text_logprobs
from tests.support.calls import WEATHER
from tests.support.scripted import ByteVocabulary, scripted_chat, scripted_llm
from tests.support.templates import THINKER

HI = [{"role": "user", "content": "Hi"}]
USAGE = {"stream": True, "stream_options": {"include_usage": True}}
COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
CALL = '<call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</call>'


def streamed(chat, **request):
    state = ChatCompletionStreamState()
    chunks = list(
        map(ChatCompletionChunk.model_validate, create_chat_completion(chat, **request, **USAGE))
    )
    for chunk in chunks:
        state.handle_chunk(chunk)
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].choices == []
    assert len({chunk.id for chunk in chunks}) == 1
    return state.current_completion_snapshot


def whole(chat, **request):
    return ChatCompletion.model_validate(create_chat_completion(chat, **request))


@pytest.fixture(params=[whole, streamed])
def ask(request):
    return lambda text, **fields: request.param(
        scripted_chat(THINKER, text), **{"messages": HI, **fields}
    )


def test_text_with_n_logprobs_and_usage(ask):
    result = ask("Hello", n=2, logprobs=True, top_logprobs=2, model="mine", user="ann", stop=None)
    assert [(c.index, c.message.content, c.finish_reason) for c in result.choices] == [
        (0, "Hello", "stop"),
        (1, "Hello", "stop"),
    ]
    entries = result.choices[1].logprobs.content
    assert [e.token for e in entries] == list("Hello") and len(entries[0].top_logprobs) == 2
    assert (result.model, result.usage.completion_tokens) == ("mine", 12)
    assert result.usage.total_tokens == result.usage.prompt_tokens + 12


def test_parallel_calls_and_reasoning(ask):
    [choice] = ask("<ponder>Hm.</ponder>" + CALL * 2, tools=[WEATHER]).choices
    calls = choice.message.tool_calls
    assert [json.loads(call.function.arguments) for call in calls] == [{"city": "Oslo"}] * 2
    assert calls[0].id != calls[1].id and choice.finish_reason == "tool_calls"
    assert choice.message.reasoning_content == "Hm." and not choice.message.content


def test_cut_call_is_length_and_not_json(ask):
    [choice] = ask(CALL, tools=[WEATHER], max_completion_tokens=50).choices
    assert choice.finish_reason == "length"
    with pytest.raises(json.JSONDecodeError):
        json.loads(choice.message.tool_calls[0].function.arguments)


def test_older_functions(ask):
    request = {"functions": [WEATHER["function"]], "function_call": {"name": "get_weather"}}
    [choice] = ask(CALL, **request).choices
    assert (choice.finish_reason, choice.message.function_call.name) == (
        "function_call",
        "get_weather",
    )
    chat = scripted_chat(THINKER, "Mild.")
    asked = {
        "role": "assistant",
        "content": None,
        "function_call": choice.message.function_call.model_dump(),
    }
    whole(
        chat, messages=[*HI, asked, {"role": "function", "name": "get_weather", "content": "7 C"}]
    )
    assert CALL in chat.script.last_prompt and "7 C" in chat.script.last_prompt


def test_response_format_and_stopped_loop(ask):
    schema = {"name": "a", "schema": {"enum": ["only"]}}
    forced = ask("Prose", response_format={"type": "json_schema", "json_schema": schema})
    assert forced.choices[0].message.content == '"only"'
    assert ask("a" * 200, stop_on_repetition=True).choices[0].finish_reason == "length"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "error", "match"),
    [
        ({"messages": []}, ModelInvalidRequestError, "no messages"),
        ({"messages": [{"content": "Hi"}]}, ModelInvalidRequestError, "role"),
        ({"messages": [{"role": "user", "content": "x" * 40000}]}, ContextOverflowError, "n_ctx"),
        ({"temprature": 0}, ModelInvalidRequestError, "Did you mean 'temperature'"),
        ({"n": 0}, ModelInvalidRequestError, "n=0"),
        ({"lora": "/etc"}, ModelInvalidRequestError, "no option 'lora'"),
    ],
)
def test_bad_request_raises_before_any_chunk(stream, fields, error, match):
    with pytest.raises(error, match=match):
        create_chat_completion(
            scripted_chat("chatml", "ok"), **{"messages": HI, **fields}, stream=stream
        )


def test_text_completion():
    llm = scripted_llm("one")
    request = {"prompt": ["Hi", llm.tokenize("Ho!")], "n": 2, "logprobs": 1, "max_tokens": 2}
    result = Completion.model_validate(create_completion(llm, **request))
    assert [(c.index, c.text, c.finish_reason) for c in result.choices] == [
        (n, "on", "length") for n in range(4)
    ]
    assert result.choices[3].logprobs.text_offset == [3, 4]
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (6, 8)

    *chunks, last = create_completion(llm, **request, **USAGE)
    texts, reasons = [""] * 4, [None] * 4
    for chunk in chunks:
        [choice] = chunk["choices"]
        texts[choice["index"]] += choice["text"]
        reasons[choice["index"]] = choice["finish_reason"]
        # Its type wrongly forbids the null that OpenAI itself sends inside a stream.
        Completion.model_validate(
            {**chunk, "choices": [{**choice, "finish_reason": choice["finish_reason"] or "stop"}]}
        )
    assert (texts, reasons) == (["on"] * 4, ["length"] * 4)
    assert Completion.model_validate(last).usage.total_tokens == 14


def test_suffix_fills_a_gap_where_the_model_can():
    llm = scripted_llm(
        "b", vocabulary=ByteVocabulary(["<fim_prefix>", "<fim_suffix>", "<fim_middle>"])
    )
    assert create_completion(llm, prompt="a", suffix="c")["choices"][0]["text"] == "b"
    assert llm.script.last_prompt == "<s><fim_prefix>a<fim_suffix>c<fim_middle>"
    with pytest.raises(ModelInvalidRequestError, match="suffix"):
        create_completion(scripted_llm("b"), prompt="a", suffix="c")


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("", '"arguments": {}'),
        ('{"city": "Os', r'{"invalid_arguments": "{\"city\": \"Os"}'),
        ("[1]", '"[1]"'),
    ],
)
def test_any_past_call_can_be_sent_back(arguments, shown):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    past = {"role": "assistant", "tool_calls": [call], "reasoning": "Hm."}
    chat = scripted_chat(THINKER, "ok")
    whole(chat, messages=[*HI, past, {"role": "tool", "tool_call_id": "1", "content": "No."}])
    assert shown in chat.script.last_prompt and "<ponder>Hm." in chat.script.last_prompt


def test_our_own_cut_reply_can_be_sent_back():
    chat = scripted_chat(THINKER, CALL, "ok")
    cut = create_chat_completion(chat, messages=HI, tools=[WEATHER], max_tokens=50)["choices"][0]
    assert whole(chat, messages=[*HI, cut["message"], *HI]).choices[0].message.content == "ok"


@pytest.mark.parametrize(
    "field",
    [
        *({"service_tier": "auto"}, {"modalities": ["text"]}, {"verbosity": "low"}, {"top_p": 0}),
        *({"prompt_cache_retention": "24h"}, {"prediction": {"type": "content", "content": "x"}}),
    ],
)
def test_legal_field_is_taken(ask, field):
    assert ask("ok", **field).choices[0].message.content == "ok"


@pytest.mark.parametrize(
    "slip",
    [
        {"response_format": "json_object"},
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": "{}"}}]},
        {"tools": [WEATHER], "tool_choice": {"type": "function", "function": "f"}},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": None}]}]},
        {"modalities": ["text", "audio"]},
    ],
)
def test_common_slip_is_a_named_error(ask, slip):
    with pytest.raises(ModelInvalidRequestError):
        ask("ok", **slip)


@pytest.mark.parametrize("block", [{"type": []}, {"type": "image", "source_type": {}}])
def test_block_whose_type_is_no_text_is_refused(block):
    with pytest.raises(ModelInvalidRequestError, match="OpenAI's shape"):
        create_chat_completion(
            scripted_chat("chatml", "Hi"), messages=[{"role": "user", "content": [block]}]
        )


def test_token_ids_are_the_prompt():
    llm = scripted_llm("c", vocabulary=ByteVocabulary(["ab"], are_controls=False))
    usage = create_completion(llm, prompt=[ord("a"), ord("b")])["usage"]
    list(create_completion(llm, prompt=[[ord("a"), ord("b")]], stream=True))
    assert llm.script.prompts == [[ord("a"), ord("b")]] * 2 and usage["prompt_tokens"] == 2


def test_parts_of_a_character_have_their_own_names_and_share_an_offset():
    [choice] = create_completion(scripted_llm("é🦊!"), prompt="Hi", logprobs=5)["choices"]
    found = choice["logprobs"]
    assert found["tokens"] == [*(f"bytes:\\x{byte:x}" for byte in "é🦊".encode()), "!"]
    assert found["text_offset"] == [2, 2, 3, 3, 3, 3, 4]
    for token, logprob, top in zip(*map(found.get, COLUMNS[:3]), strict=True):
        assert len(top) == 5 and top[token] == logprob


def entry(piece, logprob=-1.0, others=()):
    return {"bytes": list(piece), "logprob": logprob, "top_logprobs": list(others)}


def test_written_token_is_always_listed_and_hides_no_other():
    twin, other = entry(b"a", -0.5), entry(b"b", -2.0)
    found = text_logprobs("", [], "a", [entry(b"a", -9.0, [twin, other])])
    assert found["top_logprobs"] == [{"bytes:\\x61": -0.5, "b": -2.0, "a": -9.0}]


@pytest.mark.parametrize(
    ("text", "pieces", "offsets"),
    [
        ("Hi there", [b" Hi", b" there"], [0, 2]),  # SentencePiece adds a space.
        ("ab", [b"a", b"<|hidden|>", b"b"], [0, 1, 1]),
        ("cafe\u0301 now", [b"caf", "é".encode(), b" now"], [0, 3, 5]),
        ("a\ufffdb", [b"a", b"\xf0", b"b"], [0, 1, 2]),
    ],
)
def test_offsets_where_tokens_do_not_spell_the_text(text, pieces, offsets):
    assert text_logprobs("", [], text, list(map(entry, pieces)))["text_offset"] == offsets


@pytest.mark.parametrize("echo", [False, True])
def test_no_token_is_returned_if_none_is_wanted(echo):
    llm, request = scripted_llm("one"), {"prompt": "Hi", "max_tokens": 0, "echo": echo}
    result = create_completion(llm, **request)
    chunk, last = create_completion(llm, **request, **USAGE)
    [choice] = result["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("Hi" if echo else "", "length")
    assert chunk["choices"] == [choice]
    assert result["usage"]["completion_tokens"] == last["usage"]["completion_tokens"] == 0
