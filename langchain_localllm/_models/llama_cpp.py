"""GGUF models on llama.cpp."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field

from langchain_localllm._backends.adapters import gguf_lora
from langchain_localllm._backends.llama_cpp.files import find_gguf
from langchain_localllm._backends.llama_cpp.planning import Wishes
from langchain_localllm._backends.sources import locate, require_engine, version_of
from langchain_localllm._migration import community
from langchain_localllm._migration.rules import accepting
from langchain_localllm._models.base import LocalModel
from langchain_localllm._models.chat import LocalChatModel
from langchain_localllm._models.embeddings import LocalEmbeddings
from langchain_localllm._models.holder import ModelHolder
from langchain_localllm._models.llm import LocalLLM
from langchain_localllm._models.options import refuse_unknown
from langchain_localllm._runtime.embedder import SharedEmbedder, share
from langchain_localllm._runtime.request import Lora
from langchain_localllm._runtime.sharing import Lease

CacheType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"]


class _Gguf(ModelHolder):
    provider: ClassVar[str] = "llamacpp"

    n_gpu_layers: int | None = Field(default=None, ge=-1, frozen=True)
    """Layers to put on the GPU: -1 for all, 0 for none. Unset, as many as fit."""
    n_threads: int | None = Field(default=None, ge=1, le=512, frozen=True)
    """Threads to compute on. Unset, one for each performance core."""
    n_batch: int | None = Field(default=None, ge=1, le=65536, frozen=True)
    """The most prompt tokens to read in one step."""
    use_mlock: bool = Field(default=False, frozen=True)
    """Keep the weights from being swapped out."""

    def _check_engine(self) -> None:
        require_engine("llamacpp", "llama_cpp")

    @contextmanager
    def _loading(self) -> Iterator[None]:
        from langchain_localllm._backends.llama_cpp import loading, native

        # LangChain's global `verbose` is not a wish for the engine's log.
        is_verbose = "verbose" in self.model_fields_set and vars(self)["verbose"]
        with super()._loading(), native.log_on_stderr() if is_verbose else nullcontext():
            if self.n_gpu_layers != 0:
                loading.warn_once_of_unused_gpu()
            yield


class _OnLlamaCpp(LocalModel, _Gguf):
    flash_attn: bool | None = Field(default=None, frozen=True)
    """Unset, flash attention is used where the device has it."""
    type_k: CacheType = Field(default="f16", frozen=True)
    """The type of the cache's keys. "q8_0" nearly halves their memory."""
    type_v: CacheType = Field(default="f16", frozen=True)
    """The same for its values. A quantised type needs flash attention."""
    use_mmap: bool | None = Field(default=None, frozen=True)
    """False reads the file instead of mapping it. True also loads one that exceeds the memory."""
    vocab_only: bool = Field(default=False, frozen=True)
    """Load no weights, to count tokens only."""
    draft_model: str | Path | None = Field(default=None, frozen=True)
    """A smaller GGUF with the same vocabulary, which guesses tokens for this one to check."""

    def _find_lora(self, name: str) -> Lora:
        return gguf_lora(name, self._secret_token())

    def _acquire(self) -> Lease:
        from langchain_localllm._backends.llama_cpp import loading

        refuse_unknown(self.model_kwargs, loading.model_kwarg_names(), "llama.cpp's model_kwargs")
        token = self._secret_token()
        path = find_gguf(self._source, self.revision, token)
        draft = find_gguf(locate(str(self.draft_model)), None, token) if self.draft_model else None
        settings = loading.Settings(
            path=path,
            wishes=Wishes(
                self.n_ctx, self.n_gpu_layers, self.max_batch_size, self.prefix_cache_bytes
            ),
            n_threads=self.n_threads,
            n_batch=self.n_batch,
            flash_attn=self.flash_attn,
            type_k=self.type_k,
            type_v=self.type_v,
            model_kwargs=dict(sorted(self.model_kwargs.items())),
            use_mmap=self.use_mmap,
            use_mlock=self.use_mlock,
            vocab_only=self.vocab_only,
            draft_path=draft,
        )
        key = repr(settings), version_of(path), draft and version_of(draft)
        return Lease(key, partial(loading.load, settings, self.progress))


@accepting(community.LLAMA_CPP)
class LlamaCpp(_OnLlamaCpp, LocalLLM):
    """Text completion with a GGUF model, in this process.

    Example:
        llm = LlamaCpp(model="models/qwen3-4b.gguf", max_tokens=64)
        llm.invoke("The three primary colours are")
    """


@accepting(community.CHAT_LLAMA_CPP)
class ChatLlamaCpp(_OnLlamaCpp, LocalChatModel):
    """Chat, tools and structured output with a GGUF model, in this process.

    Example:
        chat = ChatLlamaCpp(model="models/qwen3-4b.gguf")  # or "owner/repo:Q4_K_M"
        chat.invoke("Hello!")
    """


@accepting(community.LLAMA_CPP_EMBEDDINGS)
class LlamaCppEmbeddings(LocalEmbeddings, _Gguf):
    """Embeddings from a GGUF model, in this process.

    Example:
        embeddings = LlamaCppEmbeddings(model="models/bge-small.gguf", normalize=True)
        embeddings.embed_query("Where is Oslo?")
    """

    n_ctx: int | None = Field(default=None, ge=4, frozen=True)
    """The most tokens of a text. Unset, the trained length up to 2,048."""
    pooling: Literal["mean", "cls", "last"] | None = Field(default=None, frozen=True)
    """How the tokens become one vector. Unset, as the file says, or else their mean."""
    cache_type: CacheType = Field(default="f16", frozen=True)
    """The type of the cache, which only decoder models have."""
    verbose: bool = False
    """Show llama.cpp's log while the model loads."""

    def _acquire(self) -> SharedEmbedder:
        from langchain_localllm._backends.llama_cpp.embedder import LlamaEmbedder, Settings

        path = find_gguf(self._source, self.revision, self._secret_token())
        settings = Settings(
            path=path,
            n_ctx=self.n_ctx,
            n_batch=self.n_batch,
            n_threads=self.n_threads,
            n_gpu_layers=self.n_gpu_layers,
            pooling=self.pooling,
            cache_type=self.cache_type,
            use_mlock=self.use_mlock,
        )
        return share((settings, version_of(path)), partial(LlamaEmbedder, settings, self.progress))
