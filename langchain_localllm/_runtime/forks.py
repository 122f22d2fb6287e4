"""An open model does not survive `fork`: its threads and its GPU context stay in the parent."""

from __future__ import annotations

import os
import sys
import threading
import weakref

from langchain_core.exceptions import ModelInvalidRequestError

_holders: weakref.WeakSet[object] = weakref.WeakSet()
_was_open = False
_is_forked = False


def watch(holder: object) -> None:
    """A model counts as open while this object lives, or while this thread runs."""
    _holders.add(holder)


def refuse_if_forked() -> None:
    if _is_forked:
        raise ModelInvalidRequestError(
            "This process was forked while a model was open, and the engine's threads did not "
            'come along. Load models after the fork, or use the "spawn" start method.'
        )


def _before_fork() -> None:
    global _was_open
    _was_open = any(not isinstance(h, threading.Thread) or h.is_alive() for h in list(_holders))


def _in_child() -> None:
    global _is_forked
    _is_forked = _is_forked or _was_open


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
