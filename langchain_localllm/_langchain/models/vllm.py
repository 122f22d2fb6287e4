"""Hugging Face checkpoints on vLLM, and on its fork Aphrodite."""

from langchain_localllm._engines.vllm import spec
from langchain_localllm._migration import community

from ..base import runs_on
from ..chat import LocalChatModel
from ..fields import fields_only
from ..llm import LocalLLM


@fields_only
class _VllmFields(spec.VllmOptions): ...


@runs_on(spec.VLLM, community.VLLM)
class VLLM(LocalLLM, _VllmFields):
    """Text completion on vLLM, in this process.

    Construct:
        ```python
        from langchain_localllm import VLLM

        llm = VLLM(model="Qwen/Qwen3-4B", max_tokens=64)
        ```

    This engine's main options:
        model: A checkpoint's folder, or its Hugging Face id.
        tensor_parallel_size: The GPUs over which each layer is split.
        gpu_memory_utilization: The share of each GPU's memory that the engine takes.
        vllm_kwargs: Any other argument of `vllm.LLM`.
    """


@runs_on(spec.VLLM, community.VLLM)
class ChatVLLM(LocalChatModel, _VllmFields):
    """Chat, tools and structured output on vLLM, in this process.

    Construct:
        ```python
        from langchain_localllm import ChatVLLM

        chat = ChatVLLM(model="Qwen/Qwen3-4B", temperature=0)
        ```

    This engine's main options:
        model: A checkpoint's folder, or its Hugging Face id.
        tensor_parallel_size: The GPUs over which each layer is split.
        gpu_memory_utilization: The share of each GPU's memory that the engine takes.
        vllm_kwargs: Any other argument of `vllm.LLM`.
    """


@fields_only
class _AphroditeFields(spec.AphroditeOptions): ...


@runs_on(spec.APHRODITE, community.VLLM)
class Aphrodite(LocalLLM, _AphroditeFields):
    """Text completion on Aphrodite, in this process.

    Construct:
        ```python
        from langchain_localllm import Aphrodite

        llm = Aphrodite(model="Qwen/Qwen3-4B", max_tokens=64)
        ```

    This engine's main options:
        model: A checkpoint's folder, or its Hugging Face id.
        tensor_parallel_size: The GPUs over which each layer is split.
        gpu_memory_utilization: The share of each GPU's memory that the engine takes.
        aphrodite_kwargs: Any other argument of `aphrodite.LLM`.
    """


@runs_on(spec.APHRODITE, community.VLLM)
class ChatAphrodite(LocalChatModel, _AphroditeFields):
    """Chat, tools and structured output on Aphrodite, in this process.

    Construct:
        ```python
        from langchain_localllm import ChatAphrodite

        chat = ChatAphrodite(model="Qwen/Qwen3-4B", temperature=0)
        ```

    This engine's main options:
        model: A checkpoint's folder, or its Hugging Face id.
        tensor_parallel_size: The GPUs over which each layer is split.
        gpu_memory_utilization: The share of each GPU's memory that the engine takes.
        aphrodite_kwargs: Any other argument of `aphrodite.LLM`.
    """
