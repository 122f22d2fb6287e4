"""Drafts by copying: from the prompt, the reply so far, a prediction, or earlier replies."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence

from ..request import Request
from .runner import DraftCost
from .speculative import paying_length

_NGRAM = 2
_MAX_MATCH = 64
_MAX_SOURCES = 8
# Until the reply shows otherwise, a match of this many tokens is as likely to end as to go on.
_EVEN_MATCH = 3
_MAX_CHANCE = 0.985  # Even a faithful copy ends, or reaches the change that was asked for.
_GAP = -1  # Ends a text, and equals no token.
_REPLY_TOKENS_KEPT = 16384
_REPLY_TOKENS_SEARCHED = 4096
# A prediction follows this many of the prompt's last tokens, so that it matches from the start.
_PREDICTION_LEAD = 16


class EarlierReplies:
    """A model's latest replies. Only requests with a reply's salt may draft from it."""

    def __init__(self) -> None:
        self._replies = OrderedDict[tuple[str | None, int], Sequence[int]]()
        self._size = 0

    def add(self, request: Request, reply: Sequence[int]) -> None:
        self._size -= len(self._replies.pop(key := _key_of(request), ()))
        self._replies[key] = kept = [*reply[-_REPLY_TOKENS_SEARCHED:], _GAP]
        self._size += len(kept)
        while self._size > _REPLY_TOKENS_KEPT:
            self._size -= len(self._replies.popitem(last=False)[1])

    def tokens_for(self, request: Request) -> list[int]:
        """Return the replies that a request may draft from, joined, the latest last.

        Kernels round differently for each number of tokens in a pass, so a call needs the same
        drafts to give the same text. So none gets the reply to its own prompt, and one with a seed
        gets no replies at all.
        """
        if request.sampling.seed is not None:
            return []
        own = _key_of(request)
        usable = (r for key, r in self._replies.items() if key[0] == own[0] and key != own)
        return [token for reply in usable for token in reply][-_REPLY_TOKENS_SEARCHED:]


def _key_of(request: Request) -> tuple[str | None, int]:
    return request.cache_salt, hash(tuple(request.prompt.tokens))


class LookupDrafter:
    """Finds earlier occurrences of the last tokens, and proposes what followed them.

    A token's chance rises with the length of the matches that predict it, and falls where they
    disagree. Every guess is checked against the reply, drafted or not, to calibrate the chances.
    """

    def __init__(self, request: Request, earlier: EarlierReplies, cost: DraftCost) -> None:
        self._request, self._earlier, self._cost = request, earlier, cost
        self._text: list[int] = []  # The other texts, and then the sequence.
        self._seen = 0  # The number of the sequence's tokens that are in `_text`.
        self._ends: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        self._guesses: list[tuple[int, float]] = []  # Each with its uncalibrated chance.
        self._source = 0  # Where the last guesses were copied from.
        self._misses = self._expected_misses = 1.0

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        draft, chances = self._guess(tokens, limit)
        return draft[: paying_length(chances, self._cost)]

    def record(self, proposed: int, accepted: int) -> None:
        """Do nothing, since the next call to `propose` sees what was written."""

    def _guess(self, tokens: list[int], limit: int) -> tuple[list[int], list[float]]:
        """Return likely next tokens, and the chance of each if those before it are right."""
        new = tokens[self._seen :]
        self._calibrate(new)
        self._index(new if self._seen else [*self._other_texts(), *new])
        self._seen, text = len(tokens), self._text
        places = self._ends.get(tuple(text[-_NGRAM:]), [])[-_MAX_SOURCES:]
        continued = [self._source + len(new)] if self._source else []
        matches = {at: n for at in (*places, *continued) if (n := _match_length(text, at))}
        best = max(matches, key=lambda at: (matches[at], at), default=0)
        self._source = best or max(continued, default=0)
        return self._follow(matches, limit)

    def _other_texts(self) -> list[int]:
        request = self._request
        lead = request.prompt.tokens[-_PREDICTION_LEAD:] if request.prediction else []
        return [*self._earlier.tokens_for(request), *lead, *request.prediction, _GAP]

    def _index(self, new: Sequence[int]) -> None:
        text, start = self._text, max(len(self._text), _NGRAM)
        text += new
        for end in range(start, len(text)):
            self._ends[tuple(text[end - _NGRAM : end])].append(end)

    def _calibrate(self, written: Sequence[int]) -> None:
        for (guess, chance), token in zip(self._guesses, written, strict=False):
            self._expected_misses += 1 - chance
            if guess != token:
                self._misses += 1
                break

    def _follow(self, matches: dict[int, int], limit: int) -> tuple[list[int], list[float]]:
        """Copy on from the places that match, for as long as the whole draft may be right."""
        text, self._guesses, chances, all_right = self._text, [], list[float](), 1.0
        while len(chances) < limit and all_right > self._cost.per_token:
            votes = defaultdict[int, dict[int, int]](dict)
            for at, length in matches.items():
                if at < len(text) and text[at] != _GAP:
                    votes[text[at]][at + 1] = length
            if not votes:
                break
            weights = {token: sum(n * n for n in own.values()) for token, own in votes.items()}
            token = max(weights, key=weights.__getitem__)
            evidence = sum(votes[token].values())
            chance = weights[token] / sum(weights.values()) * evidence / (evidence + _EVEN_MATCH)
            self._guesses.append((token, chance))
            odds_of_miss = (1 / chance - 1) * self._misses / self._expected_misses
            chances.append(min(1 / (1 + odds_of_miss), _MAX_CHANCE))
            all_right *= chances[-1]
            matches = {at: length + 1 for at, length in votes[token].items()}
        return [token for token, _ in self._guesses], chances


def _match_length(text: list[int], end: int) -> int:
    """Return the length of the common suffix of `text[:end]` and `text`."""
    length, limit = 0, min(end, _MAX_MATCH)
    while length < limit and text[end - 1 - length] == text[-1 - length]:
        length += 1
    return length
