"""Sessions of language models: one completes text, and one chats.

The chat layer is imported on first use. It is half of the import time, and every public class
imports this module.
"""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages import BaseMessage
from pydantic import Field, field_validator

from langchain_localllm._engines.spec import ContextOptions
from langchain_localllm._runtime.limits import run_detached
from langchain_localllm._runtime.prompt import Prompt
from langchain_localllm._runtime.request import Lora, Request, SamplingParams, StopConditions
from langchain_localllm._runtime.worker import Worker

from .checks import check_engine_has
from .completion import TextRun
from .options import (
    ChatCall,
    ChatOptions,
    GenerationOptions,
    Options,
    TextOptions,
    options_for_call,
)
from .runs import Run
from .session import Session
from .streams import DeltaStream, LeasedModel

if TYPE_CHECKING:
    from langchain_localllm._chat.formatter import Formatter

    from .chat import ChatRun
    from .scoring import Question, ScoringRun


class LanguageSettings(GenerationOptions, ContextOptions):
    """How to load a language model, and the defaults of its calls."""


class TextSettings(TextOptions, LanguageSettings): ...


class ChatSettings(ChatOptions, LanguageSettings):
    chat_template: str | Path | None = Field(default=None, frozen=True)
    """A template instead of the model's own: Jinja text, its file, or a prompt style's name."""
    tool_format: str | None = Field(default=None, frozen=True)
    """The name of a call syntax, instead of the one found in the template."""

    @field_validator("chat_template")
    @classmethod
    def _read_template(cls, template: str | Path | None) -> str | None:
        from .templates import template_text

        return None if template is None else template_text(template)

    @field_validator("tool_format")
    @classmethod
    def _check_tool_format(cls, name: str | None) -> str | None:
        from langchain_localllm._chat.formats.detect import check_tool_format

        check_tool_format(name)
        return name


Settings = TypeVar("Settings", bound=LanguageSettings)


class LanguageSession(Session[Settings]):
    model_class = Worker
    _substitute: Self | None = None
    """The session of the other model that a call last named with `model=`."""

    @property
    def _loader_name(self) -> str:
        return self.engine.loader

    @abstractmethod
    def start(self, inputs: Any, given: Mapping[str, Any]) -> Run[Any]:
        """Prepare a call with the `given` options. It runs once its chunks are read."""

    def generate(self, inputs: Any, given: Mapping[str, Any], managers: Sequence[Any] = ()) -> Any:
        """Return the result of a call, and report each token to its prompt's run manager."""
        run = self.run(partial(self.start, inputs, given), given)
        for _ in run.chunks(managers):
            pass
        return run.result()

    async def agenerate(
        self, inputs: Any, given: Mapping[str, Any], managers: Sequence[Any] = ()
    ) -> Any:
        run = await self.arun(partial(self.start, inputs, given), given)
        async for _ in run.achunks(managers):
            pass
        return run.result()

    def stream(
        self, inputs: Any, given: Mapping[str, Any], manager: Any = None
    ) -> Generator[Any, None, None]:
        """Yield the chunks of one reply, and report each to the run `manager` if there is one."""
        run = self.run(partial(self.start, inputs, given), given)
        run.check_streamable()
        yield from run.chunks([manager])

    async def astream(
        self, inputs: Any, given: Mapping[str, Any], manager: Any = None
    ) -> AsyncGenerator[Any, None]:
        run = await self.arun(partial(self.start, inputs, given), given)
        run.check_streamable()
        async with aclosing(run.achunks([manager])) as chunks:
            async for chunk in chunks:
                yield chunk

    def open(self, modules: Sequence[str] = ()) -> None:
        self.settings._refuse_conflicts()
        check_engine_has(self.settings, self.engine)
        super().open(modules)

    def close(self) -> None:
        super().close()
        if self._substitute:
            self._substitute.close()

    def lease(self) -> LeasedModel:
        """Return the loaded model. Keep the result for as long as its vocabulary is in use."""
        lease = self._acquire()
        info, n_ctx = lease.model.info, self.settings.n_ctx
        if n_ctx and n_ctx < info.context_length:  # Sharing holders can differ in `n_ctx`.
            info = replace(info, context_length=n_ctx)
        return LeasedModel(lease.model, info, lease)

    def max_running(self, given: Mapping[str, Any]) -> int:
        """Return how many requests run at once. Only a model that never was loaded is loaded."""
        return self._queue.max_running or self.run(self.lease, given).info.max_running

    async def amax_running(self, given: Mapping[str, Any]) -> int:
        return self._queue.max_running or (await self.arun(self.lease, given)).info.max_running

    def call_options(self, kind: type[Options], given: Mapping[str, Any]) -> Options:
        """Return the settings overridden by a call's options, and checked against the engine."""
        try:
            options = options_for_call(
                kind, self.anchored_settings, self.translate(given, kind.model_fields)
            )
            check_engine_has(options, self.engine)
        except ValueError as error:
            raise ModelInvalidRequestError(str(error)) from None
        return options

    def _limits_of(self, given: Mapping[str, Any]) -> tuple[int | None, float | None]:
        # Only these two are validated here, since this may run on an event loop.
        values = {name: getattr(self.settings, name) for name in ("max_queue", "timeout")}
        with suppress(ValueError):  # `call_options` explains what is wrong.
            named = {n: v for n, v in given.items() if n.endswith(("max_queue", "timeout"))}
            own = self.translate(named, values)
            if own := {name: own[name] for name in values if own.get(name) is not None}:
                valid = GenerationOptions.model_validate(own)
                values |= {name: getattr(valid, name) for name in own}
        return values["max_queue"], values["timeout"]

    def _find_lora(self, options: GenerationOptions) -> Lora | None:
        if not options.lora:
            return None
        if self.settings._is_preloaded:
            raise ModelInvalidRequestError(
                "`lora` would change the model that you have loaded. Call its `load_adapter` "
                "yourself, or give `model` as a path or an id."
            )
        name, token = os.fspath(options.lora), self.settings._secret_token
        return run_detached(partial(self.engine.find_lora, name, token))

    def _check_loaded_model(self) -> None:
        if lora := self._find_lora(self.anchored_settings):
            greedy, one_token = SamplingParams(temperature=0), StopConditions(max_tokens=1)
            trial = Request(Prompt([0]), greedy, one_token, lora=lora)
            list(DeltaStream(self.lease(), [trial], GenerationOptions()).read())

    def _route(self, kind: type[Options], given: Mapping[str, Any]) -> tuple[Self, Options]:
        """Return the session that answers a call, and its options. A call may name a `model`."""
        own = {name: value for name, value in given.items() if name not in ("model", "stream")}
        model = os.fspath(given.get("model") or self.name)
        session = self if model == self.name else self._session_for(model)
        return session, self.call_options(kind, own)

    def _session_for(self, model: str) -> Self:
        self.lease()  # This raises if the session is closed.
        if self.settings._is_preloaded:
            raise ModelInvalidRequestError(
                f"This object was given a loaded model. For {model!r}, create another."
            )
        if (other := self._substitute) is None or other.name != model:
            settings = self.anchored_settings.model_copy(update={"model": model, "revision": None})
            other = type(self)(self.engine, settings, self.translate)
            other.open()
            self._substitute = other
        return other


class TextSession(LanguageSession[TextSettings]):
    """Completes raw prompts."""

    @cached_property
    def _history(self) -> list[int]:
        return []

    @property
    def history(self) -> list[int] | None:
        """With `CTransformers(reset=False)`, the tokens of earlier calls. Otherwise None."""
        return None if getattr(self.settings, "reset", True) else self._history

    def start(self, inputs: str | Sequence[str], given: Mapping[str, Any]) -> TextRun:
        session, options = self._route(TextOptions, given)
        prompts, lora = [inputs] if isinstance(inputs, str) else inputs, self._find_lora(options)
        return TextRun(session.lease(), prompts, options, lora, session.name, session.history)

    def save(self) -> dict[str, Any]:
        return {**super().save(), "_earlier": self._history}

    def restore(self, saved: Mapping[str, Any]) -> None:
        super().restore(saved)
        self._history = saved.get("_earlier", [])


class ChatSession(LanguageSession[ChatSettings]):
    """Answers messages, with the chat layer's prompt, grammar and parser."""

    def formatter(self) -> Formatter:
        """Return the formatter of the model's template, or of the one in the settings."""
        from .templates import formatter_for

        template = str(self.settings.chat_template) if self.settings.chat_template else None
        return formatter_for(self.lease(), template, self.settings.tool_format)

    def start(self, inputs: Sequence[BaseMessage], given: Mapping[str, Any]) -> ChatRun:
        from .chat import ChatRun

        session, options = self._route(ChatCall, given)
        names = {"model_name": session.name, "model_provider": self.engine.name}
        lora = self._find_lora(options)
        return ChatRun(session.lease(), session.formatter(), inputs, options, lora, names)

    def start_scoring(self, questions: Sequence[Question]) -> ScoringRun:
        """Prepare to find the log-probability of each reply to each (messages, replies)."""
        from .scoring import ScoringRun

        lora = self._find_lora(self.anchored_settings)
        lease, formatter, masked = self.lease(), self.formatter(), self.engine.scores_after_mask
        return ScoringRun(
            lease, formatter, questions, self.settings, lora, scores_after_mask=masked
        )

    def warm(self, messages: Sequence[BaseMessage], given: Mapping[str, Any]) -> int:
        """Read what a call would read before its question. Return the tokens that were new."""
        from .warming import warm

        def work() -> int:
            session, options = self._route(ChatCall, given)
            lora = self._find_lora(options)
            return warm(session.lease(), session.formatter(), messages, options, lora)

        return self.run(work, given)

    def count_tokens(self, messages: Sequence[BaseMessage], given: Mapping[str, Any]) -> int:
        """Return the length of the prompt that `start` would make."""
        from .chat import plan_reply

        plan = plan_reply(self.call_options(ChatCall, given))
        model, formatter = self.lease(), self.formatter()
        text, _, _ = formatter.render(messages, plan)
        return len(formatter.encode(text, model.info.vocabulary))

    def _check_loaded_model(self) -> None:
        self.formatter()
        super()._check_loaded_model()
