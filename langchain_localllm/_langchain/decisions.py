"""Typed questions about a text, answered with probabilities."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, Self

from langchain_core.decisions import BaseDecisionModel, ClassifierResponse, Question, State
from langchain_core.exceptions import ModelInvalidRequestError
from pydantic import ConfigDict, Field, PrivateAttr

from langchain_localllm._common import public
from langchain_localllm._session.scoring import ScoringRun

from .chat import LocalChatModel
from .questions import NO_STATE, ScoringPrompt, as_text, scoring_prompt

_MAX_PRIORS = 1024


@public
class DecisionModel(BaseDecisionModel):
    """Answers typed questions about a text with probabilities, on any chat model of this package.

    It reads the text once, and scores each option of each question as a whole reply.

    Install:
        In a clone of the project: `pip install ".[llamacpp]"`, or another engine's extra.

    Construct:
        ```python
        from langchain_localllm import DecisionModel, load_chat_model

        decider = DecisionModel(load_chat_model("models/qwen3-4b.gguf"))
        ```

    Invoke:
        ```python
        from langchain_core.decisions import Choice, Noul

        teams = {"billing": "Charges and refunds", "shipping": "Parcels and delays"}
        questions = {
            "team": Choice(instructions="Which team should answer?", criteria=teams),
            "angry": Noul(instructions="Is the writer angry?"),
        }
        found = decider.invoke({"state": "You charged me twice!", "questions": questions})
        found.choices["team"].choice, found.nouls["angry"].noul
        ```

    `confidence` is the probability of the likeliest option. `close()`, or the end of a `with`
    block, releases its own hold on the model, and leaves the chat model open.
    """

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    chat: LocalChatModel = Field(frozen=True)
    """The chat model. Its template, LoRA, limits and `prompt_cache_key` apply, not its sampling."""

    _priors: dict[ScoringPrompt, list[float]] = PrivateAttr(default_factory=dict)

    def __init__(self, chat: LocalChatModel, **fields: Any) -> None:
        if not isinstance(chat, LocalChatModel):
            raise ModelInvalidRequestError(
                f"DecisionModel needs a chat model of this package, not a {type(chat).__name__}. "
                "Give it what `load_chat_model` returns, with nothing bound."
            )
        super().__init__(**{"model": str(chat.model), "chat": chat.model_copy(), **fields})

    @property
    def _provider(self) -> str:
        return self.chat.provider

    def _classify(self, state: State, questions: dict[str, Question]) -> ClassifierResponse:
        run, respond = self.chat._session.run(partial(self._start, state, questions))
        return respond(run.logprobs())

    async def _aclassify(self, state: State, questions: dict[str, Question]) -> ClassifierResponse:
        run, respond = await self.chat._session.arun(partial(self._start, state, questions))
        return respond(await run.alogprobs())

    def _start(
        self, state: State, questions: Mapping[str, Question]
    ) -> tuple[ScoringRun, Callable[[Sequence[float]], ClassifierResponse]]:
        if not questions:
            raise ModelInvalidRequestError("`questions` is empty. Ask at least one.")
        text, priors = as_text(state), dict(self._priors)
        prompts = {name: scoring_prompt(name, question) for name, question in questions.items()}
        asked = list(dict.fromkeys(prompts.values()))
        new = [prompt for prompt in asked if prompt.needs_prior and prompt not in priors]
        pairs = [*((one, text) for one in asked), *((one, NO_STATE) for one in new)]
        candidates = [(one.messages(about), one.replies) for one, about in pairs]
        run = self.chat._session.start_scoring(candidates)

        def respond(logprobs: Sequence[float]) -> ClassifierResponse:
            each = iter(logprobs)
            found = {one: list(islice(each, len(one.replies))) for one in asked}
            priors.update((one, list(islice(each, len(one.replies)))) for one in new)
            self._priors = dict(list(priors.items())[-_MAX_PRIORS:])
            answers = {n: one.answer(found[one], priors.get(one, ())) for n, one in prompts.items()}
            return ClassifierResponse(model=self.model, answers=answers, usage=run.usage())

        return run, respond

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "__pydantic_private__": {"_priors": {}}}

    def close(self) -> None:
        """Release the model. Its memory is freed once no other object shares it."""
        self.chat.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()
