"""Sampling in NumPy: temperature, the truncation filters (top-k, top-p and so on) and Mirostat."""

import math

import numpy as np
from numpy.typing import NDArray

from ..request import SamplingParams

Floats = NDArray[np.float64]
Logits = NDArray[np.float32]
Kept = slice | NDArray[np.intp]
# Tokens this far below the best one, in nats, are together rarer than float32 can tell.
_NEGLIGIBLE = 30


def top_probability(logits: Logits) -> float:
    """Return the probability of the likeliest token."""
    return float(1 / np.exp(logits - logits.max()).sum())


def likeliest(logits: Logits, count: int) -> NDArray[np.intp]:
    """Return the `count` likeliest token ids in order, without sorting the whole vocabulary."""
    width = max(1024, 4 * count)
    if count and 2 * width <= len(logits):
        # The columns' maxima are distinct tokens, so at least `count` tokens reach the bound.
        columns = logits[: len(logits) // width * width].reshape(-1, width).max(axis=0)
        if (bound := np.partition(columns, -count)[-count]) > -np.inf:
            return _best_first(logits, logits >= bound)[:count]
    return _best_first(logits, logits > (-np.inf if count else np.inf))[:count]


def candidates(logits: Logits, sampling: SamplingParams) -> NDArray[np.intp]:
    """Return the ids that top-k keeps, or all but negligible ones, so later filters are cheap."""
    if sampling.top_k > 0:
        return likeliest(logits, min(sampling.top_k, len(logits)))
    return np.flatnonzero(logits >= logits.max() - _NEGLIGIBLE * min(sampling.temperature, 1e30))


def _best_first(logits: Logits, chosen: NDArray[np.bool_]) -> NDArray[np.intp]:
    ids = np.flatnonzero(chosen)
    return ids[np.argsort(-logits[ids], kind="stable")]


class Filters:
    """Draws one reply's tokens. Each filter gets the sorted, renormalised output of the last."""

    def __init__(self, sampling: SamplingParams) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(sampling.seed)
        self._max_surprise = 2 * sampling.mirostat_tau

    def draw(self, logits: Logits) -> int:
        sampling = self._sampling
        ids = np.arange(len(logits)) if sampling.has_rare_filters else candidates(logits, sampling)
        ids = ids[np.argsort(-logits[ids])]
        temperature = 1 if sampling.mirostat_mode else sampling.temperature
        weights = np.exp((logits[ids].astype(np.float64) - logits[ids[0]]) / temperature)
        ids, weights = ids[weights > 0], weights[weights > 0]
        if sampling.mirostat_mode:
            return int(ids[self._mirostat(weights / weights.sum())])
        filters = [self._top_p, self._min_p, self._typical]
        if sampling.has_rare_filters:
            first = self._top_a, self._tail_free, self._eta, self._epsilon, self._top_k
            filters = [*first, *filters, self._xtc]
        for keep in filters:
            kept = keep(weights / weights.sum())
            ids, weights = ids[kept], weights[kept]
        return int(ids[self._pick(weights)])

    def _pick(self, weights: Floats) -> int:
        return int(self._random.choice(len(weights), p=weights / weights.sum()))

    def _mirostat(self, p: Floats) -> int:
        index = self._pick(p[_at_least(p, 2 ** -max(self._max_surprise, 0))])
        error = -math.log2(p[index]) - self._sampling.mirostat_tau
        self._max_surprise -= self._sampling.mirostat_eta * error
        return index

    def _top_a(self, p: Floats) -> Kept:
        return _at_least(p, self._sampling.top_a * p[0] ** 2)

    def _tail_free(self, p: Floats) -> Kept:
        if self._sampling.tfs == 1:
            return slice(None)
        curvature = np.abs(np.diff(p, n=2)).cumsum()
        if len(p) < 3 or not curvature[-1]:
            return slice(None)
        return slice(1 + np.count_nonzero(curvature <= self._sampling.tfs * curvature[-1]))

    def _eta(self, p: Floats) -> Kept:
        eta = self._sampling.eta_cutoff
        return _at_least(p, eta and min(eta, math.sqrt(eta) * math.exp(-_entropy(p))))

    def _epsilon(self, p: Floats) -> Kept:
        return _at_least(p, self._sampling.epsilon_cutoff)

    def _top_k(self, p: Floats) -> Kept:
        return slice(self._sampling.top_k if self._sampling.top_k > 0 else None)

    def _top_p(self, p: Floats) -> Kept:
        return _nucleus(p, self._sampling.top_p)

    def _min_p(self, p: Floats) -> Kept:
        return _at_least(p, self._sampling.min_p * p[0])

    def _typical(self, p: Floats) -> Kept:
        if self._sampling.typical_p == 1:
            return slice(None)
        order = np.argsort(np.abs(_surprise(p) - _entropy(p)))
        return np.sort(order[_nucleus(p[order], self._sampling.typical_p)])

    def _xtc(self, p: Floats) -> Kept:
        """Exclude top choices: of the tokens above the threshold, keep only the least likely."""
        if self._random.random() >= self._sampling.xtc_probability:
            return slice(None)
        return slice(np.count_nonzero(p[1:] >= self._sampling.xtc_threshold), None)


def _at_least(p: Floats, floor: float) -> slice:
    return slice(max(1, int(np.count_nonzero(p >= floor))))


def _nucleus(p: Floats, total: float) -> slice:
    return slice(1 + int(np.searchsorted(p.cumsum(), total)) if total < 1 else None)


def _surprise(p: Floats) -> Floats:
    surprise: Floats = -np.log(p.clip(min=np.finfo(np.float64).tiny))
    return surprise


def _entropy(p: Floats) -> float:
    return float((p * _surprise(p)).sum())
