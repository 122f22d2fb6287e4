"""LangChain models that run open weights in your own process. Importing this loads no engine."""

from langchain_localllm._chat.format import ChatFormat
from langchain_localllm._models.ctransformers import ChatCTransformers, CTransformers
from langchain_localllm._models.llama_cpp import ChatLlamaCpp, LlamaCpp
from langchain_localllm._models.loader import load_chat_model
from langchain_localllm._models.structured import OutputLengthError
from langchain_localllm._models.transformers import ChatHuggingFace, HuggingFacePipeline
from langchain_localllm._models.vllm import VLLM, Aphrodite, ChatAphrodite, ChatVLLM
from langchain_localllm._version import __version__

__all__ = [
    "VLLM",
    "Aphrodite",
    "CTransformers",
    "ChatAphrodite",
    "ChatCTransformers",
    "ChatFormat",
    "ChatHuggingFace",
    "ChatLlamaCpp",
    "ChatVLLM",
    "HuggingFacePipeline",
    "LlamaCpp",
    "OutputLengthError",
    "__version__",
    "load_chat_model",
]
