"""The base class of chat models, on any engine."""

from __future__ import annotations

import traceback
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal
from uuid import UUID

from langchain_core.exceptions import ModelError
from langchain_core.language_models import BaseChatModel, LanguageModelInput, ModelProfile
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, convert_to_messages
from langchain_core.outputs import ChatGenerationChunk, LLMResult
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from pydantic import PrivateAttr

from langchain_localllm._chat.schema.tools import Toolset, schema_of
from langchain_localllm._session.fan_out import as_completed, in_order
from langchain_localllm._session.language_models import ChatSession, ChatSettings

from .fields import fields_only
from .language_model import LocalLanguageModel, Stop
from .structured import structured_output

if TYPE_CHECKING:
    from langchain_localllm._chat.chat_format import ChatFormat


class _SystemTokenCount(int):
    """A lone system message's token count, of which only `added` is subtracted from a budget.

    `trim_messages` subtracts this count and then counts the other messages. That second count
    includes the template's default system prompt and the reply's opening once more.
    """

    added: int

    def __rsub__(self, budget: int) -> int:
        return budget - self.added

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


@fields_only
class _ChatFields(ChatSettings): ...


class LocalChatModel(LocalLanguageModel, _ChatFields, BaseChatModel):
    """A chat model on any engine. The text of a message never becomes a control token.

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

    Main options of every engine:
        max_tokens, temperature, top_p, top_k, seed, stop: Sampling. A call can set them too.
        n_ctx: The tokens that one request may use, prompt and reply together.
        chat_template: Jinja text, its file, or a prompt style, instead of the model's own.
        reasoning, reasoning_budget: Switch reasoning on or off, or cap it.

    Each field has a description. `close()`, or the end of a `with` block, frees the model.
    """

    _session_class = ChatSession
    if TYPE_CHECKING:
        _session: ChatSession = PrivateAttr()

    def model_post_init(self, context: Any, /) -> None:
        super().model_post_init(context)
        # Bypass __setattr__, so that a copy does not treat the profile as set by the user.
        vars(self)["profile"] = self.profile or self._resolve_model_profile()

    @property
    def chat_format(self) -> ChatFormat:
        """How this model writes conversations, calls and reasoning."""
        from langchain_localllm._chat.chat_format import ChatFormat

        return ChatFormat(self._session.formatter())

    def bind_tools(
        self,
        tools: Sequence[Mapping[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: str | bool | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """Let the model call tools.

        Args:
            tools: Functions, `BaseTool`s, Pydantic classes, TypedDicts or JSON Schemas.
            tool_choice: "auto", "any" (or "required"), "none", or the name of the tool to call.
            parallel_tool_calls: False allows at most one call in a reply.
            strict: Accepted as on hosted models. Arguments are always held to their schema.
            kwargs: Any other option of a call, such as `response_format`.
        """
        definitions = list(Toolset.of(tools, tool_choice).definitions)
        given = {"tool_choice": tool_choice, "parallel_tool_calls": parallel_tool_calls}
        chosen = {name: value for name, value in given.items() if value is not None}
        return self.bind(tools=definitions, **chosen, **kwargs)

    def with_structured_output(
        self,
        schema: dict[str, Any] | type | None = None,
        *,
        method: Literal["json_schema", "function_calling", "json_mode"] = "json_schema",
        include_raw: bool = False,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, Any]:
        """Make the model answer with data that fits a schema.

        Args:
            schema: A Pydantic class or a dataclass, which give instances, or a TypedDict or a
                JSON Schema, which give dicts. Under `json_mode`, None gives any JSON object.
            method: `function_calling` has the answer written as a tool call, the others as JSON.
            include_raw: Return `raw`, `parsed` and `parsing_error`, instead of raising.
            strict: Accepted as on hosted models. The schema is always enforced.
            kwargs: Any other option of a call.

        A reply that `max_tokens` or the context has cut short raises `OutputLengthError`.
        """
        return structured_output(self, schema, method, include_raw, kwargs)

    def warm(
        self, messages: LanguageModelInput, tools: Sequence[Any] | None = None, **kwargs: Any
    ) -> int:
        """Read a system prompt and tools into the prefix cache, ahead of the first question.

        Args:
            messages: What comes before the question, usually one system message. It may be empty.
            tools: The tools that the call will bind. Those of `bind_tools` must be given again.
            kwargs: The call's other options that shape its prompt or its cache, such as
                `response_format`, `reasoning` and `prompt_cache_key`.

        Returns:
            The number of tokens that were read, which leaves out those that were cached already.
        """
        given = self._convert_input(messages).to_messages()
        return self._session.warm(given, {**kwargs, "tools": list(tools) if tools else None})

    def get_num_tokens_from_messages(
        self, messages: Sequence[BaseMessage], tools: Sequence[Any] | None = None, **kwargs: Any
    ) -> int:
        """Return exactly the `input_tokens` of a call with these messages, tools and options."""
        options = {**kwargs, "tools": list(tools) if tools else None}

        def count(*some: BaseMessage) -> int:
            return self._session.count_tokens(some, options)

        given = convert_to_messages(messages)
        if [message.type for message in given] != ["system"]:
            return count(*given)
        total, question = _SystemTokenCount(count(*given)), HumanMessage("?")
        total.added = count(*given, question) - count(question)
        return total

    def generate(
        self,
        messages: list[list[BaseMessage]],
        *args: Any,
        run_id: UUID | None = None,
        **kwargs: Any,
    ) -> LLMResult:
        """Run the conversations in one continuous batch, where LangChain runs them in turn."""
        generate = super().generate
        if len(messages) < 2:
            return generate(messages, *args, run_id=run_id, **kwargs)
        kwargs = self._without_queue_limit(kwargs)
        calls = [
            partial(generate, [one], *args, run_id=None if index else run_id, **kwargs)
            for index, one in enumerate(messages)
        ]
        results = in_order(as_completed(calls, self._batch_concurrency(kwargs)))
        return LLMResult(
            generations=[result.generations[0] for result in results],
            llm_output=self._combine_llm_outputs([result.llm_output for result in results]),
            run=[run for result in results for run in result.run or ()],
        )

    async def agenerate(
        self, messages: list[list[BaseMessage]], *args: Any, **kwargs: Any
    ) -> LLMResult:
        options = self._without_queue_limit(kwargs) if len(messages) > 1 else kwargs
        try:
            return await super().agenerate(messages, *args, **options)
        except ModelError as error:
            # LangChain's frame holds the error, and that cycle would keep the model alive.
            traceback.clear_frames(error.__traceback__)
            raise

    def _generate(
        self, messages: list[BaseMessage], stop: Stop = None, run_manager: Any = None, **kwargs: Any
    ) -> Any:
        return self._session.generate(messages, {**kwargs, "stop": stop}, [run_manager])

    async def _agenerate(
        self, messages: list[BaseMessage], stop: Stop = None, run_manager: Any = None, **kwargs: Any
    ) -> Any:
        return await self._session.agenerate(messages, {**kwargs, "stop": stop}, [run_manager])

    def _stream(
        self, messages: list[BaseMessage], stop: Stop = None, run_manager: Any = None, **kwargs: Any
    ) -> Iterator[ChatGenerationChunk]:
        return self._session.stream(messages, {**kwargs, "stop": stop}, run_manager)

    def _astream(
        self, messages: list[BaseMessage], stop: Stop = None, run_manager: Any = None, **kwargs: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        return self._session.astream(messages, {**kwargs, "stop": stop}, run_manager)

    def _streaming_disabled(self, **kwargs: Any) -> bool:
        # A streaming handler must not turn `generate` with n > 1 into a single stream.
        wants_many = (kwargs.get("n") or self.n or 1) != 1 and not kwargs.get("stream")
        return wants_many or super()._streaming_disabled(**kwargs)

    @property
    def _llm_type(self) -> str:
        return f"{self.provider}-chat"

    def _get_llm_string(self, stop: list[str] | None = None, **kwargs: Any) -> str:
        # LangChain's version caches the object's options, and so misses later changes.
        call = self._call_key(kwargs)
        if isinstance(call.get("response_format"), type):
            call["response_format"] = schema_of(call["response_format"])
        return repr([self._llm_type, self._identifying_params, stop, sorted(call.items())])

    def _combine_llm_outputs(self, llm_outputs: list[dict[str, Any] | None]) -> dict[str, Any]:
        outputs = [output for output in llm_outputs if output]
        if not outputs:
            return {}
        usages = [output["token_usage"] for output in outputs]
        totals = {key: sum(usage[key] for usage in usages) for key in usages[0]}
        return {**outputs[0], "token_usage": totals}

    def _resolve_model_profile(self) -> ModelProfile:
        info = self._session.lease().info
        context, takes_images = info.context_length, info.vision is not None
        return ModelProfile(
            name=str(self.model),
            open_weights=True,
            max_input_tokens=context,
            max_output_tokens=context,
            text_inputs=True,
            image_inputs=takes_images,
            image_tool_message=takes_images,
            image_url_inputs=False,
            audio_inputs=False,
            video_inputs=False,
            pdf_inputs=False,
            text_outputs=True,
            reasoning_output=self.chat_format.reasoning_markers is not None,
            tool_calling=True,
            tool_choice=True,
            tool_call_streaming=bool(self.stream_tool_calls),
            structured_output=True,
            temperature=True,
        )
