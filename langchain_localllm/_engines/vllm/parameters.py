"""Converts a request into the arguments of the engine's `SamplingParams`."""

import math
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._runtime.request import Request, SamplingParams

_SHARED = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_APHRODITE_DRY = ("dry_multiplier", "dry_base", "dry_allowed_length", "dry_range")
_APHRODITE_FILTERS = (
    *("typical_p", "top_a", "tfs", "eta_cutoff", "epsilon_cutoff"),
    *("xtc_probability", "xtc_threshold"),
)
_APHRODITE_MIROSTAT = ("mirostat_mode", "mirostat_tau", "mirostat_eta")
# Checked here, since on a GPU vLLM checks these only in mid-step, and then fails every request.
_MAX_BIASES = 1024
_MAX_STOP_TOKENS = 120
_SEEDS = 2**63
_NEGLIGIBLE = 1e-9


def shared_parameters(request: Request, written: int) -> dict[str, Any]:
    """Return the arguments for both engines. `written` reply tokens are already in the prompt."""
    sampling, stopping = request.sampling, request.stopping
    if len(sampling.logit_bias) > _MAX_BIASES or len(stopping.tokens) > _MAX_STOP_TOKENS:
        raise ModelInvalidRequestError(
            f"This engine takes {_MAX_BIASES} tokens in `logit_bias` and `custom_token_bans` "
            f"together, and {_MAX_STOP_TOKENS} end tokens. Give fewer."
        )
    return {
        **_named(sampling, _SHARED),
        "logprobs": request.alternatives_at(written),
        "seed": None if sampling.seed is None else sampling.seed % _SEEDS,
        "logit_bias": dict(sampling.logit_bias) or None,
        "prompt_logprobs": None if written else sampling.prompt_logprobs,
        "max_tokens": stopping.max_tokens - written,
        "min_tokens": max(0, stopping.min_tokens - written),
        # We pass the stop tokens explicitly, and detokenize outside the engine.
        "stop_token_ids": sorted(stopping.tokens),
        "ignore_eos": True,
        "detokenize": False,
    }


def aphrodite_parameters(sampling: SamplingParams) -> dict[str, Any]:
    """Return the arguments that Aphrodite adds to `shared_parameters`, or overrides there."""
    ignores_seed = uses_mirostat(sampling) or 0 < sampling.xtc_probability < 1
    if sampling.seed is not None and sampling.temperature and ignores_seed:
        raise ModelInvalidRequestError(
            "Aphrodite's Mirostat and XTC do not draw from `seed`. Leave it unset, or use "
            "llama.cpp, transformers or ctransformers."
        )
    if sampling.top_a > 1:
        raise ModelInvalidRequestError(
            f"On Aphrodite, top_a={sampling.top_a:g} could drop every token. Give at most 1."
        )
    if uses_mirostat(sampling):
        if sampling.dry_multiplier:
            raise ModelInvalidRequestError(
                "Aphrodite skips DRY under Mirostat. Use one of them, or another engine."
            )
        # Aphrodite 0.24.1 skips Mirostat unless a penalty makes it keep the reply's tokens.
        penalty = {"presence_penalty": sampling.presence_penalty or _NEGLIGIBLE}
        return {**_named(sampling, _APHRODITE_MIROSTAT), **penalty}
    return {
        # Aphrodite 0.24.1 applies the three penalties twice, except under Mirostat.
        "repetition_penalty": math.sqrt(sampling.repetition_penalty),
        "presence_penalty": sampling.presence_penalty / 2,
        "frequency_penalty": sampling.frequency_penalty / 2,
        **_named(sampling, _APHRODITE_DRY),
        "dry_sequence_breaker_ids": sorted(sampling.dry_breakers),
        # Aphrodite would apply filters at temperature 0 too, where they can drop the best token.
        **_named(sampling, _APHRODITE_FILTERS if sampling.temperature else ()),
    }


def uses_mirostat(sampling: SamplingParams) -> bool:
    return bool(sampling.mirostat_mode and sampling.temperature)


def _named(sampling: SamplingParams, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(sampling, name) for name in names}
