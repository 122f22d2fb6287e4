"""One request under our scheduler: from logits to its next tokens."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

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
        self.fresh = 1
        """How many of the last tokens are new. With no more than these unread, it is writing."""
        self._sampler = sampler
        self._forced: deque[int] = deque()

    @property
    def room(self) -> int:
        return self.request.stopping.max_tokens - len(self.reply.tokens)

    def advance(self, rows: Sequence[Logits], draft: Sequence[int]) -> tuple[list[Delta], int]:
        """Take the logits before and after each token of `draft`. Also return how many were right.

        Each token is sampled as if there were no draft, which therefore changes nothing.
        """
        start, right = len(self.tokens), 0
        deltas: list[Delta] = []
        for row in rows:
            if len(self.tokens) == start + right:
                deltas += self._write(row)
            has_ended = deltas[-1].is_final and len(self.tokens) == start + right + 1
            if has_ended or right == len(draft) or self.tokens[start + right] != draft[right]:
                break
            right += 1
        self.fresh = len(self.tokens) - start - right
        return deltas, right

    def _write(self, logits: Logits) -> list[Delta]:
        deltas = [self._append(self._choose(logits))]
        # A forced token needs no logits, unless its log-probability is to be reported.
        if self.request.sampling.logprobs is None:
            while not deltas[-1].is_final and self._is_forced():
                deltas.append(self._append(Choice(self._forced.popleft())))
        return deltas

    def _is_forced(self) -> bool:
        reply = self.reply
        if not self._forced:
            self._forced.extend(reply.overdue_closing())
        if not self._forced and reply.constraint:
            self._forced.extend(reply.constraint.forced())
        return bool(self._forced)

    def _choose(self, logits: Logits) -> Choice:
        reply = self.reply
        if self._is_forced():
            return self._sampler.score(logits, self._forced.popleft())
        allowed = reply.constraint.allowed() if reply.constraint else None
        banned = () if reply.may_stop else self.request.stopping.tokens
        return self._sampler.choose(logits, allowed, banned)

    def _append(self, choice: Choice) -> Delta:
        self.tokens.append(choice.token)
        self._sampler.accept(choice.token)
        return self.reply.append(choice, is_last=self._sampler.meets_stopping_criteria())
