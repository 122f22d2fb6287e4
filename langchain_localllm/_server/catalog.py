"""The models that a server offers, by name."""

from collections.abc import Sequence
from dataclasses import dataclass

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._langchain.sessions import Kind

from .errors import UnknownModelError
from .served import ServedModel

_NOUNS = {"chat": "chat model", "embeddings": "embedding model", "reranker": "reranker"}
_HOW_TO_ADD = {
    "chat": "a MODEL",
    "embeddings": "--embeddings MODEL",
    "reranker": "--reranker MODEL",
}


@dataclass(frozen=True)
class Catalog:
    models: Sequence[ServedModel]
    """A model whose kind is not known is listed once for each kind, under one name."""
    takes_any_name: bool = False
    """Whether each route has one model, which answers whatever name is asked for."""

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(model.name for model in self.models))

    def named(self, name: str) -> list[ServedModel]:
        """Return the models with this name, or raise with the names that there are."""
        if found := [model for model in self.models if model.name == name]:
            return found
        if len(self.names) == 1 or self.takes_any_name:
            return self.named(self.names[0])
        raise UnknownModelError(
            f"There is no model {name!r:.200}. This server has: {', '.join(self.names)}."
        )

    def find(self, name: object, kind: Kind) -> ServedModel:
        """Return the model for a request. A name is only ever compared with the known ones."""
        if not isinstance(name, str | None):
            raise ModelInvalidRequestError("`model` must be text.")
        if not (fitting := {model.name: model for model in self.models if model.kind == kind}):
            raise UnknownModelError(
                f"This server has no {_NOUNS[kind]}. Start it with {_HOW_TO_ADD[kind]}, or "
                f'with a --config that has one of kind = "{kind}".'
            )
        if self.takes_any_name or (not name and len(fitting) == 1):
            return next(iter(fitting.values()))
        if name and (found := fitting.get(self.named(name)[0].name)):
            return found
        problem = f"{name} is no {_NOUNS[kind]}" if name else "The request has no `model`"
        raise ModelInvalidRequestError(f"{problem}. Name one of: {', '.join(fitting)}.")
