"""Embeddings from ctransformers, which gives the last token's hidden state."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._hub.ggml import ModelFile, find_ggml
from langchain_localllm._hub.sources import version_of
from langchain_localllm._runtime.loaded import Embedder

from ..spec import Loader, detach
from .loading import open_model
from .spec import PASS_TOKENS, CTransformersEmbeddingOptions
from .vocabulary import GgmlVocabulary


class CTransformersEmbedder(Embedder[str]):
    def __init__(self, file: ModelFile, options: CTransformersEmbeddingOptions) -> None:
        self._model = open_model(file, options, options.n_ctx, PASS_TOKENS)
        self._vocabulary = GgmlVocabulary(self._model)
        self.limit = options.n_ctx or self._model.context_length
        self.size_bytes = file.path.stat().st_size
        if not self.embed([""], {})[0]:
            raise ModelInvalidRequestError(
                f"ctransformers embeds only with Llama and Falcon, and {file.path.name} is "
                "neither. Use LlamaCppEmbeddings or HuggingFaceEmbeddings."
            )

    def count(self, text: str, options: Mapping[str, Any]) -> int:
        return len(self._vocabulary.encode_prompt(text))

    def embed(self, texts: Sequence[str], options: Mapping[str, Any]) -> list[list[float]]:
        vectors = []
        for text in texts:
            self._model.evaluate(self._tokens(text)[: self.limit], 0)
            vectors.append(self._model.last_hidden_state())
        return vectors

    def close(self) -> None:
        self._vocabulary.close()
        del self._model

    def _tokens(self, text: str) -> list[int]:
        return self._vocabulary.encode_prompt(text) or [self._model.eos]


def loader(options: CTransformersEmbeddingOptions) -> Loader[Embedder[str]]:
    file = find_ggml(options._source, options.model_file)
    own, key = detach(options, CTransformersEmbeddingOptions)
    return Loader((key, version_of(file.path)), partial(CTransformersEmbedder, file, own))
