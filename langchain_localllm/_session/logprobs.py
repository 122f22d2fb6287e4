"""Formats log-probabilities in OpenAI's shape."""

import codecs
from collections.abc import Container, Iterator, Sequence
from typing import Any

from langchain_localllm._runtime.output.detokenizer import Detokenizer
from langchain_localllm._runtime.request import Request, SampledToken
from langchain_localllm._runtime.vocabulary import Vocabulary


def token_logprobs(
    choices: Sequence[SampledToken], vocabulary: Vocabulary, alternatives: int
) -> dict[str, Any]:
    """Return an entry for each token, spelled as in the vocabulary."""
    entries = (_entry(c, vocabulary.pieces[c.token], vocabulary, alternatives) for c in choices)
    return {"content": list(entries)}


def text_logprobs(
    choices: Sequence[SampledToken], request: Request, vocabulary: Vocabulary, shown: Container[int]
) -> dict[str, Any]:
    """Return entries whose bytes join to the text that the caller gets.

    `shown` has that text's offsets among the generated characters. A token that is only partly
    shown, as `"}}` is after a JSON answer, keeps that part and its whole log-probability.
    """
    detokenizer = Detokenizer(request, vocabulary)
    pieces = [detokenizer.advance(choice.token) for choice in choices]
    offsets = character_offsets(b"".join(pieces))
    parts = [bytes(byte for byte in piece if next(offsets) in shown) for piece in pieces]
    count, pairs = request.sampling.logprobs or 0, zip(choices, parts, strict=True)
    return {"content": [_entry(choice, part, vocabulary, count) for choice, part in pairs if part]}


def character_offsets(data: bytes) -> Iterator[int]:
    """Yield, for each byte, the offset of its character in the decoded text."""
    decoder, complete = codecs.getincrementaldecoder("utf-8")("replace"), 0
    for byte in data:
        complete += len(decoder.decode(bytes([byte])))
        yield complete if decoder.getstate()[0] else complete - 1


def _entry(choice: SampledToken, data: bytes, vocabulary: Vocabulary, count: int) -> dict[str, Any]:
    others = [_spelled(vocabulary.pieces[t], logprob) for t, logprob in choice.alternatives[:count]]
    return {**_spelled(data, choice.logprob), "top_logprobs": others}


def _spelled(data: bytes, logprob: float | None) -> dict[str, Any]:
    return {"token": data.decode(errors="replace"), "bytes": list(data), "logprob": logprob}
