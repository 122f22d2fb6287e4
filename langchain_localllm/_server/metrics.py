"""The server's Prometheus metrics."""

import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from .catalog import Catalog
from .served import ServedModel

# A long prompt on a CPU takes minutes, where the client library's buckets end at 10 seconds.
_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_TOKENS = {
    "prompt": "Tokens of prompts, with the cached ones, and of embedded or reranked texts.",
    "cached": "Tokens of prompts that came from the prefix cache.",
    "generated": "Tokens of replies.",
}
_GAUGES: dict[str, tuple[str, Callable[[ServedModel], float]]] = {
    "queue_length": ("Requests that are waiting.", lambda model: model.queue_length),
    "open_requests": ("Requests that are running or waiting.", lambda model: model.open_requests),
    "memory_bytes": (
        "The planned memory of a loaded model.",
        lambda model: status.size_bytes if (status := model.status) else 0,
    ),
}


class Metrics:
    """Only the catalog's names become labels, so that no client can add series."""

    def __init__(self, catalog: Catalog) -> None:
        self.registry = CollectorRegistry()
        common: dict[str, Any] = {"namespace": "localllm", "registry": self.registry}
        self._requests = Counter("requests", "Ended requests.", ["model", "status"], **common)
        self._loads = Counter("loads", "Loads that requests have caused.", ["model"], **common)
        self._tokens = {
            kind: Counter(f"{kind}_tokens", text, ["model"], **common)
            for kind, text in _TOKENS.items()
        }
        self._first_token = Histogram(
            "time_to_first_token_seconds",
            "From a request's arrival to its first token, with any wait for a load.",
            ["model"],
            buckets=_BUCKETS,
            **common,
        )
        for gauge_name, (text, read) in _GAUGES.items():
            gauge = Gauge(gauge_name, text, ["model"], **common)
            for name in catalog.names:
                gauge.labels(name).set_function(partial(_total, read, catalog.named(name)))

    def count_request(self, name: str, status: int) -> None:
        self._requests.labels(name, status).inc()

    def count_load(self, name: str) -> None:
        self._loads.labels(name).inc()

    def count_tokens(self, name: str, usage: Mapping[str, Any]) -> None:
        """Add a request's `usage`, which has OpenAI's shape."""
        cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
        self._tokens["prompt"].labels(name).inc(usage["prompt_tokens"])
        self._tokens["cached"].labels(name).inc(cached)
        self._tokens["generated"].labels(name).inc(usage.get("completion_tokens", 0))

    def first_token_timer(self, name: str) -> "FirstTokenTimer":
        return FirstTokenTimer(lambda seconds: self._first_token.labels(name).observe(seconds))


class FirstTokenTimer:
    """A run manager that reports the seconds from its creation to the first token."""

    def __init__(self, report: Callable[[float], None]) -> None:
        self._report, self._started, self._has_reported = report, time.perf_counter(), False

    async def on_llm_new_token(self, token: str, **_chunk: Any) -> None:
        if not self._has_reported:
            self._has_reported = True
            self._report(time.perf_counter() - self._started)


def _total(read: Callable[[ServedModel], float], models: Iterable[ServedModel]) -> float:
    return sum(map(read, models))
