"""One reply as it grows: from chosen tokens to text, and the decision to stop."""

from __future__ import annotations

import codecs
from copy import copy

from langchain_localllm._runtime.repetition import LoopDetector
from langchain_localllm._runtime.request import Choice, Delta, FinishReason, Request
from langchain_localllm._runtime.stop_strings import StopStrings
from langchain_localllm._runtime.vocabulary import Vocabulary

_Decoder = codecs.getincrementaldecoder("utf-8")


class Transcript:
    """Every engine's tokens pass through this, so stops and text mean the same on all of them."""

    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.cached_tokens = 0
        self.prompt_choices: tuple[Choice, ...] = ()
        grammar = request.grammar
        self.constraint = grammar.start(request.stopping.tokens) if grammar else None
        self._vocabulary = vocabulary
        self._decoder = _Decoder(errors="replace")
        self._stop_strings = StopStrings(request.stopping.strings)
        self._budget = request.reasoning_budget
        limits = request.stopping.repetition
        self._loops = LoopDetector(limits, vocabulary.pieces) if limits else None

    @property
    def may_stop(self) -> bool:
        # A grammar that has run out leaves nothing else to choose.
        exhausted = self.constraint is not None and self.constraint.is_exhausted
        return exhausted or len(self.tokens) >= self.request.stopping.min_tokens

    def append(self, choice: Choice, *, is_last: bool = False) -> Delta:
        token, stopping = choice.token, self.request.stopping
        spaced = self.request.spaced_controls
        gap = b" " if token in spaced and self.tokens and self.tokens[-1] in spaced else b""
        self.tokens.append(token)
        if token in stopping.tokens:
            return self._finish("stop", "", choice)
        if self.constraint:
            self.constraint.accept(token)
        text = self._decoder.decode(gap + self._piece(token))
        if len(self.tokens) == 1 and self._vocabulary.closing_ids:
            text = text.removeprefix(" ")  # An encoder's prompt is not continued.
        if len(self.tokens) > stopping.min_tokens:
            text = self._stop_strings.feed(text)
        is_complete = self.constraint and self.constraint.is_exhausted
        if is_last or is_complete or self._stop_strings.found:
            return self._finish("stop", text, choice)
        if self._loops and self._loops.loops_with(token):
            return self._finish("repetition", text, choice)
        if len(self.tokens) >= stopping.max_tokens:
            return self._finish("length", text, choice)
        return Delta(text, (choice,))

    def overdue_closing(self) -> tuple[int, ...]:
        """The tokens that must come next if reasoning has used its budget. They are given once."""
        budget = self._budget
        inside_character = bool(self._decoder.getstate()[0])
        if budget is None or len(self.tokens) < budget.tokens or inside_character:
            return ()
        text = b"".join(map(self._piece, self.tokens)).decode(errors="replace").lstrip()
        if budget.opener.startswith(text) and text != budget.opener:
            return ()  # It is too early to tell whether the model reasons.
        self._budget = None
        is_reasoning = text.startswith(budget.opener) and budget.closer not in text
        return budget.closing_tokens if is_reasoning else ()

    def fork(self) -> Transcript:
        """A copy that can go on differently. The request must have no grammar."""
        other = copy(self)
        other.tokens = list(self.tokens)
        other._decoder = copy(self._decoder)
        other._stop_strings = copy(self._stop_strings)
        other._loops = copy(self._loops)
        return other

    def _piece(self, token: int) -> bytes:
        is_control = token in self._vocabulary.control_ids
        if is_control and token not in self.request.spelled_controls:
            return b""
        return self._vocabulary.pieces[token]

    def _finish(self, reason: FinishReason, text: str, choice: Choice) -> Delta:
        if not self._stop_strings.found:
            text += self._stop_strings.flush() + self._decoder.decode(b"", final=True)
        return Delta(
            text,
            (choice,),
            reason,
            cached_tokens=self.cached_tokens,
            prompt_choices=self.prompt_choices,
        )
