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

    Construct:
        ```python
        from langchain_localllm import CTransformers

        llm = CTransformers(model="marella/gpt-2-ggml", max_tokens=64)
        ```

    This engine's main options:
        model: A GGML file, or a folder or a repository with one.
        model_type: Its architecture, such as "gpt2" or "llama".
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

    Construct:
        ```python
        from langchain_localllm import ChatCTransformers

        chat = ChatCTransformers(model="llama-2-7b-chat.bin", model_type="llama",
                                 chat_template="llama2")  # These files hold no template.
        ```

    This engine's main options:
        model: A GGML file, or a folder or a repository with one.
        model_type: Its architecture, such as "gpt2" or "llama".
    """


@fields_only
class _EmbeddingFields(spec.CTransformersEmbeddingOptions): ...


@runs_on(spec.CTRANSFORMERS, community.CTRANSFORMERS_EMBEDDINGS)
class CTransformersEmbeddings(LocalEmbeddings, _EmbeddingFields):
    """The last token's hidden state in an old GGML Llama or Falcon model.

    Construct:
        ```python
        from langchain_localllm import CTransformersEmbeddings

        embeddings = CTransformersEmbeddings(model="llama-7b.ggmlv3.q4_0.bin", model_type="llama")
        ```

    This engine's main options:
        model: A GGML file, or a folder or a repository with one.
        model_type: "llama" or "falcon".
    """
