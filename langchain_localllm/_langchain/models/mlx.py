"""MLX and Hugging Face checkpoints on MLX."""

from typing import Any, Self

from langchain_localllm._engines.mlx import spec
from langchain_localllm._migration import mlx

from ..base import runs_on
from ..chat import LocalChatModel
from ..fields import fields_only
from ..llm import LocalLLM


@fields_only
class _Fields(spec.MlxOptions):
    @classmethod
    def from_model_id(
        cls,
        model_id: str,
        tokenizer_config: dict[str, Any] | None = None,
        adapter_file: str | None = None,
        lazy: bool = False,
        pipeline_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """langchain-community's way to write `cls(model=model_id, **options)`."""
        old = {"tokenizer_config": tokenizer_config, "adapter_file": adapter_file, "lazy": lazy}
        old["pipeline_kwargs"] = pipeline_kwargs
        given = {name: value for name, value in old.items() if value}
        return cls.model_validate({"model": model_id, **given, **options})


@runs_on(spec.MLX, mlx.MLX_PIPELINE)
class MLXPipeline(LocalLLM, _Fields):
    """Text completion on MLX, the engine of Apple silicon, in this process.

    Construct:
        ```python
        from langchain_localllm import MLXPipeline

        llm = MLXPipeline(model="mlx-community/Qwen3-4B-4bit", max_tokens=64)
        ```

    This engine's main options:
        model: The folder or the Hugging Face id of an MLX or a plain checkpoint.
        lora: An adapter from `mlx_lm.lora`.
        draft_model: A smaller model of the same family, for speculative decoding.
    """


@runs_on(spec.MLX, mlx.CHAT_MLX)
class ChatMLX(LocalChatModel, _Fields):
    """Chat, tools and structured output on MLX, the engine of Apple silicon, in this process.

    Construct:
        ```python
        from langchain_localllm import ChatMLX

        chat = ChatMLX(model="mlx-community/Qwen3-4B-4bit", temperature=0)
        ```

    This engine's main options:
        model: The folder or the Hugging Face id of an MLX or a plain checkpoint.
        lora: An adapter from `mlx_lm.lora`.
        draft_model: A smaller model of the same family, for speculative decoding.
    """
