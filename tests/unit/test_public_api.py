"""The public surface is a contract: it may grow, and nothing in it may change."""

import inspect
import re

import pytest
from pydantic import BaseModel

import langchain_localllm
from tests.support.processes import assert_runs

OWN_METHODS = (
    *("bind_tools", "with_structured_output", "get_num_tokens_from_messages", "close"),
    *("tokenize", "detokenize", "from_model_id", "embed_documents", "embed_query"),
    *("score", "compress_documents"),
)
BASES = ("BaseLLM", "BaseChatModel", "BaseDecisionModel", "BaseModel")
EXPORTED = [getattr(langchain_localllm, name) for name in langchain_localllm.__all__]
MODELS = [item for item in EXPORTED if hasattr(item, "_engine")]


def parameters(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(inspect.Signature(bare))


def old_names(cls):
    aliases = getattr(cls, "_aliases", None)
    return {*aliases.rules, *aliases.bundles} if aliases else set()


def describe(item):
    if inspect.isfunction(item):
        return parameters(item)
    if issubclass(item, BaseModel):
        inherited = next(c for c in item.__mro__ if c.__name__ in BASES)
        methods = [getattr(item, name) for name in OWN_METHODS if hasattr(item, name)]
        return {
            "options": " ".join(sorted(item.model_fields.keys() - inherited.model_fields.keys())),
            "old arguments": " ".join(sorted(old_names(item) - item.model_fields.keys())),
            **{m.__name__: parameters(m) for m in methods if "localllm" in m.__module__},
        }
    members = {name: getattr(item, name) for name in vars(item) if not name.startswith("_")}
    return {name: parameters(m) if callable(m) else "property" for name, m in members.items()}


def test_snapshot(snapshot):
    names = set(langchain_localllm.__all__) - {"__version__"}
    assert {name: describe(getattr(langchain_localllm, name)) for name in names} == snapshot


def test_naming_a_class_does_not_load_the_template_engine():
    script = "import sys; from langchain_localllm import ChatLlamaCpp; print(*sys.modules)"
    assert "langchain_localllm._chat.prompt.template" not in assert_runs(script).stdout.split()


def test_import_loads_no_engine():
    code = "import sys; from langchain_localllm import *; print(*sys.modules)"
    loaded = assert_runs(code)
    assert {"torch", "transformers", "llama_cpp"}.isdisjoint(loaded.stdout.split())


def test_imports_follow_the_layers_in_pyproject():
    assert_runs("from importlinter.cli import lint_imports_command as run; run(['--no-cache'])")


@pytest.mark.parametrize("cls", MODELS)
def test_class_has_at_most_five_ancestors_of_ours(cls):
    assert sum(base.__module__.startswith("langchain_localllm") for base in cls.__mro__[1:]) <= 5


@pytest.mark.parametrize("cls", MODELS)
def test_help_shows_how_to_use_a_class(cls):
    assert all(word in cls.__doc__ for word in ("pip install", f"{cls.__name__}(model="))
    assert re.search(r"\.(invoke|embed_query|score)\(", cls.__doc__)
    assert {"model", "revision"} <= inspect.signature(cls).parameters.keys()
    inherited = next(base for base in cls.__mro__ if base.__name__ in BASES).model_fields
    assert [n for n, f in cls.model_fields.items() if not (f.description or n in inherited)] == []
