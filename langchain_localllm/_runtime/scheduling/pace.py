"""How much of a prompt to prefill in a step that other callers wait for."""

from .runner import SchedulerConfig


class PrefillPace:
    """A prefill that runs alone is cut at fixed places instead, so that its rounding repeats."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.tokens = config.mixed_prefill_tokens
        self._pause, self._most = config.longest_pause, config.prefill_tokens
        # In a smaller pass the time goes to reading the weights, whatever its size.
        self._least = max(1, config.mixed_prefill_tokens // 4)

    def record(self, tokens: int, seconds: float) -> None:
        if self._pause and tokens >= self._least and seconds > 0:
            fitting = int(tokens * self._pause / seconds)
            self.tokens = min(max((self.tokens + fitting) // 2, self._least), self._most)
