"""Compares a `Runner`'s logits on each of its fast paths with those of a plain pass.

Every path is given the same tokens, so that one near tie cannot send two runs apart. Each drives
the runner as the scheduler would, within the limits of its `SchedulerConfig`.
"""

import json
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from langchain_localllm._runtime.prompt import Prompt
from langchain_localllm._runtime.request import Request, SamplingParams, StopConditions
from langchain_localllm._runtime.scheduling.runner import (
    BatchEntry,
    ForksCache,
    RewindsCache,
    Rows,
    Runner,
    SavedCache,
    SavesCache,
)

from .results import Result, verdict

Logprobs = NDArray[np.float64]
"""Log-probabilities, with a row for each position."""

MAX_DIVERGENCE = 0.05
"""The mean KL divergence, in nats, that rounding can explain. The manual gives measured values."""
DECODED_TOKENS = 12
_PREFILL_CHUNK = 32
_RESUMED_TOKENS = 4  # A cache is resumed this far before its prompt's end.
_DRAFT_TOKENS = 4


def divergence(plain: Logprobs, other: Logprobs) -> float:
    """Return the mean KL divergence of `other` from `plain`. It is NaN if either holds one."""
    with np.errstate(invalid="ignore"):
        terms = np.where(np.isneginf(plain), 0, np.exp(plain) * (plain - other))
    return abs(float(terms.sum(-1).mean()))


def agreement(divergences: Sequence[float], tolerance: float = MAX_DIVERGENCE) -> Result:
    worst = float(np.max(divergences))  # Unlike `max`, it keeps a NaN.
    return verdict(worst <= tolerance, f"KL divergence {worst:.1g}, limit {tolerance:g}")


class _Sequence:
    """A text in a slot. Its last tokens are decoded, and those before them are its prompt."""

    def __init__(self, runner: Runner, tokens: list[int], slot: int, position: int = 0) -> None:
        self.tokens, self.slot, self.position = tokens, slot, position
        self.prompt_length = len(tokens) - DECODED_TOKENS
        stopping = StopConditions(max_tokens=DECODED_TOKENS + 1)
        prompt = Prompt(tokens[: self.prompt_length])
        self.request = Request(prompt, SamplingParams(temperature=0), stopping)
        self._rows: list[NDArray[np.float64]] = []
        runner.prepare(self.request)

    @property
    def is_prefilling(self) -> bool:
        return self.position < self.prompt_length

    @property
    def is_finished(self) -> bool:
        return self.position == len(self.tokens)

    @property
    def logprobs(self) -> Logprobs:
        with np.errstate(invalid="ignore"):
            shifted = np.array(self._rows) - np.max(self._rows, -1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))

    def next_entry(self, budget: int) -> BatchEntry:
        """Return a chunk of the prompt of at most `budget` tokens, or else one token to decode."""
        start = self.position
        end = min(start + budget, self.prompt_length) if self.is_prefilling else start + 1
        rows = int(end >= self.prompt_length)
        return BatchEntry(self.slot, start, self.tokens[start:end], rows, self.request)

    def record(self, tokens: int, rows: Rows) -> None:
        self.position += tokens
        self._rows += [np.array(row, np.float64) for row in rows]  # The runner reuses its buffer.


class LogitChecks:
    """Borrows a runner whose slots are all free. Only its worker thread may call the checks."""

    def __init__(
        self, runner: Runner, texts: Sequence[list[int]], tolerance: float = MAX_DIVERGENCE
    ) -> None:
        self._runner, self._config = runner, runner.config
        self._texts, self._tolerance = texts, tolerance
        self._used_slots: set[int] = set()
        self._prefix_length = len(texts[0]) - DECODED_TOKENS - _RESUMED_TOKENS

    def batched(self) -> Result:
        """Run the texts together, so that prefills, decodes and an emptying batch all occur."""
        if self._config.max_running == 1:
            return Result("skipped", "one request runs at a time")
        return self._compare(self._run_batched)

    def warm(self) -> Result:
        """Continue from a forked slot and from a rewound one, as the prefix cache does."""
        if not (isinstance(self._runner, RewindsCache) and self._config.prefix_cache_bytes):
            return Result("skipped", "there is no prefix cache")
        return self._compare(self._run_warm)

    def restored(self) -> Result:
        """Continue from a slot that was saved to bytes, as the prefix cache on disk does."""
        if not (isinstance(self._runner, SavesCache) and self._config.prefix_cache_bytes):
            return Result("skipped", "there is no prefix cache to save")
        return self._compare(self._run_restored)

    def drafted(self) -> Result:
        """Verify drafts whose last token is wrong, and take that token back."""
        if not (isinstance(self._runner, RewindsCache) and self._config.max_speculating):
            return Result("skipped", "there is no speculative decoding")
        return self._compare(self._run_drafted)

    @cached_property
    def plain(self) -> dict[tuple[int, ...], Logprobs]:
        """For each text, the log-probabilities that a lone request with a cold cache gets."""
        found = {}
        for tokens in self._texts:
            try:
                found[tuple(tokens)] = self._finish(self._sequence(tokens, 0)).logprobs
            finally:
                self._release_all()
        return found

    def _compare(self, run: Callable[[], list[_Sequence]]) -> Result:
        plain = self.plain
        try:
            sequences = run()
        finally:
            self._release_all()
        found = [divergence(plain[tuple(one.tokens)], one.logprobs) for one in sequences]
        return agreement(found, self._tolerance)

    def _run_batched(self) -> list[_Sequence]:
        texts = self._texts[: self._config.max_running]
        sequences = [self._sequence(tokens, slot) for slot, tokens in enumerate(texts)]
        while running := [one for one in sequences if not one.is_finished]:
            batch = {one: one.next_entry(1) for one in running if not one.is_prefilling}
            budget = self._config.mixed_prefill_tokens if batch else self._config.prefill_tokens
            for one in running:
                if one.is_prefilling and budget:
                    batch[one] = one.next_entry(min(budget, _PREFILL_CHUNK))
                    budget -= len(batch[one].tokens)
            logits = self._runner.forward(list(batch.values()))
            for (one, entry), rows in zip(batch.items(), logits, strict=True):
                one.record(len(entry.tokens), rows)
            for one in batch:
                if one.is_finished:
                    self._release(one.slot)
        return sequences

    def _run_warm(self) -> list[_Sequence]:
        runner, (tokens, other, *_), length = self._runner, self._texts, self._prefix_length
        assert isinstance(runner, RewindsCache)
        forks = isinstance(runner, ForksCache) and self._config.slots > 1
        source = self._prefill(self._sequence(tokens[:length] + other, 0), length)
        snapshot = self._fork(length) if forks else None
        # The source goes on with another text, which must not reach those that share its prefix.
        self._prefill(source, length + _PREFILL_CHUNK // 2)
        runner.size_of(0)  # As when a slot falls idle.
        resumed = [self._finish(snapshot)] if snapshot else []
        if runner.can_resume(0, length):
            resumed += [self._finish(self._fork(length))] if forks else []
            runner.rewind(0, length)
            resumed.append(self._finish(self._sequence(tokens, 0, length)))
        if not resumed:  # Such a cache can only be continued from its end.
            self._release(0)
            resumed.append(self._finish(self._prefill(self._sequence(tokens, 0), length)))
        return resumed

    def _run_restored(self) -> list[_Sequence]:
        runner, tokens, length = self._runner, self._texts[0], self._prefix_length
        assert isinstance(runner, SavesCache)
        self._prefill(self._sequence(tokens, 0), length)
        saved = runner.save(0)
        saved = SavedCache(json.loads(json.dumps(saved.metadata)), bytes(saved.data))
        self._release(0)
        self._finish(self._sequence(self._texts[-1], 0))  # So that no stale copy can stand in.
        restored = self._sequence(tokens, min(1, self._config.slots - 1), length)
        runner.restore(restored.slot, saved)
        return [self._finish(restored)]

    def _run_drafted(self) -> list[_Sequence]:
        runner, tokens, rollback = self._runner, self._texts[0], self._config.max_rollback
        assert isinstance(runner, RewindsCache)
        sequence = self._sequence(tokens, 0)
        self._prefill(sequence, sequence.prompt_length)
        draft_length = min(_DRAFT_TOKENS, rollback or _DRAFT_TOKENS)
        while not sequence.is_finished:
            start = sequence.position
            right = tokens[start : start + draft_length]
            wrong = next(token for token in reversed(self._texts[1]) if token not in tokens)
            entry = BatchEntry(0, start, [*right, wrong], len(right) + 1, sequence.request)
            [rows] = runner.forward([entry])
            sequence.record(len(right), rows[:-1])
            if rollback or runner.can_resume(0, sequence.position):
                runner.rewind(0, sequence.position)
            else:  # A sliding window has moved on, and the scheduler too would start again.
                self._release(0)
                self._prefill(self._sequence(tokens, 0), sequence.position)
        return [sequence]

    def _sequence(self, tokens: list[int], slot: int, position: int = 0) -> _Sequence:
        self._used_slots.add(slot)
        return _Sequence(self._runner, tokens, slot, position)

    def _fork(self, length: int) -> _Sequence:
        assert isinstance(self._runner, ForksCache)
        target = self._sequence(self._texts[0], 1, length)
        self._runner.fork(0, 1, length)
        return target

    def _prefill(self, sequence: _Sequence, end: int) -> _Sequence:
        """Run a sequence alone until its slot holds `end` tokens."""
        while sequence.position < end:
            entry = sequence.next_entry(min(self._config.prefill_tokens, end - sequence.position))
            [rows] = self._runner.forward([entry])
            sequence.record(len(entry.tokens), rows)
        return sequence

    def _finish(self, sequence: _Sequence) -> _Sequence:
        self._prefill(sequence, len(sequence.tokens))
        self._release(sequence.slot)
        return sequence

    def _release(self, slot: int) -> None:
        self._used_slots.remove(slot)
        self._runner.release(slot)

    def _release_all(self) -> None:
        for slot in list(self._used_slots):
            self._release(slot)
