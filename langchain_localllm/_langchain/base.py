"""The base of every model class: it owns a session, and copies, pickles and closes it."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from langchain_core.language_models import BaseLanguageModel
from pydantic import BaseModel, PrivateAttr, model_validator

from langchain_localllm._common import public
from langchain_localllm._common.checks import refuse_unknown
from langchain_localllm._engines.spec import EngineSpec, LoadOptions
from langchain_localllm._migration.rules import Aliases, Renamed
from langchain_localllm._migration.servers import with_servers_arguments
from langchain_localllm._session.session import Session

from .fields import settings_of
from .other_engines import refuse_other_engines_option

_PRIVATE = "__pydantic_private__"
Class = TypeVar("Class", bound="type[LocalModel]")


class _DeferredSignature:
    """Builds a deferred Pydantic class when its signature is read, as `help()` does."""

    def __get__(self, instance: object, cls: type[BaseModel]) -> inspect.Signature:
        if instance is not None:
            raise AttributeError("__signature__")
        cls.model_rebuild()
        return cls.__signature__


class LocalModel(BaseModel):
    __slots__ = ("_session",)  # Pydantic neither copies, compares nor pickles a slot.
    model_config = LoadOptions.model_config

    provider: ClassVar[str]
    _engine: ClassVar[EngineSpec]
    _aliases: ClassVar[Aliases] = Aliases({})
    _session_class: ClassVar[type[Session[Any]]]
    if TYPE_CHECKING:
        _session: Session[Any] = PrivateAttr()
    else:

        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name in type(self).model_fields and hasattr(self, "_session"):
                self._session.settings = settings_of(self)

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        if not cls.__pydantic_complete__:
            cls.__signature__ = _DeferredSignature()  # type: ignore[assignment]

    @model_validator(mode="before")
    @classmethod
    def _translate_arguments(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            values = cls._translate(values, cls.model_fields)
            refuse_unknown(values, cls.model_fields, cls.__name__)
        return values

    @classmethod
    def _translate(cls, values: Mapping[str, Any], fields: Collection[str]) -> dict[str, Any]:
        """Rename other libraries' arguments to ours, and refuse the options of other engines."""
        options = cls._aliases.translate(values, fields)
        for name in options:
            if name not in fields and name not in cls.model_fields:
                refuse_other_engines_option(cls, name)
        return options

    def model_post_init(self, context: Any, /) -> None:
        super().model_post_init(context)
        self._new_session().open()

    def _new_session(self) -> Session[Any]:
        session = self._session_class(self._engine, settings_of(self), self._translate)
        object.__setattr__(self, "_session", session)
        return session

    def close(self) -> None:
        """Release the model. Its memory is freed once no other object shares it."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a copy with `update` validated and applied. It shares the model where it can."""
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
        """Return only public names and plain values, which every later release can read."""
        state = super().__getstate__()
        if "token" not in self.model_fields_set:  # It is the environment's, and is read again.
            state["__dict__"] = {n: v for n, v in state["__dict__"].items() if n != "token"}
        return {**state, _PRIVATE: {**(state[_PRIVATE] or {}), **self._session.save()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle without loading the model. Fields added since then get defaults."""
        cls, saved = type(self), state[_PRIVATE]
        fields = {n: f.get_default(call_default_factory=True) for n, f in cls.model_fields.items()}
        own = cls.__private_attributes__.items()
        private = {n: p.default_factory() if p.default_factory else p.default for n, p in own}  # type: ignore[call-arg]
        private |= {name: saved[name] for name in private.keys() & saved.keys()}
        values = fields | state["__dict__"]
        super().__setstate__({**state, "__dict__": values, _PRIVATE: private or None})
        self._new_session().restore(saved)

    def __copy__(self) -> Self:
        copy = super().__copy__()
        copy._new_session().share_model_of(self._session)
        return copy

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        loaded_by_user = (getattr(self, name, None) for name in ("pipeline", "tokenizer"))
        copy = super().__deepcopy__({**(memo or {}), **{id(one): one for one in loaded_by_user}})
        copy._new_session().share_model_of(self._session)
        return copy


def session_of(model: LocalModel) -> Any:
    """Return the session behind a public object, for the server and the command line."""
    return model._session


def runs_on(engine: EngineSpec, aliases: Aliases | None = None) -> Callable[[Class], Class]:
    """Return a class decorator that sets the engine, and the arguments of other libraries' classes.

    An argument that is only renamed stays an attribute too. The docstring gains the engine's
    install line and the base class's usage, so that `help()` shows a whole first lesson.
    """

    def forward_to(name: str) -> property:
        return property(lambda self: getattr(self, name), lambda self, v: setattr(self, name, v))

    def decorate(cls: Class) -> Class:
        cls._engine, cls.provider, cls._aliases = engine, engine.name, aliases or cls._aliases
        for old, rule in cls._aliases.rules.items():
            if isinstance(rule, Renamed) and old not in cls.__pydantic_fields__:
                setattr(cls, old, forward_to(rule.name))
        if issubclass(cls, BaseLanguageModel):
            cls._aliases = with_servers_arguments(cls._aliases, cls.__pydantic_fields__)
        base = next(base for base in cls.__mro__ if "_session_class" in vars(base))
        usage = inspect.cleandoc(base.__doc__ or "").partition("\n\n")[2]
        summary, _, own = inspect.cleandoc(cls.__doc__ or "").partition("\n\n")
        install = f'Install:\n    In a clone of the project: `pip install ".[{engine.name}]"`'
        cls.__doc__ = "\n\n".join(filter(None, (summary, install, own, usage)))
        return public(cls) if cls.__module__.startswith(f"{__package__}.") else cls

    return decorate
