"""DRY: a penalty on each token that would make a run of tokens repeat for longer."""

from collections import defaultdict
from collections.abc import Iterable

from ..request import SamplingParams

# Aphrodite's bounds, which keep the cost of a token constant.
_LONGEST_RUN = 12
_OCCURRENCES = 8


class DryPenalty:
    def __init__(self, sampling: SamplingParams, prompt: Iterable[int]) -> None:
        self._sampling = sampling
        self._tokens: list[int] = []
        self._places: defaultdict[int, list[int]] = defaultdict(list)
        for token in prompt:
            self.append(token)

    def append(self, token: int) -> None:
        self._places[token].append(len(self._tokens))
        self._tokens.append(token)

    def penalties(self) -> dict[int, float]:
        sampling, tokens = self._sampling, self._tokens
        runs: dict[int, int] = {}
        for place in self._places[tokens[-1]][-1 - _OCCURRENCES : -1]:
            follower = tokens[place + 1]
            runs[follower] = max(runs.get(follower, 0), self._run_ending_at(place))
        return {
            token: sampling.dry_multiplier * sampling.dry_base**excess
            for token, run in runs.items()
            if run and (excess := run - sampling.dry_allowed_length) >= 0
        }

    def _run_ending_at(self, place: int) -> int:
        """How many tokens up to `place` are the same as the last ones."""
        tokens, reach = self._tokens, self._sampling.dry_range
        first = max(0, len(tokens) - reach) if reach else 0
        length = 0
        while length < min(_LONGEST_RUN, place + 1 - first):
            token = tokens[place - length]
            if token != tokens[-1 - length] or token in self._sampling.dry_breakers:
                break
            length += 1
        return length
