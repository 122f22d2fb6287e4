"""The state of one scheduled request, and how it turns logits into its next tokens."""

from collections import deque
from collections.abc import Sequence

from ..output.processor import OutputProcessor
from ..request import Delta, Request, SampledToken
from ..sampling.sampler import Sampler
from ..vocabulary import Vocabulary
from .runner import Logits
from .speculative import Drafter


class SequenceState:
    def __init__(
        self, request: Request, sampler: Sampler, drafter: Drafter, vocabulary: Vocabulary
    ) -> None:
        self.request = request
        self.tokens = list(request.prompt.tokens)
        self.cache_keys = request.salted(request.prompt.cache_keys)
        self.drafter = drafter
        self.reply = OutputProcessor(request, vocabulary)
        self.prefill_length = 0
        """The number of prompt tokens that were not in the prefix cache."""
        self.steps_yielded = 0
        self.num_new_tokens = 1
        """How many tokens the last step appended. If only these are uncomputed, it is decoding."""
        self._sampler = sampler
        self._forced: deque[int] = deque()

    @property
    def tokens_left(self) -> int:
        return self.request.stopping.max_tokens - len(self.reply.tokens)

    def draft(self, limit: int) -> tuple[list[int], frozenset[int]]:
        """Return up to `limit` draft tokens, and the indexes of those that the grammar forces."""
        request, matcher = self.request, self.reply.matcher
        draft = self.drafter.propose(self.tokens, limit)
        if not matcher:
            return draft, frozenset()
        draft, forced = matcher.constrain_draft(draft, limit)
        # A reasoning budget may force other tokens than the grammar does, so keep every row then.
        needs_logits = self.reply.may_close_reasoning or request.scores_every_token
        return draft, frozenset() if needs_logits else forced

    def advance(self, rows: Sequence[Logits], draft: Sequence[int]) -> tuple[list[Delta], int]:
        """Sample the next tokens. Return their deltas, and how many draft tokens were accepted.

        `rows` are the logits before each draft token and after the last. A draft token is accepted
        only if the sampler picks it anyway, so drafts never change the distribution.
        """
        start, accepted = len(self.tokens), 0
        deltas: list[Delta] = []
        for row in rows:
            if len(self.tokens) == (at := start + accepted):
                deltas += self._decode(row)
            has_ended = deltas[-1].is_final and len(self.tokens) == at + 1
            if has_ended or accepted == len(draft) or self.tokens[at] != draft[accepted]:
                break
            accepted += 1
        self.num_new_tokens = len(self.tokens) - start - accepted
        return deltas, accepted

    def _decode(self, logits: Logits) -> list[Delta]:
        deltas = [self._append(self._choose(logits))]
        # A forced token needs no logits, unless its log-probability is to be reported.
        if not self.request.scores_every_token:
            while not deltas[-1].is_final and self._is_forced():
                deltas.append(self._append(SampledToken(self._forced.popleft())))
        return deltas

    def _is_forced(self) -> bool:
        reply = self.reply
        if not self._forced:
            self._forced.extend(reply.overdue_closing())
        if not self._forced and reply.matcher:
            self._forced.extend(reply.matcher.forced())
        return bool(self._forced)

    def _choose(self, logits: Logits) -> SampledToken:
        reply = self.reply
        if is_forced := self._is_forced():
            choice = self._sampler.score(logits, self._forced.popleft())
        else:
            banned = () if reply.may_stop else self.request.stopping.tokens
            choice = self._sampler.choose(logits, reply.matcher, banned)
        # Later forced tokens have logits only if those are reported, which must not change a reply.
        if reply.matcher and choice.forbidden is not None and not (is_forced and reply.tokens):
            reply.matcher.note_forbidden(choice.forbidden)
        return choice

    def _append(self, choice: SampledToken) -> Delta:
        self.tokens.append(choice.token)
        self.cache_keys.append(choice.token)
        self._sampler.accept(choice.token)
        return self.reply.append(choice, is_last=self._sampler.meets_stopping_criteria())
