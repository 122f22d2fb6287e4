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

    The prompt is raw: control tokens in it are read as such.

    Install:
        In a clone of the project: `pip install ".[llamacpp]"`

    Construct:
        ```python
        from langchain_localllm import LlamaCpp

        llm = LlamaCpp(model="models/qwen3-4b.gguf", max_tokens=64)
        ```

    Invoke:
        ```python
        llm.invoke("The three primary colours are", stop=["\\n"])
        llm.batch(["The capital of Peru is", "The capital of Chad is"])
        ```

    Stream:
        ```python
        for text in llm.stream("Once upon a time"):
            print(text, end="")
        ```

    Constrain:
        ```python
        llm.invoke("Is ice cold? ", choices=["yes", "no"])
        ```

    Main options:
        model: A GGUF file, a folder with one, or "owner/repo:Q4_K_M".
        n_gpu_layers: Layers to put on the GPU. Unset, as many as fit.
        type_k, type_v: "q8_0" nearly halves the KV cache.
        max_tokens, temperature, top_p, top_k, seed, stop: Sampling. A call can set them too.
        n_ctx: The tokens that one request may use, prompt and reply together.

    Each field has a description. `close()`, or the end of a `with` block, frees the model.
    """


@runs_on(spec.LLAMA_CPP, community.CHAT_LLAMA_CPP)
class ChatLlamaCpp(LocalChatModel, _Fields):
    """Chat, tools and structured output with a GGUF model, in this process.

    Install:
        In a clone of the project: `pip install ".[llamacpp]"`

    Construct:
        ```python
        from langchain_localllm import ChatLlamaCpp

        chat = ChatLlamaCpp(model="models/qwen3-4b.gguf", temperature=0)
        ```

    Invoke:
        ```python
        chat.invoke([("system", "Be brief."), ("user", "Why is the sky blue?")]).text
        chat.batch(["Name a river.", "Name a lake."])  # These share each forward pass.
        ```

    Stream:
        ```python
        for chunk in chat.stream("Tell me about tides."):
            print(chunk.text, end="")
        ```

    Call tools:
        ```python
        def get_weather(city: str) -> str:
            '''Look up the weather in a city.'''
            return "7 degrees and raining"

        chat.bind_tools([get_weather]).invoke("Is it raining in Oslo?").tool_calls
        ```

    Fill a schema:
        ```python
        from pydantic import BaseModel

        class Person(BaseModel):
            name: str
            age: int

        chat.with_structured_output(Person).invoke("Ann is 31 years old.")
        ```

    Main options:
        model: A GGUF file, a folder with one, or "owner/repo:Q4_K_M".
        n_gpu_layers: Layers to put on the GPU. Unset, as many as fit.
        type_k, type_v: "q8_0" nearly halves the KV cache.
        max_tokens, temperature, top_p, top_k, seed, stop: Sampling. A call can set them too.
        n_ctx: The tokens that one request may use, prompt and reply together.
        chat_template: Jinja text, its file, or a prompt style, instead of the model's own.
        reasoning, reasoning_budget: Switch reasoning on or off, or cap it.

    Each field has a description. `close()`, or the end of a `with` block, frees the model.
    """


@fields_only
class _EmbeddingFields(spec.LlamaCppEmbeddingOptions): ...


@runs_on(spec.LLAMA_CPP, community.LLAMA_CPP_EMBEDDINGS)
class LlamaCppEmbeddings(LocalEmbeddings, _EmbeddingFields):
    """Embeddings from a GGUF model, in this process.

    Install:
        In a clone of the project: `pip install ".[llamacpp]"`

    Construct:
        ```python
        from langchain_localllm import LlamaCppEmbeddings

        embeddings = LlamaCppEmbeddings(model="models/bge-small.gguf", normalize=True)
        ```

    Embed:
        ```python
        embeddings.embed_query("Where is Oslo?")
        embeddings.embed_documents(["Oslo is in Norway.", "Lima is in Peru."])
        ```

    Main options:
        model: A GGUF file, a folder with one, or "owner/repo:Q8_0".
        pooling: "mean", "cls" or "last". Unset, as the file says.
        query_prefix, document_prefix: Put before each text, for models trained with them.
        normalize: Scale each vector to length 1.

    Each field has a description. `close()`, or the end of a `with` block, frees the model.
    """


@fields_only
class _EncoderFields(spec.LlamaCppEncoderOptions): ...


@runs_on(spec.LLAMA_CPP)
class LlamaCppCrossEncoder(LocalCrossEncoder, _EncoderFields):
    """Scores (query, document) pairs with a GGUF reranker, in this process.

    Install:
        In a clone of the project: `pip install ".[llamacpp]"`

    Construct:
        ```python
        from langchain_localllm import LlamaCppCrossEncoder

        scorer = LlamaCppCrossEncoder(model="models/bge-reranker-v2-m3.gguf")
        ```

    Score:
        ```python
        scorer.score([("Where is Oslo?", "Oslo is in Norway."), ("Where is Oslo?", "Ice is cold.")])
        ```

    Main options:
        model: A GGUF file, a folder with one, or "owner/repo:Q8_0".
        n_ctx: The most tokens of a pair. Unset, the trained length up to 2,048.

    `Reranker` puts documents in order with it. `close()`, or the end of a `with` block, frees it.
    """
