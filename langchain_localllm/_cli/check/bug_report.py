"""The block to paste into a bug report.

It is built only from what is known to be harmless: it quotes no prompt, reply or error message, no
folder or repository owner, and no option's value that could be free text.
"""

import getpass
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from .. import report

_NAMED_CHOICES = ("backend", "device_map", "dtype", "tool_format", "type_k", "type_v")


def bug_report(model: str, options: Mapping[str, Any], lines: Iterable[tuple[str, object]]) -> str:
    given = " ".join(f"{name}={_shown(name, value)}" for name, value in options.items())
    name = PureWindowsPath(model).name  # This kind of path splits at both kinds of slash.
    labelled = [*report.machine(), ("Model", name), ("Options", given or "none"), *lines]
    text = "\n".join(f"{label:22}{value}" for label, value in labelled)
    with suppress(OSError, KeyError, RuntimeError):  # A container's user may have no name.
        text = text.replace(str(Path.home() / "_")[:-1], "~/")
        user = re.escape(getpass.getuser())
        text = re.sub(rf"(?<![^\W_]){user}(?![^\W_])", "USER", text, flags=re.IGNORECASE)
    return f"```\n{text}\n```"


def _shown(name: str, value: Any) -> str:
    is_number = isinstance(value, int | float) and name != "token"
    is_choice = name in _NAMED_CHOICES and re.fullmatch(r"[\w:.-]{1,20}", str(value))
    return str(value) if is_number or is_choice else "..."
