"""Prompts for filling a gap, on the models that have tokens for it."""

from __future__ import annotations

from langchain_localllm._runtime.vocabulary import Vocabulary

_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
)


def infill_prompt(vocabulary: Vocabulary, prefix: str, suffix: str) -> str | None:
    for opening, gap, closing in _MARKERS:
        if vocabulary.added.keys() >= {opening, gap, closing}:
            return f"{opening}{prefix}{gap}{suffix}{closing}"
    return None
