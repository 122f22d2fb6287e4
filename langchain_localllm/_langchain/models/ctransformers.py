"""Old GGML models on ctransformers."""

from typing import Any

from langchain_localllm._engines.ctransformers import spec
from langchain_localllm._migration import community

from ..base import runs_on
from ..chat import LocalChatModel
from ..encoders import LocalEmbeddings
from ..fields import fields_only
from ..llm import LocalLLM


@fields_only
class _Fields(spec.CTransformersOptions): ...


@runs_on(spec.CTRANSFORMERS, community.CTRANSFORMERS)
class CTransformers(LocalLLM, _Fields):
    """Text completion with an old GGML model, in this process.

    The prompt is raw: control tokens in it are read as such.

    Install:
        In a clone of the project: `pip install ".[ctransformers]"`

    Construct:
        ```python
        from langchain_localllm import CTransformers

        llm = CTransformers(model="marella/gpt-2-ggml", max_tokens=64)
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
        model: A GGML file, or a folder or a repository with one.
        model_type: Its architecture, such as "gpt2" or "llama".
        max_tokens, temperature, top_p, top_k, seed, stop: Sampling. A call can set them too.
        n_ctx: The tokens that one request may use, prompt and reply together.

    Each field has a description. `close()`, or the end of a `with` block, frees the model.
    """

    reset: bool = True
    """False makes each prompt go on from this object's earlier prompts and replies."""

    def model_post_init(self, context: Any, /) -> None:
        if not self.reset:
            if self.cache:
                raise ValueError(
                    "With reset=False a reply depends on earlier calls. Leave `cache` unset."
                )
            self.cache = False
        super().model_post_init(context)


@runs_on(spec.CTRANSFORMERS, community.CHAT_CTRANSFORMERS)
class ChatCTransformers(LocalChatModel, _Fields):
    """Chat, tools and structured output with an old GGML model, in this process.

    Install:
        In a clone of the project: `pip install ".[ctransformers]"`

    Construct:
        ```python
        from langchain_localllm import ChatCTransformers

        chat = ChatCTransformers(model="llama-2-7b-chat.bin", model_type="llama",
                                 chat_template="llama2")  # These files hold no template.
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
        model: A GGML file, or a folder or a repository with one.
        model_type: Its architecture, such as "gpt2" or "llama".
        max_tokens, temperature, top_p, top_k, seed, stop: Sampling. A call can set them too.
        n_ctx: The tokens that one request may use, prompt and reply together.
        chat_template: Jinja text, its file, or a prompt style, instead of the model's own.
        reasoning, reasoning_budget: Switch reasoning on or off, or cap it.

    Each field has a description. `close()`, or the end of a `with` block, frees the model.
    """


@fields_only
class _EmbeddingFields(spec.CTransformersEmbeddingOptions): ...


@runs_on(spec.CTRANSFORMERS, community.CTRANSFORMERS_EMBEDDINGS)
class CTransformersEmbeddings(LocalEmbeddings, _EmbeddingFields):
    """The last token's hidden state in an old GGML Llama or Falcon model.

    Install:
        In a clone of the project: `pip install ".[ctransformers]"`

    Construct:
        ```python
        from langchain_localllm import CTransformersEmbeddings

        embeddings = CTransformersEmbeddings(model="llama-7b.ggmlv3.q4_0.bin", model_type="llama")
        ```

    Embed:
        ```python
        embeddings.embed_query("Where is Oslo?")
        embeddings.embed_documents(["Oslo is in Norway.", "Lima is in Peru."])
        ```

    Main options:
        model: A GGML file, or a folder or a repository with one.
        model_type: "llama" or "falcon".
        query_prefix, document_prefix: Put before each text, for models trained with them.
        normalize: Scale each vector to length 1.

    Each field has a description. `close()`, or the end of a `with` block, frees the model.
    """
