"""What every class shares: naming a model, and holding, copying and closing it."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from langchain_core.language_models import BaseLanguageModel
from pydantic import BaseModel, PrivateAttr, model_validator

from langchain_localllm._common import public
from langchain_localllm._common.checks import refuse_unknown
from langchain_localllm._common.progress import download_bars
from langchain_localllm._engines.spec import EngineSpec, LoadOptions, require_engine
from langchain_localllm._hub.sources import Location, Source, locate
from langchain_localllm._migration.rules import Aliases, Renamed
from langchain_localllm._migration.servers import with_servers_arguments
from langchain_localllm._session.handle import Handle

_PRIVATE = "__pydantic_private__"
Class = TypeVar("Class", bound="type[LocalModel]")


class _DeferredSignature:
    """Pydantic writes the signature when it builds a class, which we put off until it is used."""

    def __get__(self, instance: object, cls: type[BaseModel]) -> inspect.Signature:
        if instance is not None:
            raise AttributeError("__signature__")
        cls.model_rebuild()
        return cls.__signature__


class LocalModel(LoadOptions):
    provider: ClassVar[str]
    _engine: ClassVar[EngineSpec]
    _aliases: ClassVar[Aliases] = Aliases({})

    _handle: Handle = PrivateAttr(default_factory=Handle)
    _location: Location | None = PrivateAttr(default=None)

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        if not cls.__pydantic_complete__:
            cls.__signature__ = _DeferredSignature()  # type: ignore[assignment]

    @model_validator(mode="before")
    @classmethod
    def _in_our_names(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            values = cls._aliases.translate(values, cls.model_fields)
            refuse_unknown(values, cls.model_fields, cls.__name__)
        return values

    def model_post_init(self, context: Any, /) -> None:
        # The one that Pydantic would write for the private attributes skips the other bases.
        super().model_post_init(context)

    def _open(self, modules: Sequence[str]) -> None:
        """Check the environment, and then load."""
        require_engine(self._engine.name, *modules)
        if self._is_preloaded and self.keep_alive is not None:
            raise ValueError(
                "`keep_alive` cannot free a model that you have loaded. Give a path or an id."
            )
        self._location = None if self._is_preloaded else locate(str(self.model))
        held = self._held()  # Whatever `keep_alive` is, it stays until this is done.
        try:
            self._after_loading()
        except BaseException:
            del held
            self.close()
            raise

    @abstractmethod
    def _acquire(self) -> Any:
        """Find the model's files, and share or load it."""

    def _after_loading(self) -> None:
        """For subclasses, since Pydantic's wrapper of `model_post_init` skips second bases."""

    @property
    def _source(self) -> Source:
        """As it was first found, so that a change of directory does not lose it."""
        return Source(self._location or locate(str(self.model)), self.revision, self._secret_token)

    def _held(self) -> Any:
        return self._handle.hold(self._acquire_with_progress, self.keep_alive)

    def _acquire_with_progress(self) -> Any:
        with download_bars(self.progress):
            return self._acquire()

    def close(self) -> None:
        """Release the model. Its memory is freed once no other object shares it."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy with some options changed and checked. It shares the model where it can."""
        copy = super().model_copy(deep=deep)
        if not update:
            return copy
        given = {name: getattr(copy, name) for name in self.model_fields_set}
        try:
            changes = self._aliases.translate(update, type(self).model_fields)
            return type(self)(**{**given, **changes})
        finally:
            copy.close()

    def __getstate__(self) -> dict[str, Any]:
        """Only public names and plain values, which every later release can read."""
        state, location = super().__getstate__(), self._location
        private = {name: value for name, value in state[_PRIVATE].items() if name != "_handle"}
        private["_location"] = str(location) if isinstance(location, Path) else None
        return {**state, _PRIVATE: private}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """What the storing release did not have yet takes its default."""
        cls, location = type(self), state[_PRIVATE]["_location"]
        fields = {n: f.get_default(call_default_factory=True) for n, f in cls.model_fields.items()}
        own = cls.__private_attributes__.items()
        private = {name: p.default_factory() if p.default_factory else p.default for name, p in own}  # type: ignore[call-arg]
        # On another machine, `model` is looked for anew.
        is_here = isinstance(location, str | Path) and Path(location).exists()
        private |= {**state[_PRIVATE], "_location": Path(location) if is_here else None}
        super().__setstate__({**state, "__dict__": fields | state["__dict__"], _PRIVATE: private})

    def __copy__(self) -> Self:
        return self._with_own_handle(super().__copy__())

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        return self._with_own_handle(super().__deepcopy__(memo))

    def _with_own_handle(self, copy: Self) -> Self:
        copy._handle = Handle()
        if self._handle.is_held:
            copy._held()
        return copy


def runs_on(engine: EngineSpec, aliases: Aliases | None = None) -> Callable[[Class], Class]:
    """Give a class its engine and its old arguments. Those only renamed stay attributes too."""

    def forward_to(name: str) -> property:
        return property(lambda self: getattr(self, name), lambda self, v: setattr(self, name, v))

    def decorate(cls: Class) -> Class:
        cls._engine, cls.provider, cls._aliases = engine, engine.name, aliases or cls._aliases
        for old, rule in cls._aliases.rules.items():
            if isinstance(rule, Renamed) and old not in cls.__pydantic_fields__:
                setattr(cls, old, forward_to(rule.name))
        if issubclass(cls, BaseLanguageModel):
            cls._aliases = with_servers_arguments(cls._aliases, cls.__pydantic_fields__)
        return public(cls) if cls.__module__.startswith(f"{__package__}.") else cls

    return decorate
