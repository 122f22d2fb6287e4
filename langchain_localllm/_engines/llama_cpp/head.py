"""Drafts tokens with a model's multi-token prediction (MTP) head, for each of a runner's slots.

The head has to read every token that the model reads. It does so late: tokens wait in a backlog
until the next draft, or until there are many. So few steps without a draft cost a pass, and the
head never reads a draft that was rejected.

The model verifies every draft. So where the head lacks a hidden row or a part of its cache, it goes
on without them, and only its drafts get worse.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from langchain_localllm._runtime.sampling.filters import top_probability
from langchain_localllm._runtime.scheduling.runner import (
    MAX_DRAFT_TOKENS,
    BatchEntry,
    CacheFullError,
    Rows,
)

from .context import Context, Row
from .head_context import HeadContext

_REWINDABLE = MAX_DRAFT_TOKENS + 1
MAX_BACKLOG = 2 * _REWINDABLE
_MIN_PROBABILITY = 0.5


@dataclass(frozen=True)
class _Backlog:
    """A slot's latest tokens, which the head's cache does not hold yet."""

    start: int
    """The RoPE position of the first token."""
    tokens: tuple[int, ...] = ()
    hidden: tuple[Row | None, ...] = (None,)
    """The model's hidden row before each token and after the last, or None where it is unknown."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def before(self, position: int) -> "_Backlog":
        if (count := position - self.start) < 0:
            return _Backlog(position)
        return replace(self, tokens=self.tokens[:count], hidden=self.hidden[: count + 1])

    def since(self, position: int) -> "_Backlog":
        count = position - self.start
        return _Backlog(position, self.tokens[count:], self.hidden[count:])


class Head:
    def __init__(self, context: HeadContext, model: Context) -> None:
        self._context, self._model = context, model
        self._backlogs: dict[int, _Backlog] = {}

    def follow(self, batch: Sequence[BatchEntry], logits: Sequence[Rows]) -> None:
        """Take the tokens and the hidden rows of the pass that the model has just run."""
        first = 0
        for entry, rows in zip(batch, logits, strict=True):
            count = len(entry.tokens)
            with_logits = {i for i, row in enumerate(rows, count - len(rows)) if row is not None}
            kept = range(count) if self._context.has_own_cache else with_logits
            hidden = [
                self._model.hidden_row(first + i) if i in kept else None for i in range(count)
            ]
            self._extend(entry, hidden)
            first += count

    def propose(self, slot: int, token: int, limit: int) -> list[int]:
        """Return up to `limit` tokens that are likely to follow the slot's own and then `token`."""
        backlog = self._backlogs.get(slot)
        if backlog is None or (hidden := backlog.hidden[-1]) is None:
            return []
        self._read(slot, backlog)
        self._backlogs[slot] = backlog.since(backlog.end)
        draft: list[int] = []
        with suppress(CacheFullError):
            while len(draft) < limit:
                # A head without a cache drafts every token from the same position.
                position = backlog.end + len(draft) * self._context.has_own_cache
                logits, hidden = self._context.predict(slot, position, token, hidden)
                if not top_probability(logits) >= _MIN_PROBABILITY:  # Or NaN.
                    break
                draft.append(token := int(logits.argmax()))
        self._truncate(slot, backlog.end)
        return draft

    def fork(self, source: int, target: int, position: int) -> None:
        self.release(target)
        if backlog := self._backlogs.get(source):
            self._backlogs[target] = backlog.before(position)
            if self._context.has_own_cache and self._context.is_unified:
                self._context.share(source, target, position)

    def rewind(self, slot: int, position: int) -> None:
        if backlog := self._backlogs.get(slot):
            self._backlogs[slot] = backlog.before(position)
            if position < backlog.start:
                self._truncate(slot, position)

    def release(self, slot: int) -> None:
        self._backlogs.pop(slot, None)
        self._truncate(slot, 0)

    def close(self) -> None:
        self._context.close()

    def _extend(self, entry: BatchEntry, hidden: Sequence[Row | None]) -> None:
        slot, position = entry.slot, entry.rope_position
        old = self._backlogs.get(slot) or _Backlog(position)
        backlog = _Backlog(old.start, (*old.tokens, *entry.tokens), (*old.hidden, *hidden))
        if len(backlog.tokens) > MAX_BACKLOG:
            self._read(slot, backlog.before(backlog.end - _REWINDABLE))
            backlog = backlog.since(backlog.end - _REWINDABLE)
        self._backlogs[slot] = backlog

    def _read(self, slot: int, part: _Backlog) -> None:
        if part.tokens and self._context.has_own_cache:
            try:
                self._context.read(slot, part.start, part.tokens, part.hidden[:-1])
            except CacheFullError:
                self._truncate(slot, 0)

    def _truncate(self, slot: int, position: int) -> None:
        """Cut the head's cache at `position`, or empty it. An empty one resumes at any position."""
        if self._context.has_own_cache:
            with suppress(RuntimeError):
                return self._context.remove(slot, position or -1)
            self._context.remove(slot)
