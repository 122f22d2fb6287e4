"""Names an option that another engine has, instead of taking it for a spelling mistake."""

from __future__ import annotations

from difflib import get_close_matches
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .base import LocalModel

_INSTEAD = {("n_threads", "transformers"): " Set OMP_NUM_THREADS instead."}


def refuse_other_engines_option(cls: type[LocalModel], name: str) -> None:
    """Raise if `name` is a field of the classes that do the job of `cls` on other engines."""
    import_module(".loader", __package__)  # It imports every engine's classes.
    kind: type[LocalModel] = next(base for base in cls.__mro__ if "_session_class" in vars(base))
    siblings = (one for one in kind.__subclasses__() if "_engine" in vars(one))
    if owners := sorted({one._engine.title for one in siblings if name in one.model_fields}):
        nearest = get_close_matches(name, cls.model_fields, n=1, cutoff=0.8)
        advice = f" Did you mean {nearest[0]!r}?" if nearest else " Leave it out."
        raise ValueError(
            f"{name!r} is an option of {' and '.join(owners)}, and {cls.__name__} runs on "
            f"{cls._engine.title}.{_INSTEAD.get((name, cls._engine.name), advice)}"
        )
