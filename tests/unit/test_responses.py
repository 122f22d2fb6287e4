"""The Responses API. Every response and event is valid for the `openai` package's own types."""

import json

import openai
import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.calls import WEATHER
from tests.support.pictures import plain
from tests.support.scripted import scripted_chat
from tests.support.serving import served, serving
from tests.support.templates import THINKER
from tests.unit.test_images import URL, seeing

PATH = "/v1/responses"
TOOL = {"type": "function", "strict": False, **WEATHER["function"]}
CALL = '<call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</call>'
THOUGHT = "<ponder>Hm.</ponder>"
EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def server():
    chat = scripted_chat(THINKER, THOUGHT + CALL, stream_tool_calls=True, n_ctx=4000)
    with serving(served(chat)) as client:
        client.script = chat.script
        client.connection = {"base_url": str(client.base_url.join("/v1")), "api_key": "none"}
        client.connection |= {"http_client": client, "max_retries": 0}
        yield client


def will_write(server, text):
    server.script.replies[0] = text


def whole(server, **request):
    return Response.model_validate(server.post(PATH, json=request).raise_for_status().json())


def streamed(server, **request):
    lines = server.post(PATH, json={**request, "stream": True}).raise_for_status().iter_lines()
    events = [EVENT.validate_json(line[6:]) for line in lines if line.startswith("data: ")]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[0].type == "response.created" and events[0].response.output == []
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
    for item in response.output:
        deltas = [e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id]
        is_call = item.type == "function_call"
        assert "".join(deltas) == (
            item.arguments if is_call else (item.content or item.summary)[0].text
        )
    return response


@pytest.fixture(params=[whole, streamed])
def ask(request, server):
    def ask(text, /, **fields):
        will_write(server, text)
        return request.param(server, **{"input": "Hi", **fields})

    return ask


def test_text_with_instructions_usage_and_logprobs(ask, server):
    wishes = {"include": ["message.output_text.logprobs"], "top_logprobs": 2, "top_k": 5}
    response = ask("Hello", instructions="Be brief.", store=True, metadata={"a": "b"}, **wishes)
    assert (response.output_text, response.status, response.model) == (
        "Hello",
        "completed",
        "scripted",
    )
    assert "Be brief." in server.script.last_prompt and response.metadata == {"a": "b"}
    assert (response.usage.input_tokens, response.usage.output_tokens) == (
        len(server.script.prompts[-1]),
        6,
    )
    entries = response.output[0].content[0].logprobs
    assert [e.token for e in entries] == list("Hello") and len(entries[0].top_logprobs) == 2


def test_reasoning_and_calls_can_be_sent_back(ask, server):
    output = ask(THOUGHT + CALL * 2, tools=[TOOL]).output
    thought, *calls = output
    assert thought.content[0].text == "Hm." and len({call.call_id for call in calls}) == 2
    assert [(c.name, json.loads(c.arguments)) for c in calls] == [
        ("get_weather", {"city": "Oslo"})
    ] * 2
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": output}
        for call, output in zip(
            calls, ["7 C", [{"type": "input_text", "text": "8 C"}]], strict=True
        )
    ]
    history = [{"role": "user", "content": "Hi"}, *(item.to_dict() for item in output), *results]
    assert ask("Mild.", input=history, tools=[TOOL]).output_text == "Mild."
    prompt = server.script.last_prompt
    assert "<ponder>Hm." in prompt and prompt.count(CALL) == 2
    assert prompt.index("7 C") < prompt.index("8 C")


def test_reasoning_is_the_summary_for_those_who_ask_for_one(ask):
    thought, _ = ask(THOUGHT + "Hello", reasoning={"summary": "auto"}).output
    assert thought.summary[0].text == "Hm." and not thought.content


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "name": "get_weather"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "get_weather"}],
        },
    ],
)
def test_tool_choice_forces_a_call(ask, choice):
    tool = {**TOOL, "parameters": {"type": "object", "properties": {}}}
    assert ask("Prose", tools=[tool], tool_choice=choice).output[-1].type == "function_call"


def test_schema_is_enforced(ask):
    shape = {"type": "json_schema", "name": "a", "schema": {"enum": ["only"]}}
    assert ask("Prose", text={"format": shape}).output_text == '"only"'


def test_cut_call_is_incomplete_and_not_json(ask):
    response = ask(CALL, tools=[TOOL], max_output_tokens=50)
    assert response.incomplete_details.reason == "max_output_tokens"
    assert response.status == response.output[-1].status == "incomplete"
    with pytest.raises(json.JSONDecodeError):
        json.loads(response.output[-1].arguments)


def test_empty_reply_is_an_empty_message(ask):
    assert [item.content[0].text for item in ask("").output] == [""]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "`previous_response_id`"),
        ({"conversation": "conv_1"}, "`conversation`"),
        ({"background": True}, "`background`"),
        ({"truncation": "auto"}, "`truncation`"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": 1}, "`tools`"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": [{"content": "Hi"}]}, "`input`"),
        ({"input": []}, "no messages"),
        ({"text": {"format": {"type": "json_schema"}}}, "no schema"),
        ({"reasoning": {"budget": 1}}, "budget"),
        ({"lora": "/etc"}, "lora"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, named, stream):
    response = server.post(PATH, json={"input": "Hi", **fields, "stream": stream})
    assert response.status_code == 400 and named in response.json()["error"]["message"]


class Answer(BaseModel):
    city: str


@pytest.mark.parametrize("summary", [None, "auto"])
def test_openai_clients_stream_helper(server, summary):
    will_write(server, THOUGHT + '{"city": "Oslo"}')
    request = {"model": "any", "input": "Hi", "reasoning": {"summary": summary}}
    with openai.OpenAI(**server.connection).responses.stream(
        **request, text_format=Answer
    ) as stream:
        assert stream.get_final_response().output_parsed == Answer(city="Oslo")


def test_error_in_mid_stream_raises_in_the_client(server):
    will_write(server, "[1, 1]")
    shape = {"type": "json_schema", "name": "a", "schema": {"type": "array", "uniqueItems": True}}
    client = openai.OpenAI(**server.connection)
    stream = client.responses.create(model="any", input="Hi", text={"format": shape}, stream=True)
    with pytest.raises(openai.APIError, match="does not fit the schema"):
        list(stream)


@pytest.mark.parametrize("streaming", [False, True])
def test_chat_openai(server, streaming):
    options = {"use_responses_api": True, "streaming": streaming, "reasoning": {"summary": "auto"}}
    chat = ChatOpenAI(model="any", **options, **server.connection)
    will_write(server, THOUGHT + CALL)
    reply = chat.bind_tools([WEATHER]).invoke("Hi")
    assert [call["args"] for call in reply.tool_calls] == [{"city": "Oslo"}]
    assert reply.content_blocks[0]["reasoning"] == "Hm." and reply.usage_metadata["output_tokens"]
    will_write(server, '{"city": "Oslo"}')
    assert chat.with_structured_output(Answer).invoke("Hi") == Answer(city="Oslo")
    with pytest.raises(ContextOverflowError):
        chat.invoke("a" * 5000)


def test_images_are_read_from_messages_and_results_but_never_from_a_file(tmp_path):
    def showing(url):
        return [{"type": "input_text", "text": "See"}, {"type": "input_image", "image_url": url}]

    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": showing(URL)}
    with serving(served(chat := seeing())) as client:
        whole(client, input=[{"role": "user", "content": showing(URL)}, call, result])
        assert chat.script.last_prompt.count("<o>(7)<c>") == 2
        plain("red").save(file := tmp_path / "own.png")
        named = [{"role": "user", "content": showing(file.as_uri())}]
        assert client.post(PATH, json={"input": named}).status_code == 400
