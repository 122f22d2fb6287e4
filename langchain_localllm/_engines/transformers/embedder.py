"""Embeddings and cross-encoders from sentence-transformers."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from langchain_core.exceptions import ModelInvalidRequestError
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.util import load_file_path, quantize_embeddings

from langchain_localllm._hub.errors import explain_hub_errors
from langchain_localllm._hub.sources import checkpoint_name, read_json, version_of
from langchain_localllm._runtime.loaded import Embedder

from ..relevance import relevance
from ..spec import Loader
from . import placement
from .attention import without_cudnn
from .loading import quiet
from .spec import EncoderOptions, SentenceTransformersOptions

_UNLIMITED = 2**31
# The names of the saved prompts that each encode method looks for, in order.
_PROMPTS: dict[Any, tuple[str, ...]] = {
    "encode_query": ("query",),
    "encode_document": ("document", "passage", "corpus"),
}


class SentenceEmbedder(Embedder[str]):
    def __init__(
        self, name: str, arguments: Mapping[str, Any], shown: bool | None, *, has_pool: bool
    ) -> None:
        with quiet(shown), explain_hub_errors(name):
            if _is_cross_encoder(name, arguments):
                raise ModelInvalidRequestError(
                    f"{name} is a cross-encoder: it scores pairs of texts, and its vectors "
                    "retrieve nothing. Use it with Reranker or HuggingFaceCrossEncoder."
                )
            self._model = SentenceTransformer(name, **arguments)
        self.limit = int(min(self._model.max_seq_length or _UNLIMITED, _UNLIMITED))
        self.size_bytes = sum(weight.nbytes for weight in self._model.parameters())
        self._pool = self._model.start_multi_process_pool() if has_pool else None

    def count(self, text: str, options: Mapping[str, Any]) -> int:
        return _count_tokens(self._model, text, self._prompt(options))

    @without_cudnn
    def embed(self, texts: Sequence[str], options: Mapping[str, Any]) -> Any:
        fixed = {"batch_size": len(texts), "show_progress_bar": False, "pool": self._pool}
        # As a `prompt`, a prefix is left out of the pooling where the model was trained that way.
        arguments = {**options, **fixed, "prompt": self._prompt(options), "prompt_name": None}
        for name in ("prefix", "precision", "ranges"):  # Windows are averaged as floats.
            arguments.pop(name, None)
        return getattr(self._model, arguments.pop("method", "encode"))(list(texts), **arguments)

    def quantize(self, rows: list[Any], options: Mapping[str, Any]) -> list[Any]:
        if (precision := options.get("precision") or "float32") == "float32":
            return rows
        vectors, ranges = np.asarray(rows, np.float32), options.get("ranges")
        ranges = None if ranges is None else np.asarray(ranges, np.float32)
        if ranges is not None and ranges.shape != (2, width := len(vectors[0])):
            raise ModelInvalidRequestError(
                f"`ranges` has the shape {ranges.shape}. Give two rows of {width} numbers: the "
                "lowest and the highest value of each dimension."
            )
        return list(quantize_embeddings(vectors, precision, ranges).astype(np.float64))

    def _prompt(self, options: Mapping[str, Any]) -> str:
        """Return the text put before each input. A prefix replaces the model's default prompt."""
        prompts, prefix = self._model.prompts, options.get("prefix")
        if (prompt := options.get("prompt")) is None and (name := options.get("prompt_name")):
            if name not in prompts:
                raise ModelInvalidRequestError(
                    f"This model has no prompt named {name!r}. It has: {', '.join(prompts)}."
                )
            prompt = prompts[name]
        if prompt is None and prefix is None:
            saved = (name for name in _PROMPTS.get(options.get("method"), ()) if name in prompts)
            prompt = prompts.get(next(saved, self._model.default_prompt_name))
        return f"{prompt or ''}{prefix or ''}"

    def close(self) -> None:
        if self._pool:
            self._model.stop_multi_process_pool(self._pool)
        del self._model
        placement.return_cached_memory()


class SentenceCrossEncoder(Embedder[tuple[str, str]]):
    def __init__(self, name: str, arguments: Mapping[str, Any], shown: bool | None) -> None:
        with quiet(shown), explain_hub_errors(name):
            config = _read_config(name, "config.json", arguments) or {}
            scores = _architecture(config).endswith(("ForSequenceClassification", "ForCausalLM"))
            if config and not scores and not _is_cross_encoder(name, arguments):
                raise ModelInvalidRequestError(
                    f"{name} has no head that scores a pair of texts. Choose a reranker, or use "
                    "this model with HuggingFaceEmbeddings."
                )
            self._model = CrossEncoder(name, **arguments)
        if self._model.num_labels > 2:
            raise ModelInvalidRequestError(
                f"{name} gives {self._model.num_labels} labels, not one score. Choose a reranker."
            )
        self.limit = int(min(self._model.max_seq_length or _UNLIMITED, _UNLIMITED))
        self.size_bytes = sum(weight.nbytes for weight in self._model.parameters())

    def count(self, text: tuple[str, str], options: Mapping[str, Any]) -> int:
        prompt = self._model.prompts.get(self._model.default_prompt_name)
        return _count_tokens(self._model, text, prompt)

    @without_cudnn
    def embed(self, texts: Sequence[tuple[str, str]], options: Mapping[str, Any]) -> Any:
        predict = partial(self._model.predict, batch_size=len(texts), show_progress_bar=False)
        if options.get("as_probability"):
            logits = predict(list(texts), activation_fn=lambda scores: scores)
            return relevance(logits.reshape(len(texts), -1))
        scores = predict(list(texts))
        return scores.reshape(len(texts), -1)[:, -1:]  # Of two labels, the second is "relevant".

    def close(self) -> None:
        del self._model
        placement.return_cached_memory()


def _count_tokens(model: Any, text: str | tuple[str, str], prompt: str | None) -> int:
    """Count the tokens of a whole input, with the model's prompt and any chat template."""
    uncut = {"text": {"truncation": False, "verbose": False}}
    ids = model.preprocess([text], prompt=prompt, processing_kwargs=uncut).get("input_ids")
    return 0 if ids is None else int(ids.numel())


def _read_config(name: str, file: str, arguments: Mapping[str, Any]) -> Any:
    where = {n: arguments.get(n) for n in ("token", "cache_folder", "revision", "local_files_only")}
    path = load_file_path(name, file, **where)
    return path and read_json(Path(path))


def _architecture(config: Mapping[str, Any]) -> str:
    return str((config.get("architectures") or [""])[0])


def _is_cross_encoder(name: str, arguments: Mapping[str, Any]) -> bool:
    if _read_config(name, "modules.json", arguments):
        own = _read_config(name, "config_sentence_transformers.json", arguments) or {}
        return own.get("model_type") == "CrossEncoder"
    # A cross-encoder has one label. A text classifier has more, and its vectors are usable.
    config = _read_config(name, "config.json", arguments) or {}
    has_one_label = len(config.get("id2label") or ()) == 1
    return has_one_label and _architecture(config).endswith("ForSequenceClassification")


def _arguments(options: EncoderOptions) -> tuple[str, dict[str, Any], Hashable]:
    name = checkpoint_name(options._source.location, "sentence-transformers")
    arguments = {
        "device": options.device,
        "revision": options.revision,
        "trust_remote_code": options.trust_remote_code,
        "cache_folder": options.cache_folder and str(Path(options.cache_folder).expanduser()),
        **dict(sorted(options.model_kwargs.items())),
    }
    key = version_of(options._source.location), repr(arguments)
    return name, {**arguments, "token": options._secret_token}, key


def loader(options: SentenceTransformersOptions) -> Loader[Embedder[str]]:
    name, arguments, key = _arguments(options)
    load = partial(
        SentenceEmbedder, name, arguments, options.progress, has_pool=options.multi_process
    )
    return Loader((key, options.multi_process), load)


def cross_encoder_loader(options: EncoderOptions) -> Loader[Embedder[tuple[str, str]]]:
    name, arguments, key = _arguments(options)
    return Loader(
        (key, SentenceCrossEncoder),
        partial(SentenceCrossEncoder, name, arguments, options.progress),
    )
