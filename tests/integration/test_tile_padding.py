"""A pass that is padded to a whole tile of attention gives what it gives without padding."""

import pytest

from langchain_localllm._engines.llama_cpp.context import Context
from langchain_localllm._engines.llama_cpp.tiles import TILE, TilePadding
from tests.support.engines import LLAMA_CPP, assert_same_but_for_a_tie, info
from tests.support.models import SMALL, gguf
from tests.support.tiny import tiny_gguf

EARLIER = "The old lighthouse keeper rowed across the bay to fetch bread and oil. " * 28
LATER = "He counted" + " one two three four" * 14


@pytest.fixture
def paddings(monkeypatch):
    """The padding of each pass that was tried."""
    seen, decode = [], Context.decode

    def record(context, batch, padding=0):
        seen.append(padding)
        return decode(context, batch, padding)

    monkeypatch.setattr(Context, "decode", record)
    return seen


def test_padding_grows_likelier_with_the_cache_and_never_takes_a_few_tokens():
    length = TilePadding(attention_share=1e-4).length
    assert [length(cached, 40) for cached in (0, 1000, 4000)] == [0, 0, TILE - 40]
    assert [length(10**6, new) for new in (1, 16, 63, 64, 65)] == [0, 0, 1, 0, 0]


def test_padding_changes_neither_the_reply_nor_the_cache(paddings, monkeypatch):
    def continued(key):
        llm.invoke(EARLIER, prompt_cache_key=key, max_tokens=1)
        return info(llm, EARLIER + LATER, prompt_cache_key=key)

    options = {"max_tokens": 8, "logprobs": 2, "speculate": False, "n_ctx": 1024, "n_gpu_layers": 0}
    with LLAMA_CPP.llm(model=str(gguf(SMALL, "f32")), **options) as llm:
        padded = continued("padded")
        assert any(paddings)
        monkeypatch.setattr(TilePadding, "length", lambda *_: 0)
        assert_same_but_for_a_tie(padded, continued("plain"), 0.02)


def test_a_pass_that_fits_only_without_padding_runs(paddings, monkeypatch):
    monkeypatch.setattr(TilePadding, "length", lambda _, cached, new: 400 * (cached > 380))
    options = {"n_ctx": 512, "max_batch_size": 1, "prefix_cache_bytes": 0, "n_gpu_layers": 0}
    with LLAMA_CPP.llm(
        model=str(tiny_gguf("llama")), ignore_eos=True, max_tokens=2, **options
    ) as llm:
        assert info(llm, " cat" * 420)["usage_metadata"]["output_tokens"] == 2
    assert paddings[-4:] == [400, 0, 400, 0]


@pytest.mark.parametrize(
    ("name", "options", "is_padded"),
    [
        ("llama", {}, True),
        ("llama", {"flash_attn": False}, False),
        ("llama", {"type_k": "bf16"}, False),
        ("lfm2", {}, False),
        ("exaone4", {}, False),
    ],
)
def test_only_a_cache_that_gains_is_padded(name, options, is_padded, paddings, monkeypatch):
    monkeypatch.setattr(TilePadding, "length", lambda *_: 1)
    with LLAMA_CPP.llm(model=str(tiny_gguf(name)), n_gpu_layers=0, max_tokens=1, **options) as llm:
        llm.invoke("Hello there")
    assert any(paddings) == is_padded
