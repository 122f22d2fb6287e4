"""Speculative decoding: drafts of a reply's next tokens, which one forward pass verifies."""

from typing import Protocol

import numpy as np

from ..prompt import Prompt
from ..request import Request
from .prefix_cache import PrefixCache, common_length
from .runner import BatchEntry, Runner

_KEY_LENGTH = 3
_LONGEST_MATCH = 64
_SURE_ENOUGH = 0.6


class Drafter(Protocol):
    """Serves one reply. It backs off by its hits and never by the clock, so that runs repeat."""

    def propose(self, tokens: list[int], most: int) -> list[int]: ...

    def record(self, proposed: int, right: int) -> None: ...


class PromptLookupDrafter:
    """Where the last tokens have come before, it proposes what followed them."""

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}
        self._indexed = _KEY_LENGTH
        self._source = 0  # What followed, in the text that is being copied.
        self._source_at = 0
        self._least_match = _KEY_LENGTH + 1

    def propose(self, tokens: list[int], most: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            self._followers[tuple(tokens[end - _KEY_LENGTH : end])] = end
        self._indexed = max(self._indexed, len(tokens))
        going_on = self._source and self._source + len(tokens) - self._source_at
        latest = self._followers.get(tuple(tokens[-_KEY_LENGTH:]), 0)
        match, source = max((_match_before(tokens, at), at) for at in (going_on, latest))
        self._source, self._source_at = source if match else 0, len(tokens)
        if match < self._least_match:
            return []
        # A match tends to go on for about as long as it has lasted.
        return tokens[source : source + min(most, match - self._least_match + _KEY_LENGTH)]

    def record(self, proposed: int, right: int) -> None:
        change = -1 if right == proposed else 2 if 2 * right < proposed else 0
        self._least_match = min(max(self._least_match + change, _KEY_LENGTH), _LONGEST_MATCH)


def _match_before(tokens: list[int], end: int) -> int:
    """How many tokens before `end` equal the last ones."""
    length, most = 0, min(end, _LONGEST_MATCH)
    while length < most and tokens[end - 1 - length] == tokens[-1 - length]:
        length += 1
    return length


class DraftModel:
    """A small model with the same vocabulary. Its one slot follows whichever reply asks."""

    def __init__(self, runner: Runner, vocabulary_size: int) -> None:
        self.runner = runner
        self._vocabulary_size = vocabulary_size
        self._cache = PrefixCache(runner)
        self._slot = self._cache.acquire({}, None)

    def guess(self, tokens: list[int], most: int, request: Request) -> list[int]:
        """Its greedy tokens while it is sure. None while it catches up with a long text."""
        slot = self._slot
        self._cache.rewind(slot, common_length(self._cache.keys[slot], tokens[:-1]))
        held = self._cache.keys[slot]
        pending = tokens[len(held) : len(held) + self.runner.config.prefill_tokens]
        guesses: list[int] = []
        while len(guesses) < most:
            [[logits]] = self.runner.forward([BatchEntry(slot, len(held), pending, 1, request)])
            self._cache.append(slot, pending)
            is_sure = 1 / np.exp(logits - logits.max()).sum() >= _SURE_ENOUGH
            if len(held) < len(tokens) or not is_sure:
                break
            pending = [int(logits[: self._vocabulary_size].argmax())]
            guesses += pending
        return guesses


class ModelDrafter:
    """Asks a draft model when earlier text gives no guess."""

    def __init__(self, model: DraftModel, request: Request) -> None:
        self._model = model
        self._request = Request(Prompt(), request.sampling, request.stopping)  # No LoRA or image.
        self._lookup = PromptLookupDrafter()
        self._looked_up = False
        self._length = 4
        self._rest = 0

    def propose(self, tokens: list[int], most: int) -> list[int]:
        guesses = self._lookup.propose(tokens, most)
        self._looked_up = bool(guesses)
        self._rest = max(0, self._rest - 1)
        if guesses or self._rest:
            return guesses
        return self._model.guess(tokens, min(most, self._length), self._request)

    def record(self, proposed: int, right: int) -> None:
        if self._looked_up:
            self._lookup.record(proposed, right)
        elif right == proposed:
            self._length += 1
        elif self._length > 1:
            self._length = max(right, self._length // 2)
        else:
            self._rest = 16
