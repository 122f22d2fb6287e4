"""Gives public classes the fields of a session's settings, and makes settings from their values."""

from functools import cache
from typing import Any, TypeVar, cast

from pydantic import BaseModel, create_model, field_validator

Settings = TypeVar("Settings", bound=BaseModel)

_LANGCHAIN_OBJECTS = ("callbacks", "cache", "rate_limiter", "custom_get_token_ids")


def fields_only(settings: type[Settings]) -> type[Settings]:
    """Replace a settings class by one with its fields and validators, but none of its ancestors.

    A public class then has these fields without being a settings object, and type checkers still
    see them. Alternative constructors that the decorated class defines are kept too.
    """
    members: dict[str, Any] = {n: m for n, m in vars(settings).items() if type(m) is classmethod}
    validator: Any
    for name, validator in settings.__pydantic_decorators__.field_validators.items():
        register: Any = field_validator(*validator.info.fields, mode=validator.info.mode)
        members[name] = register(classmethod(validator.func.__func__))
    fields: dict[str, Any] = {n: (f.annotation, f) for n, f in settings.model_fields.items()}
    flat = create_model(
        settings.__name__,
        __config__=settings.model_config,
        __module__=settings.__module__,
        __validators__=members,
        **fields,
    )
    flat._settings_class = settings
    return cast(type[Settings], flat)


def settings_of(model: BaseModel) -> Any:
    """Return a public object's current values as settings, without its callbacks and cache."""
    values = {n: value for n, value in vars(model).items() if n not in _LANGCHAIN_OBJECTS}
    return _settings_class_of(type(model)).model_construct(set(model.model_fields_set), **values)


@cache
def _settings_class_of(cls: type[BaseModel]) -> type[BaseModel]:
    """Combine the settings classes behind a public class, under its name for error messages."""
    bases = tuple(found for base in cls.__mro__ if (found := vars(base).get("_settings_class")))
    others = cls.model_fields.keys() - {name for base in bases for name in base.model_fields}
    untyped: dict[str, Any] = dict.fromkeys(sorted(others), (Any, None))
    return create_model(cls.__name__, __base__=bases, **untyped)
