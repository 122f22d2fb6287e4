"""Adds "localllm:..." to the model strings that LangChain understands."""

from importlib import import_module
from typing import Any

from langchain_localllm._common import public

_FACTORIES = {"chat_models": "load_chat_model", "embeddings": "load_embeddings"}


@public
def register() -> None:
    """Let `init_chat_model`, `init_embeddings` and `create_agent` take "localllm:MODEL".

    LangChain has no public hook for a provider, so this adds a row to two of its private tables.
    """
    for kind, factory in _FACTORIES.items():
        table: Any = getattr(import_module(f"langchain.{kind}.base"), "_BUILTIN_PROVIDERS", None)
        match table:
            case {"openai": (str(), str(), creator)} if callable(creator):
                row = f"{__package__}.loader", factory, lambda cls, **options: cls(**options)
                table["localllm"] = row
            case _:
                raise RuntimeError(
                    "This release of langchain lists its providers in another way. Upgrade "
                    "langchain-localllm, or pass the model object, as from `load_chat_model`."
                )
