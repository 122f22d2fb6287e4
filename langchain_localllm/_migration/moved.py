"""Lets pickles of release 0.1.0 open, by mapping the private names in them to today's."""

import sys
from pkgutil import resolve_name
from types import ModuleType

_PACKAGE = "langchain_localllm"
# Any other name in these modules is a public one.
_MODULES = (
    *("_backends", "_backends.sources", "_openai", "_openai.chat", "_openai.text"),
    *("_models", "_models.handle", "_models.loader", "_models.structured", "_runtime.repetition"),
    *("_models.ctransformers", "_models.llama_cpp", "_models.transformers", "_models.vllm"),
)
_PRIVATE_NAMES = {
    "Handle": "builtins:object",  # It was stored empty, and is dropped on loading.
    "HubId": f"{_PACKAGE}._hub.sources:HubId",
    "_Parser": f"{_PACKAGE}._langchain.structured:_Parser",
}


def _find(name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)
    return resolve_name(_PRIVATE_NAMES.get(name, f"{_PACKAGE}:{name}"))


def add_old_modules() -> None:
    """Register a stand-in for each removed module, which looks names up on demand."""
    for name in _MODULES:
        module = sys.modules[f"{_PACKAGE}.{name}"] = ModuleType(f"{_PACKAGE}.{name}")
        vars(module)["__getattr__"] = _find
