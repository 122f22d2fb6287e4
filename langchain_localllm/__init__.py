"""LangChain models that run open weights in your own process. Importing this loads no engine."""

from importlib import import_module
from typing import TYPE_CHECKING

from langchain_localllm._version import __version__

if TYPE_CHECKING:
    from langchain_localllm._chat.format import ChatFormat
    from langchain_localllm._models.ctransformers import (
        ChatCTransformers,
        CTransformers,
        CTransformersEmbeddings,
    )
    from langchain_localllm._models.llama_cpp import ChatLlamaCpp, LlamaCpp, LlamaCppEmbeddings
    from langchain_localllm._models.loader import load_chat_model
    from langchain_localllm._models.structured import OutputLengthError
    from langchain_localllm._models.transformers import (
        ChatHuggingFace,
        HuggingFaceEmbeddings,
        HuggingFacePipeline,
    )
    from langchain_localllm._models.vllm import VLLM, Aphrodite, ChatAphrodite, ChatVLLM
    from langchain_localllm._openai.chat import create_chat_completion
    from langchain_localllm._openai.text import create_completion
    from langchain_localllm._runtime.repetition import RepetitionLimits

__all__ = [
    "VLLM",
    "Aphrodite",
    "CTransformers",
    "CTransformersEmbeddings",
    "ChatAphrodite",
    "ChatCTransformers",
    "ChatFormat",
    "ChatHuggingFace",
    "ChatLlamaCpp",
    "ChatVLLM",
    "HuggingFaceEmbeddings",
    "HuggingFacePipeline",
    "LlamaCpp",
    "LlamaCppEmbeddings",
    "OutputLengthError",
    "RepetitionLimits",
    "__version__",
    "create_chat_completion",
    "create_completion",
    "load_chat_model",
]

# A program pays only for the classes that it names.
_MODULES = {
    "_chat.format": ("ChatFormat",),
    "_models.ctransformers": ("CTransformers", "CTransformersEmbeddings", "ChatCTransformers"),
    "_models.llama_cpp": ("ChatLlamaCpp", "LlamaCpp", "LlamaCppEmbeddings"),
    "_models.loader": ("load_chat_model",),
    "_models.structured": ("OutputLengthError",),
    "_models.transformers": ("ChatHuggingFace", "HuggingFaceEmbeddings", "HuggingFacePipeline"),
    "_models.vllm": ("VLLM", "Aphrodite", "ChatAphrodite", "ChatVLLM"),
    "_openai.chat": ("create_chat_completion",),
    "_openai.text": ("create_completion",),
    "_runtime.repetition": ("RepetitionLimits",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
