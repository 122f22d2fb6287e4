"""Which engine has which option, and which options leave another nothing to do."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._runtime.request import Sampling

if TYPE_CHECKING:
    from langchain_localllm._models.options import GenerationOptions

ENGINE_NAMES = {
    "llamacpp": "llama.cpp",
    "transformers": "transformers",
    "vllm": "vLLM",
    "aphrodite": "Aphrodite",
    "ctransformers": "ctransformers",
}

_TUNED_BY = {
    "xtc_probability": ("xtc_threshold",),
    "mirostat_mode": ("mirostat_tau", "mirostat_eta"),
    "dry_multiplier": ("dry_base", "dry_allowed_length", "dry_range", "dry_sequence_breakers"),
    "use_beam_search": ("length_penalty", "early_stopping"),
}
_NOT_IN_VLLM = ("typical_p", "top_a", "tfs", "eta_cutoff", "epsilon_cutoff")
_NOT_IN_VLLM_WITH_TUNING = tuple(
    name
    for switch in ("xtc_probability", "mirostat_mode", "dry_multiplier")
    for name in (switch, *_TUNED_BY[switch])
)
LACKED_BY = {
    **dict.fromkeys(_NOT_IN_VLLM + _NOT_IN_VLLM_WITH_TUNING, ("vllm",)),
    "last_n_tokens": ("vllm", "aphrodite"),
    "prompt_logprobs": ("llamacpp", "transformers", "ctransformers"),
    **dict.fromkeys(
        ("logits_processor", "stopping_criteria"),
        ("llamacpp", "vllm", "aphrodite", "ctransformers"),
    ),
    "lora": ("ctransformers",),
    "speculate": ("vllm", "aphrodite", "ctransformers"),
}

# Beams are chosen from the model's own log-probabilities, which none of these would change.
_NOT_WITH_BEAMS = (
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "dry_multiplier"),
    *("logit_bias", "custom_token_bans", "prompt_logprobs", "reasoning_budget"),
    *("logits_processor", "stopping_criteria"),
)
_DEFAULTS = {
    **vars(Sampling()),
    **dict.fromkeys(("early_stopping", "lora", "speculate"), False),
    "length_penalty": 1,
}


def check_engine_has(options: GenerationOptions, engine: str) -> None:
    for name in _in_effect(options, LACKED_BY):
        if engine in LACKED_BY[name]:
            others = [shown for key, shown in ENGINE_NAMES.items() if key not in LACKED_BY[name]]
            raise ValueError(
                f"{ENGINE_NAMES[engine]} has no `{name}`. Leave it unset, or use an engine that "
                f"has it: {', '.join(others)}."
            )


def check_combinations(options: GenerationOptions, *, has_grammar: bool) -> None:
    """For a call, since a constructor may tune what only some calls switch on."""
    for switch, tuners in _TUNED_BY.items():
        if getattr(options, switch) is None and (idle := _in_effect(options, tuners)):
            raise ModelInvalidRequestError(
                f"`{idle[0]}` does nothing without `{switch}`. Set that, or leave this unset."
            )
    if not options.use_beam_search:
        return
    unusable = [f"`{name}`" for name in _in_effect(options, _NOT_WITH_BEAMS)]
    unusable += ["a temperature above 0"] * bool(options.temperature)
    unusable += ["tools, a schema or a grammar"] * has_grammar
    if unusable:
        raise ModelInvalidRequestError(
            f"Beam search cannot be combined with {unusable[0]}. To pick the likeliest of "
            "several sampled replies, use `best_of` without `use_beam_search`."
        )


def _in_effect(options: GenerationOptions, names: Iterable[str]) -> list[str]:
    values = {name: getattr(options, name, None) for name in names}
    return [name for name, v in values.items() if v not in (None, [], _DEFAULTS.get(name))]
