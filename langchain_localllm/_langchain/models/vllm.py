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

    The prompt is raw: control tokens in it are read as such.

    Install:
        In a clone of the project: `pip install ".[vllm]"`

    Construct:
        ```python
        from langchain_localllm import VLLM

        llm = VLLM(model="Qwen/Qwen3-4B", max_tokens=64)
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
        model: A checkpoint's folder, or its Hugging Face id.
        tensor_parallel_size: The GPUs over which each layer is split.
        gpu_memory_utilization: The share of each GPU's memory that the engine takes.
        vllm_kwargs: Any other argument of `vllm.LLM`.
        max_tokens, temperature, top_p, top_k, seed, stop: Sampling. A call can set them too.
        n_ctx: The tokens that one request may use, prompt and reply together.

    Each field has a description. `close()`, or the end of a `with` block, frees the model.
    """


@runs_on(spec.VLLM, community.VLLM)
class ChatVLLM(LocalChatModel, _VllmFields):
    """Chat, tools and structured output on vLLM, in this process.

    Install:
        In a clone of the project: `pip install ".[vllm]"`

    Construct:
        ```python
        from langchain_localllm import ChatVLLM

        chat = ChatVLLM(model="Qwen/Qwen3-4B", temperature=0)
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
        model: A checkpoint's folder, or its Hugging Face id.
        tensor_parallel_size: The GPUs over which each layer is split.
        gpu_memory_utilization: The share of each GPU's memory that the engine takes.
        vllm_kwargs: Any other argument of `vllm.LLM`.
        max_tokens, temperature, top_p, top_k, seed, stop: Sampling. A call can set them too.
        n_ctx: The tokens that one request may use, prompt and reply together.
        chat_template: Jinja text, its file, or a prompt style, instead of the model's own.
        reasoning, reasoning_budget: Switch reasoning on or off, or cap it.

    Each field has a description. `close()`, or the end of a `with` block, frees the model.
    """


@fields_only
class _AphroditeFields(spec.AphroditeOptions): ...


@runs_on(spec.APHRODITE, community.VLLM)
class Aphrodite(LocalLLM, _AphroditeFields):
    """Text completion on Aphrodite, in this process.

    The prompt is raw: control tokens in it are read as such.

    Install:
        In a clone of the project: `pip install ".[aphrodite]"`

    Construct:
        ```python
        from langchain_localllm import Aphrodite

        llm = Aphrodite(model="Qwen/Qwen3-4B", max_tokens=64)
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
        model: A checkpoint's folder, or its Hugging Face id.
        tensor_parallel_size: The GPUs over which each layer is split.
        gpu_memory_utilization: The share of each GPU's memory that the engine takes.
        aphrodite_kwargs: Any other argument of `aphrodite.LLM`.
        max_tokens, temperature, top_p, top_k, seed, stop: Sampling. A call can set them too.
        n_ctx: The tokens that one request may use, prompt and reply together.

    Each field has a description. `close()`, or the end of a `with` block, frees the model.
    """


@runs_on(spec.APHRODITE, community.VLLM)
class ChatAphrodite(LocalChatModel, _AphroditeFields):
    """Chat, tools and structured output on Aphrodite, in this process.

    Install:
        In a clone of the project: `pip install ".[aphrodite]"`

    Construct:
        ```python
        from langchain_localllm import ChatAphrodite

        chat = ChatAphrodite(model="Qwen/Qwen3-4B", temperature=0)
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
        model: A checkpoint's folder, or its Hugging Face id.
        tensor_parallel_size: The GPUs over which each layer is split.
        gpu_memory_utilization: The share of each GPU's memory that the engine takes.
        aphrodite_kwargs: Any other argument of `aphrodite.LLM`.
        max_tokens, temperature, top_p, top_k, seed, stop: Sampling. A call can set them too.
        n_ctx: The tokens that one request may use, prompt and reply together.
        chat_template: Jinja text, its file, or a prompt style, instead of the model's own.
        reasoning, reasoning_budget: Switch reasoning on or off, or cap it.

    Each field has a description. `close()`, or the end of a `with` block, frees the model.
    """
