"""Speculative decoding: drafts of a reply's next tokens, which one forward pass verifies."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from ..prompt import Prompt
from ..request import Request
from .prefix_cache import PrefixCache, common_length
from .runner import BatchEntry, Runner

_NGRAM = 3
_MAX_MATCH = 64
_MIN_PROBABILITY = 0.6

Guess = Callable[[list[int], int], list[int]]
"""Takes a sequence's tokens and a limit, and returns a model's guess at the next ones."""


class Drafter(Protocol):
    """Proposes tokens for one reply. It adapts to acceptance, never to time, so runs repeat."""

    def propose(self, tokens: list[int], limit: int) -> list[int]: ...

    def record(self, proposed: int, accepted: int) -> None: ...


class PromptLookupDrafter:
    """Finds an earlier occurrence of the last tokens, and proposes what followed it."""

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}
        self._indexed = _NGRAM
        self._source = 0  # Where the last proposal was copied from.
        self._source_at = 0  # The sequence's length at that time.
        self._min_match = _NGRAM + 1

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            self._followers[tuple(tokens[end - _NGRAM : end])] = end
        self._indexed = max(self._indexed, len(tokens))
        continued = self._source and self._source + len(tokens) - self._source_at
        latest = self._followers.get(tuple(tokens[-_NGRAM:]), 0)
        match, source = max((_suffix_match_length(tokens, at), at) for at in (continued, latest))
        self._source, self._source_at = source if match else 0, len(tokens)
        if match < self._min_match:
            return []
        # A match tends to go on for about as long as it has lasted.
        return tokens[source : source + min(limit, match - self._min_match + _NGRAM)]

    def record(self, proposed: int, accepted: int) -> None:
        change = -1 if accepted == proposed else 2 if 2 * accepted < proposed else 0
        self._min_match = min(max(self._min_match + change, _NGRAM), _MAX_MATCH)


def _suffix_match_length(tokens: list[int], end: int) -> int:
    """Return the length of the common suffix of `tokens[:end]` and `tokens`."""
    length, limit = 0, min(end, _MAX_MATCH)
    while length < limit and tokens[end - 1 - length] == tokens[-1 - length]:
        length += 1
    return length


class DraftModel:
    """A small model with the same vocabulary. All replies share its single slot."""

    def __init__(self, runner: Runner, vocabulary_size: int) -> None:
        self.runner = runner
        self._vocabulary_size = vocabulary_size
        self._cache = PrefixCache(runner)
        self._slot = self._cache.acquire({}, None)
        self._salt: str | None = None

    def guesser(self, request: Request) -> Guess:
        plain = Request(  # No LoRA or image.
            Prompt(), request.sampling, request.stopping, cache_salt=request.cache_salt
        )
        return partial(self.propose, request=plain)

    def propose(self, tokens: list[int], limit: int, request: Request) -> list[int]:
        """Decode greedily while confident. Return no tokens until a long text is prefilled."""
        slot = self._slot
        kept = common_length(self._cache.keys[slot], tokens[:-1])
        self._cache.rewind(slot, kept if request.cache_salt == self._salt else 0)
        self._salt = request.cache_salt
        cached = self._cache.keys[slot]
        pending = tokens[len(cached) : len(cached) + self.runner.config.prefill_tokens]
        draft: list[int] = []
        while len(draft) < limit:
            [[logits]] = self.runner.forward([BatchEntry(slot, len(cached), pending, 1, request)])
            self._cache.append(slot, pending)
            is_confident = 1 / np.exp(logits - logits.max()).sum() >= _MIN_PROBABILITY
            if len(cached) < len(tokens) or not is_confident:
                break
            pending = [int(logits[: self._vocabulary_size].argmax())]
            draft += pending
        return draft


class ModelDrafter:
    """Drafts by prompt lookup, and with a draft model where that finds nothing."""

    def __init__(self, guess: Guess) -> None:
        self._guess = guess
        self._lookup = PromptLookupDrafter()
        self._looked_up = False
        self._draft_length = 4
        self._cooldown = 0

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        draft = self._lookup.propose(tokens, limit)
        self._looked_up = bool(draft)
        self._cooldown = max(0, self._cooldown - 1)
        if draft or self._cooldown:
            return draft
        return self._guess(tokens, min(limit, self._draft_length))

    def record(self, proposed: int, accepted: int) -> None:
        if self._looked_up:
            self._lookup.record(proposed, accepted)
        elif accepted == proposed:
            self._draft_length += 1
        elif self._draft_length > 1:
            self._draft_length = max(accepted, self._draft_length // 2)
        else:
            self._cooldown = 16
