"""One chat call: the chat layer prepares it, the runtime generates, and its parser reads."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

from langchain_localllm._chat.formatter import Formatter, ReplyOptions
from langchain_localllm._chat.parse.message import MessageParser
from langchain_localllm._chat.schema.answers import Answer, JsonAnswer
from langchain_localllm._chat.schema.tools import Toolset
from langchain_localllm._runtime.loaded import ModelInfo
from langchain_localllm._runtime.request import Delta, Lora, Request

from .options import ChatCall
from .requests import build_request, constrained_answer
from .runs import RequestOutput, Run
from .sharing import Lease


def chat_inputs(options: ChatCall) -> tuple[Toolset, ReplyOptions]:
    answer: Answer | None = constrained_answer(options)
    if options.response_format is not None:
        if answer:
            raise ModelInvalidRequestError(
                "response_format cannot be combined with regex, choices or grammar. Give only one."
            )
        answer = JsonAnswer.from_response_format(options.response_format)
    tools = Toolset.of(options.tools or (), options.tool_choice, options.parallel_tool_calls)
    effort = options.reasoning_effort
    return tools, ReplyOptions(
        answer,
        options.chat_template_kwargs or {},
        False if options.reasoning_budget == 0 or effort == "none" else options.reasoning,
        None if effort == "none" else effort,
        options.reasoning_budget,
        bool(options.continue_final_message),
        bool(options.stream_tool_calls),
    )


class _Reply(RequestOutput[ChatGenerationChunk]):
    def __init__(
        self, request: Request, parser: MessageParser, model: ModelInfo, names: dict[str, str]
    ) -> None:
        super().__init__(request, model.vocabulary)
        self._parser = parser
        self._names = names
        self._context = model.context_length
        self._reasoning_tokens = 0

    def chunks_of(self, delta: Delta) -> list[ChatGenerationChunk]:
        chunks = self._parser.feed(delta.text)
        if self._parser.was_reasoning:
            self._reasoning_tokens = len(self.choices)
        if delta.finish:
            chunks += self._parser.finish(cut=delta.finish != "stop")
            if self._parser.has_cut_call:
                warnings.warn(
                    f"A call was cut off after {len(self.choices)} tokens, and will not run. "
                    "Raise `max_tokens`, or `n_ctx` if the context is full.",
                    stacklevel=2,
                )
            chunks.append(AIMessageChunk(content="", chunk_position="last", **self._metadata()))
        return [ChatGenerationChunk(message=chunk) for chunk in chunks]

    def generation(self) -> ChatGeneration:
        message = self._parser.message(**self._metadata())
        finish_reason = message.response_metadata["finish_reason"]
        return ChatGeneration(message=message, generation_info={"finish_reason": finish_reason})

    def _metadata(self) -> dict[str, Any]:
        usage = self.usage()
        if self._parser.can_reason:
            usage["output_token_details"] = {"reasoning": self._reasoning_tokens}
        reason: str | None = self.last.finish
        normalized = reason
        if reason == "stop" and self._parser.has_valid_calls:
            reason, normalized = "tool_calls", "tool_call"
        elif reason == "length" and usage["total_tokens"] >= self._context:
            normalized = "context_exceeded"
        elif reason == "repetition":
            normalized = "length"
        finish = {"finish_reason": reason, "normalized_finish_reason": normalized}
        metadata = {**self._names, **finish, "finish_state": "complete", **self.report()}
        return {"usage_metadata": usage, "response_metadata": metadata}


class ChatRun(Run[ChatGenerationChunk]):
    def __init__(
        self,
        lease: Lease,
        formatter: Formatter,
        messages: Sequence[BaseMessage],
        options: ChatCall,
        lora: Lora | None,
        names: dict[str, str],
    ) -> None:
        """`names` holds the `model_name` and `model_provider` that each reply reports."""
        model = lease.info
        chat = formatter.prepare(messages, *chat_inputs(options), model)
        request = build_request(
            chat.prompt, options, model, lora, chat.grammar, chat.stops, chat.markup
        )
        request = replace(request, reasoning=chat.reasoning, outlines=chat.outlines)
        self._model_name = names["model_name"]
        self._replies = [
            _Reply(copy, chat.new_parser(), model, names) for copy in request.copies(options.n or 1)
        ]
        super().__init__(lease, self._replies, options)

    def result(self) -> ChatResult:
        generations = [reply.generation() for reply in self._replies]
        return ChatResult(generations=generations, llm_output=self._llm_output(self._model_name))
