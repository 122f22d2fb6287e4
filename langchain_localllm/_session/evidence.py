"""What a reply's tokens say about its values: how sure the model was, and where it was steered."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

from langchain_localllm._chat.parse.leaves import Leaf
from langchain_localllm._runtime.output.detokenizer import Detokenizer
from langchain_localllm._runtime.request import Request, SampledToken
from langchain_localllm._runtime.vocabulary import Vocabulary

from .logprobs import character_offsets

_MORE_OF_A_NUMBER = tuple(bytes([byte]) for byte in b"0123456789.eE")


class ReplyTokens:
    """Finds the tokens in which a reply spells a leaf."""

    def __init__(
        self, choices: Sequence[SampledToken], request: Request, vocabulary: Vocabulary
    ) -> None:
        detokenizer = Detokenizer(request, vocabulary)
        pieces = [detokenizer.advance(choice.token) for choice in choices]
        self._choices, self._pieces = choices, vocabulary.pieces
        self._data = b"".join(pieces)
        self._starts = [0, *accumulate(map(len, pieces))]
        self._characters = list(character_offsets(self._data))

    def positions(self, leaf: Leaf) -> range:
        """Return the positions of the tokens that hold any of a leaf."""
        start, end = self._bytes_of(leaf)
        return range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, end))

    def probability(self, leaf: Leaf) -> float:
        """Return the model's probability of a leaf's value, before the grammar or any sampling.

        A token that the grammar forced thus counts for as little as the model gave it. What
        follows the value does not count: `",` and `"}` both end a string.
        """
        *inner, last = self.positions(leaf)
        _, end = self._bytes_of(leaf)
        ending = self._data[self._starts[last] : end]
        # Models differ in whether they put a space before a value.
        ending = ending if inner else ending.lstrip()
        is_number = type(leaf.value) in (int, float) and ending[-1:].isdigit()
        longer = tuple(ending + more for more in _MORE_OF_A_NUMBER) if is_number else ()

        def ends_value(piece: bytes) -> bool:
            piece = piece if inner else piece.lstrip()
            return piece.startswith(ending) and not piece.startswith(longer)

        shares = [math.exp(self._choices[at].logprob or 0) for at in inner]
        shares.append(self._share(last, ends_value))
        if is_number and self._starts[last + 1] == end and last + 1 < len(self._choices):
            shares.append(self._share_of_ending(last + 1))
        return min(1.0, math.prod(shares))

    def _bytes_of(self, leaf: Leaf) -> tuple[int, int]:
        start, end = (bisect_left(self._characters, offset) for offset in leaf.span)
        # The space before a number is a token of its own, where the model could have said null.
        return start - (self._data[start - 1 : start] == b" "), end

    def _share(self, position: int, agrees: Callable[[bytes], bool]) -> float:
        """Return the probability of the written token, and of the alternatives that agree."""
        choice = self._choices[position]
        others = (
            p for t, p in choice.alternatives if t != choice.token and agrees(self._pieces[t])
        )
        return math.exp(choice.logprob or 0) + sum(map(math.exp, others))

    def _share_of_ending(self, position: int) -> float:
        """Return the probability that a number does not go on at this position."""
        pairs = self._choices[position].alternatives
        more = (p for token, p in pairs if self._pieces[token].startswith(_MORE_OF_A_NUMBER))
        return max(0.0, 1 - sum(map(math.exp, more)))
