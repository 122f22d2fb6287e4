"""Embeddings from sentence-transformers."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformer

from langchain_localllm._hub.errors import explain_hub_errors
from langchain_localllm._hub.sources import checkpoint_name, version_of
from langchain_localllm._runtime.loaded import Embedder

from ..spec import Loader
from . import placement
from .loading import quiet
from .spec import SentenceTransformersOptions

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


def loader(options: SentenceTransformersOptions) -> Loader[Embedder]:
    name = checkpoint_name(options._source.location, "sentence-transformers")

    arguments = {
        "device": options.device,
        "revision": options.revision,
        "trust_remote_code": options.trust_remote_code,
        "cache_folder": options.cache_folder and str(Path(options.cache_folder).expanduser()),
        **dict(sorted(options.model_kwargs.items())),
    }
    key = version_of(options._source.location), repr(arguments), options.multi_process
    arguments["token"] = options._secret_token
    load = partial(
        SentenceEmbedder, name, arguments, options.progress, has_pool=options.multi_process
    )
    return Loader(key, load)
