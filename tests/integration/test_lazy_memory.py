"""llama.cpp's KV cache is reserved once, and takes memory only as it fills."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_size_t, c_uint8, c_void_p

import pytest

from langchain_localllm import LlamaCpp
from langchain_localllm._engines.llama_cpp import lazy_memory, native
from langchain_localllm._engines.llama_cpp.context import Context
from langchain_localllm._engines.llama_cpp.ggml import function
from tests.support.engines import info
from tests.support.processes import assert_runs
from tests.support.resident import resident_cache_bytes, runner_of
from tests.support.tiny import tiny_gguf

SHORT = {"temperature": 0, "max_tokens": 2, "ignore_eos": True, "n_threads": 1}
TOKEN_BYTES = 256  # Two layers of float16 keys and values, each 32 wide.
HUGE_PAGES = 4 * (2 << 20)  # One for each of those, where the system gives them unasked.
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")


def call(name, result, *arguments):
    kinds = [type(argument) for argument in arguments]
    return function("ggml-base", f"ggml_backend_{name}", result, *kinds)(*arguments)


def allocate(size):
    kind = c_void_p(lazy_memory._cpu_type())
    return c_void_p(call("buft_alloc_buffer", c_void_p, kind, c_size_t(size)))


@pytest.fixture
def mappings():
    native.initialize()
    return lazy_memory._allocator().mappings


@on_linux
def test_large_cache_is_never_resident_even_while_it_loads():
    assert_runs(
        f"""
        import re, pathlib, langchain_localllm as local
        def peak_after_a_call(n_ctx):
            with local.LlamaCpp(
                model={str(tiny_gguf("llama"))!r}, n_ctx=n_ctx, n_batch=8, type_k="f32",
                type_v="f32", model_kwargs={{"n_ubatch": 8}}, **{SHORT}
            ) as llm:
                llm.invoke("Hi")
            status = pathlib.Path("/proc/self/status").read_text()
            return int(re.search(r"VmHWM:\\s+(\\d+)", status)[1]) * 1024
        small, large = peak_after_a_call(256), peak_after_a_call(1 << 19)
        assert large - small < 0.5 * (1 << 19) * {2 * TOKEN_BYTES}, (small, large)
        """
    )


@on_linux
@pytest.mark.parametrize("flash_attn", [True, False])
def test_cache_fills_in_place(flash_attn, monkeypatch):
    with LlamaCpp(model=tiny_gguf("llama"), n_ctx=1 << 17, flash_attn=flash_attn, **SHORT) as llm:
        context = runner_of(llm)._context
        assert resident_cache_bytes(context) == 0
        monkeypatch.setattr(Context, "_open", lambda _: pytest.fail("A second context was made."))
        for number in range(5):
            llm.invoke(f"{number}" + " word" * 500)
        used = 2500 * TOKEN_BYTES
        assert used <= resident_cache_bytes(context) < 2 * used + HUGE_PAGES * flash_attn


def test_closing_a_model_unmaps_its_buffers(mappings):
    before = set(mappings)
    with LlamaCpp(model=tiny_gguf("lfm2"), n_ctx=300, **SHORT):
        own = [mappings[buffer] for buffer in set(mappings) - before]
    assert own and all(pages.closed for pages in own)


def test_unknown_structs_fall_back_to_the_same_replies(mappings, monkeypatch):
    options = {"model": tiny_gguf("lfm2"), "n_ctx": 310, "logprobs": 2, **SHORT}
    with LlamaCpp(**options) as llm:
        expected = info(llm, "Once upon a time")["logprobs"]
    monkeypatch.setattr(lazy_memory, "_MAX_METHODS", 3)  # Too few to reach a buffer's type.
    monkeypatch.setattr(lazy_memory, "_allocator", lazy_memory._create_allocator.__wrapped__)
    before = set(mappings)
    with LlamaCpp(**options) as llm:
        assert info(llm, "Once upon a time")["logprobs"] == expected
        assert set(mappings) <= before


@pytest.mark.parametrize("first", [None, 0, 7])
def test_buffer_acts_as_one_of_ggmls_own(mappings, first):
    with lazy_memory.lazy_host_buffers(allows_huge_pages=True):
        buffer = allocate(100)
        if first is not None:
            call("buffer_clear", None, buffer, c_uint8(first))
    base = call("buffer_get_base", c_void_p, buffer)
    assert buffer.value in mappings and call("buffer_name", c_char_p, buffer) == b"CPU"
    assert ctypes.string_at(base, 100) == bytes([first or 0]) * 100
    ctypes.memset(base, 1, 100)
    call("buffer_clear", None, buffer, c_uint8(0))
    assert ctypes.string_at(base, 100) == bytes(100)
    call("buffer_free", None, buffer)
    assert buffer.value not in mappings


def test_other_threads_and_later_calls_get_ggmls_own_buffers(mappings):
    with lazy_memory.lazy_host_buffers(allows_huge_pages=True), ThreadPoolExecutor(1) as pool:
        beside = pool.submit(allocate, 100).result()
    for buffer in (beside, allocate(100)):
        assert buffer.value and buffer.value not in mappings
        call("buffer_free", None, buffer)
