"""The vocabulary of a transformers tokenizer."""

from __future__ import annotations

from collections.abc import Collection
from copy import copy
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError
from llguidance import LLTokenizer

from langchain_localllm._runtime.vocabulary import Vocabulary


class TokenizerVocabulary(Vocabulary):
    def __init__(self, tokenizer: Any, size: int, end_ids: Collection[int]) -> None:
        """`size` is the width of the logits, which is often rounded up from the token count."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ModelInvalidRequestError(
                f"{type(tokenizer).__name__} is not built on the tokenizers library, which "
                "streaming and grammars need. Use a copy of the model that has a tokenizer.json."
            )
        # A private copy never truncates or pads, and nobody reconfigures it under a thread.
        self._tokenizer = copy(tokenizer.backend_tokenizer)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = False
        added = self._tokenizer.get_added_tokens_decoder()
        self.added = {token.content: index for index, token in added.items()}
        ends = {*end_ids, tokenizer.eos_token_id} - {None}
        self.end_ids = frozenset(index for index in ends if index < size)
        self.control_ids = self.end_ids | {i for i, t in added.items() if t.special and i < size}
        self.bos_token = tokenizer.bos_token or ""
        self.eos_token = tokenizer.eos_token or ""
        # Only llguidance knows the raw bytes of a token for each kind of decoder.
        speller = LLTokenizer(self._tokenizer.to_str(), eos_token=0, slices=[])
        self.pieces = [
            added[index].content.encode()
            if index in added
            else speller.decode_bytes([index] if index < speller.vocab_size else [])
            for index in range(size)
        ]
        wrapped = self._tokenizer.encode("a").ids
        self.start_ids = wrapped[: wrapped.index(self.encode("a")[0])]

    def _tokenize(self, text: str) -> list[int]:
        # Unlike `encode`, the batch form lets other threads run meanwhile.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)
