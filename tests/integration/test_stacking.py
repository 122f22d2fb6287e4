"""On transformers, short feeds share a pass and forks share their source's memory."""

from unittest.mock import Mock

import pytest
import torch
from transformers import LlamaConfig

from langchain_localllm._engines.transformers import caches
from langchain_localllm._engines.transformers.checkpoints import Checkpoint, load_checkpoint
from langchain_localllm._engines.transformers.runner import TransformersRunner
from langchain_localllm._engines.transformers.weights import Weights
from langchain_localllm._runtime.prompt import Prompt
from langchain_localllm._runtime.scheduling.runner import BatchEntry
from tests.support.engines import TRANSFORMERS, assert_same_but_for_a_tie, info
from tests.support.tiny import tiny_checkpoint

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


def test_newcomers_that_do_not_fit_the_writers_share_a_pass_of_their_own(shapes):
    prompts = [SHARED + "He said"] * 8 + [SHARED + "He said" + w * 30 for w in (" no", " so")]
    with TRANSFORMERS.llm(max_tokens=3, logprobs=2, prefix_cache_bytes=0) as llm:
        shapes.clear()
        together = llm.generate(prompts).generations
        assert shapes[1:4] == [(8, 1), (2, 30), (10, 1)]
        for at in (0, -1):
            assert_same_but_for_a_tie(info(llm, prompts[at]), together[at][0].generation_info)


@pytest.mark.parametrize("name", ["mistral3", "gemma3", "qwen3_5", "lfm2", "mamba"])
def test_replies_that_end_early_leave_the_others_in_place(name, monkeypatch):
    heights, stack = [], caches.stack
    monkeypatch.setattr(caches, "stack", lambda c, n: heights.append(len(c)) or stack(c, n))
    folder, hub_kwargs = str(tiny_checkpoint(name)), {"trust_remote_code": False}
    weights = Weights(*load_checkpoint(Checkpoint(folder, "float32", "cpu", hub_kwargs, {})))
    together, alone = (TransformersRunner(weights, None, 1 << 30) for _ in range(2))
    # The first and longest row leaves first, so that a row moves and the padding shrinks.
    prompt_lengths, steps, request = (
        [40, 3, 20, 7, 5],
        [3, 9, 6, 140, 140],
        Mock(lora=None, prompt=Prompt()),
    )
    for step in range(max(steps)):
        batch = [
            BatchEntry(slot, length + step - 1, [100 * slot + step], 1, request)
            if step
            else BatchEntry(slot, 0, list(range(slot, slot + length)), 1, request)
            for slot, length in enumerate(prompt_lengths)
            if step < steps[slot]
        ]
        for entry, rows in zip(batch, together.forward(batch), strict=True):
            torch.testing.assert_close([rows], alone.forward([entry]), atol=2e-3, rtol=0)
    assert heights == [5]


def test_rows_that_have_left_do_not_count_towards_the_size_of_a_row():
    cache = caches.new(LlamaConfig(num_hidden_layers=1))
    cache.layers[0].update(*torch.zeros(2, 1, 1, 8, 2))
    shrunk = caches.shrink(caches.stack([cache] * 4, [8] * 4), [3], 8)
    assert caches.size_of_row(shrunk) == caches.size_of(cache)


def test_lent_tokens_survive_their_owner_going_back():
    def append(cache, value, count):
        cache.layers[0].update(*torch.full((2, 1, 1, count, 2), float(value)))

    owner = caches.new(LlamaConfig(num_hidden_layers=1))
    append(owner, 1, 8)
    borrower = caches.share_prefix(owner, 7)
    assert borrower.layers[0].keys.data_ptr() == owner.layers[0].keys.data_ptr()
    caches.rewind(owner, 5)
    append(owner, 2, 3)
    append(borrower, 3, 1)
    assert owner.layers[0].keys[0, 0, :, 0].tolist() == [1] * 5 + [2] * 3
    assert borrower.layers[0].values[0, 0, :, 0].tolist() == [1] * 7 + [3]
