"""One chat call: the chat layer prepares it, the runtime generates, and its parser reads."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult

from langchain_localllm._chat.formatter import Formatter, PreparedChat
from langchain_localllm._chat.plan import ReplyPlan
from langchain_localllm._chat.review import CallReview
from langchain_localllm._chat.schema.answers import Answer, JsonAnswer
from langchain_localllm._chat.schema.tools import Toolset
from langchain_localllm._runtime.prompt import Prompt
from langchain_localllm._runtime.request import Delta, Lora, Request, SampledToken

from .options import ChatCall, GenerationOptions
from .replies import Reply
from .requests import build_request, constrained_answer
from .rereading import RereadingWatch
from .reviewed import ReviewedReply
from .runs import Run
from .streams import LeasedModel

_OPINION_TOKENS = 64
_OPINION = GenerationOptions(temperature=0, max_tokens=_OPINION_TOKENS)


def plan_reply(options: ChatCall) -> ReplyPlan:
    """Return the plan of the reply that a call's options ask for."""
    answer: Answer | None = constrained_answer(options)
    if options.response_format is not None:
        if answer:
            raise ModelInvalidRequestError(
                "response_format cannot be combined with regex, choices or grammar. Give only one."
            )
        answer = JsonAnswer.from_response_format(options.response_format)
    effort = options.reasoning_effort
    return ReplyPlan(
        Toolset.of(options.tools or (), options.tool_choice, options.parallel_tool_calls),
        answer,
        choices=options.choices or (),
        variables=options.chat_template_kwargs or {},
        reasoning=False if options.reasoning_budget == 0 or effort == "none" else options.reasoning,
        reasoning_effort=None if effort == "none" else effort,
        reasoning_budget=options.reasoning_budget,
        continue_final_message=bool(options.continue_final_message),
        stream_tool_calls=bool(options.stream_tool_calls),
        review_calls=options.review_calls is not False,
        fenced_calls=bool(options.fenced_calls),
        return_prompt=bool(options.return_prompt),
    )


class ChatRun(Run[ChatGenerationChunk]):
    def __init__(
        self,
        lease: LeasedModel,
        formatter: Formatter,
        messages: Sequence[BaseMessage],
        options: ChatCall,
        lora: Lora | None,
        names: dict[str, str],
    ) -> None:
        """Prepare the requests. Each reply reports `names`: its model's name and provider."""
        model, plan = lease.info, plan_reply(options)
        chat = formatter.prepare(messages, plan, model)

        def request_of(chat: PreparedChat, options: GenerationOptions) -> Request:
            request = build_request(
                chat.prompt, options, model, lora, chat.grammar, chat.stops, chat.markup
            )
            openers = chat.value_openers if options.stop_on_repetition is None else ()
            return replace(
                request,
                stopping=replace(request.stopping, value_openers=openers),
                reasoning=chat.reasoning,
                outlines=chat.outlines,
                opens_as_outlined=chat.opens_as_outlined,
                scores_values=bool(getattr(options, "field_confidence", False)),
            )

        def opinion_request(review: CallReview, written: list[SampledToken]) -> Request:
            request = request_of(
                formatter.prepare(*review.opinion_inputs(written), model), _OPINION
            )
            # With `logprobs`, the forced text after the name would be run through the model too.
            return replace(request, scored_choices=_OPINION_TOKENS)

        def without_tools() -> tuple[Request, PreparedChat]:
            other = formatter.prepare(messages, plan.without_calls(), model)
            return request_of(other, options), other

        def reply_to(request: Request) -> Reply:
            if not (review := chat.review) or request.search:
                return Reply(request, chat, model, names)
            opinion = partial(opinion_request, review)
            return ReviewedReply(request, chat, model, names, review, opinion, without_tools)

        self._model_name, self._messages = names["model_name"], messages
        # Different images have the same tokens, so they would look like a text that is reread.
        self._unobserved: Prompt | None = None if chat.prompt.media else chat.prompt
        self._replies = [*map(reply_to, request_of(chat, options).copies(options.n or 1))]
        super().__init__(lease, self._replies, options)

    def _process_delta(
        self, index: int, delta: Delta, managers: Sequence[Any]
    ) -> list[tuple[ChatGenerationChunk, Any]]:
        if delta.finish and (prompt := self._unobserved):
            self._unobserved, key = None, self._options.prompt_cache_key
            watch = self._lease.lease.cache.setdefault(RereadingWatch, RereadingWatch())
            vocabulary = self._lease.info.vocabulary
            watch.observe(prompt.tokens, delta.cached_tokens, key, self._messages, vocabulary)
        return super()._process_delta(index, delta, managers)

    def result(self) -> ChatResult:
        generations = [reply.generation() for reply in self._replies]
        return ChatResult(generations=generations, llm_output=self._llm_output(self._model_name))
