"""Notices when call after call reads the same long text again, and says where prompts part."""

import threading
import warnings
from array import array
from collections import deque
from collections.abc import Sequence

from langchain_core.messages import BaseMessage

from langchain_localllm._runtime.scheduling.prefix_cache import common_length
from langchain_localllm._runtime.vocabulary import Vocabulary

_LONG_TOKENS = 256
_BLOCK_TOKENS, _BLOCKS_COMPARED = 32, 16
_PROMPTS_KEPT = 4
_CALLS_IN_A_ROW = 2


class RereadingWatch:
    """Warns once for each loaded model. It compares only prompts with one `prompt_cache_key`."""

    def __init__(self) -> None:
        self._recent = deque[tuple[str | None, list[int]]](maxlen=_PROMPTS_KEPT)
        self._calls_in_a_row = 0
        self._lock = threading.Lock()

    def observe(
        self,
        tokens: list[int],
        cached: int,
        key: str | None,
        messages: Sequence[BaseMessage],
        vocabulary: Vocabulary,
    ) -> None:
        """Take note of a finished call, of whose prompt `cached` tokens were not read."""
        with self._lock:
            if self._calls_in_a_row >= _CALLS_IN_A_ROW or len(tokens) < _LONG_TOKENS:
                return
            earlier = [prompt for own, prompt in self._recent if own == key]
            self._recent.append((key, tokens))
            if not earlier:
                return
            shared, nearest = max((common_length(prompt, tokens), prompt) for prompt in earlier)
            start = max(shared, cached)
            is_reread = len(tokens) - start >= _LONG_TOKENS and _repeats(tokens, nearest, start)
            self._calls_in_a_row = self._calls_in_a_row + 1 if is_reread else 0
            if self._calls_in_a_row < _CALLS_IN_A_ROW:
                return
            self._recent.clear()
        # No text is quoted, since a server's log is not only this caller's.
        warnings.warn(
            f"Call after call reads the same text again: this one {len(tokens) - cached} of its "
            f"{len(tokens)} tokens. The prompts first differ at token {shared}, "
            f"{_place(tokens, shared, messages, vocabulary)}, and only what comes before that is "
            "cached. Move what changes, such as a clock or a choice of tools, to the last message.",
            stacklevel=2,
        )


def _repeats(tokens: list[int], earlier: list[int], start: int) -> bool:
    """Whether most of evenly spaced samples of `tokens[start:]` are also in `earlier[start:]`."""
    text = array("i", earlier[start:]).tobytes()
    last = len(tokens) - _BLOCK_TOKENS
    places = range(start, last, (last - start) // _BLOCKS_COMPARED)
    found = sum(array("i", tokens[at : at + _BLOCK_TOKENS]).tobytes() in text for at in places)
    return 2 * found > len(places)


def _place(
    tokens: list[int], index: int, messages: Sequence[BaseMessage], vocabulary: Vocabulary
) -> str:
    """Describe where the token at `index` lies among the messages."""
    prompt, offset = vocabulary.decode(tokens), len(vocabulary.decode(tokens[:index]))
    end = 0
    for number, message in enumerate(messages):
        if (text := message.text.strip()) and (start := prompt.find(text, end)) >= 0:
            end = start + len(text)
            if start <= offset < end:
                return f"near character {offset - start} of message {number} ({message.type})"
    return "in the tools, the schema or the template's own text"
