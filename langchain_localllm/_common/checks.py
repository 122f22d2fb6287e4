"""Checks of users' options and files."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any


def refuse_unknown(given: Iterable[str], known: Collection[str], where: str) -> None:
    """Raise for the first name that is not `known`, and suggest the nearest one."""
    for name in given:
        if name not in known:
            nearest = get_close_matches(name, known, n=1, cutoff=0.5)
            advice = f"Did you mean {nearest[0]!r}?" if nearest else f"It has: {sorted(known)}."
            raise ValueError(f"{where} has no option {name!r}. {advice}")


def read_text(path: Path) -> str:
    try:
        return path.expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} cannot be read as UTF-8 text: {error}") from None


def set_once(options: dict[str, Any], name: str, value: Any) -> None:
    """Set an option. Merge `model_kwargs` and logits processors, and raise on other conflicts."""
    earlier = options.get(name)
    if earlier is None:
        options[name] = value
    elif name == "model_kwargs":
        options[name] = {**earlier, **value}
    elif name == "logits_processor":
        options[name] = [*earlier, *(value or ())]
    elif value is not None and value != earlier:
        shown = "twice" if name == "token" else f"as both {earlier!r} and {value!r}"
        raise ValueError(f"{name} is given {shown}. Give it once.")
