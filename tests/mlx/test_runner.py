"""On each kind of cache, every way to a position's logits matches a pass with no history."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from langchain_localllm._engines.mlx import caches
from langchain_localllm._engines.mlx.checkpoints import load_checkpoint
from langchain_localllm._engines.mlx.library import cache as kinds
from langchain_localllm._engines.mlx.library import mx
from langchain_localllm._engines.mlx.runner import MlxRunner
from langchain_localllm._engines.mlx.spec import MlxOptions
from langchain_localllm._runtime.scheduling.runner import (
    BatchEntry,
    CacheFullError,
    SchedulerConfig,
)
from tests.support.mlx import tiny_options

# For each family: whether a long cache can rewind, and whether it can take back a draft.
FAMILIES = {
    "llama": (True, True),
    "gemma3": (False, True),  # Its window is 8 tokens.
    "lfm2": (False, False),
    "qwen3_5": (False, False),
}
TOLERANCE = 2e-4  # The logits spread over about 10.


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def weights(family):
    options = MlxOptions(**tiny_options(family))
    return load_checkpoint(options._source.location, family, options)


class Slots:
    """A runner whose every row of logits is checked against a plain pass."""

    def __init__(self, weights, seed=0, cache_bytes=1 << 30):
        self.runner = MlxRunner(weights, SchedulerConfig(8, 16, 64, 64), cache_bytes)
        self.model, self.tokens, self.random = weights.model, {}, random.Random(seed)

    def feed(self, counts, rows=1):
        request, batch = SimpleNamespace(lora=None), []
        for slot, count in counts.items():
            new = [self.random.randrange(100, 1000) for _ in range(count)]
            batch.append(BatchEntry(slot, len(self.tokens.get(slot, ())), new, rows, request))
        for entry, found in zip(batch, self.runner.forward(batch), strict=True):
            held = self.tokens[entry.slot] = self.tokens.get(entry.slot, []) + entry.tokens
            assert len(found) == rows
            if rows:
                plain = np.array(self.model(mx.array([held]))[0, -rows:])
                np.testing.assert_allclose(found, plain, atol=TOLERANCE)

    def fork(self, source, target, length):
        self.runner.fork(source, target, length)
        self.tokens[target] = self.tokens[source][:length]

    def restore(self, source, target):
        self.runner.restore(target, self.runner.save(source))
        self.tokens[target] = self.tokens[source]

    def rewind(self, slot, length):
        self.runner.rewind(slot, length)
        self.tokens[slot] = self.tokens[slot][:length]

    def release(self, slot):
        self.runner.release(slot)
        del self.tokens[slot]


def test_plain_pass_matches_transformers(family, weights):
    folder, tokens = tiny_options(family)["model"], list(range(100, 130))
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    with torch.no_grad():
        expected = kind.from_pretrained(folder, dtype="float32")(torch.tensor([tokens])).logits
    np.testing.assert_allclose(weights.model(mx.array([tokens])), expected, atol=10 * TOLERANCE)


def test_unequal_sequences_share_a_pass_as_they_join_and_leave(weights, monkeypatch):
    slots, shapes, run = Slots(weights), [], weights.run
    monkeypatch.setattr(
        weights, "run", lambda tokens, *rest: shapes.append(len(tokens)) or run(tokens, *rest)
    )
    slots.feed({0: 3, 1: 40, 2: 7, 3: 12})
    shapes.clear()
    for running in ([0, 1], [0, 1, 2], [3, 0, 2], [0, 2], [0, 2], [0, 1, 2, 3], [0, 2, 3], [2]):
        slots.feed(dict.fromkeys(running, 1))
    assert shapes == [2, 3, 3, 2, 2, 4, 3, 1]


@pytest.mark.parametrize("is_stacked", [False, True])
def test_forked_and_restored_slots_are_independent_of_their_source(weights, is_stacked):
    slots = Slots(weights)
    slots.feed({0: 20, 1: 5}, rows=0)
    slots.feed({0: 1, 1: 1} if is_stacked else {0: 1})
    slots.fork(0, 2, 21)
    slots.restore(0, 3)
    for slot in (0, 2, 3, 0, 2, 3):
        slots.feed({slot: 1})
    slots.feed({0: 3, 2: 3, 3: 3}, rows=2)


def test_cache_rewinds_only_where_it_can(family, weights):
    slots, (rewinds, drops_drafts) = Slots(weights), FAMILIES[family]
    slots.feed({0: 20, 1: 6})
    slots.feed({0: 1, 1: 1})
    assert slots.runner.can_resume(0, 21)
    assert slots.runner.can_resume(0, 18) == rewinds
    assert slots.runner.can_resume(1, 4) == drops_drafts  # That one is within Gemma's window.
    for slot, length in ((0, 18), (1, 4)):
        if slots.runner.can_resume(slot, length):
            slots.fork(slot, 2 + slot, length - 1)
            slots.rewind(slot, length)
            slots.feed({slot: 1, 2 + slot: 1})
        else:
            with pytest.raises(RuntimeError, match="cannot take back"):
                slots.runner.fork(slot, 2, length)
            with pytest.raises(RuntimeError, match="cannot take back"):
                slots.runner.rewind(slot, length)


def test_draft_is_taken_back_past_a_sliding_window(family, weights):
    assert weights.layout.drops_drafts == FAMILIES[family][1]
    if weights.layout.drops_drafts:
        slots = Slots(weights)
        slots.feed({0: 5})
        for rejected in (5, 2, 0, 5, 1, 3):
            slots.feed({0: 6}, rows=6)
            slots.rewind(0, len(slots.tokens[0]) - rejected)
            slots.feed({0: 1})


@pytest.mark.parametrize("seed", range(3))
def test_random_operations(weights, seed):
    slots = Slots(weights, seed)
    runner, tokens, draw = slots.runner, slots.tokens, slots.random
    for _ in range(50):
        free = next(slot for slot in range(99) if slot not in tokens)
        slot = draw.choice([*tokens] or [None])
        if len(tokens) < 3:
            slots.feed({free: draw.randint(1, 12)}, rows=draw.randint(0, 1))
            continue
        length = draw.randint(1, len(tokens[slot]))
        length = length if runner.can_resume(slot, length) else len(tokens[slot])
        match draw.choice(["decode"] * 5 + ["feed", "fork", "restore", "rewind", "idle", "end"]):
            case "decode":
                slots.feed(dict.fromkeys(draw.sample([*tokens], draw.randint(2, 3)), 1))
            case "feed":
                slots.feed({slot: (count := draw.randint(2, 5))}, rows=count)
                if weights.layout.drops_drafts:
                    slots.rewind(slot, len(tokens[slot]) - draw.randrange(count))
            case "fork":
                slots.fork(slot, free, length)
            case "restore":
                slots.restore(slot, free)
            case "rewind":
                slots.rewind(slot, length)
            case "idle":
                assert runner.size_of(slot) > 0
            case "end":
                slots.release(slot)


def test_idle_slot_holds_only_its_own_tokens(weights):
    slots = Slots(weights)
    slots.feed({0: 5, 1: 100}, rows=0)
    slots.feed({0: 1, 1: 1})
    before = mx.get_active_memory()
    assert slots.runner.size_of(0) == weights.layout.bytes_for(6)
    slots.release(1)
    slots.feed({0: 1})
    assert slots.runner.size_of(0) <= weights.layout.bytes_for(8) * 1.01
    assert mx.get_active_memory() < before


def test_batch_that_would_outgrow_the_budget_changes_no_slot(weights):
    slots = Slots(weights, cache_bytes=2 * weights.layout.bytes_for(30))
    slots.feed({0: 30, 1: 10})
    with pytest.raises(CacheFullError):
        slots.feed({0: 1, 1: 1})  # Both rows would be as long as the longer.
    slots.feed({0: 1})


def test_chunked_cache_is_not_rewound_once_it_has_dropped_tokens():
    cache = kinds.ChunkedKVCache(8)
    cache.update_and_fetch(*[mx.ones((1, 1, 12, 4))] * 2)
    cache.maybe_trim_front()
    assert cache.is_trimmable() and caches.Layout.of([cache]).rewinds_below == 8
    with pytest.raises(RuntimeError, match="cannot take back"):
        caches.truncate([cache], 2)
