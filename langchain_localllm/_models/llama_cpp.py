"""GGUF models on llama.cpp."""

from __future__ import annotations

from functools import partial
from typing import ClassVar, Literal

from pydantic import Field

from langchain_localllm._backends.llama_cpp.files import find_gguf
from langchain_localllm._backends.llama_cpp.planning import Wishes
from langchain_localllm._backends.sources import require_engine
from langchain_localllm._models.base import LocalModel
from langchain_localllm._models.chat import LocalChatModel
from langchain_localllm._models.llm import LocalLLM
from langchain_localllm._models.options import refuse_unknown
from langchain_localllm._runtime.sharing import Lease

CacheType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"]


class _OnLlamaCpp(LocalModel):
    provider: ClassVar[str] = "llamacpp"

    n_gpu_layers: int | None = Field(default=None, ge=-1, frozen=True)
    """Layers to put on the GPU: -1 for all, 0 for none. Unset, as many as fit."""
    n_threads: int | None = Field(default=None, ge=1, le=512, frozen=True)
    """Threads to compute on. Unset, one for each performance core."""
    n_batch: int | None = Field(default=None, ge=1, le=65536, frozen=True)
    """The most prompt tokens to read in one step."""
    flash_attn: bool | None = Field(default=None, frozen=True)
    """Unset, flash attention is used where the device has it."""
    type_k: CacheType = Field(default="f16", frozen=True)
    """The type of the cache's keys. "q8_0" nearly halves their memory."""
    type_v: CacheType = Field(default="f16", frozen=True)
    """The same for its values. A quantised type needs flash attention."""

    def _check_engine(self) -> None:
        require_engine("llamacpp", "llama_cpp")

    def _acquire(self) -> Lease:
        from langchain_localllm._backends.llama_cpp import loading

        refuse_unknown(self.model_kwargs, loading.model_kwarg_names(), "llama.cpp's model_kwargs")
        path = find_gguf(self._location, self.revision, self._secret_token())
        if self.n_gpu_layers != 0:
            loading.warn_once_of_unused_gpu()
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
        )
        return Lease((repr(settings), path.stat().st_mtime_ns), partial(loading.load, settings))


class LlamaCpp(_OnLlamaCpp, LocalLLM):
    """Text completion with a GGUF model, in this process.

    Example:
        llm = LlamaCpp(model="models/qwen3-4b.gguf", max_tokens=64)
        llm.invoke("The three primary colours are")
    """


class ChatLlamaCpp(_OnLlamaCpp, LocalChatModel):
    """Chat, tools and structured output with a GGUF model, in this process.

    Example:
        chat = ChatLlamaCpp(model="models/qwen3-4b.gguf")  # or "owner/repo:Q4_K_M"
        chat.invoke("Hello!")
    """
