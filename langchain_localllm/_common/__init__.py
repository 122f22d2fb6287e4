"""What every layer may use."""

from typing import TypeVar

T = TypeVar("T")


def public(item: T) -> T:
    """Pickles and `help()` then name it where users import it from, which never moves."""
    item.__module__ = "langchain_localllm"
    return item
