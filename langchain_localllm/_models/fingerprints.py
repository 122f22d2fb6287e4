"""Options as tracers and LangChain's cache see them."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from langchain_localllm._backends.sources import digest, version_of

_LONGEST_TRACED = 200
_FILES = ("lora", "draft_model")
_OBJECTS = ("pipeline", "tokenizer")
_HOOKS = ("logits_processor", "stopping_criteria")
_WITHOUT_EFFECT = ("max_queue", "timeout", "progress")

_names: dict[int, str] = {}


def fingerprints(options: Mapping[str, Any]) -> dict[str, Any]:
    """A short stand-in for each option, which changes whenever the option or its file does."""
    names = sorted(options.keys() - _WITHOUT_EFFECT)
    return {name: _fingerprint(name, options[name]) for name in names if options[name] is not None}


def identity(thing: object) -> str:
    """Unlike `id`, it never comes again for another object or in another process."""
    if id(thing) not in _names:
        weakref.finalize(thing, _names.pop, id(thing), None)
    return _names.setdefault(id(thing), uuid.uuid4().hex)


def _fingerprint(name: str, value: Any) -> Any:
    if name in _HOOKS and value:
        return uuid.uuid4().hex  # Code may keep state, so its replies are never taken from a cache.
    if name in _OBJECTS:
        return identity(value)
    if isinstance(value, Path) or (name in _FILES and isinstance(value, str)):
        return version_of(Path(value))
    return digest(value) if isinstance(value, str) and len(value) > _LONGEST_TRACED else value
