"""OpenAI's clients against `localllm serve` on real models, and how it starts and stops."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import numpy as np
import openai
import pytest
from langchain.agents import create_agent
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

from cookbook import served as cookbook
from langchain_localllm import LlamaCppCrossEncoder, LlamaCppEmbeddings, load_chat_model
from langchain_localllm._runtime.loaded import NoRoomError
from langchain_localllm._server.config import ModelConfig
from tests.support.calls import WEATHER
from tests.support.models import EMBEDDER, NATIVE_TOOLS, RERANKER, SMALL, checkpoint, gguf
from tests.support.processes import until
from tests.support.rerankers import one_type_gguf
from tests.support.serving import (
    CHAT,
    add_to_cache,
    events,
    metric,
    sent,
    serve_command,
    serving,
    write_config,
)
from tests.support.tiny import tiny_checkpoint, tiny_gguf

TEXTS = ["Ice is cold.", "Oslo is in Norway.", "Hi"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    search = {"kind": "embeddings", "n_ctx": 64, "query_prefix": "query: "}
    config = write_config(
        tmp_path_factory.mktemp("config"),
        agent={"model": gguf(NATIVE_TOOLS)},
        small={"model": gguf(SMALL)},
        search={"model": gguf(EMBEDDER, "f32"), **search},
        rerank={"model": one_type_gguf(), "kind": "reranker"},
    )
    options = ["n_ctx=1024", "temperature=0", "max_tokens=60", "--api-key=sesame"]
    with serve_command("--config", config, *options) as server:
        yield server


@pytest.fixture(scope="module")
def connection(server):
    with openai.DefaultHttpxClient(trust_env=False) as http:
        yield {"base_url": f"{server.url}/v1", "api_key": "sesame", "http_client": http}


@pytest.fixture
def client(connection):
    return openai.OpenAI(**connection, max_retries=0)


def get_weather(city: str) -> str:
    """Look up the weather in a city."""
    return "7 degrees and raining"


def test_models_by_name(client):
    assert [model.id for model in client.models.list()] == ["agent", "small", "search", "rerank"]
    assert client.models.retrieve("search").kind == "embeddings"
    with pytest.raises(openai.NotFoundError, match="agent, small, search, rerank"):
        client.completions.create(model=str(gguf(SMALL)), prompt="Hi")
    with pytest.raises(openai.BadRequestError, match=r"no chat model\. Name one of: agent, small"):
        client.completions.create(model="search", prompt="Hi")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_openai_client(client):
    question = {"role": "user", "content": "What is the weather in Oslo?"}
    request = {"model": "agent", "messages": [question], "tools": [WEATHER]}
    with client.chat.completions.stream(**request) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.arguments) == ("tool_calls", '{"city": "Oslo"}')
    result = {"role": "tool", "tool_call_id": call.id, "content": get_weather("Oslo")}
    request["messages"] += [choice.message.to_dict(), result]
    assert "7" in client.chat.completions.create(**request).choices[0].message.content
    text = client.completions.create(model="agent", prompt="The capital of Peru is", max_tokens=3)
    assert "Lima" in text.choices[0].text
    request = {"model": "small", "input": "What is the capital of France?", "max_output_tokens": 9}
    *_, last = client.responses.create(**request, stream=True)
    assert (last.type, last.response.model) == ("response.incomplete", "small")
    assert "Paris" in last.response.output_text

    def ask(number):
        model = ("agent", "small")[number % 2]
        reply = client.completions.create(model=model, prompt=f"{number}", max_tokens=2, echo=True)
        assert (reply.model, reply.choices[0].text[:3]) == (model, str(number))

    with ThreadPoolExecutor(64) as pool:
        list(pool.map(ask, range(100, 164)))


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_chat_openai(connection, use_responses_api):
    chat = ChatOpenAI(model="agent", use_responses_api=use_responses_api, **connection)
    state = create_agent(chat, [get_weather]).invoke({"messages": ["What is the weather in Oslo?"]})
    assert [message.type for message in state["messages"]] == ["human", "ai", "tool", "ai"]
    assert "7" in state["messages"][-1].text
    pieces = [chunk.text for chunk in chat.stream("What is the capital of Peru?") if chunk.text]
    assert len(pieces) > 1 and "Lima" in "".join(pieces)
    with pytest.raises(ContextOverflowError):
        chat.invoke("word " * 2000)


def test_embeddings(connection, client):
    options = {"normalize": True, "query_prefix": "query: "}
    with LlamaCppEmbeddings(model=gguf(EMBEDDER, "f32"), **options) as own:
        documents, query = own.embed_documents(TEXTS), own.embed_query("Hi")
    hosted = OpenAIEmbeddings(model="search", check_embedding_ctx_length=False, **connection)
    assert np.allclose(hosted.embed_documents(TEXTS), documents, atol=1e-4)
    as_query = hosted.embed_query("Hi", extra_body={"input_type": "query"})
    assert np.allclose(as_query, query, atol=1e-4) and not np.allclose(
        query, documents[2], atol=1e-2
    )
    short = client.embeddings.create(model="search", input="Hi", dimensions=8)
    assert len(short.data[0].embedding) == 8 and short.usage.prompt_tokens == 3
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length"):
        client.embeddings.create(model="search", input=[[1, 2]])


def test_overflow_names_the_clients_own_index_and_a_fix_that_it_can_use(client):
    texts = ["Hi"] * 35 + ["word " * 100] + ["Hi"] * 4
    with pytest.raises(openai.BadRequestError, match=r"1 of 40 .* 64 tokens .* index 35") as raised:
        client.embeddings.create(model="search", input=texts)
    assert "pass truncate" not in raised.value.message and "Split them" in raised.value.message


def test_rerank(client):
    def rerank(**fields):
        body = {"model": "rerank", "query": "Where is Oslo?", "documents": TEXTS, **fields}
        return client.post("/rerank", body=body, cast_to=object)

    with LlamaCppCrossEncoder(model=one_type_gguf()) as own:
        logits = np.array(own.score([("Where is Oslo?", text) for text in TEXTS]))
    reply = rerank()
    indexes, scores = ([r[key] for r in reply["results"]] for key in ("index", "relevance_score"))
    assert indexes == list(np.argsort(-logits)) and reply["usage"]["total_tokens"] > 20
    assert scores == pytest.approx(1 / (1 + np.exp(-logits[indexes])), rel=1e-2)
    [best] = rerank(top_n=1, documents=[{"text": text} for text in TEXTS])["results"]
    assert (best["index"], best["document"]) == (1, {"text": TEXTS[1]})
    assert rerank(documents=[])["results"] == []
    with pytest.raises(openai.BadRequestError, match="documents"):
        rerank(documents=[1])


@pytest.mark.slow
def test_cookbook(server, capsys):
    cookbook.main(f"{server.url}/v1", "sesame")
    found, answer = capsys.readouterr().out.split("Agent:")
    assert "flowerpot" in found and "flowerpot" in answer


@pytest.mark.parametrize(
    ("kind", "file", "path", "fields"),
    [
        (
            "embeddings",
            partial(gguf, EMBEDDER, "f32"),
            "/v1/embeddings",
            lambda texts: {"input": texts},
        ),
        (
            "reranker",
            one_type_gguf,
            "/v1/rerank",
            lambda texts: {"query": "Hi", "documents": texts},
        ),
    ],
)
def test_encoders_are_under_the_queue_limit_the_timeout_and_cancellation(kind, file, path, fields):
    options = {"model": str(file()), "batch_size": 1, "max_queue": 0}
    endless, short = fields(["word " * 200] * 2048), fields(["Hi"])
    with serving(model := ModelConfig("a", kind, options).served()) as client:
        with sent(client.base_url, endless, path):
            until(lambda: model.status and model.open_requests)
            assert client.post(path, json=short).status_code == 429
        until(lambda: not model.status.is_busy)
        assert client.post(path, json=short).status_code == 200
        assert 0 < metric(client, "prompt_tokens_total") < 10
    with serving(model := ModelConfig("a", kind, {**options, "timeout": 0.5}).served()) as client:
        assert client.post(path, json=endless).status_code == 504
        until(lambda: model.status and not model.status.is_busy)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to handle.")
@pytest.mark.slow
@pytest.mark.parametrize("sign", ["SIGTERM", "SIGINT"])
def test_signal_ends_an_open_reply_cleanly_and_saves_its_prefix(tmp_path, sign):
    messages = [{"role": "user", "content": "word " * 100}]
    request = {"messages": messages, "ignore_eos": True, "stream": True}
    with (
        serve_command(gguf(SMALL), "n_ctx=8192", f"prefix_cache_dir={tmp_path}") as server,
        httpx.stream("POST", server.url + CHAT, json=request, trust_env=False, timeout=60) as reply,
    ):
        lines = reply.iter_lines()
        assert next(line for line in lines if line.startswith("data: "))
        assert not any(file.is_file() for file in tmp_path.rglob("*"))
        server.send_signal(getattr(signal, sign))
        *_, error, done = filter(None, lines)
        assert "server_shutting_down" in error and done == "data: [DONE]"
        assert server.wait(60) == 0 and "Traceback" not in server.log()
    options = {"model": str(gguf(SMALL)), "n_ctx": 8192, "prefix_cache_dir": tmp_path}
    with serving(ModelConfig("a", "chat", options).served()) as client:
        usage = client.post(CHAT, json={"messages": messages, "max_tokens": 1}).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > 100


@pytest.mark.slow
def test_without_arguments_it_serves_what_is_cached_as_each_route_needs(tmp_path):
    add_to_cache(tmp_path, "a/tiny-GGUF", {"tiny-F32.gguf": tiny_gguf("llama")})
    add_to_cache(tmp_path, "b/search-GGUF", {"search.gguf": gguf(EMBEDDER, "f32")})
    chat, search = "a/tiny-GGUF:tiny-F32.gguf", "b/search-GGUF:search.gguf"
    with (
        serve_command("max_tokens=2", env={**os.environ, "HF_HUB_CACHE": str(tmp_path)}) as server,
        httpx.Client(base_url=f"{server.url}/v1", trust_env=False, timeout=60) as client,
    ):
        assert [model["id"] for model in client.get("/models").json()["data"]] == [chat, search]
        request = {"model": chat, "prompt": "Hi", "stream": True}
        assert events(client.post("/completions", json=request))[-1]["model"] == chat
        assert client.post("/embeddings", json={"model": search, "input": "Hi"}).is_success
        assert client.get(f"/models/{search}").json()["kind"] == "embeddings"
        wrong = client.post("/completions", json={"model": search, "prompt": "Hi"})
        assert wrong.status_code == 400 and "is an embedding" in wrong.text
        assert client.post("/completions", json={"model": SMALL, "prompt": "Hi"}).status_code == 404


@pytest.mark.slow
def test_checkpoints_load_by_their_ids_once_the_hub_is_out_of_reach(tmp_path):
    for repo in (SMALL, EMBEDDER, RERANKER):
        checkpoint(repo)
    config = write_config(
        tmp_path,
        chat={"model": SMALL, "temperature": 0},
        search={"model": EMBEDDER, "kind": "embeddings"},
        rerank={"model": RERANKER, "kind": "reranker"},
    )
    with (
        serve_command("--config", config) as server,
        httpx.Client(base_url=f"{server.url}/v1", trust_env=False, timeout=300) as client,
    ):
        request = {"input": "What is the capital of France?", "max_output_tokens": 9}
        assert "Paris" in client.post("/responses", json=request).text
        assert (
            len(client.post("/embeddings", json={"input": "Hi"}).json()["data"][0]["embedding"])
            == 384
        )
        ranked = client.post("/rerank", json={"query": "Where is Oslo?", "documents": TEXTS}).json()
        best = ranked["results"][0]
        assert best["index"] == 1 and 0.5 < best["relevance_score"] < 1


@pytest.mark.parametrize(
    "backend", ["llamacpp", pytest.param("transformers", marks=pytest.mark.slow)]
)
def test_engines_refusal_for_lack_of_memory_is_one_that_an_eviction_answers(backend, monkeypatch):
    model = tiny_gguf("llama") if backend == "llamacpp" else tiny_checkpoint("llama")
    monkeypatch.setattr("langchain_localllm._engines.hardware.free_memory", lambda: 1000)
    with pytest.raises(NoRoomError):
        load_chat_model(model, backend, n_ctx=77)
