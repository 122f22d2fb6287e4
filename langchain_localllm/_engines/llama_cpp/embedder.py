"""Pooled embeddings and a cross-encoder's scores, from a GGUF file."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._hub.gguf import find_gguf
from langchain_localllm._hub.sources import version_of
from langchain_localllm._runtime.loaded import Embedder, cut_before_closing

from .. import hardware
from ..relevance import relevance
from ..spec import Loader, detach
from . import ggml, native
from .context import Context, Row
from .loading import with_verbose_logging
from .placement import load_encoder
from .spec import LlamaCppEmbeddingOptions, LlamaCppEncoderOptions
from .vocabulary import LlamaVocabulary
from .wordpiece import WordPieceTokenizer

_MAX_SEQUENCES = 32
# The default is capped, since a text takes one pass whose memory is quadratic in its length.
_DEFAULT_N_CTX = 2048
_POOLINGS = {1: "mean", 2: "cls", 3: "last"}
_RANK = 4
_ENDS_IN_SOFTMAX = ("qwen3", "qwen3vl")


def loader(options: LlamaCppEmbeddingOptions) -> Loader[Embedder[str]]:
    path, (own, key) = find_gguf(options._source), detach(options, LlamaCppEmbeddingOptions)
    load = with_verbose_logging(options, partial(LlamaEmbedder, path, own))
    return Loader((key, version_of(path)), load)


def cross_encoder_loader(options: LlamaCppEncoderOptions) -> Loader[Embedder[tuple[str, str]]]:
    path, (own, key) = find_gguf(options._source), detach(options, LlamaCppEncoderOptions)
    load = with_verbose_logging(options, partial(LlamaCrossEncoder, path, own))
    return Loader((key, version_of(path)), load)


def _inspect(path: Path) -> tuple[dict[str, Any], int | None]:
    """Return a GGUF file's metadata and its pooling type, which is `_RANK` for a reranker."""
    native.initialize()
    metadata = native.read_metadata(path)
    pooling = metadata.get(f"{metadata['general.architecture']}.pooling_type")
    return metadata, pooling or (_RANK if _has_classifier(metadata) else None)


def _has_classifier(metadata: Mapping[str, Any]) -> bool:
    return bool(metadata[ggml.TENSORS].keys() & {"cls.weight", "cls.output.weight"})


def _check_is_whole(path: Path, metadata: Mapping[str, Any]) -> None:
    """Refuse a BERT reranker that lacks a layer, which llama.cpp would run without complaint."""
    if metadata["general.architecture"] != "bert":
        return
    is_wordpiece = metadata.get("tokenizer.ggml.model") == "bert"
    if not metadata[ggml.TENSORS].keys() >= {"cls.weight", "cls.output.weight"}:
        cause = "its pooler layer was lost in the conversion to GGUF"
    elif is_wordpiece and metadata.get("tokenizer.ggml.token_type_count", 1) > 1:
        cause = "llama.cpp leaves out the token types by which it tells query from document"
    else:
        return
    raise ModelInvalidRequestError(
        f"{path} would rank badly, since {cause}. Give the original checkpoint to Reranker or "
        "HuggingFaceCrossEncoder instead."
    )


class _Encoder:
    def __init__(
        self, path: Path, metadata: Mapping[str, Any], own: LlamaCppEncoderOptions, pooling: str
    ) -> None:
        trained = metadata.get(f"{metadata['general.architecture']}.context_length")
        # Past its trained positions, an encoder aborts the process.
        self.limit = min(trained or _DEFAULT_N_CTX, own.n_ctx or _DEFAULT_N_CTX)
        self.size_bytes = sum(metadata[ggml.TENSORS].values())
        self._pass_tokens = own.n_batch or 512
        size = max(self.limit, self._pass_tokens, _MAX_SEQUENCES)
        threads = own.n_threads or hardware.performance_cores()
        fields = {
            **dict.fromkeys(("n_ctx", "n_batch", "n_ubatch"), size),
            **dict.fromkeys(("type_k", "type_v"), ggml.cache_type(own.cache_type)),
            **dict.fromkeys(("n_threads", "n_threads_batch"), threads),
            "n_seq_max": _MAX_SEQUENCES,
            "kv_unified": True,
            "embeddings": True,
            "pooling_type": native.pooling_type(pooling),
        }
        self._weights = load_encoder(path, metadata, own, fields)
        is_wordpiece = metadata.get("tokenizer.ggml.model") == "bert"
        self._wordpiece = WordPieceTokenizer(self._weights, metadata) if is_wordpiece else None
        self._context = Context(self._weights, fields)

    def close(self) -> None:
        self._context.close()
        del self._weights

    def _pooled(self, documents: Sequence[list[int]]) -> list[Row]:
        passes = self._split_into_passes(documents)
        return [row for part in passes for row in self._context.embed(part)]

    def _split_into_passes(self, documents: Sequence[list[int]]) -> Iterator[list[list[int]]]:
        part: list[list[int]] = []
        for tokens in documents:
            is_full = len(tokens) + sum(map(len, part)) > self._pass_tokens
            if part and (is_full or len(part) == _MAX_SEQUENCES):
                yield part
                part = []
            part.append(tokens)
        yield part


class LlamaEmbedder(_Encoder, Embedder[str]):
    def __init__(self, path: Path, own: LlamaCppEmbeddingOptions) -> None:
        metadata, pooling = _inspect(path)
        if pooling == _RANK:
            raise ModelInvalidRequestError(
                f"{path} is a cross-encoder: it reranks, and its vectors retrieve nothing. Use it "
                "with Reranker or LlamaCppCrossEncoder."
            )
        super().__init__(path, metadata, own, own.pooling or _POOLINGS.get(pooling or 0, "mean"))

    def count(self, text: str, options: Mapping[str, Any]) -> int:
        return len(self._tokens(text))

    def embed(self, texts: Sequence[str], options: Mapping[str, Any]) -> list[Row]:
        bare = self._weights.tokenize(b"", as_document=True)
        closing = len(bare) - 1 if bare[:1] == [self._weights.bos] else len(bare)
        documents = [cut_before_closing(self._tokens(text), self.limit, closing) for text in texts]
        # Pooling needs a token, which an empty text lacks if the model adds none.
        return self._pooled([tokens or [self._weights.eos] for tokens in documents])

    def _tokens(self, text: str) -> list[int]:
        if self._wordpiece:
            opening, *closing = self._weights.tokenize(b"", as_document=True)
            return [opening, *self._wordpiece.encode(text), *closing]
        return self._weights.tokenize(text.encode(), as_document=True)


class LlamaCrossEncoder(_Encoder, Embedder[tuple[str, str]]):
    """Scores pairs of texts, laid out as by llama-server but with no text read as control."""

    def __init__(self, path: Path, own: LlamaCppEncoderOptions) -> None:
        metadata, pooling = _inspect(path)
        if not _has_classifier(metadata) and pooling != _RANK:
            raise ModelInvalidRequestError(
                f"{path} has no head that scores a pair of texts. Choose a reranker, or use this "
                "model with LlamaCppEmbeddings."
            )
        _check_is_whole(path, metadata)
        super().__init__(path, metadata, own, "rank")
        self._gives_probabilities = metadata["general.architecture"] in _ENDS_IN_SOFTMAX
        self._template = metadata.get("tokenizer.chat_template.rerank")
        self._vocabulary = LlamaVocabulary(self._weights) if self._template else None

    def count(self, text: tuple[str, str], options: Mapping[str, Any]) -> int:
        return len(self._tokens(*text))

    def embed(self, texts: Sequence[tuple[str, str]], options: Mapping[str, Any]) -> list[Row]:
        rows = self._pooled([self._truncated_tokens(*pair) for pair in texts])
        if options.get("as_probability") and not self._gives_probabilities:
            return list(relevance(rows))
        return [row[:1] for row in rows]

    def close(self) -> None:
        self._vocabulary = None
        super().close()

    def _truncated_tokens(self, query: str, document: str) -> list[int]:
        """Tokenize a pair, cutting the longer text until it fits. Markers and template stay."""
        while (excess := len(tokens := self._tokens(query, document)) - self.limit) > 0:
            if not (longest := max(len(query), len(document))):
                raise ModelInvalidRequestError(
                    "The model's template alone is too long. Raise `n_ctx`."
                )
            kept = longest - max(1, min(longest // 2, longest * excess // len(tokens)))
            query, document = query[:kept], document[:kept]
        return tokens or [self._weights.eos]

    def _tokens(self, query: str, document: str) -> list[int]:
        literal = self._wordpiece.encode if self._wordpiece else self._weights.literal
        if not (self._template and self._vocabulary):
            before, between, after = self._weights.pair_markers()
            return [*before, *literal(query), *between, *literal(document), *after]
        given = {"{query}": query, "{document}": document}
        parts = re.split("({query}|{document})", self._template)
        if self._wordpiece:  # WordPiece splits at words, so each part can be tokenized alone.
            encode = self._vocabulary.encode
            return [t for p in parts for t in (literal(given[p]) if p in given else encode(p))]
        text = ""
        cuts: list[int] = []
        for part in parts:
            cuts += [len(text) + at for at in self._vocabulary.cuts_in(given.get(part, ""))]
            text += given.get(part, part)
        return self._vocabulary.encode_with_cuts(text, cuts)
