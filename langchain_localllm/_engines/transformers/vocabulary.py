"""The vocabulary of a transformers tokenizer."""

from collections.abc import Callable, Collection
from copy import copy
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError
from llguidance import LLTokenizer

from langchain_localllm._runtime.vocabulary import Vocabulary


class TokenizerVocabulary(Vocabulary):
    def __init__(
        self, tokenizer: Any, size: int, end_ids: Collection[int], *, encodes: bool = False
    ) -> None:
        """Read a tokenizer's pieces, padded to `size`: the logits' width, often rounded up."""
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
        decode = _token_decoder(self._tokenizer)
        self.pieces = [added[i].content.encode() if i in added else decode(i) for i in range(size)]
        bare, wrapped = self.encode("a"), self._tokenizer.encode("a").ids
        self.start_ids = wrapped[: wrapped.index(bare[0])]
        if encodes:
            self.closing_ids = wrapped[len(self.start_ids) + len(bare) :]

    def _tokenize(self, text: str) -> list[int]:
        # Unlike `encode`, the batch form lets other threads run meanwhile.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def _token_decoder(tokenizer: Any) -> Callable[[int], bytes]:
    if marker := getattr(tokenizer.decoder, "replacement", None):  # Metaspace (T5): no byte tokens.
        return lambda token: (tokenizer.id_to_token(token) or "").replace(marker, " ").encode()
    # Only llguidance knows the raw bytes of a token for the other kinds of decoder.
    decoder = LLTokenizer(tokenizer.to_str(), eos_token=0, slices=[])
    return lambda token: decoder.decode_bytes([token] if token < decoder.vocab_size else [])
