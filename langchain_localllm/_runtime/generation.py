"""One request's progress: from logits to the next token, its text, and the decision to stop."""

from __future__ import annotations

import codecs
from collections import deque
from collections.abc import Collection

import numpy as np

from langchain_localllm._runtime.request import Choice, Delta, FinishReason, Request
from langchain_localllm._runtime.runner import Logits
from langchain_localllm._runtime.sampler import Sampler
from langchain_localllm._runtime.stop_strings import StopStrings
from langchain_localllm._runtime.vocabulary import Vocabulary


class Generation:
    def __init__(self, request: Request, sampler: Sampler, vocabulary: Vocabulary) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.cached_tokens = 0
        self._sampler = sampler
        self._vocabulary = vocabulary
        self._stopping = request.stopping
        grammar = request.grammar
        self._constraint = grammar.start(request.stopping.tokens) if grammar else None
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stop_strings = StopStrings(request.stopping.strings)
        self._budget = request.reasoning_budget
        self._forced: deque[int] = deque()

    @property
    def written(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    def advance(self, logits: Logits) -> Delta:
        self._apply_budget()
        if self._forced:
            only = np.arange(len(logits)) == self._forced.popleft()
            return self._append(self._sampler.choose(logits, only, ()))
        allowed = self._constraint.allowed() if self._constraint else None
        return self._append(self._sampler.choose(logits, allowed, self._banned()))

    def _apply_budget(self) -> None:
        budget = self._budget
        inside_character = bool(self._decoder.getstate()[0])
        if budget is None or self.written < budget.tokens or inside_character:
            return
        reply = self.tokens[len(self.request.prompt) :]
        text = b"".join(map(self._piece, reply)).decode(errors="replace").lstrip()
        if budget.opener.startswith(text) and text != budget.opener:
            return  # It is too early to tell whether the model reasons.
        if text.startswith(budget.opener) and budget.closer not in text:
            self._forced.extend(budget.closing_tokens)
        self._budget = None

    def _banned(self) -> Collection[int]:
        too_early = self.written < self._stopping.min_tokens
        # A grammar that has run out leaves nothing else to choose.
        exhausted = self._constraint is not None and self._constraint.is_exhausted
        return self._stopping.tokens if too_early and not exhausted else ()

    def _append(self, choice: Choice) -> Delta:
        token = choice.token
        self.tokens.append(token)
        if token in self._stopping.tokens:
            return self._finish("stop", "", choice)
        self._sampler.accept(token)
        if self._constraint:
            self._constraint.accept(token)
        text = self._decoder.decode(self._piece(token))
        if self.written > self._stopping.min_tokens:
            text = self._stop_strings.feed(text)
        if self._stop_strings.found:
            return Delta(text, (choice,), "stop", cached_tokens=self.cached_tokens)
        if self._constraint and self._constraint.is_exhausted:
            return self._finish("stop", text, choice)
        if self.written >= self._stopping.max_tokens:
            return self._finish("length", text, choice)
        return Delta(text, (choice,))

    def _piece(self, token: int) -> bytes:
        is_control = token in self._vocabulary.control_ids
        if is_control and token not in self.request.spelled_controls:
            return b""
        return self._vocabulary.pieces[token]

    def _finish(self, reason: FinishReason, text: str, choice: Choice) -> Delta:
        text += self._stop_strings.flush() + self._decoder.decode(b"", final=True)
        return Delta(text, (choice,), reason, cached_tokens=self.cached_tokens)
