"""The vocabulary inside a GGML file, which does not say which tokens are controls."""

import re

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._runtime.request import closed_error
from langchain_localllm._runtime.vocabulary import Vocabulary, any_of

from .native import Model

_MARKER = re.compile(rb"<\|\w+\|>")
# The native tokenizer stops at a NUL, and overflows its stack on a very long word.
_UNSAFE = re.compile(r"\0|\S{256}|\s{256}")


class GgmlVocabulary(Vocabulary):
    def __init__(self, model: Model) -> None:
        self._model: Model | None = model
        self.pieces = pieces = model.pieces()
        if model.is_llama:  # Its control tokens come back as no text.
            pieces[model.bos], pieces[model.eos] = b"<s>", b"</s>"
        self.end_ids = model.end_tokens()
        markers = {token for token, piece in enumerate(pieces) if _MARKER.fullmatch(piece)}
        self.control_ids = frozenset({model.bos, *self.end_ids, *markers})
        self.added = {self.spell(token): token for token in self.control_ids if pieces[token]}
        self.start_ids = [model.bos] if model.is_llama else []
        self.bos_token, self.eos_token = self.spell(model.bos), self.spell(model.eos)
        self._split = re.compile(f"({any_of(self.added).pattern})").split
        # As a C string the NUL token is empty. Byte tokens are in order, so it is before \x01.
        self._nul = pieces.index(b"\x01") - 1 if b"\x01" in pieces else None
        if self._nul is not None:
            pieces[self._nul] = b"\0"

    def _tokenize(self, text: str) -> list[int]:
        tokens = []
        for part in self._split(text):
            tokens += [self.added[part]] if part in self.added else self._tokenize_plain(part)
        return tokens

    def _tokenize_plain(self, text: str) -> list[int]:
        # The local reference keeps the model alive if it is closed meanwhile.
        model = self._model
        if model is None:
            raise closed_error()
        cuts = [match.end() for match in _UNSAFE.finditer(text)]
        tokens: list[int] = []
        for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
            part = text[start:end]
            # After a neutral character, SentencePiece adds no space.
            lead = b"\x02" if start else b""
            if body := part.removesuffix("\0").encode():
                tokens += model.tokenize(lead + body)[len(model.tokenize(lead)) if lead else 0 :]
            if part.endswith("\0"):
                tokens.append(self._nul_token())
        return tokens

    def _nul_token(self) -> int:
        if self._nul is None:
            raise ModelInvalidRequestError("This model has no token for NUL. Take it out.")
        return self._nul

    def close(self) -> None:
        self._model = None
