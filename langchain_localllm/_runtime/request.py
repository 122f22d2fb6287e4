"""The records that pass between callers and an engine."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from langchain_core.exceptions import (
    ModelError,
    ModelInvalidRequestError,
    ModelRateLimitError,
    ModelTimeoutError,
)

from .output.repetition import RepetitionLimits
from .prompt import CacheKey, Prompt
from .sampling.grammar import Grammar

FinishReason = Literal["stop", "length", "repetition", "abort"]
Hooks = Sequence[Callable[..., Any]]
"""Users' logits processors or stopping criteria, with transformers' signatures."""
Outline = Sequence[bytes]
"""The fixed texts of a likely reply, used as drafts. A value lies between each two."""
_SCORED_ALTERNATIVES = 8


@dataclass(frozen=True)
class SamplingParams:
    """The sampling parameters of a request.

    The defaults are what an option takes when neither the user nor the model sets it.
    """

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.0
    typical_p: float = 1.0
    top_a: float = 0.0
    tfs: float = 1.0
    eta_cutoff: float = 0.0
    """A plain probability, like `epsilon_cutoff`. The options are in units of 1e-4."""
    epsilon_cutoff: float = 0.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    mirostat_mode: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_range: int = 0
    dry_breakers: frozenset[int] = frozenset()
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    last_n_tokens: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    logprobs: int | None = None
    """How many alternatives to report beside each token. None reports nothing."""
    prompt_logprobs: int | None = None
    logits_processor: Hooks = ()

    @property
    def has_rare_filters(self) -> bool:
        """Whether it uses a filter that engines' own samplers lack, such as XTC or Mirostat."""
        cutoffs = self.top_a or self.eta_cutoff or self.epsilon_cutoff or self.tfs < 1
        return bool(cutoffs or self.xtc_probability or self.mirostat_mode)


@dataclass(frozen=True)
class StopConditions:
    """The conditions that end a reply."""

    max_tokens: int
    min_tokens: int = 0
    tokens: frozenset[int] = frozenset()
    strings: tuple[str, ...] = ()
    turn_ends: tuple[str, ...] = ()
    """The template's stop strings. Unlike `strings`, they also end a reply during reasoning."""
    repetition: RepetitionLimits | None = None
    value_openers: tuple[str, ...] = ()
    """Texts that open a call or JSON. After one, loops end the reply even without `repetition`."""
    openings: tuple[bytes, ...] = ()
    """If there are any, the reply ends as soon as it cannot begin with one of them."""
    criteria: Hooks = ()


@dataclass(frozen=True)
class Lora:
    path: str
    version: str
    """A fingerprint of the files, so that a retrained adapter is not taken for the old one."""


@dataclass(frozen=True)
class ReasoningSpan:
    """The markers around a reply's reasoning, and what is needed to force it closed."""

    opener: str
    """What the reply begins with if it reasons. Empty if the prompt has opened the reasoning."""
    closer: str
    budget: int | None = None
    closing_tokens: tuple[int, ...] = ()
    first_of_closer: str = ""
    """The closer's first marker or word, which shows that the model is closing it unprompted."""
    answer_grammar: Grammar | None = None
    """The grammar that replaces the request's after `closing_tokens` have been forced."""


@dataclass(frozen=True, eq=False)
class Search:
    """A `best_of` or beam search. Requests that share this object share its `width` candidates."""

    width: int
    uses_beams: bool = False
    length_penalty: float = 1.0
    early_stopping: bool = False


@dataclass(frozen=True, eq=False)
class Request:
    """One generation. Requests compare by identity, so each is its own handle."""

    prompt: Prompt
    sampling: SamplingParams
    stopping: StopConditions
    grammar: Grammar | None = None
    reasoning: ReasoningSpan | None = None
    spelled_controls: frozenset[int] = frozenset()
    """The control tokens that appear in the reply's text. The others leave no text."""
    spaced_controls: frozenset[int] = frozenset()
    """Where two of these follow each other, a space is put between them."""
    search: Search | None = None
    lora: Lora | None = None
    speculate: bool | None = None
    prediction: Sequence[int] = ()
    """Tokens that the reply will mostly repeat, used as drafts."""
    outlines: Sequence[Outline] = ()
    opens_as_outlined: bool = False
    """Whether to draft an outline's opening during the prefill, before any token is sampled."""
    scored_choices: int = 0
    """Among this many first tokens, those that are not forced need a score and alternatives."""
    scores_values: bool = False
    """Whether every token needs a score and alternatives, for the confidence of each value."""
    given_reply: int = 0
    """How many of the prompt's last tokens belong to the reply, which an encoder must not see."""
    cache_salt: str | None = None
    """A digest of `prompt_cache_key`. Only requests with equal salts share cached prefixes."""

    def salted(self, keys: Sequence[CacheKey]) -> list[CacheKey]:
        """Return cache keys with the salt in the first, and so in every prefix of them."""
        if self.cache_salt is None:
            return list(keys)
        return [f"{self.cache_salt}:{keys[0]}", *keys[1:]]

    def alternatives_at(self, position: int) -> int | None:
        """Return how many top log-probabilities a reply's position needs, or None for no score."""
        if self.scores_values or position < self.scored_choices:
            return max(self.sampling.logprobs or 0, _SCORED_ALTERNATIVES)
        return self.sampling.logprobs

    @property
    def scores_every_token(self) -> bool:
        """Whether even a token that the grammar forces needs its logits."""
        return self.scores_values or self.sampling.logprobs is not None

    def copies(self, count: int) -> list[Request]:
        """Return `count` copies of this request, each with its own seed if it has one."""
        seeds = seeds_from(self.sampling.seed, count)
        return [replace(self, sampling=replace(self.sampling, seed=own)) for own in seeds]


def seeds_from(seed: int | None, count: int) -> list[int | None]:
    """Return `seed` and further seeds drawn from it, so that nearby seeds share none."""
    scatter = random.Random(seed)
    return [seed, *(None if seed is None else scatter.getrandbits(62) for _ in range(count - 1))]


@dataclass(frozen=True)
class SampledToken:
    """A sampled token and, when asked for, the model's log-probabilities at its position."""

    token: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()
    forbidden: int | None = None
    """The likeliest token, if the grammar's mask excluded it."""


@dataclass(frozen=True)
class Delta:
    """A request's output in one step. Its last delta, and no other, has `finish` or `error`."""

    text: str = ""
    choices: tuple[SampledToken, ...] = ()
    finish: FinishReason | None = None
    error: Exception | None = None
    cached_tokens: int = 0
    """How many prompt tokens came from the prefix cache. Set with `finish`."""
    prompt_choices: tuple[SampledToken, ...] = ()
    """When asked for, the prompt's tokens from the second on. Set with `finish`."""
    loop: str = ""
    """With `finish="repetition"`, the text that was repeated."""
    missed_openings: bool = False
    """Whether the reply was ended because it began with none of `StopConditions.openings`."""
    reasoning_closed_at: int | None = None
    """The token position at which reasoning was forced closed, if it was. Set with `finish`."""
    made_at: float = field(default_factory=time.perf_counter, compare=False)

    @property
    def is_final(self) -> bool:
        return self.finish is not None or self.error is not None


Event = tuple[Request, Delta]


def nan_error() -> ModelError:
    return ModelError(
        "The model produced NaN or infinite logits. This is usually overflow in half "
        'precision: load it with dtype="bfloat16" or "float32", or try another file.'
    )


class Engine(Protocol):
    """Generates for many requests at once. Only its worker thread calls it."""

    def add(self, request: Request) -> None: ...

    def step(self) -> list[Event]:
        """Run one batch and return its deltas. A request is dropped after its final delta."""

    def abort(self, request: Request) -> None:
        """Drop an unfinished request, without a further delta."""

    def run_idle_task(self) -> bool:
        """Do one piece of background work while no request waits. Return whether more remains."""
        return False

    def close(self) -> None: ...


def closed_error() -> ModelInvalidRequestError:
    return ModelInvalidRequestError("This model has been closed. Create a new one to go on.")


def busy_error(waiting: int, max_queue: int) -> ModelRateLimitError:
    return ModelRateLimitError(
        f"The model is busy, and {waiting} requests are waiting. Try again later, or "
        f"raise `max_queue` from {max_queue}."
    )


def timeout_error(seconds: float) -> ModelTimeoutError:
    return ModelTimeoutError(
        f"The reply was not finished after {seconds:g} seconds. "
        "Raise `timeout`, or lower `max_tokens`."
    )
