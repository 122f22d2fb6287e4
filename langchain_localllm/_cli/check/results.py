"""The result of one check, and the options that may cure its failure."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from langchain_localllm._engines.spec import LoadOptions


@dataclass(frozen=True)
class Result:
    status: Literal["ok", "FAILED", "skipped"]
    summary: str
    """Our own words and figures. They go into the bug report, so they quote nothing."""
    evidence: str = ""
    """A reply or an error's message. It is shown, and left out of the bug report."""


def verdict(passed: bool, summary: str, evidence: str = "") -> Result:
    return Result("ok", summary) if passed else Result("FAILED", summary, evidence)


def failure_from(error: Exception) -> Result:
    return Result("FAILED", f"raised {type(error).__name__}", str(error))


def attempt(check: Callable[[], Result]) -> Result:
    """Run a check. An error fails it, and leaves the other checks to run."""
    try:
        return check()
    except Exception as error:
        return failure_from(error)


_ARITHMETIC = ("flash_attn=false", "type_k=f16", "type_v=f16", "dtype=float32")
_ON_THE_CPU = ("n_gpu_layers=0", "device_map=cpu")
_CURES = {
    "answer": ("chat_template=FILE", *_ARITHMETIC, *_ON_THE_CPU),
    "batched": ("max_batch_size=1", *_ARITHMETIC),
    "warm": ("prefix_cache_bytes=0", *_ARITHMETIC),
    "restored": ("prefix_cache_bytes=0", *_ARITHMETIC),
    "drafted": ("speculate=false", *_ARITHMETIC),
    "drafter": ("speculate=false",),
    "tool call": ("tool_format=NAME", "chat_template=FILE"),
    "schema": ("chat_template=FILE", *_ARITHMETIC),
    "memory": ("n_ctx=SMALLER", "max_batch_size=SMALLER", "prefix_cache_bytes=SMALLER"),
    "speed": ("n_batch=SMALLER", "n_ctx=SMALLER", *_ON_THE_CPU),
}
_OTHER_CURES = {
    "answer": "If none helps, the weights are damaged or not trained to chat.",
    "restored": "Only `prefix_cache_dir` depends on this, so it is enough to leave that unset.",
}


def advice_for(check: str, settings: LoadOptions) -> str:
    """Name the options to try after a failure: those that the engine has, and are not yet set."""

    def would_change(cure: str) -> bool:
        name, value = cure.split("=")
        return hasattr(settings, name) and str(getattr(settings, name)).lower() != value

    cures = ", or ".join(filter(would_change, _CURES[check]))
    return f"Try {cures}. {_OTHER_CURES.get(check, '')}".strip()
