"""The logits processors that must mean the same on every engine: bias, penalties and masks."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from langchain_core.exceptions import ModelInvalidRequestError

from ..request import Request, SampledToken, nan_error
from .dry import DryPenalty
from .filters import Filters

if TYPE_CHECKING:
    from .grammar import Mask


class _Window:
    """How often each token occurs among the last `size`, or among all if `size` is None."""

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
    """Chooses one request's tokens. For torch, a subclass replaces the last five methods."""

    def __init__(self, request: Request) -> None:
        self.sampling = sampling = request.sampling
        # As in transformers and vLLM, only the repetition penalty looks at the prompt.
        repeats = request.prompt.tokens if sampling.repetition_penalty != 1 else ()
        self._seen = _Window(sampling.last_n_tokens, repeats)
        self._written = _Window(sampling.last_n_tokens)
        self._dry = DryPenalty(sampling, request.prompt.tokens) if sampling.dry_multiplier else None
        self._filters = Filters(sampling) if sampling.has_rare_filters else None

    def choose(self, logits: Any, allowed: Mask | None, banned: Collection[int]) -> SampledToken:
        """Choose the next token, changing `logits` in place."""
        logprobs = self._checked_logprobs(logits)
        self._process_logits(logits)
        if allowed is not None:
            logits[self._place(~allowed, logits)] = -math.inf
        if banned:
            logits[list(banned)] = -math.inf
        if not math.isfinite(logits.max()):
            raise ModelInvalidRequestError(
                "No token can be chosen: a bias, penalty or logits processor has made the scores "
                "infinite or NaN, or `min_tokens` and the grammar exclude them all. Soften them."
            )
        return self._choice(self._pick(logits), logprobs)

    def score(self, logits: Any, token: int) -> SampledToken:
        """For a token that is already decided. It draws no random number."""
        return self._choice(token, self._checked_logprobs(logits))

    def meets_stopping_criteria(self) -> bool:
        return False

    def accept(self, token: int) -> None:
        self._seen.append(token)
        self._written.append(token)
        if self._dry:
            self._dry.append(token)

    def _checked_logprobs(self, logits: Any) -> Any:
        if not math.isfinite(logits.max()):
            raise nan_error()
        return None if self.sampling.logprobs is None else self._log_softmax(logits)

    def _choice(self, token: int, logprobs: Any) -> SampledToken:
        if logprobs is None:
            return SampledToken(token)
        best = self._top(logprobs, self.sampling.logprobs or 0)
        return SampledToken(
            token, float(logprobs[token]), tuple((t, float(logprobs[t])) for t in best)
        )

    def _pick(self, logits: Any) -> int:
        if self.sampling.temperature == 0:
            return int(logits.argmax())
        return self._filters.draw(self._to_numpy(logits)) if self._filters else self._draw(logits)

    def _process_logits(self, logits: Any) -> None:
        sampling = self.sampling

        def ids(tokens: Iterable[int]) -> Any:
            return self._place(np.fromiter(tokens, np.int64), logits)

        def values(numbers: Iterable[float]) -> Any:
            return self._place(np.fromiter(numbers, np.float32), logits)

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

    def _place(self, array: np.ndarray[Any, Any], beside: Any) -> Any:
        """Convert a NumPy array to the type and device of `beside`."""
        return array

    def _to_numpy(self, logits: Any) -> np.ndarray[Any, Any]:
        return np.asarray(logits)

    def _log_softmax(self, logits: Any) -> Any:
        shifted = logits - logits.max()
        return shifted - np.log(np.exp(shifted).sum())

    def _top(self, scores: Any, count: int) -> list[int]:
        """The `count` best tokens, best first."""
        best = np.argpartition(-scores, count)[:count]
        return [int(token) for token in best[np.argsort(-scores[best])]]

    def _draw(self, logits: Any) -> int:
        """Apply temperature, top_k, top_p, min_p and typical_p in that order, then draw."""
        self._filters = Filters(self.sampling)
        return self._filters.draw(logits)
