"""Applies a checkpoint's generation_config.json: as defaults, logits processors or warnings."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers as hf
from pydantic import FiniteFloat, TypeAdapter, ValidationError

from langchain_localllm._hub.sources import read_json
from langchain_localllm._runtime.request import Hooks

SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty"),
    *("eta_cutoff", "epsilon_cutoff"),
)
# Each takes the field's value, the prompt's length and the EOS ids. The order is `generate`'s.
PROCESSORS: dict[str, Callable[[Any, int, list[int]], Any]] = {
    "sequence_bias": lambda bias, *_: hf.SequenceBiasLogitsProcessor(bias),
    "no_repeat_ngram_size": lambda size, *_: hf.NoRepeatNGramLogitsProcessor(size),
    "bad_words_ids": lambda words, _, ends: hf.NoBadWordsLogitsProcessor(words, ends),
    "min_length": lambda length, _, ends: hf.MinLengthLogitsProcessor(length, ends),
    "min_new_tokens": lambda count, start, ends: hf.MinNewTokensLengthLogitsProcessor(
        start, count, ends
    ),
    "forced_bos_token_id": lambda token, *_: hf.ForcedBOSTokenLogitsProcessor(token),
    "exponential_decay_length_penalty": lambda decay, start, ends: hf.ExponentialDecayLengthPenalty(
        decay, ends, start
    ),
    "suppress_tokens": lambda tokens, *_: hf.SuppressTokensLogitsProcessor(tokens),
    "begin_suppress_tokens": lambda tokens, start, _: hf.SuppressTokensAtBeginLogitsProcessor(
        tokens, start
    ),
}
# Fields that are not applied, each with the value at which it is off and the option to use instead.
REFUSED: dict[str, tuple[object, str]] = {
    "num_beams": (1, "`use_beam_search` and `best_of`"),
    "num_return_sequences": (1, "`n`"),
    "max_time": (None, "`timeout`"),
    "stop_strings": (None, "`stop`"),
    **dict.fromkeys(("constraints", "force_words_ids"), (None, "`grammar`")),
    **dict.fromkeys(("guidance_scale", "num_beam_groups"), (1, "`logits_processor`")),
    **dict.fromkeys(
        ("top_h", "watermarking_config", "token_healing", "penalty_alpha", "dola_layers"),
        (None, "`logits_processor`"),
    ),
}
# Fields that apply only to models run by `generate`, each with the value at which it is off.
OF_GENERATE = {"encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0}
# The types of the fields that we or transformers compute with. Publishers quote some numbers.
_TYPES: dict[str, Any] = {
    **dict.fromkeys((*SAMPLING, "length_penalty", "encoder_repetition_penalty"), FiniteFloat),
    **dict.fromkeys(("pad_token_id", "forced_bos_token_id"), int),
    **dict.fromkeys(("top_k", "num_beams", "num_return_sequences"), int),
    **dict.fromkeys(("min_length", "max_length", "min_new_tokens", "max_new_tokens"), int),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), int),
    **dict.fromkeys(
        ("bos_token_id", "eos_token_id", "forced_eos_token_id", "decoder_start_token_id"),
        int | list[int],
    ),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), list[int]),
    "bad_words_ids": list[list[int]],
    "exponential_decay_length_penalty": tuple[int, FiniteFloat],
    "do_sample": bool,
}


def read(file: Path) -> Any:
    """Return a file's `GenerationConfig`. transformers drops one that has a BOM, without a word."""
    fields = read_json(file)
    try:
        typed = {name: _typed(name, value) for name, value in dict(fields).items()}
        return hf.GenerationConfig.from_dict(typed)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file} cannot be used: {error}") from None


def sampling_defaults(config: Any) -> dict[str, Any]:
    found = {name: getattr(config, name, None) for name in SAMPLING}
    if config.do_sample is False:
        found["temperature"] = 0.0
    return {name: _typed(name, value) for name, value in found.items() if value is not None}


def _typed(name: str, value: Any) -> Any:
    if name not in _TYPES or value is None:
        return value
    try:
        return TypeAdapter(_TYPES[name]).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]["msg"]
        raise ValueError(f"generation_config.json has {name}={value!r}. {problem}.") from None


def processors(config: Any, prompt_length: int, ends: list[int]) -> Hooks:
    values = {name: getattr(config, name, None) for name in PROCESSORS}
    return [PROCESSORS[name](value, prompt_length, ends) for name, value in values.items() if value]


def warn_of_refused(config: Any, name: str, *, runs_generate: bool) -> None:
    """Warn of each field that is not applied. Users cannot fix a publisher's file, so no error."""
    others = {} if runs_generate else {n: (v, "`logits_processor`") for n, v in OF_GENERATE.items()}
    for field, (off, instead) in (REFUSED | others).items():
        if (value := getattr(config, field, None)) and value != off:
            warnings.warn(
                f"The generation config of {name} has {field}={value!r}, which is not applied. "
                f"Use {instead} if you want it.",
                stacklevel=2,
            )
