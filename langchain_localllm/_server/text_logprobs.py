"""Log-probabilities in the shape of OpenAI's text completions."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from .shapes import Json

Entry = Mapping[str, Any]
"""One token in the shape of chat completions: its `bytes`, `logprob` and `top_logprobs`."""

# U+FFFD has three bytes, and Unicode normalisation changes a length by no larger factor.
_MOST_GROWTH = 3


def text_logprobs(
    prompt: str, prompt_entries: Sequence[Entry], reply: str, reply_entries: Sequence[Entry]
) -> Json:
    """Return a choice's `logprobs`. Offsets count characters from the start of the prompt."""
    entries = [*prompt_entries, *reply_entries]
    reply_offsets = [len(prompt) + offset for offset in _offsets(reply, reply_entries)]
    return {
        "tokens": [_name(entry) for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [_alternatives(entry) for entry in entries],
        "text_offset": [*_offsets(prompt, prompt_entries), *reply_offsets],
    }


def _name(entry: Entry) -> str:
    try:
        return bytes(entry["bytes"]).decode()
    except UnicodeDecodeError:
        return _name_in_bytes(entry)


def _name_in_bytes(entry: Entry) -> str:
    """Return OpenAI's name for a token that is only part of a character."""
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry["bytes"])


def _alternatives(entry: Entry) -> dict[str, float] | None:
    """Return the likeliest tokens and, as OpenAI does, always the entry's own."""
    if entry["logprob"] is None:  # Nothing predicts a prompt's first token.
        return None
    found = {_name(entry): entry["logprob"]}
    for other in entry["top_logprobs"]:
        # SentencePiece has a byte token beside the ordinary one for each ASCII character.
        is_taken = found.get(_name(other), other["logprob"]) != other["logprob"]
        found.setdefault(_name_in_bytes(other) if is_taken else _name(other), other["logprob"])
    return dict(sorted(found.items(), key=lambda pair: -pair[1]))


def _offsets(text: str, entries: Sequence[Entry]) -> list[int]:
    """Return the index of the character in which each token begins."""
    data = text.encode()
    begun = list(accumulate(byte & 0xC0 != 0x80 for byte in data))  # characters, at each byte
    starts = _byte_offsets(data, [bytes(entry["bytes"]) for entry in entries])
    return [begun[start] - 1 if start < len(data) else len(text) for start in starts]


def _byte_offsets(data: bytes, pieces: Sequence[bytes]) -> Iterator[int]:
    """Yield each piece's offset in `data`, although pieces need not spell it exactly.

    SentencePiece adds spaces, a tokenizer may normalise, and a reply hides control tokens.
    """
    at = slack = 0
    for piece in pieces:
        start = data.find(piece, at, at + slack + len(piece))
        if start < 0 and data.startswith(bare := piece.removeprefix(b" "), at):
            start, piece = at, bare
        if start < 0:
            yield at
            slack += _MOST_GROWTH * len(piece)
        else:
            yield start
            at, slack = start + len(piece), 0
