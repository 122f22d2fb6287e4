"""`with_structured_output`: binds a schema, and turns the reply into data."""

import dataclasses
import json
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, suppress
from operator import attrgetter, methodcaller
from typing import Any, SupportsIndex

from langchain_core.exceptions import ModelInvalidRequestError, OutputParserException
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.runnables import AddableDict, Runnable, RunnableConfig
from langchain_core.utils.json import parse_partial_json
from langchain_core.utils.pydantic import is_basemodel_subclass
from pydantic import BaseModel, TypeAdapter

from langchain_localllm._chat.schema.answers import CHECKED_BY_CALLER, JsonAnswer
from langchain_localllm._chat.schema.limits import is_recursive
from langchain_localllm._chat.schema.schema import Schema
from langchain_localllm._chat.schema.shapes import with_integers
from langchain_localllm._chat.schema.tools import define_tool, schema_of, with_object_at_root
from langchain_localllm._common import public

_METHODS = ("json_schema", "function_calling", "json_mode")


@public
class OutputLengthError(OutputParserException):
    """A structured reply was cut short by `max_tokens` or the context, or because it looped."""


def structured_output(
    chat: BaseChatModel, schema: Any, method: str, include_raw: bool, options: Mapping[str, Any]
) -> Runnable[LanguageModelInput, Any]:
    if method not in _METHODS:
        raise ModelInvalidRequestError(f"There is no method {method!r}. Choose from {_METHODS}.")
    if schema is None and method != "json_mode":
        raise ModelInvalidRequestError(f'method="{method}" needs a schema. "json_mode" does not.')
    source = {"type": "object"} if schema is None else with_object_at_root(schema_of(schema))
    answer = JsonAnswer(Schema.of(source))
    # LangChain's tracing and tools both need a name, which JSON Schema does not.
    is_nameless = schema is None or (schema == source and "title" not in source)
    named = {"title": "answer", **source} if is_nameless or is_recursive(source) else schema
    # LangChain's tracing mistakes the root's `type` for a tool's type, so it must be a string.
    has_plain_type = isinstance(source.get("type", ""), str)
    shown = named if has_plain_type else {"title": "answer", "anyOf": [source]}
    traced = {"kwargs": {"method": method}, "schema": shown}
    options = {**options, "ls_structured_output_format": traced}
    call = methodcaller("with_structured_output", schema, method=method, include_raw=include_raw)
    rebuild = _CallOnUnpickle(call, chat)
    bound: Runnable[LanguageModelInput, AIMessage]
    if method == "function_calling":
        if source.get("type", "object") != "object":
            raise ModelInvalidRequestError(
                'A tool takes an object. For this schema, use method="json_schema".'
            )
        tool = define_tool(named)
        bound = chat.bind_tools([tool], tool_choice=tool["function"]["name"], **options)
        return bound | _Parser(schema, None, include_raw, rebuild)
    response_format = {
        "type": "json_schema",
        "json_schema": {"name": source.get("title", "answer"), "schema": source},
        CHECKED_BY_CALLER: True,
    }
    bound = chat.bind(response_format=response_format, **options)
    return bound | _Parser(schema, answer, include_raw, rebuild)


@dataclasses.dataclass
class _CallOnUnpickle:
    """Unpickles as `function(argument)`."""

    function: Callable[[Any], Any]
    argument: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, (self.argument,)


class _Parser(Runnable[AIMessage, Any]):
    """Parses a reply: it streams a growing dict, or one instance. The last value is validated."""

    def __init__(
        self, schema: Any, answer: JsonAnswer | None, include_raw: bool, rebuild: _CallOnUnpickle
    ) -> None:
        """Parse the reply's text as `answer`, or its tool call if `answer` is None."""
        self.name = "StructuredOutputParser"
        self._class = schema if _gives_instances(schema) else None
        self._answer = answer
        self._include_raw = include_raw
        self._rebuild = rebuild

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle as a call of `with_structured_output`, so that nothing private is named."""
        if "_rebuild" not in vars(self):  # It came from a pickle of release 0.1.0.
            return super().__reduce_ex__(protocol)
        return attrgetter("last"), (self._rebuild,)

    def invoke(self, input: AIMessage, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return self._call_with_config(self._parse_output, input, config, run_type="parser")

    def transform(
        self, input: Iterator[AIMessage], config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Any]:
        def values(chunks: Iterator[AIMessage]) -> Iterator[Any]:
            stream = _PartialParser(self)
            for chunk in chunks:
                yield from stream.feed(chunk)
            yield from stream.finish()

        traced = self._transform_stream_with_config(input, values, config, run_type="parser")
        with ExitStack() as stack:
            # Close `input` first. Otherwise closing `traced` would read the reply to its end.
            for generator in (traced, input):
                if isinstance(generator, Generator):
                    stack.callback(generator.close)
            for value in traced:  # noqa: UP028
                yield value

    async def atransform(
        self, input: AsyncIterator[AIMessage], config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        async def values(chunks: AsyncIterator[AIMessage]) -> AsyncIterator[Any]:
            stream = _PartialParser(self)
            async for chunk in chunks:
                for value in stream.feed(chunk):
                    yield value
            for value in stream.finish():
                yield value

        traced = self._atransform_stream_with_config(input, values, config, run_type="parser")
        async for value in traced:
            yield value

    def _parse_output(self, message: AIMessage) -> Any:
        if self._include_raw:
            return {"raw": message, **self._parsed_or_error(message)}
        return self._parse(message)

    def _parsed_or_error(self, message: AIMessage) -> dict[str, Any]:
        try:
            return {"parsed": self._parse(message), "parsing_error": None}
        except OutputParserException as error:
            return {"parsed": None, "parsing_error": error}

    def _parse(self, message: AIMessage) -> Any:
        text = str(message.text)
        if message.response_metadata.get("finish_reason") == "length":
            raise OutputLengthError(
                "The reply reached its length limit before it was complete. Raise `max_tokens` "
                "(or `n_ctx`, if the context is full), or bound the schema's strings and lists.",
                llm_output=text,
            )
        if message.response_metadata.get("finish_reason") == "repetition":
            records = message.response_metadata.get("interventions", ())
            loop = "".join(r["repeated"] for r in records if r["kind"] == "stopped_loop")
            raise OutputLengthError(
                f"The reply was ended because the model kept repeating {loop!r:.200}. Bound the "
                "schema's strings and lists. If the data does repeat, set "
                "`stop_on_repetition=False`.",
                llm_output=text,
            )
        if self._answer and message.tool_calls:
            return None  # The model has chosen one of the `tools` that were bound beside it.
        if self._answer:
            problem = self._answer.problem_with(text)
        elif message.tool_calls:
            problem, text = None, json.dumps(message.tool_calls[0]["args"])
        else:
            problem = next((call["args"] for call in message.invalid_tool_calls), "it has no call")
        try:
            if problem:
                raise ValueError(problem)
            return self._build(text)
        except ValueError as error:
            raise OutputParserException(
                f"The reply does not fit the schema: {error}", llm_output=text
            ) from error

    def _build(self, text: str) -> Any:
        if self._class is None:
            value = json.loads(text)
            return with_integers(value, [self._answer.schema.shape]) if self._answer else value
        if issubclass(self._class, BaseModel) or dataclasses.is_dataclass(self._class):
            return TypeAdapter(self._class).validate_json(text)
        return self._class.parse_raw(text)  # Pydantic 1


class _PartialParser:
    def __init__(self, parser: _Parser) -> None:
        self._parser = parser
        self._chunks: list[Any] = []
        self._text = ""
        self._parsed_length = 0
        self._last: Any = None

    def feed(self, chunk: AIMessage) -> Iterator[Any]:
        parser = self._parser
        self._chunks.append(chunk)
        if parser._include_raw:
            yield AddableDict(raw=chunk)
        elif parser._class is None:
            pieces = [piece["args"] or "" for piece in getattr(chunk, "tool_call_chunks", ())]
            self._text += chunk.text if parser._answer else "".join(pieces)
            # Parsing the whole text at each token would take quadratic time.
            if len(self._text) > self._parsed_length * 1.02:
                self._parsed_length = len(self._text)
                with suppress(ValueError):
                    yield from self._if_new(parse_partial_json(self._text))

    def finish(self) -> Iterator[Any]:
        first, *rest = self._chunks
        message = (
            add_ai_message_chunks(first, *rest) if isinstance(first, AIMessageChunk) else first
        )
        if self._parser._include_raw:
            yield AddableDict(self._parser._parsed_or_error(message))
        elif (value := self._parser._parse(message)) != self._last or value is None:
            yield value

    def _if_new(self, value: Any) -> Iterator[Any]:
        if value and isinstance(value, dict | list) and value != self._last:
            self._last = value
            yield value


def _gives_instances(schema: Any) -> bool:
    is_class = isinstance(schema, type)
    return is_class and (is_basemodel_subclass(schema) or dataclasses.is_dataclass(schema))
