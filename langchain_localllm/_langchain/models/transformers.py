"""Hugging Face checkpoints on transformers and sentence-transformers."""

from collections.abc import Mapping
from typing import Any, Self

from langchain_core.exceptions import ModelInvalidRequestError
from pydantic import Field, field_validator

from langchain_localllm._common.checks import refuse_unknown
from langchain_localllm._engines.transformers import spec
from langchain_localllm._migration import huggingface
from langchain_localllm._session.encoders import EmbeddingSettings, checked_text

from ..base import runs_on
from ..chat import LocalChatModel
from ..encoders import LocalCrossEncoder, LocalEmbeddings
from ..fields import fields_only
from ..llm import LocalLLM

_ENCODE_KWARGS = (
    *("prompt", "prompt_name", "batch_size", "normalize_embeddings", "precision", "truncate_dim"),
    *("device", "task", "convert_to_numpy", "convert_to_tensor", "ranges"),
)


def _check_precision(kwargs: Mapping[str, Any]) -> None:
    precision = kwargs.get("precision")
    needs_ranges, has_ranges = precision in ("int8", "uint8"), kwargs.get("ranges") is not None
    if needs_ranges and not has_ranges:
        raise ModelInvalidRequestError(
            f"precision={precision!r} needs `ranges` beside it, or each batch would get its own "
            "scale and vectors could not be compared. From the float vectors of a sample of your "
            'texts, give "ranges": [vectors.min(axis=0), vectors.max(axis=0)].'
        )
    if has_ranges and not needs_ranges:
        raise ModelInvalidRequestError('`ranges` needs a `precision` of "int8" or "uint8".')


@fields_only
class _Fields(spec.TransformersOptions):
    @classmethod
    def from_model_id(
        cls, model_id: str, task: str | None = None, backend: str | None = None, **options: Any
    ) -> Self:
        """langchain-huggingface's way to write `cls(model=model_id, **options)`."""
        return cls.model_validate({"model": model_id, "task": task, "backend": backend, **options})


@runs_on(spec.TRANSFORMERS, huggingface.HUGGING_FACE_PIPELINE)
class HuggingFacePipeline(LocalLLM, _Fields):
    """Text completion with a transformers model, in this process.

    Construct:
        ```python
        from langchain_localllm import HuggingFacePipeline

        llm = HuggingFacePipeline(model="distilbert/distilgpt2", max_tokens=64)
        ```

    This engine's main options:
        model: A checkpoint's folder, or its Hugging Face id.
        dtype, device_map: Unset, they suit the hardware.
        pipeline: A ready-made pipeline, instead of `model`.
    """


@runs_on(spec.TRANSFORMERS, huggingface.CHAT_HUGGING_FACE)
class ChatHuggingFace(LocalChatModel, _Fields):
    """Chat, tools and structured output with a transformers model, in this process.

    Construct:
        ```python
        from langchain_localllm import ChatHuggingFace

        chat = ChatHuggingFace(model="HuggingFaceTB/SmolLM2-1.7B-Instruct", temperature=0)
        ```

    This engine's main options:
        model: A checkpoint's folder, or its Hugging Face id.
        dtype, device_map: Unset, they suit the hardware.
        pipeline: A ready-made pipeline, instead of `model`.
    """


@fields_only
class _EmbeddingFields(spec.SentenceTransformersOptions, EmbeddingSettings):
    encode_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments of sentence-transformers' `encode`, such as `prompt_name` or `truncate_dim`."""
    query_encode_kwargs: dict[str, Any] = Field(default_factory=dict)
    """The arguments of `encode` for queries, instead of `encode_kwargs`."""

    @field_validator("encode_kwargs", "query_encode_kwargs")
    @classmethod
    def _check_encode_kwargs(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        refuse_unknown(kwargs, _ENCODE_KWARGS, "`encode`")
        _check_precision(kwargs)
        return kwargs

    def _prefix_and_engine_options(self, *, is_query: bool) -> tuple[str, dict[str, Any]]:
        options = dict((is_query and self.query_encode_kwargs) or self.encode_kwargs)
        _check_precision(options)  # A pickle is not validated.
        side = "query" if is_query else "document"
        if (prefix := getattr(self, f"{side}_prefix")) or f"{side}_prefix" in self.model_fields_set:
            options["prefix"] = checked_text(prefix)  # The engine adds it itself.
        return "", options if "task" in options else {**options, "method": f"encode_{side}"}


@runs_on(spec.TRANSFORMERS, huggingface.HUGGING_FACE_EMBEDDINGS)
class HuggingFaceEmbeddings(_EmbeddingFields, LocalEmbeddings):
    """Embeddings from a sentence-transformers model, in this process.

    Construct:
        ```python
        from langchain_localllm import HuggingFaceEmbeddings

        embeddings = HuggingFaceEmbeddings(model="sentence-transformers/all-MiniLM-L6-v2")
        ```

    This engine's main options:
        model: A folder, or a Hugging Face id.
        device: Such as "cpu" or "cuda:1". Unset, a GPU if there is one.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1.0 called plain `encode`, and its vectors may be stored beside this object.
        if "dimensions" not in (values := state["__dict__"]):
            values["encode_kwargs"] = {"task": None, **values["encode_kwargs"]}
            if values["query_encode_kwargs"]:
                values["query_encode_kwargs"] = {"task": None, **values["query_encode_kwargs"]}
        super().__setstate__(state)


@fields_only
class _EncoderFields(spec.EncoderOptions): ...


@runs_on(spec.TRANSFORMERS, huggingface.HUGGING_FACE_EMBEDDINGS)
class HuggingFaceCrossEncoder(_EncoderFields, LocalCrossEncoder):
    """Scores (query, document) pairs with a sentence-transformers cross-encoder, in this process.

    Construct:
        ```python
        from langchain_localllm import HuggingFaceCrossEncoder

        scorer = HuggingFaceCrossEncoder(model="cross-encoder/ms-marco-MiniLM-L6-v2")
        ```

    This engine's main options:
        model: A folder, or a Hugging Face id.
        device: Such as "cpu" or "cuda:1". Unset, a GPU if there is one.
    """
