"""All that is done to a reply is recorded on it, and its log-probabilities spell its text."""

import json

import pytest

from langchain_localllm import OutputLengthError, create_chat_completion
from tests.support.calls import NATIVE, WEATHER, calls_of, chat_on, tool, written_call
from tests.support.engines import info
from tests.support.scripted import ByteVocabulary, scripted_chat, scripted_llm
from tests.unit.test_reasoning import THINKER

TEXT = {"type": "string"}
TEAM = {"type": "object", "properties": {"team": {"enum": ["billing", "sales"]}}}
OSLO = written_call("get_weather", {"city": "Oslo"})


def replies(text, *, template=NATIVE, **options):
    """The reply of `invoke`, and those that the two kinds of stream add up to."""
    with scripted_chat(template, text, temperature=0, max_tokens=4000) as chat:
        yield chat.invoke("Hi", **options)
        for streams_calls in (False, True):
            first, *others = chat.stream("Hi", stream_tool_calls=streams_calls, **options)
            yield sum(others, first)


def records(reply):
    return reply.response_metadata["interventions"]


def spelled(metadata, name="logprobs"):
    return bytes(byte for entry in metadata[name]["content"] for byte in entry["bytes"]).decode()


@pytest.mark.parametrize("logprobs", [None, True])
@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("Hello.", {}),
        (OSLO, {"tools": [WEATHER]}),
        ('{"team": "sales"}', {"response_format": TEAM}),
    ],
)
def test_a_valid_reply_has_none(text, options, logprobs):
    for reply in replies(text, logprobs=logprobs, **options):
        assert records(reply) == []


def test_a_forbidden_token_is_recorded():
    for reply in replies("maybe", choices=["yes", "no"]):
        last = records(reply)[-1]
        assert (last["kind"], last["preferred"], last["written"]) == ("steered", "m", reply.text[0])


def test_forbidden_white_space_is_not_recorded():
    for reply in replies(" yes", choices=["yes", "no"]):
        assert records(reply) == []


def test_an_unlisted_key_is_dropped_and_never_renamed():
    arguments = {"town": ["Bergen", {"a": 1}], "city": "Oslo", "a/b": None}
    dropped = [("/town", arguments["town"]), ("/a~1b", None)]
    for reply in replies(written_call("get_weather", arguments), tools=[WEATHER]):
        assert calls_of(reply) == [("get_weather", {"city": "Oslo"})]
        assert [(r["path"], r["value"]) for r in records(reply)] == dropped
        assert {(r["kind"], r["call_id"]) for r in records(reply)} == {
            ("dropped_key", reply.tool_calls[0]["id"])
        }
    for reply in replies(json.dumps(arguments), response_format=WEATHER["function"]["parameters"]):
        assert reply.text == '{"city": "Oslo"}'
        assert records(reply) == [
            {"kind": "dropped_key", "path": p, "value": v} for p, v in dropped
        ]


def test_a_call_without_its_marker_is_recorded_as_recovered():
    for reply in replies('{"name": "get_weather", "arguments": {"city": "Oslo"}}', tools=[WEATHER]):
        assert records(reply) == [{"kind": "recovered_call", "call_id": reply.tool_calls[0]["id"]}]


def test_reasoning_that_is_closed_for_the_model_is_recorded():
    with chat_on(THINKER, "<ponder>" + "z" * 60 + "</ponder>Done.") as chat:
        assert records(chat.invoke("Hi")) == []
        [record] = records(chat.invoke("Hi", reasoning_budget=20, logprobs=True, max_tokens=30))
    assert record["kind"] == "closed_reasoning" and 10 <= record["position"] <= 20


NOTE = tool("note", title=TEXT, rows={"type": "array"})
LOOP = {"title": "Fix cart. " * 300}


def test_a_loop_in_an_argument_ends_as_an_invalid_call_that_names_it():
    with pytest.warns(UserWarning, match="kept repeating 'Fix cart. '") as caught:
        for reply in replies(written_call("note", LOOP), tools=[NOTE]):
            assert not reply.tool_calls and len(reply.invalid_tool_calls) == 1
            assert reply.usage_metadata["output_tokens"] < 750
            assert [(r["kind"], r["repeated"]) for r in records(reply)] == [
                ("stopped_loop", "Fix cart. ")
            ]
        whole = next(replies(written_call("note", LOOP), tools=[NOTE]))
    assert "kept repeating 'Fix cart. '" in whole.invalid_tool_calls[0]["error"]
    assert not any("max_tokens" in str(warning.message) for warning in caught)


def test_a_loop_in_an_answer_raises_an_error_that_names_it():
    chat = scripted_chat(NATIVE, json.dumps(LOOP), max_tokens=4000)
    schema = NOTE["function"]["parameters"]
    with pytest.raises(OutputLengthError, match=r"kept repeating 'Fix cart\. '"):
        chat.with_structured_output(schema).invoke("Hi")
    assert chat.with_structured_output(schema, stop_on_repetition=False).invoke("Hi") == LOOP
    assert chat.with_structured_output(schema).invoke(f"Copy this: {LOOP['title']}") == LOOP


@pytest.mark.parametrize(
    "arguments",
    [
        {"rows": [[0] * 20] * 20},
        {"rows": [{"name": None}] * 80},
        {"title": "=" * 400},
        {"title": "I will not shout.\n" * 100},
    ],
    ids=["matrix", "records", "rule", "lines"],
)
def test_data_that_repeats_by_right_passes(arguments):
    reply = next(replies(written_call("note", arguments), tools=[NOTE]))
    assert (calls_of(reply), records(reply)) == ([("note", arguments)], [])


def test_prose_may_repeat_beside_tools():
    assert next(replies(LOOP["title"], tools=[NOTE])).text == LOOP["title"]


def test_return_prompt_gives_all_that_the_model_read():
    with scripted_chat(NATIVE, '{"team": "sales"}') as chat:
        assert "prompt" not in chat.invoke("Hi").response_metadata
        structured = chat.with_structured_output(TEAM, include_raw=True, return_prompt=True)
        prompt = structured.invoke("Hi")["raw"].response_metadata["prompt"]
        assert "billing" in prompt and "<s>" + prompt == chat.script.last_prompt


def test_the_server_passes_them_on():
    request = {"messages": [{"role": "user", "content": "Hi"}], "return_prompt": True}
    with scripted_chat(NATIVE, "maybe", temperature=0) as chat:
        [choice] = create_chat_completion(chat, **request, choices=["yes", "no"])["choices"]
    assert choice["interventions"][0]["kind"] == "steered" and "Hi" in choice["prompt"]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (' {"team": "billing"}}\n</tool_call>', {"response_format": TEAM}, '{"team": "billing"}'),
        ('{"é": "雪", "team": "sales"}', {"response_format": TEAM}, '{"team": "sales"}'),
        (f"雪 first.\n{OSLO}", {"tools": [WEATHER]}, "雪 first."),
        ("Up to 🦊 STOP here", {"stop": ["STOP"]}, "Up to 🦊 "),
        ("<ponder>Hmm.</ponder>\nYes.", {"template": THINKER}, "Yes."),
    ],
)
def test_logprobs_spell_the_text(text, options, expected):
    for reply in replies(text, logprobs=2, **options):
        assert reply.text == spelled(reply.response_metadata) == expected
        assert text.startswith(raw := spelled(reply.response_metadata, "raw_logprobs"))
        assert len(raw) > len(expected)
        entries = reply.response_metadata["logprobs"]["content"]
        assert {len(entry["top_logprobs"]) for entry in entries} == {2}


def test_a_token_that_a_stop_cuts_keeps_its_shown_part():
    llm = scripted_llm("ab<cd>ef", vocabulary=ByteVocabulary(["<cd>"], are_controls=False))
    result = info(llm, "Hi", stop=["d>e"], logprobs=0)
    assert [entry["token"] for entry in result["logprobs"]["content"]] == ["a", "b", "<c"]


@pytest.mark.parametrize("stop", ["<|turn|>", "b<|turn|>c"])
def test_a_stop_matches_a_control_token_that_leaves_no_text(stop):
    llm = scripted_llm("ab<|turn|>cd", vocabulary=ByteVocabulary(["<|turn|>"]))
    assert llm.invoke("Hi") == "abcd"
    assert llm.invoke("Hi", stop=[stop]) == "ab<|turn|>cd".partition(stop)[0]
