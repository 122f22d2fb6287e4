"""Speculative decoding: drafts of a reply's next tokens, which one forward pass verifies."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from operator import mul
from typing import Protocol

from ..prompt import Prompt
from ..request import Request
from ..sampling.filters import top_probability
from .prefix_cache import PrefixCache, common_length
from .runner import BatchEntry, DraftCost, Runner

_MIN_PROBABILITY = 0.6
# A draft model or head is taken to be about a tenth of the model that it drafts for.
_COST_OF_GUESS = 0.1
_MEMORY = 0.9  # The weight that earlier drafts keep at each new one.
_RETRY_STEPS = 16

Guess = Callable[[list[int], int], list[int]]
"""Takes a sequence's tokens and a limit, and returns a model's guess at the next ones."""


class Drafter(Protocol):
    """Proposes tokens for one reply. It adapts to acceptance, never to time, so runs repeat."""

    def propose(self, tokens: list[int], limit: int) -> list[int]: ...

    def record(self, proposed: int, accepted: int) -> None:
        """Learn how many tokens of the last draft were accepted."""


def paying_length(chances: Sequence[float], cost: DraftCost) -> int:
    """Return the length of draft that yields the most tokens for its time.

    `chances` are those of each token being accepted if all before it are.
    """
    speeds = [1.0]
    for length, accepted in enumerate(accumulate(accumulate(chances, mul)), 1):
        speeds.append((1 + accepted) / (1 + cost.per_draft + cost.per_token * length))
    return speeds.index(max(speeds))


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
            is_confident = top_probability(logits) >= _MIN_PROBABILITY
            if len(cached) < len(tokens) or not is_confident:
                break
            pending = [int(logits[: self._vocabulary_size].argmax())]
            draft += pending
        return draft


class ModelDrafter:
    """Drafts by lookup, and with a draft model or head where that finds nothing."""

    def __init__(self, guess: Guess, lookup: Drafter, cost: DraftCost) -> None:
        self._guess, self._lookup = guess, lookup
        self._cost = replace(cost, per_token=cost.per_token + _COST_OF_GUESS)
        self._looked_up = False
        self._accepted, self._judged = 3.0, 4.0  # Hopeful, so that it is tried.
        self._steps_without = 0

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        draft = self._lookup.propose(tokens, limit)
        self._looked_up = bool(draft)
        if draft:
            return draft
        length = paying_length([self._accepted / self._judged] * limit, self._cost)
        self._steps_without = 0 if length else self._steps_without + 1
        is_retry = not length and self._steps_without % _RETRY_STEPS == 0
        return self._guess(tokens, length or 1) if length or is_retry else []

    def record(self, proposed: int, accepted: int) -> None:
        if not self._looked_up:
            self._accepted = _MEMORY * self._accepted + accepted
            self._judged = _MEMORY * self._judged + min(accepted + 1, proposed)
