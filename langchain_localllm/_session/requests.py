"""Checks options against a loaded model, and makes the runtime's requests from them."""

from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

from langchain_core.exceptions import ContextOverflowError, ModelInvalidRequestError

from langchain_localllm._chat.schema.answers import LarkAnswer
from langchain_localllm._common.checks import read_text
from langchain_localllm._runtime.loaded import ModelInfo
from langchain_localllm._runtime.output.repetition import RepetitionLimits
from langchain_localllm._runtime.prompt import Prompt
from langchain_localllm._runtime.request import (
    Lora,
    Request,
    SamplingParams,
    Search,
    StopConditions,
)
from langchain_localllm._runtime.vocabulary import Vocabulary

from .checks import check_combinations
from .options import GenerationOptions

_CUTOFF_UNIT = 1e-4
_DRY_BREAKERS = ("\n", ":", '"', "*")
# Finite, so that it stays a number in an engine's arithmetic.
_BAN = -1e9
# Any larger value of these means the same, and would overflow an engine's integers.
_TOKEN_COUNTS = ("top_k", "last_n_tokens", "dry_range", "dry_allowed_length")
_MORE_THAN_ANY_COUNT = 2**30
_MOST_CHARACTERS_PER_TOKEN = 8


def constrained_answer(options: GenerationOptions) -> LarkAnswer | None:
    """Return the grammar that `regex`, `choices` or `grammar` asks for, if any."""
    if options.regex:
        return LarkAnswer.from_regex(options.regex)
    if options.choices:
        return LarkAnswer.from_choices(options.choices)
    if isinstance(options.grammar, Path):
        try:
            return LarkAnswer.from_grammar(read_text(options.grammar))
        except ValueError as error:
            raise ModelInvalidRequestError(f"`grammar`: {error}") from None
    return LarkAnswer.from_grammar(options.grammar) if options.grammar else None


def build_request(
    prompt: Prompt,
    options: GenerationOptions,
    info: ModelInfo,
    lora: Lora | None,
    grammar: str | None,
    turn_ends: Collection[str] = (),
    markup: frozenset[int] = frozenset(),
) -> Request:
    """Return the runtime's request for one generation.

    `turn_ends` are markers or strings that end a reply as the model's end tokens do, and
    `markup` the control tokens that the parser needs to see.
    """
    check_combinations(options, has_grammar=grammar is not None)
    _check_token_ids(options, info.vocabulary)
    shown = info.vocabulary.control_ids if options.skip_special_tokens is False else frozenset()
    return Request(
        prompt,
        _sampling(options, info),
        _stopping(options, info.vocabulary, _room_after(prompt, options, info), turn_ends),
        info.grammars.compile(grammar) if grammar else None,
        spelled_controls=markup | shown,
        spaced_controls=shown - markup if options.spaces_between_special_tokens else frozenset(),
        search=_search(options),
        lora=lora,
        speculate=options.speculate,
        prediction=_prediction_tokens(options, info),
    )


def _prediction_tokens(options: GenerationOptions, info: ModelInfo) -> list[int]:
    """Tokenize as much of the prediction as a reply could reach."""
    if not (isinstance(options.prediction, str) and options.prediction):
        return []
    text = options.prediction[: _MOST_CHARACTERS_PER_TOKEN * info.context_length]
    return info.vocabulary.encode_literal(text)


def _search(options: GenerationOptions) -> Search | None:
    n = options.n or 1
    width = options.best_of or n
    if not options.use_beam_search:
        return Search(width) if width > n else None
    penalty = 1.0 if options.length_penalty is None else options.length_penalty
    return Search(width, True, penalty, bool(options.early_stopping))


def _room_after(prompt: Prompt, options: GenerationOptions, info: ModelInfo) -> int:
    """Return how many tokens of context the prompt leaves. Raise if that is too few."""
    if not prompt:
        raise ModelInvalidRequestError("The prompt is empty. This model needs some text to go on.")
    room, needed = info.context_length - len(prompt), options.min_tokens or 1
    if room < needed:
        raise ContextOverflowError(
            f"The prompt has {len(prompt)} tokens and the reply needs at least {needed}, but the "
            f"context holds {info.context_length}. Shorten the prompt, or {info.context_advice}."
        )
    return room


def _check_token_ids(options: GenerationOptions, vocabulary: Vocabulary) -> None:
    size = len(vocabulary.pieces)
    for name in ("logit_bias", "stop_token_ids", "custom_token_bans"):
        if (highest := max(getattr(options, name) or [0])) >= size:
            raise ModelInvalidRequestError(
                f"{name} names the token {highest}, but this model's ids end at {size - 1}. "
                "`tokenize` gives the ids of a text."
            )


def _sampling(options: GenerationOptions, info: ModelInfo) -> SamplingParams:
    given: dict[str, Any] = {f.name: getattr(options, f.name, None) for f in fields(SamplingParams)}
    given["logprobs"] = top_logprob_count(options)
    given["logit_bias"] = {
        **(options.logit_bias or {}),
        **dict.fromkeys(options.custom_token_bans or (), _BAN),
    }
    for name in ("eta_cutoff", "epsilon_cutoff"):
        given[name] = given[name] and given[name] * _CUTOFF_UNIT
    if options.dry_multiplier:
        texts = options.dry_sequence_breakers
        pieces = map(info.vocabulary.encode_inside, _DRY_BREAKERS if texts is None else texts)
        given["dry_breakers"] = frozenset(tokens[-1] for tokens in pieces)
    for name in _TOKEN_COUNTS:
        given[name] = given[name] and min(given[name], _MORE_THAN_ANY_COUNT)
    chosen = {name: value for name, value in given.items() if value is not None}
    return SamplingParams(**{**info.sampling_defaults, **chosen})


def top_logprob_count(options: GenerationOptions) -> int | None:
    """Return how many alternatives to report with each token, or None for no log-probabilities."""
    if options.logprobs is False:
        return None
    if options.top_logprobs is not None:
        return options.top_logprobs
    return 0 if options.logprobs is True else options.logprobs


def _stopping(
    options: GenerationOptions, vocabulary: Vocabulary, room: int, turn_ends: Collection[str]
) -> StopConditions:
    tokens, spelled = set(options.stop_token_ids or ()), []
    if not options.ignore_eos:
        tokens |= vocabulary.end_ids
        tokens |= {vocabulary.added[end] for end in turn_ends if end in vocabulary.added}
        spelled = [end for end in turn_ends if end not in vocabulary.added]
    loops = options.stop_on_repetition
    return StopConditions(
        max_tokens=min(options.max_tokens or room, room),
        min_tokens=options.min_tokens or 0,
        tokens=frozenset(tokens),
        strings=tuple(options.stop or ()),
        turn_ends=tuple(spelled),
        repetition=RepetitionLimits() if loops is True else loops or None,
        criteria=options.stopping_criteria or (),
    )
