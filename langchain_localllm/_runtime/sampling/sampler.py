"""The logits processors that must mean the same on every engine: bias, penalties and masks."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Collection, Iterable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from langchain_core.exceptions import ModelInvalidRequestError

from ..request import Request, SampledToken, nan_error
from .dry import DryPenalty
from .filters import Filters, Logits, likeliest, top_probability

if TYPE_CHECKING:
    from .grammar import GrammarMatcher

_SURE = 0.9


class _Window:
    """Counts each token among the last `size`, or among all if `size` is None."""

    def __init__(self, size: int | None, tokens: Iterable[int] = ()) -> None:
        self._tokens = deque(tokens, maxlen=size)
        self.counts = Counter(self._tokens)

    def append(self, token: int) -> None:
        if len(self._tokens) == self._tokens.maxlen:
            oldest = self._tokens[0]
            self.counts[oldest] -= 1
            if not self.counts[oldest]:
                del self.counts[oldest]
        self._tokens.append(token)
        self.counts[token] += 1


class Sampler:
    """Chooses one request's tokens, from logits in host memory."""

    def __init__(self, request: Request) -> None:
        self.sampling = sampling = request.sampling
        self._alternatives_at, self._position = request.alternatives_at, 0
        # As in transformers and vLLM, only the repetition penalty looks at the prompt.
        repeats = request.prompt.tokens if sampling.repetition_penalty != 1 else ()
        self._seen = _Window(sampling.last_n_tokens, repeats)
        self._written = _Window(sampling.last_n_tokens)
        self._dry = DryPenalty(sampling, request.prompt.tokens) if sampling.dry_multiplier else None
        self._filters = Filters(sampling) if sampling.has_rare_filters else None

    def choose(
        self, logits: Logits, matcher: GrammarMatcher | None, banned: Collection[int]
    ) -> SampledToken:
        """Sample a token that `matcher` allows and is not `banned`, changing `logits` in place."""
        logprobs = self._checked_logprobs(logits)
        self._process_logits(logits)
        if banned:
            logits[list(banned)] = -math.inf
        best = int(logits.argmax())
        is_greedy = self.sampling.temperature == 0
        allowed = matcher.allowed() if matcher else None
        if matcher and allowed is not None and not allowed[best] and matcher.allows_if_sure(best):
            allowed[best] = top_probability(logits) >= _SURE
        forbidden = None if allowed is None or allowed[best] else best
        if allowed is not None and not (is_greedy and forbidden is None):
            np.copyto(logits, -math.inf, where=~allowed)
            best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise ModelInvalidRequestError(
                "No token can be chosen: a bias, penalty or logits processor has made the scores "
                "infinite or NaN, or `min_tokens` and the grammar exclude them all. Soften them."
            )
        if not is_greedy:
            best = self._filters.draw(logits) if self._filters else self._draw(logits)
        return self._choice(best, logprobs, forbidden)

    def score(self, logits: Logits, token: int) -> SampledToken:
        """Return a forced token with its log-probabilities, without drawing a random number."""
        logprobs, best = self._checked_logprobs(logits), int(logits.argmax())
        return self._choice(token, logprobs, None if best == token else best)

    def meets_stopping_criteria(self) -> bool:
        return False

    def accept(self, token: int) -> None:
        """Record a token of the reply, for the penalties."""
        self._position += 1
        self._seen.append(token)
        self._written.append(token)
        if self._dry:
            self._dry.append(token)

    def _checked_logprobs(self, logits: Logits) -> Logits | None:
        """Return the log-softmax if this position needs it. Raise on NaN or infinite logits."""
        if not math.isfinite(logits.max()):
            raise nan_error()
        if self._alternatives_at(self._position) is None:
            return None
        shifted: Logits = logits - logits.max()
        shifted -= np.log(np.exp(shifted).sum())
        return shifted

    def _choice(self, token: int, logprobs: Logits | None, forbidden: int | None) -> SampledToken:
        if logprobs is None:
            return SampledToken(token, forbidden=forbidden)
        best = likeliest(logprobs, self._alternatives_at(self._position) or 0).tolist()
        alternatives = tuple((t, float(logprobs[t])) for t in best)
        return SampledToken(token, float(logprobs[token]), alternatives, forbidden)

    def _process_logits(self, logits: Logits) -> None:
        sampling = self.sampling
        ids, values = partial(np.fromiter, dtype=np.int64), partial(np.fromiter, dtype=np.float32)
        if sampling.logit_bias:
            logits[ids(sampling.logit_bias)] += values(sampling.logit_bias.values())
        if (penalty := sampling.repetition_penalty) != 1:
            seen = ids(self._seen.counts)
            scores = logits[seen]
            logits[seen] = scores.clip(min=0) / penalty + scores.clip(max=0) * penalty
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = self._written.counts
            costs = values(counts.values()) * sampling.frequency_penalty
            logits[ids(counts)] -= costs + sampling.presence_penalty
        if self._dry and (penalties := self._dry.penalties()):
            logits[ids(penalties)] -= values(penalties.values())

    def _draw(self, logits: Logits) -> int:
        """Apply temperature, top_k, top_p, min_p and typical_p in that order, then draw."""
        self._filters = Filters(self.sampling)
        return self._filters.draw(logits)
