"""LangChain models that run open weights in your own process. Importing this loads no engine."""

import re
from importlib import import_module
from typing import TYPE_CHECKING

from ._migration.moved import add_old_modules as _add_old_modules
from ._version import __version__

if TYPE_CHECKING:
    from ._chat.chat_format import ChatFormat
    from ._chat.schema.quotes import Quote
    from ._langchain.decisions import DecisionModel
    from ._langchain.loader import load_chat_model
    from ._langchain.models.ctransformers import (
        ChatCTransformers,
        CTransformers,
        CTransformersEmbeddings,
    )
    from ._langchain.models.llama_cpp import (
        ChatLlamaCpp,
        LlamaCpp,
        LlamaCppCrossEncoder,
        LlamaCppEmbeddings,
    )
    from ._langchain.models.mlx import ChatMLX, MLXPipeline
    from ._langchain.models.transformers import (
        ChatHuggingFace,
        HuggingFaceCrossEncoder,
        HuggingFaceEmbeddings,
        HuggingFacePipeline,
    )
    from ._langchain.models.vllm import VLLM, Aphrodite, ChatAphrodite, ChatVLLM
    from ._langchain.providers import register
    from ._langchain.reranker import Reranker
    from ._langchain.structured import OutputLengthError
    from ._runtime.output.repetition import RepetitionLimits
    from ._server.chat import create_chat_completion
    from ._server.text import create_completion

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
    "ChatMLX",
    "ChatVLLM",
    "DecisionModel",
    "HuggingFaceCrossEncoder",
    "HuggingFaceEmbeddings",
    "HuggingFacePipeline",
    "LlamaCpp",
    "LlamaCppCrossEncoder",
    "LlamaCppEmbeddings",
    "MLXPipeline",
    "OutputLengthError",
    "Quote",
    "RepetitionLimits",
    "Reranker",
    "__version__",
    "create_chat_completion",
    "create_completion",
    "load_chat_model",
    "register",
]

# Each module, and a pattern of its public names. It is imported when one of them is first used.
_MODULES = {
    "_chat.chat_format": "ChatFormat",
    "_chat.schema.quotes": "Quote",
    "_langchain.decisions": "DecisionModel",
    "_langchain.loader": "load_chat_model",
    "_langchain.models.ctransformers": ".*CTransformers.*",
    "_langchain.models.llama_cpp": ".*LlamaCpp.*",
    "_langchain.models.mlx": ".*MLX.*",
    "_langchain.models.transformers": ".*HuggingFace.*",
    "_langchain.models.vllm": ".*(VLLM|Aphrodite)",
    "_langchain.providers": "register",
    "_langchain.reranker": "Reranker",
    "_langchain.structured": "OutputLengthError",
    "_runtime.output.repetition": "RepetitionLimits",
    "_server.chat": "create_chat_completion",
    "_server.text": "create_completion",
}

_add_old_modules()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, pattern in _MODULES.items():
            if name in __all__ and re.fullmatch(pattern, name):
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
