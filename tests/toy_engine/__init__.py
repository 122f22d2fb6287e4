"""An engine from outside the package: Llama in NumPy. This file is all of its registration."""

from langchain_localllm._engines.registry import ENGINES
from langchain_localllm._langchain.base import runs_on
from langchain_localllm._langchain.chat import LocalChatModel
from langchain_localllm._langchain.llm import LocalLLM
from tests.toy_engine.spec import TOY

ENGINES[TOY.name] = TOY


@runs_on(TOY)
class Toy(LocalLLM):
    get_lc_namespace = classmethod(lambda cls: __name__.split("."))


@runs_on(TOY)
class ChatToy(LocalChatModel):
    get_lc_namespace = classmethod(lambda cls: __name__.split("."))
