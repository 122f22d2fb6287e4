"""The options that can be given to a constructor, to `bind` or to a call."""

import reprlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from langchain_localllm._common.checks import refuse_unknown
from langchain_localllm._runtime.output.repetition import RepetitionLimits

_CONSTRAINTS = ("regex", "choices", "grammar")
_MOST_LOGPROBS = 100
_WIDEST_SEARCH = 64
_MOST_GENERATIONS = 1024
_MOST_STOPS, _LONGEST_STOP = 256, 1024
_MOST_CHOICES = 100_000

NonEmpty = Annotated[str, Field(min_length=1)]
TokenId = Annotated[int, Field(ge=0)]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=_LONGEST_STOP)]],
    Field(max_length=_MOST_STOPS),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]
Hooks = Annotated[
    list[Callable[..., Any]],
    BeforeValidator(lambda hook: hook if isinstance(hook, list | tuple) else [hook]),
]


def _predicted_text(prediction: Any) -> Any:
    """Return the text of a prediction in OpenAI's shape, or any other value as it is."""
    match prediction:
        case {"type": "content", "content": str(text)}:
            return text
        case {"type": "content", "content": [*parts]}:
            texts = [part.get("text") if isinstance(part, Mapping) else None for part in parts]
            if all(isinstance(text, str) for text in texts):
                return "".join(map(str, texts))
    if isinstance(prediction, Mapping):
        raise ValueError('give a string, or {"type": "content", "content": text}')
    return prediction


class GenerationOptions(BaseModel):
    """Generation options. An unset one takes the model's default, or else the one named here."""

    model_config = ConfigDict(
        allow_inf_nan=False,
        hide_input_in_errors=True,
        defer_build=True,
        use_attribute_docstrings=True,
    )

    max_tokens: int | None = Field(default=None, ge=1)
    """The most tokens in a reply. Unset, it runs until the model stops or the context ends."""
    min_tokens: int | None = Field(default=None, ge=0)
    """No end token or stop string counts before this many tokens."""
    temperature: float | None = Field(default=None, ge=0)
    """0 always takes the likeliest token. Default 0.8."""
    top_k: int | None = Field(default=None, ge=-1)
    """Keep this many of the likeliest tokens. 0 or -1 keeps all. Default 40."""
    top_p: float | None = Field(default=None, gt=0, le=1)
    """Keep the likeliest tokens up to this total probability. Default 0.95."""
    min_p: float | None = Field(default=None, ge=0, le=1)
    """Drop tokens below this share of the likeliest token's probability. Default 0."""
    typical_p: float | None = Field(default=None, gt=0, le=1)
    """Keep the most typical tokens up to this total probability. Default 1."""
    top_a: float | None = Field(default=None, ge=0)
    """Drop tokens below this times the square of the highest probability. Default 0."""
    tfs: float | None = Field(default=None, gt=0, le=1)
    """Tail-free sampling: drop the tail past this share of the curvature. Default 1."""
    eta_cutoff: float | None = Field(default=None, ge=0, le=10_000)
    """Like `epsilon_cutoff`, but lower where the model is unsure. In units of 1e-4."""
    epsilon_cutoff: float | None = Field(default=None, ge=0, le=10_000)
    """Drop tokens below this probability, in units of 1e-4: 3 means 0.0003."""
    xtc_probability: float | None = Field(default=None, ge=0, le=1)
    """How often to drop all but the least likely of the tokens above `xtc_threshold`."""
    xtc_threshold: float | None = Field(default=None, ge=0, le=1)
    """The probability from which XTC counts a token as likely. Default 0.1."""
    mirostat_mode: Literal[0, 2] | None = None
    """2 steers the reply's surprise, in place of every filter and any temperature above 0."""
    mirostat_tau: float | None = Field(default=None, ge=0)
    """The surprise to aim for, in bits for each token. Default 5."""
    mirostat_eta: float | None = Field(default=None, ge=0)
    """How fast Mirostat adapts. Default 0.1."""
    repetition_penalty: float | None = Field(default=None, gt=0)
    """Above 1, discourages tokens that are in the prompt or the reply. Default 1."""
    presence_penalty: float | None = None
    """Subtracted from the logit of each token that is in the reply. Default 0."""
    frequency_penalty: float | None = None
    """Subtracted once for each time that a token is in the reply. Default 0."""
    last_n_tokens: int | None = Field(default=None, ge=1)
    """The three penalties look back only this far. Unset, they see everything."""
    dry_multiplier: float | None = Field(default=None, ge=0)
    """Above 0, DRY: the penalty on a token that would go on repeating an earlier run of tokens."""
    dry_base: float | None = Field(default=None, gt=1, le=100)
    """Each further token of the run multiplies the penalty by this. Default 1.75."""
    dry_allowed_length: int | None = Field(default=None, ge=0)
    """DRY's penalty applies to runs of at least this many tokens. Default 2."""
    dry_range: int | None = Field(default=None, ge=0)
    """DRY looks back only this many tokens. Default 0, which is all of them."""
    dry_sequence_breakers: list[NonEmpty] | None = None
    """Texts whose last token ends a run. Default: newline, colon, quote and asterisk."""
    seed: int | None = Field(default=None, ge=0)
    """Makes sampling repeatable on one engine and device."""
    logit_bias: dict[TokenId, float] | None = None
    """Added to the logits, by token id. -100 bans a token in practice."""
    custom_token_bans: list[TokenId] | None = None
    """Tokens that are never chosen, unless a grammar leaves no other."""
    logprobs: bool | Annotated[int, Field(ge=0, le=_MOST_LOGPROBS)] | None = None
    """Report each token's log-probability. A number also asks for that many alternatives."""
    top_logprobs: int | None = Field(default=None, ge=0, le=_MOST_LOGPROBS)
    """OpenAI's name for the number of alternatives."""
    prompt_logprobs: int | None = Field(default=None, ge=0, le=_MOST_LOGPROBS)
    """Report the log-probability of each prompt token, with this many alternatives."""
    n: int | None = Field(default=None, ge=1, le=_MOST_GENERATIONS)
    """How many generations `generate` returns for each prompt. Default 1."""
    best_of: int | None = Field(default=None, ge=1, le=_WIDEST_SEARCH)
    """Sample this many replies and return the `n` likeliest. In beam search, the width."""
    use_beam_search: bool | None = None
    """Search for the likeliest replies instead of sampling."""
    length_penalty: float | None = Field(default=None, ge=-50, le=50)
    """A beam's score is its log-probability / (prompt + reply length) ** this. Default 1."""
    early_stopping: bool | None = None
    """End beam search once `best_of` beams have finished, not when no better one is likely."""
    stop: Stops | None = None
    """Strings that end the reply, and are left out of it."""
    stop_token_ids: list[TokenId] | None = None
    """Tokens that end the reply, beside the model's own."""
    stop_on_repetition: RepetitionLimits | bool | None = None
    """End loops: True, or a `RepetitionLimits` or its dict. Unset, only in calls and JSON."""
    ignore_eos: bool | None = None
    """Write on past the model's end tokens."""
    skip_special_tokens: bool | None = None
    """False spells out the control tokens that the model writes, except the one that ends it."""
    spaces_between_special_tokens: bool | None = None
    """True puts a space between adjacent control tokens that are spelled out."""
    regex: NonEmpty | None = None
    """A regular expression that the whole answer must match."""
    choices: list[NonEmpty] | None = Field(default=None, min_length=1, max_length=_MOST_CHOICES)
    """The answer is exactly one of these."""
    grammar: NonEmpty | Path | None = None
    """A Lark or GBNF grammar for the answer: its text, or the `Path` of its file."""
    logits_processor: Hooks | None = Field(default=None, exclude=True)
    """transformers' processors, or any `(input_ids, scores) -> scores`."""
    stopping_criteria: Hooks | None = Field(default=None, exclude=True)
    """transformers' criteria, or any `(input_ids, scores) -> bool`."""
    lora: Literal[False] | NonEmpty | Path | None = None
    """A LoRA's path or id: GGUF on llama.cpp, mlx-lm's on MLX, else PEFT. False uses none."""
    speculate: bool | None = None
    """False turns off speculative decoding, which verifies drafts from earlier text in one pass."""
    prediction: Annotated[str | dict[str, Any], BeforeValidator(_predicted_text)] | None = None
    """Text that the reply will mostly repeat, or OpenAI's dict of it. It changes only the speed."""
    prompt_cache_key: str | None = None
    """Share cached prefixes and drafts only with calls that have this key, such as one user's."""
    max_queue: int | None = Field(default=None, ge=0)
    """If this many requests are waiting, raise `ModelRateLimitError`. Unset, any number wait."""
    timeout: float | None = Field(default=None, gt=0)
    """Seconds for the whole call, waiting included, after which `ModelTimeoutError` is raised."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        self._refuse_conflicts()
        return self

    def _refuse_conflicts(self) -> None:
        if len(given := [name for name in _CONSTRAINTS if getattr(self, name)]) > 1:
            raise ValueError(f"{' and '.join(given)} each decide the whole answer. Give only one.")
        if self.max_tokens and (self.min_tokens or 0) > self.max_tokens:
            raise ValueError(
                f"min_tokens={self.min_tokens} is above max_tokens={self.max_tokens}. Lower it."
            )
        width = self.best_of or _WIDEST_SEARCH
        if (self.best_of or self.use_beam_search) and (self.n or 1) > width:
            raise ValueError(
                f"n={self.n} is more than the {width} replies tried. Lower it, or raise `best_of`."
            )


class TextOptions(GenerationOptions):
    echo: bool | None = None
    """Begin the result with the prompt."""
    suffix: str | None = None
    """The text after the gap to fill. A model without tokens for that gets it appended instead."""


class ChatOptions(GenerationOptions):
    reasoning: bool | None = None
    """Switch the model's reasoning on or off. Unset, its template decides."""
    reasoning_effort: NonEmpty | None = None
    """Such as "low" or "high", for templates such as gpt-oss's. "none" is off."""
    reasoning_budget: int | None = Field(default=None, ge=0)
    """The most tokens of reasoning, after which the model is made to answer."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the chat template. A call's are added to the constructor's."""
    continue_final_message: bool | None = None
    """Go on writing a final `AIMessage`, instead of answering it."""
    stream_tool_calls: bool | None = None
    """Stream a call's arguments as they are written. Unset, each chunk holds a whole call."""
    review_calls: bool | None = None
    """False skips the review of whether a message needs a call or an answer."""
    fenced_calls: bool | None = None
    """True counts a call inside a Markdown code fence as a call. Unset, it stays text."""
    return_prompt: bool | None = None
    """True puts the text that the model read in `response_metadata["prompt"]`."""
    field_confidence: bool | None = None
    """True puts the model's probability of each value in `response_metadata["confidence"]`."""


class ChatCall(ChatOptions):
    """The chat options, plus those that `bind_tools` and `with_structured_output` pass."""

    tools: list[Any] | None = None
    tool_choice: str | bool | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: Any = None


Options = TypeVar("Options", bound=GenerationOptions)


def options_for_call(kind: type[Options], owner: BaseModel, given: Mapping[str, Any]) -> Options:
    """Return the owner's options overridden by a call's, validated as `kind`."""
    known = kind.model_fields
    call = {name: value for name, value in given.items() if value is not None or name not in known}
    defaults = {name: value for name, value in vars(owner).items() if name in known}
    if any(name in call for name in (*_CONSTRAINTS, "response_format")):
        defaults |= dict.fromkeys(_CONSTRAINTS)
    if isinstance(variables := call.get("chat_template_kwargs"), Mapping):
        call["chat_template_kwargs"] = {**(defaults.get("chat_template_kwargs") or {}), **variables}
    try:
        for name in call.keys() - known.keys():
            if name in type(owner).model_fields:
                raise ValueError(
                    f"{name!r} cannot change from call to call. Give it to the constructor, "
                    "or to model_copy(update=...)."
                )
        refuse_unknown(call, known, f"A call to {type(owner).__name__}")
        return kind.model_validate({**defaults, **call})
    except ValidationError as error:
        problems = (_describe(problem) for problem in error.errors())
        raise ValueError(" ".join(problems)) from None


def _describe(problem: Mapping[str, Any]) -> str:
    if not problem["loc"]:
        return str(problem["msg"]).removeprefix("Value error, ")
    return f"{problem['loc'][0]}={reprlib.repr(problem['input'])} is not valid: {problem['msg']}."
