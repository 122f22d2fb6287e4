"""An idle model leaves memory, and comes back with the next call."""

import pickle
import random
import shutil
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from langchain_localllm import ChatHuggingFace, ChatLlamaCpp, LlamaCppEmbeddings
from langchain_localllm._runtime import pool
from langchain_localllm._runtime.pool import POOL
from langchain_localllm._runtime.worker import Worker
from tests.support.models import EMBEDDER, SMALL, checkpoint, gguf
from tests.support.processes import until
from tests.support.scripted import scripted_chat
from tests.support.tiny import tiny_gguf


@pytest.mark.parametrize("cls", [ChatLlamaCpp, ChatHuggingFace])
def test_weights_go_and_come_back(cls, tmp_path):
    # A copy, so that no other test shares it.
    source = gguf(SMALL) if cls is ChatLlamaCpp else checkpoint(SMALL)
    path = (shutil.copy if source.is_file() else shutil.copytree)(source, tmp_path / source.name)
    others = set(POOL.resources)
    with cls(model=path, keep_alive=0.5, temperature=0, max_tokens=3, n_ctx=256) as chat:
        first, loaded = chat.invoke("Hi").text, psutil.Process().memory_info().rss
        assert set(POOL.resources) - others
        until(lambda: not set(POOL.resources) - others)
        until(lambda: psutil.Process().memory_info().rss < loaded - 100e6)
        assert chat.invoke("Hi").text == first


@pytest.mark.parametrize("cls", [ChatLlamaCpp, LlamaCppEmbeddings])
def test_eviction_counts_the_weights_and_frees_them(cls, monkeypatch, tmp_path):
    monkeypatch.setattr("langchain_localllm._session.session.POOL", own := pool.ModelPool())
    # A copy, since weights that another test's model holds would not be freed.
    path = Path(
        shutil.copy(gguf(SMALL) if cls is ChatLlamaCpp else gguf(EMBEDDER, "f32"), tmp_path)
    )
    # A plan counts the whole KV cache, which would dwarf these weights.
    fixed = {"max_batch_size": 1, "prefix_cache_bytes": 0} if cls is ChatLlamaCpp else {}
    with cls(model=path, n_ctx=256, **fixed) as model:
        loaded = weakref.ref(model._session._acquire().model)
        assert 0.9 < own.evict(1) / path.stat().st_size < 4 and loaded() is None


def test_embedder_goes_and_comes_back():
    with LlamaCppEmbeddings(model=gguf(EMBEDDER, "f32"), keep_alive=0.2, n_ctx=77) as embeddings:
        first = embeddings.embed_query("Hi")
        held = weakref.ref(embeddings._session._acquire().model)
        until(lambda: held() is None)
        assert embeddings.embed_query("Hi") == first


def test_calls_that_race_with_the_unload_all_succeed(monkeypatch):
    monkeypatch.setattr(pool, "_GRACE_SECONDS", 0.001)
    chat = ChatLlamaCpp(model=gguf(SMALL), keep_alive=0, n_ctx=130, max_batch_size=2)
    loads, load = [], Worker.load
    monkeypatch.setattr(Worker, "load", lambda self: loads.append(1) or load(self))

    def call(seed):
        time.sleep(random.Random(seed).uniform(0, 0.4))
        if seed % 2:
            return chat.detokenize(chat.tokenize("word " * 2000)) == "word " * 2000
        return chat.invoke("Hi", max_tokens=1).usage_metadata["output_tokens"] == 1

    with chat, ThreadPoolExecutor(2) as threads:
        assert all(threads.map(call, range(12))) and len(loads) > 1


def test_idle_time_counts_from_the_end_of_a_reply():
    chat = scripted_chat("chatml", "Hello", keep_alive=0.3, speculate=False)
    forward = chat.script.forward
    chat.script.forward = lambda batch: time.sleep(0.2) or forward(batch)
    assert chat.invoke("Hi").text == "Hello" and not chat.script.closed
    until(lambda: chat.script.closed)


def test_stream_keeps_its_model_past_keep_alive():
    chat = scripted_chat("chatml", "Hello", keep_alive=0, speculate=False)
    forward = chat.script.forward
    chat.script.forward = lambda batch: time.sleep(0.1) or forward(batch)
    stream = chat.stream("Hi")
    first = next(stream).text
    POOL.unload_idle(time.monotonic() + 60)
    assert first + "".join(chunk.text for chunk in stream) == "Hello"


def test_relative_paths_outlast_a_change_of_directory(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir(), (away := tmp_path / "away").mkdir()
    (home / "main.gguf").symlink_to(tiny_gguf("llama"))
    (home / "draft.gguf").symlink_to(tiny_gguf("llama"))
    (home / "rules.lark").write_text('start: "yes"')
    monkeypatch.chdir(home)
    paths = {"draft_model": "draft.gguf", "prefix_cache_dir": "kv", "grammar": Path("rules.lark")}
    with ChatLlamaCpp(model="main.gguf", keep_alive=60, n_ctx=256, **paths) as chat:
        monkeypatch.chdir(away)
        POOL.unload_idle(time.monotonic() + 120)
        assert not POOL.lease(chat._session)
        assert chat.invoke("word " * 100).text == "yes"
        with pickle.loads(pickle.dumps(chat)) as copy:
            assert copy.draft_model == "draft.gguf" and copy.invoke("Hi").text == "yes"
    assert list((home / "kv").iterdir()) and not list(away.iterdir())
