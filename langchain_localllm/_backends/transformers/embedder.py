"""Embeddings from sentence-transformers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sentence_transformers import SentenceTransformer

from langchain_localllm._backends.sources import explain_hub_errors
from langchain_localllm._backends.transformers import placement
from langchain_localllm._backends.transformers.loading import quiet

_UNLIMITED = 2**31


class SentenceEmbedder:
    def __init__(
        self, name: str, arguments: Mapping[str, Any], shown: bool | None, *, has_pool: bool
    ) -> None:
        with quiet(shown), explain_hub_errors(name):
            self._model = SentenceTransformer(name, **arguments)
        self.limit = int(min(self._model.max_seq_length or _UNLIMITED, _UNLIMITED))
        self._pool = self._model.start_multi_process_pool() if has_pool else None

    def count(self, text: str, options: Mapping[str, Any]) -> int:
        model = self._model
        if self.limit == _UNLIMITED:  # Static embeddings have no such tokenizer.
            return 0
        name = options.get("prompt_name") or model.default_prompt_name
        prompt = options.get("prompt") or model.prompts.get(name, "")
        return len(model.tokenizer(prompt + text, verbose=False)["input_ids"])

    def embed(self, texts: Sequence[str], options: Mapping[str, Any]) -> Any:
        fixed = {"batch_size": len(texts), "show_progress_bar": False, "pool": self._pool}
        return self._model.encode(list(texts), **options, **fixed)

    def close(self) -> None:
        if self._pool:
            self._model.stop_multi_process_pool(self._pool)
        del self._model
        placement.return_cached_memory()
