"""Tokenizes long runs of like characters in overlapping windows.

Many of llama.cpp's BPE pre-tokenizers use `std::regex`, which recurses for each character of a
match, so that a long run overflows the stack and ends the process. Windows are joined at a token
boundary well inside both, where the tokens are those of the whole text.
"""

import re
from collections.abc import Callable

from langchain_localllm._runtime.limits import check_limits

# In characters: how much of a run one window holds, and the context after and before a joint.
_WINDOW, _CONTEXT_AFTER, _CONTEXT_BEFORE = 256, 64, 16
# One match of any pre-tokenizer is a few runs of these classes. The last is for EXAONE's, which
# matches words with the spaces between them. The lookbehind keeps the search linear.
_CLASSES = (r"\S", r"[\W_]", r"[^\d\n!-/:-@\[-`{-~]")
_RUNS = [re.compile(f"(?<!{one}){one}{{{_WINDOW + 1},}}") for one in _CLASSES]


def long_runs(text: str) -> list[tuple[int, int]]:
    """Return the spans that a pre-tokenizer might match whole, and that exceed a window."""
    return sorted(match.span() for pattern in _RUNS for match in pattern.finditer(text))


def tokenize_in_windows(
    text: str,
    runs: list[tuple[int, int]],
    tokenize: Callable[[str], list[int]],
    spell: Callable[[int], bytes],
) -> list[int]:
    """Tokenize `text`, and give `tokenize` only about a window of each of its `runs` at once."""
    tokens: list[int] = []
    done = 0  # The characters that `tokens` stand for.

    def continued_to(end: int) -> list[int]:
        before = text[max(0, done - 2 * _CONTEXT_BEFORE) : done]
        count, length = _tail(tokens, before, _CONTEXT_BEFORE, spell)
        found = tokenize(text[done - length : end])
        is_joined = found[:count] == tokens[len(tokens) - count :]
        return found[count:] if is_joined else tokenize(text[done:end])

    for start, stop in runs:
        while (end := max(start, done) + _WINDOW) < stop:
            check_limits()
            found = continued_to(end)
            count, length = _tail(found, text[done + 1 : end], _CONTEXT_AFTER, spell)
            tokens += found[: len(found) - count]
            done = end - length
    return tokens + continued_to(len(text))


def _tail(
    tokens: list[int], text: str, wanted: int, spell: Callable[[int], bytes]
) -> tuple[int, int]:
    """Return the counts of tokens and of characters in an ending that `tokens` and `text` share.

    It is the shortest with `wanted` characters, or else the longest.
    """
    data, ending, found = text.encode(), b"", (0, 0)
    for count, token in enumerate(reversed(tokens), 1):
        ending = spell(token) + ending
        if found[1] >= wanted or not data.endswith(ending):
            break
        if ending and not 0x80 <= ending[0] < 0xC0:  # Otherwise it begins inside a character.
            found = count, len(ending.decode())
    return found
