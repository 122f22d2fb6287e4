"""The DRY ("don't repeat yourself") penalty on tokens that would extend a repeated run."""

from collections import defaultdict
from collections.abc import Iterable

from ..request import SamplingParams

# The same bounds as in Aphrodite. They keep the cost per token constant.
_MAX_RUN = 12
_MAX_OCCURRENCES = 8


class DryPenalty:
    def __init__(self, sampling: SamplingParams, prompt: Iterable[int]) -> None:
        self._sampling = sampling
        self._tokens: list[int] = []
        self._positions: defaultdict[int, list[int]] = defaultdict(list)
        for token in prompt:
            self.append(token)

    def append(self, token: int) -> None:
        self._positions[token].append(len(self._tokens))
        self._tokens.append(token)

    def penalties(self) -> dict[int, float]:
        sampling, tokens = self._sampling, self._tokens
        runs: dict[int, int] = {}
        for position in self._positions[tokens[-1]][-1 - _MAX_OCCURRENCES : -1]:
            follower = tokens[position + 1]
            runs[follower] = max(runs.get(follower, 0), self._run_ending_at(position))
        return {
            token: sampling.dry_multiplier * sampling.dry_base**excess
            for token, run in runs.items()
            if run and (excess := run - sampling.dry_allowed_length) >= 0
        }

    def _run_ending_at(self, position: int) -> int:
        """Return how many tokens ending at `position` match the end of the sequence."""
        tokens, reach = self._tokens, self._sampling.dry_range
        first = max(0, len(tokens) - reach) if reach else 0
        length = 0
        while length < min(_MAX_RUN, position + 1 - first):
            token = tokens[position - length]
            if token != tokens[-1 - length] or token in self._sampling.dry_breakers:
                break
            length += 1
        return length
