"""Builds one chat reply's chunks, message and metadata from its deltas."""

import warnings
from typing import Any

from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk

from langchain_localllm._chat.formatter import PreparedChat
from langchain_localllm._chat.parse.parser import CUT_OFF
from langchain_localllm._chat.schema.quotes import place_of
from langchain_localllm._runtime.loaded import ModelInfo
from langchain_localllm._runtime.request import Delta, Request

from .evidence import ReplyTokens
from .interventions import runtime_interventions
from .runs import RequestOutput


class Reply(RequestOutput[ChatGenerationChunk]):
    def __init__(
        self, request: Request, chat: PreparedChat, model: ModelInfo, names: dict[str, str]
    ) -> None:
        super().__init__(request, model.vocabulary)
        self._chat, self._parser = chat, chat.new_parser()
        self._interventions: list[dict[str, Any]] = []
        self._names = names
        self._context = model.context_length
        self._reasoning_tokens = 0

    def chunks_of(self, delta: Delta) -> list[ChatGenerationChunk]:
        chunks = self._parser.feed(delta.text)
        if self._parser.was_reasoning:
            self._reasoning_tokens = len(self.choices)
        if delta.finish:
            looped = f"ended because the model kept repeating {delta.loop!r:.200}"
            reason = looped if delta.finish == "repetition" else CUT_OFF
            chunks += self._parser.finish(cut=delta.finish != "stop", reason=reason)
            self._warn_if_cut_off()
            chunks.append(AIMessageChunk(content="", chunk_position="last", **self._metadata()))
        return [ChatGenerationChunk(message=chunk) for chunk in chunks]

    def generation(self) -> ChatGeneration:
        message = self._parser.message(**self._metadata())
        finish_reason = message.response_metadata["finish_reason"]
        return ChatGeneration(message=message, generation_info={"finish_reason": finish_reason})

    def _shown(self) -> set[int]:
        return set(self._parser.text_offsets)

    def _warn_if_cut_off(self) -> None:
        if self._parser.has_cut_call and self.last.finish == "repetition":
            warnings.warn(
                f"A call was ended because the model kept repeating {self.last.loop!r:.200}, and "
                "will not run. If the data does repeat, set `stop_on_repetition=False`.",
                stacklevel=2,
            )
        elif self._parser.has_cut_call:
            warnings.warn(
                f"A call was cut off after {len(self.choices)} tokens, and will not run. "
                "Raise `max_tokens`, or `n_ctx` if the context is full.",
                stacklevel=2,
            )
        elif self._parser.has_reasoned_without_acting and self.last.finish == "length":
            warnings.warn(
                f"Reasoning took all {len(self.choices)} tokens, so there is no call or answer. "
                "Set a `reasoning_budget`, or raise `max_tokens`, or `n_ctx` if the context is "
                "full.",
                stacklevel=2,
            )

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
        metadata["interventions"] = [
            *self._interventions,
            *runtime_interventions(self.choices, self.last, self._vocabulary),
            *self._parser.interventions,
        ]
        if self.request.scores_values or self._chat.sources is not None:
            self._add_evidence(metadata)
        if self._chat.returned_prompt is not None:
            metadata["prompt"] = self._chat.returned_prompt
        return {"usage_metadata": usage, "response_metadata": metadata}

    def _add_evidence(self, metadata: dict[str, Any]) -> None:
        """Add `confidence` and `quotes`, and name the quotation in which a token was steered."""
        leaves = self._parser.leaves()
        tokens = ReplyTokens(self.choices, self.request, self._vocabulary)
        if self.request.scores_values:
            metadata["confidence"] = {leaf.pointer: tokens.probability(leaf) for leaf in leaves}
        if (sources := self._chat.sources) is None:
            return
        steered = {r["position"]: r for r in metadata["interventions"] if r["kind"] == "steered"}
        metadata["quotes"] = []
        for leaf in leaves:
            if leaf.is_quote and (place := place_of(leaf.value, sources)):
                metadata["quotes"].append({"path": leaf.pointer, **place})
                for position in steered.keys() & tokens.positions(leaf):
                    steered[position]["path"] = leaf.pointer
