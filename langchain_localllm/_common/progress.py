"""Progress bars, which by default show in terminals and notebooks, and not in logs."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

# By default, shorter work shows no bar.
_DELAY_SECONDS = 1.0


def is_shown(choice: bool | None) -> bool:
    if choice is not None:
        return choice
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


def bar(label: str, total: int, choice: bool | None) -> Any:
    from tqdm.auto import tqdm

    delay = 0 if choice else _DELAY_SECONDS
    return tqdm(desc=label, total=total, disable=not is_shown(choice), delay=delay, leave=False)


def download_bars(choice: bool | None) -> AbstractContextManager[Any]:
    """Return a context that hides huggingface_hub's bars, unless they are wanted."""
    from huggingface_hub import constants
    from huggingface_hub.utils.tqdm import disable_progress_bars

    is_set_by_user = constants.HF_HUB_DISABLE_PROGRESS_BARS is not None
    return nullcontext() if is_shown(choice) or is_set_by_user else disable_progress_bars()
