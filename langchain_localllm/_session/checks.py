"""Refuses options that the engine lacks, and options that would have no effect."""

from collections.abc import Iterable

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._engines.registry import ENGINES
from langchain_localllm._engines.spec import EngineSpec
from langchain_localllm._runtime.request import SamplingParams

from .options import GenerationOptions

_TUNED_BY = {
    "xtc_probability": ("xtc_threshold",),
    "mirostat_mode": ("mirostat_tau", "mirostat_eta"),
    "dry_multiplier": ("dry_base", "dry_allowed_length", "dry_range", "dry_sequence_breakers"),
    "use_beam_search": ("length_penalty", "early_stopping"),
}

# Beams are chosen from the model's own log-probabilities, which none of these would change.
_NOT_WITH_BEAMS = (
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "dry_multiplier"),
    *("logit_bias", "custom_token_bans", "prompt_logprobs", "reasoning_budget"),
    *("logits_processor", "stopping_criteria"),
)
_DEFAULTS = {
    **vars(SamplingParams()),
    **dict.fromkeys(("early_stopping", "lora", "speculate", "field_confidence"), False),
    "length_penalty": 1,
}


def check_engine_has(options: GenerationOptions, engine: EngineSpec) -> None:
    optional = {name for spec in ENGINES.values() for name in spec.honours}
    for name in _in_effect(options, sorted(optional.difference(engine.honours))):
        others = [spec.title for spec in ENGINES.values() if name in spec.honours]
        raise ValueError(
            f"{engine.title} has no `{name}`. Leave it unset, or use an engine that has it: "
            f"{', '.join(others)}."
        )


def check_combinations(options: GenerationOptions, *, has_grammar: bool) -> None:
    """Refuse a call's useless combinations. A constructor may tune what only calls switch on."""
    for switch, tuners in _TUNED_BY.items():
        if getattr(options, switch) is None and (idle := _in_effect(options, tuners)):
            raise ModelInvalidRequestError(
                f"`{idle[0]}` does nothing without `{switch}`. Set that, or leave this unset."
            )
    if not options.use_beam_search:
        return
    unusable = [f"`{name}`" for name in _in_effect(options, _NOT_WITH_BEAMS)]
    if options.temperature:
        unusable.append("a temperature above 0")
    if has_grammar:
        unusable.append("tools, a schema or a grammar")
    if unusable:
        raise ModelInvalidRequestError(
            f"Beam search cannot be combined with {unusable[0]}. To pick the likeliest of "
            "several sampled replies, use `best_of` without `use_beam_search`."
        )


def _in_effect(options: GenerationOptions, names: Iterable[str]) -> list[str]:
    """Return those of `names` that are set to something other than their neutral value."""
    values = {name: getattr(options, name, None) for name in names}
    return [name for name, v in values.items() if v not in (None, [], _DEFAULTS.get(name))]
