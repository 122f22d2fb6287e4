"""One chat call: from messages to requests, and from their deltas to LangChain's messages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError, OutputParserException
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

from langchain_localllm._chat.answers import Answer, JsonAnswer
from langchain_localllm._chat.conversation import Ask, Conversation, Exchange
from langchain_localllm._chat.cursor import ATOM
from langchain_localllm._chat.grammar import reply_grammar
from langchain_localllm._chat.parser import Reasoning, ReplyParser, Start
from langchain_localllm._chat.reply import ReplyBuilder
from langchain_localllm._chat.tools import Toolset
from langchain_localllm._models.options import ChatCall
from langchain_localllm._models.requests import build_request, constrained_answer
from langchain_localllm._models.runs import Run, Tally, token_usage
from langchain_localllm._runtime.loaded import ModelFacts
from langchain_localllm._runtime.request import Delta, Lora, ReasoningBudget, Request
from langchain_localllm._runtime.sharing import Lease


def ask_of(options: ChatCall) -> Ask:
    answer: Answer | None = constrained_answer(options)
    if options.response_format is not None:
        if answer:
            raise ModelInvalidRequestError(
                "response_format cannot be combined with regex, choices or grammar. Give only one."
            )
        answer = JsonAnswer.from_response_format(options.response_format)
    return Ask(
        Toolset.of(options.tools or (), options.tool_choice, options.parallel_tool_calls),
        answer,
        options.chat_template_kwargs or {},
        False if options.reasoning_budget == 0 else options.reasoning,
        options.reasoning_effort,
        bool(options.continue_final_message),
    )


class _Reply:
    def __init__(
        self, tally: Tally, exchange: Exchange, ask: Ask, names: dict[str, str], context: int
    ) -> None:
        self.tally = tally
        self._ask = ask
        self._names = names
        self._context = context
        self._can_reason = exchange.syntax.reasoning is not None
        is_prose = ask.answer is None
        self._parser = ReplyParser(
            exchange.syntax, exchange.start, ask.tools.schemas, is_prose=is_prose
        )
        self._builder = ReplyBuilder()
        self._reasoning_tokens = 0

    def read(self, delta: Delta) -> list[ChatGenerationChunk]:
        self.tally.add(delta)
        was_reasoning = self._parser.is_reasoning
        parts = self._parser.feed(delta.text)
        if (
            was_reasoning
            or self._parser.is_reasoning
            or any(isinstance(p, Reasoning) for p in parts)
        ):
            self._reasoning_tokens = len(self.tally.choices)
        if delta.finish:
            parts += self._parser.finish(cut=delta.finish != "stop")
        chunks = self._builder.add(parts)
        if delta.finish:
            self._check_answer()
            chunks.append(AIMessageChunk(content="", chunk_position="last", **self._metadata()))
        return [ChatGenerationChunk(message=chunk) for chunk in chunks]

    def generation(self) -> ChatGeneration:
        message = self._builder.message(**self._metadata())
        finish_reason = message.response_metadata["finish_reason"]
        return ChatGeneration(message=message, generation_info={"finish_reason": finish_reason})

    def _check_answer(self) -> None:
        """A grammar cannot enforce every keyword of a schema."""
        answer, text = self._ask.answer, self._builder.text
        if not isinstance(answer, JsonAnswer) or answer.is_checked_by_caller:
            return
        is_whole = self.tally.last.finish == "stop" and not self._builder.has_calls
        if is_whole and (problem := answer.problem_with(text)):
            raise OutputParserException(
                f"The reply does not fit the schema: {problem}", llm_output=text
            )

    def _metadata(self) -> dict[str, Any]:
        usage = self.tally.usage()
        if self._can_reason:
            usage["output_token_details"] = {"reasoning": self._reasoning_tokens}
        reason: str | None = self.tally.last.finish
        normalized = reason
        if reason == "stop" and self._builder.has_valid_calls:
            reason, normalized = "tool_calls", "tool_call"
        elif reason == "length" and usage["total_tokens"] >= self._context:
            normalized = "context_exceeded"
        elif reason == "repetition":
            normalized = "length"
        finish = {"finish_reason": reason, "normalized_finish_reason": normalized}
        metadata = {**self._names, **finish, "finish_state": "complete", **self.tally.report()}
        return {"usage_metadata": usage, "response_metadata": metadata}


class ChatRun(Run[ChatGenerationChunk]):
    def __init__(
        self,
        lease: Lease,
        conversation: Conversation,
        messages: Sequence[BaseMessage],
        options: ChatCall,
        lora: Lora | None,
        names: dict[str, str],
    ) -> None:
        """`names` holds the `model_name` and `model_provider` that each reply reports."""
        ask, facts = ask_of(options), lease.facts
        exchange = conversation.prepare(messages, ask)
        self.n = options.n or 1
        self._model_name = names["model_name"]
        self._replies = [
            _Reply(Tally(copy, facts.vocabulary), exchange, ask, names, facts.context_length)
            for copy in _request(exchange, ask, options, facts, lora).copies(self.n)
        ]
        super().__init__(lease, self._replies, options)

    def result(self) -> ChatResult:
        usage = token_usage([reply.tally.usage() for reply in self._replies], self.n)
        return ChatResult(
            generations=[reply.generation() for reply in self._replies],
            llm_output={"token_usage": usage, "model_name": self._model_name},
        )


def _request(
    exchange: Exchange, ask: Ask, options: ChatCall, facts: ModelFacts, lora: Lora | None
) -> Request:
    vocabulary, syntax = facts.vocabulary, exchange.syntax
    prompt = vocabulary.encode_prompt(exchange.prompt.text, exchange.prompt.cuts)
    grammar = reply_grammar(syntax, exchange.start, ask.tools, ask.answer, facts.grammars.controls)
    # A constrained answer ends when it is complete, whatever words are in it.
    ends = [stop for stop in syntax.stops if ask.answer is None or stop in vocabulary.added]
    literals = syntax.literals()
    markup = frozenset(token for text, token in vocabulary.controls.items() if text in literals)
    request = build_request(prompt, options, facts, lora, grammar, ends, markup)
    return replace(
        request, reasoning_budget=_budget(exchange, ask, options.reasoning_budget, facts)
    )


def _budget(
    exchange: Exchange, ask: Ask, tokens: int | None, facts: ModelFacts
) -> ReasoningBudget | None:
    reasoning, state = exchange.syntax.reasoning, exchange.start.reasoning
    if tokens is None or reasoning is None or state == "over":
        return None
    after = Start("over", needs_space=not reasoning.close[-1].isspace())
    grammar = reply_grammar(exchange.syntax, after, ask.tools, ask.answer, facts.grammars.controls)
    return ReasoningBudget(
        tokens,
        opener="" if state == "open" else reasoning.open.strip(),
        closing_tokens=tuple(facts.vocabulary.encode_inside(reasoning.close)),
        closer=ATOM.findall(reasoning.close.strip() or reasoning.close)[0],
        answer_grammar=facts.grammars.compile(grammar) if grammar else None,
    )
