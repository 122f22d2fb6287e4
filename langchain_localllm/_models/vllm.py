"""Hugging Face checkpoints on vLLM, and on its fork Aphrodite."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from langchain_localllm._backends.adapters import rank_of
from langchain_localllm._backends.sources import (
    check_on_hub,
    checkpoint_name,
    require_engine,
    version_of,
)
from langchain_localllm._backends.vllm import loading
from langchain_localllm._migration import community
from langchain_localllm._migration.rules import accepting, set_once
from langchain_localllm._models.base import LocalModel
from langchain_localllm._models.chat import LocalChatModel
from langchain_localllm._models.llm import LocalLLM
from langchain_localllm._models.options import GenerationOptions, refuse_unknown
from langchain_localllm._runtime.sharing import Lease

Dtype = Annotated[
    Literal["auto", "half", "float16", "bfloat16", "float", "float32"],
    BeforeValidator(lambda dtype: str(dtype).removeprefix("torch.")),
]
_LORA_RANKS = (16, 32, 64, 128, 256, 320, 512)


class _OnEitherEngine(LocalModel):
    tensor_parallel_size: int | None = Field(default=None, ge=1, frozen=True)
    """The GPUs over which each layer is split."""
    pipeline_parallel_size: int | None = Field(default=None, ge=1, frozen=True)
    """The stages, often one for each node, into which the layers are divided."""
    distributed_executor_backend: str | None = Field(default=None, frozen=True)
    """What runs those workers: "mp" on one machine, or "ray" across several."""
    trust_remote_code: bool | None = Field(default=None, frozen=True)
    """Run the Python code that comes with the model. Off by default."""
    dtype: Dtype | None = Field(default=None, frozen=True)
    """Unset, the engine chooses by the checkpoint."""
    download_dir: str | Path | None = Field(default=None, frozen=True)
    """Where the weights are kept, instead of the Hugging Face cache."""
    quantization: str | None = Field(default=None, frozen=True)
    """Such as "awq" or "fp8". Unset, the checkpoint's own."""
    max_model_len: int | None = Field(default=None, ge=2, frozen=True)
    """The engine's window. Unset, `n_ctx`, or else as much of the trained length as fits."""
    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1, frozen=True)
    """The share of each GPU's memory that the engine takes."""

    @abstractmethod
    def _engine_kwargs(self) -> dict[str, Any]: ...

    def _check_engine(self) -> None:
        require_engine(self.provider, self.provider)

    def _check_call(self, options: GenerationOptions) -> None:
        given = {**self._engine_kwargs(), **self.model_kwargs}
        if options.speculate is False and given.get("speculative_config"):
            raise ValueError(
                f"With `speculative_config`, {self.provider} drafts for every request. Take out "
                "either that or speculate=False."
            )
        if options.lora and not (self.lora or given.get("enable_lora")):
            raise ValueError(
                f"{self.provider} must be loaded for LoRAs. Give `lora` to the constructor, or "
                f'{self.provider}_kwargs={{"enable_lora": True}}.'
            )

    def _acquire(self) -> Lease:
        name, token = checkpoint_name(self._source, self.provider), self._secret_token()
        arguments = self._arguments()
        check_on_hub(self._source, self.revision, token)
        key = repr([self.provider, version_of(self._source), sorted(arguments.items())])
        lease = Lease(
            key, partial(loading.load, self.provider, name, arguments, token, self.progress)
        )
        if self.n_ctx and self.n_ctx < lease.facts.context_length:
            lease.facts = replace(lease.facts, context_length=self.n_ctx)
        return lease

    def _arguments(self) -> dict[str, Any]:
        """For the engine's `LLM`, under its own names."""
        if self.prefix_cache_bytes:
            raise ValueError(
                f"{self.provider} keeps finished requests in whatever its cache has free, so "
                "`prefix_cache_bytes` can only be 0. Size the cache with `gpu_memory_utilization`."
            )
        own = _OnEitherEngine.model_fields.keys() - LocalModel.model_fields.keys()
        arguments = {
            **{name: getattr(self, name) for name in own},
            "download_dir": self.download_dir and str(Path(self.download_dir).expanduser()),
            "revision": self.revision,
            "max_num_seqs": self.max_batch_size,
            "enable_prefix_caching": None if self.prefix_cache_bytes is None else False,
        }
        arguments = {name: value for name, value in arguments.items() if value is not None}
        for more in (self._engine_kwargs(), self.model_kwargs):
            refuse_unknown(more, loading.argument_names(self.provider), f"{self.provider}_kwargs")
            for name, value in more.items():
                set_once(arguments, name, value)
        if lora := self._lora(self):
            set_once(arguments, "enable_lora", True)
            rank = rank_of(lora)
            arguments.setdefault("max_lora_rank", next((r for r in _LORA_RANKS if r >= rank), rank))
        if self.n_ctx and 0 < arguments.setdefault("max_model_len", self.n_ctx) < self.n_ctx:
            raise ValueError(f"n_ctx={self.n_ctx} is above `max_model_len`. Give only one.")
        return arguments


class _OnVllm(_OnEitherEngine):
    provider: ClassVar[str] = "vllm"

    vllm_kwargs: dict[str, Any] = Field(default_factory=dict, frozen=True)
    """On vLLM: any other argument of `vllm.LLM`."""

    def _engine_kwargs(self) -> dict[str, Any]:
        return self.vllm_kwargs


class _OnAphrodite(_OnEitherEngine):
    provider: ClassVar[str] = "aphrodite"

    aphrodite_kwargs: dict[str, Any] = Field(default_factory=dict, frozen=True)
    """On Aphrodite: any other argument of `aphrodite.LLM`."""

    def _engine_kwargs(self) -> dict[str, Any]:
        return self.aphrodite_kwargs


@accepting(community.VLLM)
class VLLM(_OnVllm, LocalLLM):
    """Text completion on vLLM, in this process.

    Example:
        llm = VLLM(model="Qwen/Qwen3-4B", max_tokens=64)
        llm.batch(["The three primary colours are", "The capital of Peru is"])
    """


@accepting(community.VLLM)
class ChatVLLM(_OnVllm, LocalChatModel):
    """Chat, tools and structured output on vLLM, in this process.

    Example:
        chat = ChatVLLM(model="Qwen/Qwen3-32B", tensor_parallel_size=2)
        chat.invoke("Hello!")
    """


@accepting(community.VLLM)
class Aphrodite(_OnAphrodite, LocalLLM):
    """Text completion on Aphrodite, in this process.

    Example:
        llm = Aphrodite(model="Qwen/Qwen3-4B", top_a=0.2, dry_multiplier=0.8)
        llm.invoke("Once upon a time")
    """


@accepting(community.VLLM)
class ChatAphrodite(_OnAphrodite, LocalChatModel):
    """Chat, tools and structured output on Aphrodite, in this process.

    Example:
        chat = ChatAphrodite(model="Qwen/Qwen3-4B")
        chat.invoke("Hello!")
    """
