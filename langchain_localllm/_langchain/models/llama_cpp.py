"""GGUF models on llama.cpp."""

from langchain_localllm._engines.llama_cpp import spec
from langchain_localllm._migration import community

from ..base import runs_on
from ..chat import LocalChatModel
from ..encoders import LocalCrossEncoder, LocalEmbeddings
from ..fields import fields_only
from ..llm import LocalLLM


@fields_only
class _Fields(spec.LlamaCppOptions): ...


@runs_on(spec.LLAMA_CPP, community.LLAMA_CPP)
class LlamaCpp(LocalLLM, _Fields):
    """Text completion with a GGUF model, in this process.

    Construct:
        ```python
        from langchain_localllm import LlamaCpp

        llm = LlamaCpp(model="models/qwen3-4b.gguf", max_tokens=64)
        ```

    This engine's main options:
        model: A GGUF file, a folder with one, or "owner/repo:Q4_K_M".
        n_gpu_layers: Layers to put on the GPU. Unset, as many as fit.
        type_k, type_v: "q8_0" nearly halves the KV cache.
        draft_model: "mtp" drafts tokens with the model's own multi-token head.
    """


@runs_on(spec.LLAMA_CPP, community.CHAT_LLAMA_CPP)
class ChatLlamaCpp(LocalChatModel, _Fields):
    """Chat, tools and structured output with a GGUF model, in this process.

    Construct:
        ```python
        from langchain_localllm import ChatLlamaCpp

        chat = ChatLlamaCpp(model="models/qwen3-4b.gguf", temperature=0)
        ```

    This engine's main options:
        model: A GGUF file, a folder with one, or "owner/repo:Q4_K_M".
        n_gpu_layers: Layers to put on the GPU. Unset, as many as fit.
        type_k, type_v: "q8_0" nearly halves the KV cache.
        draft_model: "mtp" drafts tokens with the model's own multi-token head.
    """


@fields_only
class _EmbeddingFields(spec.LlamaCppEmbeddingOptions): ...


@runs_on(spec.LLAMA_CPP, community.LLAMA_CPP_EMBEDDINGS)
class LlamaCppEmbeddings(LocalEmbeddings, _EmbeddingFields):
    """Embeddings from a GGUF model, in this process.

    Construct:
        ```python
        from langchain_localllm import LlamaCppEmbeddings

        embeddings = LlamaCppEmbeddings(model="models/bge-small.gguf", normalize=True)
        ```

    This engine's main options:
        model: A GGUF file, a folder with one, or "owner/repo:Q8_0".
        pooling: "mean", "cls" or "last". Unset, as the file says.
    """


@fields_only
class _EncoderFields(spec.LlamaCppEncoderOptions): ...


@runs_on(spec.LLAMA_CPP)
class LlamaCppCrossEncoder(LocalCrossEncoder, _EncoderFields):
    """Scores (query, document) pairs with a GGUF reranker, in this process.

    Construct:
        ```python
        from langchain_localllm import LlamaCppCrossEncoder

        scorer = LlamaCppCrossEncoder(model="models/bge-reranker-v2-m3.gguf")
        ```

    This engine's main options:
        model: A GGUF file, a folder with one, or "owner/repo:Q8_0".
        n_ctx: The most tokens of a pair. Unset, the trained length up to 2,048.
    """
