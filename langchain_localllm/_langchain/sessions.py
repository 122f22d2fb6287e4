"""Makes the sessions of the public classes without an object, and without loading a model."""

from collections.abc import Mapping
from typing import Any, Literal

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._common.checks import refuse_unknown
from langchain_localllm._engines.registry import ENGINES, engine_for
from langchain_localllm._engines.spec import EngineSpec
from langchain_localllm._hub.sources import locate
from langchain_localllm._session.checks import check_engine_has
from langchain_localllm._session.session import Session

from .base import LocalModel
from .chat import LocalChatModel
from .encoders import LocalCrossEncoder, LocalEmbeddings
from .fields import _settings_class_of
from .llm import LocalLLM
from .loader import _class_for

Kind = Literal["chat", "embeddings", "reranker"]


def new_sessions(kind: Kind, model: str, options: Mapping[str, Any]) -> list[Session[Any]]:
    """Return unopened sessions, with `options` checked as the engine's class checks them.

    A chat model has two, which share its weights: one chats, and one completes text.
    """
    given = {**options, "model": model}
    engine = _choose_engine(kind, model, given.pop("backend", None))
    if kind == "embeddings":
        return [_new_session(_class_for(LocalEmbeddings, engine), given)]
    if kind == "reranker":
        return [_new_session(_class_for(LocalCrossEncoder, engine), given)]
    chat, llm = (
        _new_session(_class_for(LocalChatModel, engine), given),
        _class_for(LocalLLM, engine),
    )
    check_engine_has(chat.settings, engine)
    shared = chat.settings.model_fields_set & llm.model_fields.keys()
    return [chat, _new_session(llm, {name: getattr(chat.settings, name) for name in shared})]


def _choose_engine(kind: Kind, model: str, backend: object) -> EngineSpec:
    def runs_kind(spec: EngineSpec) -> bool:
        loaders = {"embeddings": spec.embedding_loader, "reranker": spec.cross_encoder_loader}
        return bool(loaders.get(kind, spec.loader))

    location, names = locate(model), [name for name, spec in ENGINES.items() if runs_kind(spec)]
    if backend is None:
        return engine_for(location, runs_kind)
    if backend not in names:
        raise ModelInvalidRequestError(
            f"There is no backend {backend!r} for the kind {kind!r}. "
            f"Choose from: {', '.join(names)}."
        )
    return ENGINES[str(backend)]


def _new_session(cls: type[LocalModel], given: Mapping[str, Any]) -> Session[Any]:
    values = cls._translate(given, cls.model_fields)
    refuse_unknown(values, cls.model_fields, cls.__name__)
    settings: Any = _settings_class_of(cls).model_validate(values)
    for name, field in cls.model_fields.items():
        # Settings lack the defaults of fields that only the public class has, such as `reset`.
        if name not in values:
            vars(settings)[name] = field.get_default(call_default_factory=True)
    return cls._session_class(cls._engine, settings, cls._translate)
