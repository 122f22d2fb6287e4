"""Sizes the prefill chunks that share a step with decoding sequences."""

from .runner import SchedulerConfig


class PrefillPace:
    """Adapts `tokens` to measured times. A lone prefill uses fixed chunks, to be reproducible."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.tokens = config.mixed_prefill_tokens
        self._target_seconds, self._max_tokens = config.max_stall, config.prefill_tokens
        # A smaller pass is no faster, since reading the weights dominates its time.
        self._min_tokens = max(1, config.mixed_prefill_tokens // 4)

    def record(self, tokens: int, seconds: float) -> None:
        if self._target_seconds and tokens >= self._min_tokens and seconds > 0:
            fitting = int(tokens * self._target_seconds / seconds)
            self.tokens = min(max((self.tokens + fitting) // 2, self._min_tokens), self._max_tokens)
