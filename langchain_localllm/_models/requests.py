"""Checks options against a loaded model, and makes the runtime's requests from them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import fields, replace
from pathlib import Path

from langchain_core.exceptions import ContextOverflowError, ModelInvalidRequestError

from langchain_localllm._chat.answers import LarkAnswer
from langchain_localllm._models.options import GenerationOptions, read_text
from langchain_localllm._runtime.loaded import ModelFacts
from langchain_localllm._runtime.request import Request, Sampling, Stopping
from langchain_localllm._runtime.vocabulary import Vocabulary


def constrained_answer(options: GenerationOptions) -> LarkAnswer | None:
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
    prompt: Sequence[int],
    options: GenerationOptions,
    facts: ModelFacts,
    grammar: str | None,
    turn_ends: Collection[str] = (),
) -> Request:
    """`turn_ends` are markers or strings that end a reply as the model's end tokens do."""
    _check_token_ids(options, facts.vocabulary)
    return Request(
        prompt,
        _sampling(options, facts),
        _stopping(options, facts.vocabulary, _room_after(prompt, options, facts), turn_ends),
        facts.grammars.compile(grammar) if grammar else None,
    )


def copies_of(request: Request, n: int | None) -> list[Request]:
    """`n` requests that sample differently, also under one seed."""
    seed = request.sampling.seed
    seeds = [None if seed is None else seed + index for index in range(n or 1)]
    return [replace(request, sampling=replace(request.sampling, seed=own)) for own in seeds]


def _room_after(prompt: Sequence[int], options: GenerationOptions, facts: ModelFacts) -> int:
    if not prompt:
        raise ModelInvalidRequestError("The prompt is empty. This model needs some text to go on.")
    room, needed = facts.context_length - len(prompt), options.min_tokens or 1
    if room < needed:
        raise ContextOverflowError(
            f"The prompt has {len(prompt)} tokens and the reply needs at least {needed}, but the "
            f"context holds {facts.context_length}. Shorten the prompt, or {facts.context_advice}."
        )
    return room


def _check_token_ids(options: GenerationOptions, vocabulary: Vocabulary) -> None:
    size = len(vocabulary.pieces)
    for name in ("logit_bias", "stop_token_ids"):
        if (highest := max(getattr(options, name) or [0])) >= size:
            raise ModelInvalidRequestError(
                f"{name} names the token {highest}, but this model's ids end at {size - 1}. "
                "`get_token_ids` gives the ids of a text."
            )


def _sampling(options: GenerationOptions, facts: ModelFacts) -> Sampling:
    given = {field.name: getattr(options, field.name) for field in fields(Sampling)}
    given["logprobs"] = _alternatives(options)
    chosen = {name: value for name, value in given.items() if value is not None}
    return Sampling(**{**facts.sampling_defaults, **chosen})


def _alternatives(options: GenerationOptions) -> int | None:
    if options.logprobs is False:
        return None
    if options.top_logprobs is not None:
        return options.top_logprobs
    return 0 if options.logprobs is True else options.logprobs


def _stopping(
    options: GenerationOptions, vocabulary: Vocabulary, room: int, turn_ends: Collection[str]
) -> Stopping:
    tokens, strings = set(options.stop_token_ids or ()), list(options.stop or ())
    if not options.ignore_eos:
        tokens |= vocabulary.end_ids | {
            vocabulary.added[e] for e in turn_ends if e in vocabulary.added
        }
        strings += [end for end in turn_ends if end not in vocabulary.added]
    return Stopping(
        max_tokens=min(options.max_tokens or room, room),
        min_tokens=options.min_tokens or 0,
        tokens=frozenset(tokens),
        strings=tuple(strings),
    )
