"""One request under our scheduler: from logits to its next token."""

from __future__ import annotations

from collections import deque

import numpy as np

from langchain_localllm._runtime.request import Choice, Delta, Request
from langchain_localllm._runtime.runner import Logits
from langchain_localllm._runtime.sampler import Sampler
from langchain_localllm._runtime.transcript import Transcript
from langchain_localllm._runtime.vocabulary import Vocabulary


class Generation:
    def __init__(self, request: Request, sampler: Sampler, vocabulary: Vocabulary) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.reply = Transcript(request, vocabulary)
        self._sampler = sampler
        self._forced: deque[int] = deque()

    def advance(self, logits: Logits) -> Delta:
        choice = self._choose(logits)
        self.tokens.append(choice.token)
        self._sampler.accept(choice.token)
        return self.reply.append(choice)

    def _choose(self, logits: Logits) -> Choice:
        reply = self.reply
        self._forced.extend(reply.overdue_closing())
        if self._forced:
            only = np.arange(len(logits)) == self._forced.popleft()
            return self._sampler.choose(logits, only, ())
        allowed = reply.constraint.allowed() if reply.constraint else None
        banned = () if reply.may_stop else self.request.stopping.tokens
        return self._sampler.choose(logits, allowed, banned)
