"""Progress bars for people who are watching, and none for logs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

# Work that is over sooner shows nothing.
_DELAY_SECONDS = 1.0


def is_shown(choice: bool | None) -> bool:
    if choice is not None:
        return choice
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


def bar(label: str, total: int, choice: bool | None) -> Any:
    from tqdm.auto import tqdm

    delay = 0 if choice else _DELAY_SECONDS
    return tqdm(desc=label, total=total, disable=not is_shown(choice), delay=delay, leave=False)


@contextmanager
def download_bars(choice: bool | None) -> Iterator[None]:
    """huggingface_hub draws its own, and has only a global switch for them."""
    from huggingface_hub import constants

    bars = import_module("huggingface_hub.utils.tqdm")
    is_set_by_user = constants.HF_HUB_DISABLE_PROGRESS_BARS is not None
    if is_shown(choice) or is_set_by_user or bars.are_progress_bars_disabled():
        yield
        return
    bars.disable_progress_bars()
    try:
        yield
    finally:
        bars.enable_progress_bars()
