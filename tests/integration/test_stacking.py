"""On transformers, short feeds share a pass and forks share their source's memory."""

import pytest
import torch
from transformers import LlamaConfig

from langchain_localllm._backends.transformers import caches
from langchain_localllm._backends.transformers.weights import Weights
from tests.support.engines import TRANSFORMERS, assert_same_but_for_a_tie, info

SHARED = "The old lighthouse keeper rowed across the bay to fetch bread, oil and letters.\n" * 4
ENDINGS = ["He said", "On the way back a storm rose, and", "Why did he row? Because", "His dog"]


@pytest.fixture
def shapes(monkeypatch):
    seen, forward = [], Weights.forward

    def recording(self, ids, *others):
        seen.append(tuple(ids.shape))
        return forward(self, ids, *others)

    monkeypatch.setattr(Weights, "forward", recording)
    return seen


def test_unequal_endings_of_one_prefix_are_read_in_one_pass(shapes):
    prompts, options = [SHARED + ending for ending in ENDINGS], {"max_tokens": 4, "logprobs": 2}
    with TRANSFORMERS.llm(**options, prefix_cache_bytes=0) as llm:
        shapes.clear()
        together = llm.generate(prompts).generations
        assert shapes[1] == (4, llm.get_num_tokens(ENDINGS[1]))
        for prompt, [generation] in zip(prompts, together, strict=True):
            assert_same_but_for_a_tie(info(llm, prompt), generation.generation_info)


def test_one_newcomer_does_not_make_every_writer_read_again(shapes):
    prompts = [SHARED + "He said"] * 4 + [SHARED + "He said" + " no" * 30]
    with TRANSFORMERS.llm(max_tokens=2, prefix_cache_bytes=0) as llm:
        shapes.clear()
        llm.batch(prompts)
    assert shapes[1:3] == [(4, 1), (1, 30)]


def test_lent_tokens_survive_their_owner_going_back():
    def append(cache, value, count):
        cache.layers[0].update(*torch.full((2, 1, 1, count, 2), float(value)))

    owner = caches.new(LlamaConfig(num_hidden_layers=1))
    append(owner, 1, 8)
    borrower = caches.lend_prefix(owner, 7)
    assert borrower.layers[0].keys.data_ptr() == owner.layers[0].keys.data_ptr()
    caches.rewind(owner, 5)
    append(owner, 2, 3)
    append(borrower, 3, 1)
    assert owner.layers[0].keys[0, 0, :, 0].tolist() == [1] * 5 + [2] * 3
    assert borrower.layers[0].values[0, 0, :, 0].tolist() == [1] * 7 + [3]
