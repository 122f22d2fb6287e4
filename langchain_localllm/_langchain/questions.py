"""Turns a decision model's questions into prompts, and their options' scores into answers."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest
from typing import Any

from langchain_core import decisions
from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages import BaseMessage, HumanMessage

from langchain_localllm._chat.prompt.messages import is_media, to_text_turns
from langchain_localllm._chat.turns import Turn

NO_STATE = "N/A"
# The uniform share of a prior. It bounds the correction, so that a sure answer stands.
_PRIOR_SMOOTHING = 0.05
_MAX_LEVEL_LENGTH = 80  # Levels with longer descriptions are scored by their numbers.
# A dict is a media block only with one of these keys: a user's record may have type "image" too.
_MEDIA_DATA = (
    *("base64", "url", "data", "source", "image_url", "audio_url", "video_url", "input_audio"),
    *("file", "file_id", "file_data", "file_url"),
)
_SPEAKERS = {"user": "human", "assistant": "ai"}


@dataclass(frozen=True)
class ScoringPrompt:
    """A question's text, and the replies whose probabilities answer it."""

    question: decisions.Noul | decisions.Choice | decisions.Score = field(compare=False)
    text: str
    replies: tuple[str, ...]
    """One reply for each option."""

    @property
    def needs_prior(self) -> bool:
        """Whether to correct for the model's bias between options. Yes/No needs no correction."""
        return not isinstance(self.question, decisions.Noul)

    def messages(self, state: str) -> list[BaseMessage]:
        # The state comes first, so that all questions share its prefill.
        return [HumanMessage(f"Text: {state}\n\n{self.text}")]

    def answer(self, logprobs: Sequence[float], prior: Sequence[float] = ()) -> decisions.Answer:
        """Return the answer. `prior` has the options' log-probabilities for an empty state."""
        if prior:
            even = _PRIOR_SMOOTHING / len(prior)
            bias = [math.log((1 - _PRIOR_SMOOTHING) * share + even) for share in _softmax(prior)]
            logprobs = [own - offset for own, offset in zip(logprobs, bias, strict=True)]
        shares, question = _softmax(logprobs), self.question
        if isinstance(question, decisions.Noul):
            return decisions.NoulAnswer(type="noul", noul=shares[0])
        if isinstance(question, decisions.Score):
            return decisions.ScoreAnswer(
                type="score",
                score=sum(level * share for level, share in enumerate(shares)),
                legend=dict(enumerate(question.criteria)),
                probabilities=dict(enumerate(shares)),
                confidence=max(shares),
            )
        by_label = dict(zip(sorted(question.criteria), shares, strict=True))
        return decisions.ChoiceAnswer(
            type="choice",
            choice=max(by_label, key=by_label.__getitem__),
            probabilities={label: by_label[label] for label in question.criteria},
            confidence=max(shares),
        )


def _softmax(logprobs: Sequence[float]) -> list[float]:
    best = max(logprobs)
    weights = [math.exp(logprob - best) for logprob in logprobs]
    total = sum(weights)
    return [weight / total for weight in weights]


def scoring_prompt(name: str, question: decisions.Question) -> ScoringPrompt:
    meanings: Sequence[Any]
    if isinstance(question, decisions.Noul):
        criteria = question.criteria or decisions.NoulCriteria()
        replies, meanings = ["Yes", "No"], [criteria.true, criteria.false]
    elif isinstance(question, decisions.Choice):
        replies = sorted(question.criteria)  # So that their given order cannot matter.
        meanings = [question.criteria[label] for label in replies]
    elif isinstance(question, decisions.Score):
        replies, meanings = [as_text(level) for level in question.criteria], []
        if len(set(replies)) < len(replies) or max(map(len, replies)) > _MAX_LEVEL_LENGTH:
            replies, meanings = [str(level) for level in range(len(replies))], question.criteria
    else:
        raise ModelInvalidRequestError(
            f"The question {name!r} is a {type(question).__name__}. Give a Noul, a Choice or a "
            "Score: this model reads only text."
        )
    # A reply's probability includes all longer ones that begin with it, so quote them.
    if "" in replies or any(b.startswith(a) for a, b in pairwise(sorted(replies))):
        replies = [json.dumps(reply, ensure_ascii=False) for reply in replies]
    lines = [
        f"- {reply}" if meaning is None else f"- {reply}: {as_text(meaning)}"
        for reply, meaning in zip_longest(replies, meanings)
    ]
    request = "Choose one:"
    if isinstance(question, decisions.Noul):
        request, lines = "Answer Yes or No.", lines if question.criteria else []
    text = "\n".join([f"{as_text(question.instructions)} {request}", *lines])
    return ScoringPrompt(question, text, tuple(replies))


def as_text(value: Any) -> str:
    """Return a state, an instruction or a criterion as the text that the model reads."""
    plain = _to_json_value(value)
    if isinstance(value, HumanMessage):  # A lone message needs no role, which only distracts.
        return str(plain).removeprefix("human: ")
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def _to_json_value(value: Any) -> Any:
    if isinstance(value, BaseMessage):
        turns = to_text_turns(value, "Leave it out: DecisionModel takes no images.")
        return "\n".join(map(_transcript_line, turns))
    if isinstance(value, Mapping):
        has_data = not value.keys().isdisjoint(_MEDIA_DATA)
        if has_data and is_media(value):
            raise ModelInvalidRequestError(
                f"This model reads only text. Leave out the {value['type']} block."
            )
        if has_data and value.get("type") == "text-plain":
            return as_text(HumanMessage([dict(value)]))
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_to_json_value(item) for item in value]
    raise ModelInvalidRequestError(
        f"The state holds a {type(value).__name__}. Give text, messages or JSON values."
    )


def _transcript_line(turn: Turn) -> str:
    speaker = _SPEAKERS.get(turn.role, turn.role) + (f" ({turn.name})" if turn.name else "")
    thought = [f"(reasoning: {turn.reasoning})"] if turn.reasoning else []
    calls = [f"{call.name}({as_text(call.arguments)})" for call in turn.calls]
    return " ".join([f"{speaker}:", *thought, turn.text, *calls])
