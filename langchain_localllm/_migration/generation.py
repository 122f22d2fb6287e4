"""Translates the arguments of transformers' `generate`, and a ready-made pipeline's settings."""

from collections.abc import Mapping
from typing import Any

from .rules import Refused, Renamed, Rule

_PER_CUTOFF_UNIT = 1e4


def _processor(name: str) -> Rule:
    def create(value: Any) -> dict[str, Any]:
        import transformers

        return {"logits_processor": [getattr(transformers, name)(value)]} if value else {}

    return create


def _as_list(name: str) -> Rule:
    return lambda ids: {name: [ids] if isinstance(ids, int) else ids}


# These only tune how `generate` runs and do not change a reply, so they are accepted and ignored.
_NO_LONGER_NEEDED = ("pad_token_id", "bos_token_id", "padding", "use_cache", "cache_implementation")

GENERATE: dict[str, Rule] = {
    "max_new_tokens": Renamed("max_tokens"),
    "min_new_tokens": Renamed("min_tokens"),
    "num_return_sequences": Renamed("n"),
    "num_beams": lambda width: {"use_beam_search": True, "best_of": width} if width > 1 else {},
    "eos_token_id": _as_list("stop_token_ids"),
    "suppress_tokens": _as_list("custom_token_bans"),
    "stop_strings": Renamed("stop"),
    "stop_sequence": Renamed("stop"),
    "no_repeat_ngram_size": _processor("NoRepeatNGramLogitsProcessor"),
    "bad_words_ids": _processor("NoBadWordsLogitsProcessor"),
    "prompt_lookup_num_tokens": lambda count: {"speculate": bool(count)},
    "truncation": Refused("A prompt is never cut. Shorten it first.", allowed=(False,)),
    "handle_long_generation": Refused("A prompt is never cut. Shorten it first."),
    "prefix": Refused("Put it in the prompt.", allowed=("",)),
    "streamer": Refused("Use `stream`, or a callback."),
    "assistant_model": Refused("Drafts come from earlier text. llama.cpp has `draft_model`."),
    **dict.fromkeys(_NO_LONGER_NEEDED, lambda _: {}),
}
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p", "eta_cutoff", "epsilon_cutoff")
_NOT_OPTIONS = ("generation_config", "tokenizer", "transformers_version", "_from_model_config")


def from_generate(arguments: Mapping[str, Any], *, is_complete: bool = False) -> dict[str, Any]:
    """Flatten `generate` arguments. If `is_complete`, missing ones get transformers' defaults."""
    config = arguments.get("generation_config")
    given = {**(config.to_diff_dict() if config else {}), **arguments}
    found = {n: v for n, v in given.items() if n not in _NOT_OPTIONS and v is not None}
    for name in found.keys() & {"eta_cutoff", "epsilon_cutoff"}:
        found[name] *= _PER_CUTOFF_UNIT
    if not found.pop("do_sample", not is_complete):
        return {**{n: v for n, v in found.items() if n not in _SAMPLING}, "temperature": 0}
    return {"temperature": 1, "top_k": 50, "top_p": 1, **found} if is_complete else found


def settings_of(pipe: Any) -> dict[str, Any]:
    """Return the generation and output settings that a call to the pipeline would use."""
    if not hasattr(pipe, "_prepare_generate_kwargs") or not pipe.model.can_generate():
        raise ValueError(
            f"pipeline={type(pipe).__name__} does not generate text. Make it with "
            'transformers.pipeline("text-generation", ...), or pass `model` instead.'
        )
    given = pipe._prepare_generate_kwargs(pipe._forward_params)
    inherited = pipe.model.generation_config.to_diff_dict()
    # The rest of the checkpoint's own generation config is handled when the model is loaded.
    usable = (*_SAMPLING, "do_sample", "repetition_penalty", "max_new_tokens", "num_beams")
    complete = {
        name: value
        for name, value in pipe._get_set_generation_params(given).items()
        if name in (*usable, "no_repeat_ngram_size") or inherited.get(name) != value
    }
    complete.pop("generation_config", None)
    names = ("truncation", "prefix", "handle_long_generation")
    preprocessing = {name: pipe._preprocess_params.get(name) for name in names}
    settings = from_generate({**preprocessing, **complete}, is_complete=True)
    if kind := pipe._postprocess_params.get("return_type"):
        settings["return_full_text"] = kind.name == "FULL_TEXT"
    if (skips := pipe._postprocess_params.get("skip_special_tokens")) is not None:
        settings["skip_special_tokens"] = skips
    return settings
