"""Turns a reply's sampled tokens into deltas of text, and decides when it stops."""

from __future__ import annotations

from copy import copy, deepcopy
from dataclasses import replace

from ..request import Delta, FinishReason, Request, SampledToken
from ..vocabulary import Vocabulary
from .detokenizer import Detokenizer
from .hidden_controls import HiddenControls
from .reasoning import ReasoningLimit
from .repetition import LoopDetector, ValueLoopDetector
from .stop_strings import ReplyStops


class OutputProcessor:
    """The state of one reply. All engines use it, so stops and text mean the same on each."""

    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.cached_tokens = 0
        self.prompt_choices: tuple[SampledToken, ...] = ()
        grammar = request.grammar
        self.matcher = grammar.start(request.stopping.tokens) if grammar else None
        self._pieces = vocabulary.pieces
        self._detokenizer = Detokenizer(request, vocabulary)
        self._hidden = HiddenControls(request, vocabulary)
        self._stop_strings = ReplyStops(self._hidden.stopping, request.reasoning)
        self._opening = b"" if request.stopping.openings else None  # None once one has matched.
        self._closing = range(0)  # The positions of the tokens that forced reasoning closed.
        limits, openers = request.stopping.repetition, request.stopping.value_openers
        self._loops: LoopDetector | ValueLoopDetector | None = None
        if limits:
            self._loops = LoopDetector(limits, vocabulary.pieces)
        elif openers:
            self._loops = ValueLoopDetector(openers, request.prompt.tokens, vocabulary.pieces)
        span = request.reasoning
        self._reasoning = span and ReasoningLimit(span, vocabulary.pieces, ends_loops=not limits)

    @property
    def may_close_reasoning(self) -> bool:
        return self._reasoning is not None

    @property
    def may_stop(self) -> bool:
        """Whether an end token is allowed: `min_tokens` is reached, or the grammar is finished."""
        exhausted = self.matcher is not None and self.matcher.is_exhausted
        return exhausted or len(self.tokens) >= self.request.stopping.min_tokens

    def append(self, choice: SampledToken, *, is_last: bool = False) -> Delta:
        """Add a token and return its delta, which has `finish` set if the reply ends there."""
        token, stopping = choice.token, self.request.stopping
        if len(self.tokens) in self._closing:
            choice = replace(choice, forbidden=None)  # It was forced, not steered by a grammar.
        self.tokens.append(token)
        if token in stopping.tokens:
            return self._finish("stop", "", choice)
        if self.matcher:
            self.matcher.accept(token)
        span = self.request.reasoning
        if len(self.tokens) == self._closing.stop and span and span.answer_grammar:
            self.matcher = span.answer_grammar.start(stopping.tokens)
        text = self._detokenizer.add(token)
        if len(self.tokens) > stopping.min_tokens:
            text = self._stop_strings.feed(text + self._hidden.placeholders.get(token, ""))
            text = self._hidden.strip(text)
        is_complete = self.matcher and self.matcher.is_exhausted
        if is_last or is_complete or self._stop_strings.found:
            return self._finish("stop", text, choice)
        if self._misses_openings(token):
            return replace(self._finish("stop", text, choice), missed_openings=True)
        if self._loops and self._loops.loops_with(token):
            return replace(self._finish("repetition", text, choice), loop=self._loops.repeated)
        if len(self.tokens) >= stopping.max_tokens:
            return self._finish("length", text, choice)
        return Delta(text, (choice,))

    def overdue_closing(self) -> tuple[int, ...]:
        """Return the tokens to force if reasoning must end now. They are returned only once."""
        span, limit = self.request.reasoning, self._reasoning
        if not (span and limit):
            return ()
        for token in self.tokens[limit.count :]:
            limit.add(token, self._detokenizer.piece(token))
        if limit.is_over:
            self._reasoning = None
        if not limit.is_due or self._detokenizer.is_inside_character:
            return ()
        self._reasoning = None
        self._closing = range(len(self.tokens), len(self.tokens) + len(span.closing_tokens))
        return span.closing_tokens

    def fork(self) -> OutputProcessor:
        """Return an independent copy, for beam search. The request must have no grammar."""
        other = copy(self)
        other.tokens = list(self.tokens)
        other._detokenizer = copy(self._detokenizer)
        other._stop_strings = deepcopy(self._stop_strings)
        other._loops = copy(self._loops)
        other._reasoning = None  # A search cannot be made to write given tokens.
        return other

    def _misses_openings(self, token: int) -> bool:
        if self._opening is None:
            return False
        text = (self._opening + self._pieces[token]).lstrip()
        openings = self.request.stopping.openings
        self._opening = None if text.startswith(openings) else text
        return self._opening is not None and not any(one.startswith(text) for one in openings)

    def _finish(self, reason: FinishReason, text: str, choice: SampledToken) -> Delta:
        if not self._stop_strings.found:
            text += self._hidden.strip(self._stop_strings.flush())
            text += self._detokenizer.flush()
        return Delta(
            text,
            (choice,),
            reason,
            cached_tokens=self.cached_tokens,
            prompt_choices=self.prompt_choices,
            reasoning_closed_at=self._closing.start if self._closing else None,
        )
