"""Faults on the real engines: each caller gets an answer or a named error, and the next works."""

import math
import shutil
import sys

import pytest
from langchain_core.exceptions import ModelError, ModelInvalidRequestError

from langchain_localllm import HuggingFacePipeline, LlamaCpp, LlamaCppEmbeddings
from langchain_localllm._engines import hardware
from langchain_localllm._engines.ctransformers.runner import CTransformersRunner
from langchain_localllm._engines.llama_cpp import native
from langchain_localllm._engines.llama_cpp.runner import LlamaRunner
from langchain_localllm._engines.transformers import caches
from langchain_localllm._engines.transformers.runner import TransformersRunner
from tests.conformance.test_concurrency import ENDLESS, OWN, PROMPTS
from tests.support.engines import LLAMA_CPP, TRANSFORMERS
from tests.support.processes import assert_runs
from tests.support.tiny import tiny_checkpoint, tiny_gguf

RUNNERS = LlamaRunner, TransformersRunner, CTransformersRunner


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_broken_logits_fail_only_their_request(llm, monkeypatch, value):
    def breaking(forward):
        def broken(self, batch):
            results = forward(self, batch)
            for entry, rows in zip(batch, results, strict=True):
                if rows and len(entry.request.prompt) == 1 and entry.position:
                    rows[0][100] = value
            return results

        return broken

    for runner in RUNNERS:
        monkeypatch.setattr(runner, "forward", breaking(runner.forward))
    failed, fine = llm.batch(["Hi", PROMPTS[0]], max_tokens=6, min_tokens=6, return_exceptions=True)
    assert isinstance(failed, ModelError) and "dtype" in str(failed) and fine == OWN[0]


def test_failed_decode_in_mid_batch_on_llama_cpp(monkeypatch):
    process, calls = native.lib.llama_process, []

    def failing_once(*arguments):
        status = process(*arguments)
        calls.append(status)
        return -2 if len(calls) == 3 else status

    monkeypatch.setattr(native.lib, "llama_process", failing_once)
    with LLAMA_CPP.llm(max_tokens=6, speculate=False) as llm:
        with pytest.raises(ModelError, match="code -2"):
            llm.generate(PROMPTS[:2])
        assert llm.batch(PROMPTS[:2]) == OWN[:2]


@pytest.fixture
def metal(monkeypatch):
    """Makes the next pass fail as on Metal: only the log says so, and its context stays failed."""
    lib, failed, armed = native.lib, set(), []
    process, synchronize, free = lib.llama_process, lib.llama_synchronize, lib.llama_free

    def failing(context):
        synchronize(context)
        if armed and armed.pop():
            failed.add(context)
            native.log_callback(4, b"command buffer 0 failed with status 5", None)

    monkeypatch.setattr(lib, "llama_synchronize", failing)
    monkeypatch.setattr(lib, "llama_process", lambda c, *a: -3 if c in failed else process(c, *a))
    monkeypatch.setattr(lib, "llama_free", lambda context: (failed.discard(context), free(context)))
    return lambda: armed.append(True)


def test_failed_device_gives_no_stale_token_and_the_next_call_works(metal):
    with LlamaCpp(model=tiny_gguf("llama"), n_ctx=96, max_tokens=1, temperature=0) as llm:
        text = llm.invoke("Hi")
        metal()
        with pytest.raises(ModelError, match="command buffer 0 failed"):
            llm.invoke("Ho")
        assert llm.invoke("Hi") == text


def test_failed_device_gives_no_stale_vector_and_the_next_call_works(metal):
    with LlamaCppEmbeddings(model=tiny_gguf("llama"), n_ctx=96) as embeddings:
        vector = embeddings.embed_query("Hi")
        metal()
        with pytest.raises(ModelError, match="command buffer 0 failed"):
            embeddings.embed_query("Ho")
        assert embeddings.embed_query("Hi") == vector


def test_out_of_memory_in_mid_pass_on_transformers(monkeypatch):
    import torch
    from transformers.models.llama.modeling_llama import LlamaMLP

    forward, calls = LlamaMLP.forward, []

    def failing_once(self, inputs):
        calls.append(len(inputs))
        if calls.count(2) == 42 and len(inputs) == 2:  # Some layers of the stack have grown.
            raise torch.OutOfMemoryError("out of memory")
        return forward(self, inputs)

    with TRANSFORMERS.llm(max_tokens=6, speculate=False) as llm:
        monkeypatch.setattr(LlamaMLP, "forward", failing_once)
        with pytest.raises(ModelError, match="out of memory"):
            llm.generate(PROMPTS[:2])
        assert llm.batch(PROMPTS[:2]) == OWN[:2]


@pytest.mark.parametrize("hook", ["logits_processor", "stopping_criteria"])
def test_hook_that_raises_or_calls_its_model_fails_only_its_request(hook):
    with TRANSFORMERS.llm(max_tokens=6) as llm:
        other = llm.stream(PROMPTS[0])
        first = next(other)
        with pytest.raises(ZeroDivisionError):
            llm.invoke("Hi", **{hook: lambda *_: 1 / 0})
        with pytest.raises(ModelInvalidRequestError, match="its own model"):
            llm.invoke("Hi", **{hook: lambda *_: llm.invoke("Hi")})
        with pytest.raises(ModelInvalidRequestError, match="its own model"):
            llm.invoke("Hi", **{hook: lambda *_: llm.batch(["Hi", "Ho"])})
        assert first + "".join(other) == OWN[0]


def test_close_during_streams(engine):
    llm = engine.llm(n_ctx=700, **ENDLESS)
    streams = [llm.stream("Hi") for _ in range(3 if engine.batches else 1)]
    for stream in streams:
        next(stream)
    llm.close()
    for stream in streams:
        with pytest.raises(ModelInvalidRequestError, match="closed"):
            list(stream)


@pytest.mark.skipif(sys.platform == "win32", reason="It has no fork.")
def test_use_after_fork_says_what_to_do_and_leaves_the_parent_alone():
    assert_runs(f"""
        import os, sys, pytest
        from langchain_localllm import LlamaCpp
        options = dict(model={str(tiny_gguf("llama"))!r}, max_tokens=4, temperature=0)
        llm = LlamaCpp(**options)
        text, stream = llm.invoke("Hi"), llm.stream("Hi", max_tokens=2000, ignore_eos=True)
        next(stream)
        if not (child := os.fork()):
            for attempt in (lambda: llm.invoke("Hi"), lambda: list(stream)):
                with pytest.raises(Exception, match="spawn"):
                    attempt()
            llm.close()
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert llm.invoke("Hi") == text
        stream.close()
        del llm, stream
        if not (child := os.fork()):  # The model is still being freed.
            again = LlamaCpp(**options, n_threads=1)
            os._exit(7 if again.invoke("Hi") == text else 1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    """)


def test_every_model_is_freed_at_exit():
    """Metal aborts the process otherwise."""
    result = assert_runs(f"""
        import llama_cpp, os
        from langchain_localllm import LlamaCpp, LlamaCppEmbeddings
        free = llama_cpp.llama_model_free
        llama_cpp.llama_model_free = lambda model: (free(model), os.write(1, b"freed "))
        options = dict(model={str(tiny_gguf("llama"))!r}, n_ctx=64)
        models = [LlamaCpp(**options), LlamaCpp(**options, vocab_only=True)]
        models.append(LlamaCppEmbeddings(**options))
        os.write(1, b"exit ")
    """)
    assert result.stdout.partition("exit ")[2].split() == ["freed"] * 3


@pytest.mark.parametrize("content", [b"version https://git-lfs.github.com/spec/v1\n", None])
def test_pointer_or_cut_weights_on_transformers(tmp_path, content):
    weights = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "m") / "model.safetensors"
    weights.write_bytes(content or weights.read_bytes()[:100_000])
    with pytest.raises(ModelInvalidRequestError, match="git lfs pull"):
        HuggingFacePipeline(model=weights.parent)


def test_model_too_large_for_memory(monkeypatch):
    monkeypatch.setattr(hardware, "free_memory", lambda: 2_000_000)
    with pytest.raises(ModelInvalidRequestError, match="more memory than is free"):
        LlamaCpp(model=tiny_gguf("llama"))
    with pytest.raises(ModelInvalidRequestError, match="GB are free"):
        HuggingFacePipeline(model=tiny_checkpoint("llama"))


def test_running_out_of_memory_as_a_sequence_retires(monkeypatch):
    take_row, failures = caches.take_row, [MemoryError()]

    def failing_once(*arguments):
        if failures:
            raise failures.pop()
        return take_row(*arguments)

    # A cache of its own, since a conversation that is already cached is not set aside again.
    with TRANSFORMERS.llm(max_tokens=6, speculate=False, max_batch_size=5) as llm:
        monkeypatch.setattr(caches, "take_row", failing_once)
        assert [g.text for [g] in llm.generate(PROMPTS[:2]).generations] == OWN[:2] and not failures


def test_config_files_with_a_bom_are_read_or_named(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "m")
    generation = folder / "generation_config.json"
    generation.write_text('{"do_sample": true,\n"top_k": 7}', "utf-8-sig", newline="\r\n")
    with HuggingFacePipeline(model=folder) as llm:
        assert llm._session.lease().info.sampling_defaults["top_k"] == 7
    generation.write_text('{"do_sample": true, "top_k": 7.0, "temperature": "0.5"}')
    with HuggingFacePipeline(model=folder, max_tokens=1) as llm:
        assert llm._session.lease().info.sampling_defaults == {"top_k": 7, "temperature": 0.5}
        assert llm.invoke("Hi")
    generation.write_text('{"do_sample": true, "temperature": NaN}')
    with pytest.raises(ValueError, match="temperature=nan"):
        HuggingFacePipeline(model=folder)
    generation.write_text('{"top_k": 7')
    with pytest.raises(ModelInvalidRequestError, match=generation.name):
        HuggingFacePipeline(model=folder)
    (file := folder / "tokenizer_config.json").write_text(file.read_text(), "utf-8-sig")
    with pytest.raises(ModelInvalidRequestError, match=rf"{file.name}.*BOM"):
        HuggingFacePipeline(model=folder)
