"""Hugging Face checkpoints on transformers."""

from __future__ import annotations

from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from langchain_localllm._backends.sources import checkpoint_name, require_engine
from langchain_localllm._models.base import LocalModel, fingerprint
from langchain_localllm._models.chat import LocalChatModel
from langchain_localllm._models.llm import LocalLLM
from langchain_localllm._runtime.sharing import Lease

Dtype = Annotated[
    Literal["auto", "float32", "float16", "bfloat16"],
    BeforeValidator(lambda dtype: str(dtype).removeprefix("torch.")),
]


class _OnTransformers(LocalModel):
    provider: ClassVar[str] = "transformers"

    dtype: Dtype | None = Field(default=None, frozen=True)
    """Unset, float32 on a CPU and half precision on a GPU. "auto" keeps the checkpoint's."""
    device_map: str | int | dict[str, Any] | None = Field(default=None, frozen=True)
    """Where the weights go, as in `from_pretrained`. Unset, the GPUs if there are any."""
    trust_remote_code: bool = Field(default=False, frozen=True)
    """Run the Python code that comes with the model."""

    def _check_engine(self) -> None:
        require_engine("transformers", "transformers", "torch", "accelerate")

    def _acquire(self) -> Lease:
        name = checkpoint_name(self._location, self.provider)
        from langchain_localllm._backends.transformers import loading, weights

        hub_kwargs = {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
        model_kwargs = dict(sorted(self.model_kwargs.items()))
        key = repr(
            [fingerprint(self._location), self.dtype, self.device_map, hub_kwargs, model_kwargs]
        )
        checkpoint = weights.Checkpoint(
            name,
            self.dtype,
            self.device_map,
            {**hub_kwargs, "token": self._secret_token()},
            model_kwargs,
        )
        context = self.n_ctx, self.max_batch_size, self.prefix_cache_bytes
        return Lease(
            (key, context), partial(loading.load, loading.Settings(checkpoint, key, *context))
        )


class HuggingFacePipeline(_OnTransformers, LocalLLM):
    """Text completion with a transformers model, in this process.

    Example:
        llm = HuggingFacePipeline(model="distilbert/distilgpt2", max_tokens=64)
        llm.invoke("The three primary colours are")
    """


class ChatHuggingFace(_OnTransformers, LocalChatModel):
    """Chat, tools and structured output with a transformers model, in this process.

    Example:
        chat = ChatHuggingFace(model="HuggingFaceTB/SmolLM2-1.7B-Instruct")
        chat.invoke("Hello!")
    """
