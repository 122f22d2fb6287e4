"""Embeddings from ctransformers, which gives the last token's hidden state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._backends.ctransformers.runner import Settings, open_model
from langchain_localllm._backends.ctransformers.vocabulary import GgmlVocabulary


class CTransformersEmbedder:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._model = open_model(settings)
        self._vocabulary = GgmlVocabulary(self._model)
        self.limit = settings.n_ctx or self._model.context_length
        if not self.embed([""], {})[0]:
            raise ModelInvalidRequestError(
                f"ctransformers embeds only with Llama and Falcon, and {settings.path.name} is "
                "neither. Use LlamaCppEmbeddings or HuggingFaceEmbeddings."
            )

    def count(self, text: str, options: Mapping[str, Any]) -> int:
        return len(self._tokens(text))

    def embed(self, texts: Sequence[str], options: Mapping[str, Any]) -> list[list[float]]:
        settings, vectors = self._settings, []
        for text in texts:
            tokens = self._tokens(text)[: self.limit]
            self._model.evaluate(tokens, 0, settings.batch_size, settings.threads)
            vectors.append(self._model.last_hidden_state())
        return vectors

    def close(self) -> None:
        self._vocabulary.close()
        del self._model

    def _tokens(self, text: str) -> list[int]:
        return self._vocabulary.encode_prompt(text) or [self._model.eos]
