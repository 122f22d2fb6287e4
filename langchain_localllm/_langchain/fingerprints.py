"""Short forms of options, for tracers and for the key of LangChain's cache."""

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from langchain_localllm._hub.sources import digest, identity, version_of

_LONGEST_TRACED = 200
_FILES = ("lora", "draft_model")
_HOOKS = ("logits_processor", "stopping_criteria")
_WITHOUT_EFFECT = ("max_queue", "timeout", "progress", "keep_alive")


def fingerprints(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a short value for each option, which changes whenever the option or its file does."""
    names = sorted(options.keys() - _WITHOUT_EFFECT)
    return {name: _fingerprint(name, options[name]) for name in names if options[name] is not None}


def _fingerprint(name: str, value: Any) -> Any:
    if name in _HOOKS and value:
        return uuid.uuid4().hex  # A hook may keep state, so its replies must never be cached.
    if name == "pipeline":  # Its settings have become options.
        return [identity(part) for part in (value.model, value.tokenizer) if part is not None]
    if name == "tokenizer":
        return identity(value)
    if isinstance(value, Path) or (name in _FILES and isinstance(value, str)):
        return version_of(Path(value))
    return digest(value) if isinstance(value, str) and len(value) > _LONGEST_TRACED else value
