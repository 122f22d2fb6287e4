"""Helpers that every layer may use."""

from typing import TypeVar

T = TypeVar("T")


def public(item: T) -> T:
    """Set `__module__` to the package, so that pickles and `help()` use a name that never moves."""
    item.__module__ = "langchain_localllm"
    return item
