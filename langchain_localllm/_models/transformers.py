"""Hugging Face checkpoints on transformers and sentence-transformers."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from langchain_core.exceptions import ModelInvalidRequestError
from pydantic import BeforeValidator, Field, field_validator
from typing_extensions import Self

from langchain_localllm._backends.sources import HubId, checkpoint_name, require_engine, version_of
from langchain_localllm._migration import huggingface
from langchain_localllm._migration.rules import accepting
from langchain_localllm._models.base import LocalModel
from langchain_localllm._models.chat import LocalChatModel
from langchain_localllm._models.embeddings import LocalEmbeddings
from langchain_localllm._models.fingerprints import identity
from langchain_localllm._models.llm import LocalLLM
from langchain_localllm._models.options import refuse_unknown
from langchain_localllm._runtime.embedder import SharedEmbedder, share
from langchain_localllm._runtime.request import Lora
from langchain_localllm._runtime.sharing import Lease

Dtype = Annotated[
    Literal["auto", "float32", "float16", "bfloat16"],
    BeforeValidator(lambda dtype: str(dtype).removeprefix("torch.")),
]
_Opener = Callable[[], tuple[Any, Any]]

_HUB_KWARGS = ("cache_dir", "local_files_only", "subfolder")
_ENCODE_KWARGS = (
    *("prompt", "prompt_name", "batch_size", "normalize_embeddings", "precision", "truncate_dim"),
    *("device", "task", "convert_to_numpy", "convert_to_tensor"),
)


class _OnTransformers(LocalModel):
    provider: ClassVar[str] = "transformers"

    dtype: Dtype | None = Field(default=None, frozen=True)
    """Unset, float32 on a CPU and half precision on a GPU. "auto" keeps the checkpoint's."""
    device_map: str | int | dict[str, Any] | None = Field(default=None, frozen=True)
    """Where the weights go, as in `from_pretrained`. Unset, the GPUs if there are any."""
    trust_remote_code: bool = Field(default=False, frozen=True)
    """Run the Python code that comes with the model."""
    pipeline: Any = Field(default=None, frozen=True, exclude=True, repr=False)
    """A ready-made pipeline, whose model and settings are used."""
    tokenizer: Any = Field(default=None, frozen=True, exclude=True, repr=False)
    """A loaded tokenizer, instead of the checkpoint's. `model` may then be a loaded model."""

    @classmethod
    def from_model_id(
        cls, model_id: str, task: str | None = None, backend: str | None = None, **options: Any
    ) -> Self:
        """langchain-huggingface's way to write `cls(model=model_id, **options)`."""
        return cls.model_validate({"model": model_id, "task": task, "backend": backend, **options})

    def _check_engine(self) -> None:
        require_engine("transformers", "transformers", "torch", "accelerate")

    def _locate(self) -> Path | HubId | None:
        return super()._locate() if self.pipeline is None else None

    def _find_lora(self, name: str) -> Lora:
        if self.pipeline is not None:
            raise ModelInvalidRequestError(
                "`lora` would change the model that you have loaded. Call its `load_adapter` "
                "yourself, or give `model` as a path or an id."
            )
        return super()._find_lora(name)

    def _acquire(self) -> Lease:
        from langchain_localllm._backends.transformers import loading

        key, opener = self._checkpoint() if self.pipeline is None else self._users_model()
        context = self.n_ctx, self.max_batch_size, self.prefix_cache_bytes
        settings = loading.Settings(opener, key, *context)
        return Lease(
            (key, context), partial(loading.load, str(self.model), settings, self.progress)
        )

    def _users_model(self) -> tuple[Hashable, _Opener]:
        for name in ("dtype", "device_map", "revision", "model_kwargs"):
            if getattr(self, name) not in (None, {}):
                raise ValueError(f"The model is already loaded, so `{name}` cannot apply to it.")
        model = self.pipeline.model
        tokenizer = self.pipeline.tokenizer if self.tokenizer is None else self.tokenizer
        if tokenizer is None:
            raise ValueError("A loaded model needs its `tokenizer` too.")
        return (identity(model), identity(tokenizer)), lambda: (model, tokenizer)

    def _checkpoint(self) -> tuple[Hashable, _Opener]:
        name = checkpoint_name(self._source, self.provider)
        from langchain_localllm._backends.transformers import checkpoints

        model_kwargs = dict(sorted(self.model_kwargs.items()))
        hub_kwargs = {key: model_kwargs.pop(key) for key in _HUB_KWARGS if key in model_kwargs}
        hub_kwargs |= {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
        loading = [self.dtype, self.device_map, hub_kwargs, model_kwargs]
        tokenizer = None if self.tokenizer is None else identity(self.tokenizer)
        checkpoint = checkpoints.Checkpoint(
            name,
            self.dtype,
            self.device_map,
            {**hub_kwargs, "token": self._secret_token()},
            model_kwargs,
            self.tokenizer,
        )
        key = version_of(self._source), repr(loading), tokenizer
        return key, partial(checkpoints.load_checkpoint, checkpoint)

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        shared = {id(thing): thing for thing in (self.pipeline, self.tokenizer)}
        return super().__deepcopy__({**(memo or {}), **shared})


@accepting(huggingface.HUGGING_FACE_PIPELINE)
class HuggingFacePipeline(_OnTransformers, LocalLLM):
    """Text completion with a transformers model, in this process.

    Example:
        llm = HuggingFacePipeline(model="distilbert/distilgpt2", max_tokens=64)
        llm.invoke("The three primary colours are")
    """


@accepting(huggingface.CHAT_HUGGING_FACE)
class ChatHuggingFace(_OnTransformers, LocalChatModel):
    """Chat, tools and structured output with a transformers model, in this process.

    Example:
        chat = ChatHuggingFace(model="HuggingFaceTB/SmolLM2-1.7B-Instruct")
        chat.invoke("Hello!")
    """


@accepting(huggingface.HUGGING_FACE_EMBEDDINGS)
class HuggingFaceEmbeddings(LocalEmbeddings):
    """Embeddings from a sentence-transformers model, in this process.

    Example:
        embeddings = HuggingFaceEmbeddings(model="sentence-transformers/all-MiniLM-L6-v2")
        embeddings.embed_query("Where is Oslo?")
    """

    provider: ClassVar[str] = "transformers"

    model: str | Path = Field(default="sentence-transformers/all-mpnet-base-v2", frozen=True)
    device: Annotated[str, BeforeValidator(str)] | None = Field(default=None, frozen=True)
    """Such as "cpu" or "cuda:1". Unset, a GPU if there is one."""
    trust_remote_code: bool = Field(default=False, frozen=True)
    """Run the Python code that comes with the model."""
    cache_folder: str | Path | None = Field(default=None, frozen=True)
    """Where the model is kept, instead of the Hugging Face cache."""
    multi_process: bool = Field(default=False, frozen=True)
    """Spread each batch over a process for each GPU. A script then needs a `__main__` guard."""
    model_kwargs: dict[str, Any] = Field(default_factory=dict, frozen=True)
    """Further arguments of `SentenceTransformer`."""
    encode_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments of its `encode`, such as `prompt_name` or `truncate_dim`."""
    query_encode_kwargs: dict[str, Any] = Field(default_factory=dict)
    """For queries, instead of `encode_kwargs`."""

    @field_validator("encode_kwargs", "query_encode_kwargs")
    @classmethod
    def _check_encode_kwargs(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        refuse_unknown(kwargs, _ENCODE_KWARGS, "`encode`")
        return kwargs

    def _check_engine(self) -> None:
        require_engine("transformers", "sentence_transformers")

    def _acquire(self) -> SharedEmbedder:
        name = checkpoint_name(self._source, "sentence-transformers")
        from langchain_localllm._backends.transformers.embedder import SentenceEmbedder

        arguments = {
            "device": self.device,
            "revision": self.revision,
            "trust_remote_code": self.trust_remote_code,
            "cache_folder": self.cache_folder and str(Path(self.cache_folder).expanduser()),
            **dict(sorted(self.model_kwargs.items())),
        }
        key = version_of(self._source), repr(arguments), self.multi_process
        arguments["token"] = self._secret_token()
        load = partial(
            SentenceEmbedder, name, arguments, self.progress, has_pool=self.multi_process
        )
        return share(key, load)

    def _engine_options(self, *, is_query: bool) -> dict[str, Any]:
        return dict((is_query and self.query_encode_kwargs) or self.encode_kwargs)
