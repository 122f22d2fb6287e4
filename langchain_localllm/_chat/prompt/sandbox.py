"""Jinja's sandbox, with bounds on a template's work and on the size of what it builds."""

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer
from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._runtime.vocabulary import MOST_CHARACTERS

# Escaping can triple the length of a text.
_LARGEST = 4 * MOST_CHARACTERS
_MOST_STEPS = 5_000_000
_WIDEST_NUMBER = 4096  # bits
_WIDE_FIELD = re.compile(r"[%{][^%{}\s]{0,20}?(\d{7}|\*|\{)")
_PADDING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "tojson"}

_GROWING = {*_PADDING, "replace", "join", "format"}
_WORSE_THAN_LINEAR = {"wordwrap", "urlize", "pprint", "striptags"}
# The filters that take a text in one native pass. Others walk it in Python.
_NATIVE = {
    *("trim", "length", "count", "string", "tojson", "upper", "lower", "capitalize", "replace"),
    *("default", "d", "safe", "escape", "e", "first", "last", "indent", "format", "truncate"),
}
_MOST_BUILT = 10 * _LARGEST
_SECONDS = 5


@dataclass
class _Work:
    deadline: float
    steps: int = 0
    built: int = 0
    next_clock_check: float = 0


_work: ContextVar[_Work] = ContextVar("work")
_common_deadline: ContextVar[float] = ContextVar("common_deadline", default=math.inf)


class RunawayTemplateError(ModelInvalidRequestError):
    """The template exceeded a bound. Unlike after a `RenderError`, no repair is tried."""


def _refuse() -> NoReturn:
    raise RunawayTemplateError(
        f"The chat template takes more than {_SECONDS} seconds or {_MOST_STEPS:,} steps, or builds "
        f"more than {_LARGEST:,} characters. Shorten the conversation, or pass another "
        "`chat_template`."
    )


def reset_steps() -> None:
    """Start counting the work of a new render."""
    _work.set(_Work(min(time.thread_time() + _SECONDS, _common_deadline.get())))


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """Bound the total time of all renders in the block."""
    before = _common_deadline.set(time.thread_time() + seconds)
    try:
        yield
    finally:
        _common_deadline.reset(before)


def _step(count: int = 1) -> None:
    work = _work.get()
    work.steps += count
    # One step over a long text can take milliseconds. The thread's own clock is slow to read.
    is_late = False
    if (now := time.monotonic()) > work.next_clock_check:
        work.next_clock_check, is_late = now + 0.1, time.thread_time() > work.deadline
    if is_late or work.steps > _MOST_STEPS:
        _refuse()


def _count_built(characters: int) -> None:
    work = _work.get()
    work.built += characters
    if work.built > _MOST_BUILT:
        _refuse()


def _counted_result(value: Any) -> Any:
    # An item of a list takes about as much memory as 64 characters.
    if isinstance(value, str | list):
        _count_built(len(value) if isinstance(value, str) else 64 * len(value))
    return value


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _step()
        yield item


def _size(value: Any) -> int:
    """Return a value's rough size as text, counting a shared item each time that it occurs."""
    if isinstance(value, str):
        return len(value)
    if not isinstance(value, list | tuple | dict):
        return 1
    _step(len(value))
    return sum(1 + _size(item) for item in (value.values() if isinstance(value, dict) else value))


def _bounded(value: Any) -> Any:
    _step()
    return _refuse() if _size(value) > _LARGEST else value


def _check_growth(name: str, subject: Any, arguments: list[Any]) -> None:
    """Refuse an operation whose result would be too large, before it runs."""
    if name not in _GROWING:
        return
    texts = [argument for argument in arguments if isinstance(argument, str)]
    size = 0
    if name in _PADDING:
        widths = [
            a if isinstance(a, int) else len(a) for a in arguments if isinstance(a, int | str)
        ]
        places = sum(map(subject.count, "\n\t")) + 1 if isinstance(subject, str) else 1
        size = max(widths, default=0) * places * (100 if name == "tojson" else 1)
    elif name == "replace" and isinstance(subject, str) and len(texts) == 2:
        size = subject.count(texts[0]) * len(texts[1])
    elif name == "join" and isinstance(subject, Sized):
        size = len(subject) * sum(len(a) for a in arguments if isinstance(a, Sized))
    elif name == "format" and isinstance(subject, str):
        fields = subject.count("%") + subject.count("{")
        size = _LARGEST + 1 if _WIDE_FIELD.search(subject) else fields * _size(arguments)
    if size > _LARGEST:
        _refuse()


class _Counting(NodeTransformer):
    """Rewrites a template so that its loops and literals count against the bounds."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _apply_filter("_counted", node.iter)
        return node

    def _visit_builder(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        return node if getattr(node, "ctx", "load") != "load" else _apply_filter("_bounded", node)

    visit_Concat = visit_Compare = visit_List = visit_Tuple = visit_Dict = _visit_builder


def _apply_filter(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        # The optimizer would run a template's constant expressions outside the bounds.
        super().__init__(optimized=False, **options)
        self.filters |= filters
        for name in self.filters:
            self.filters[name] = _checked_filter(name, self.filters[name])
        self.filters |= {"_counted": _counted, "_bounded": _bounded}
        del self.globals["lipsum"]

    def handle_exception(self, source: str | None = None) -> NoReturn:
        """Re-raise as is. Jinja's traceback would form a cycle that keeps the model alive."""
        raise

    def compile_bounded(self, source: str) -> Template:
        reset_steps()
        tree = _Counting().visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        kept, size = [], 0
        for piece in pieces:
            kept.append(piece)
            if (size := size + len(piece)) > _LARGEST:
                _refuse()
        return "".join(kept)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _step()
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps `format`.
        if isinstance(subject := getattr(method, "__self__", None), str):
            _check_growth(method.__name__, subject, [*args, *kwargs.values()])
        given = [*args, *(v for name, v in kwargs.items() if not name.startswith("_"))]
        _count_built(sum(len(value) for value in given if isinstance(value, str)))
        result = _counted_result(super().call(context, function, *args, **kwargs))
        return _bounded(result) if function is dict else result

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _step()
        numbers = [side for side in (left, right) if isinstance(side, int)]
        if operator == "+":
            is_large = isinstance(left, str | list | tuple) and isinstance(right, Sized)
            is_large = is_large and len(left) + len(right) > _LARGEST
            if isinstance(left, list | tuple) and isinstance(right, list | tuple):
                _count_built(_size(min(right, left, key=len)))
        elif len(numbers) == 2:
            bits = left.bit_length() * right if operator == "**" else left.bit_length()
            is_large = bits > _WIDEST_NUMBER
        elif operator == "%":
            _check_growth("format", left, [right])
            is_large = False
        else:
            is_large = bool(numbers) and _size(left) * _size(right) * numbers[0] > _LARGEST
        return _refuse() if is_large else super().call_binop(context, operator, left, right)


def _steps_of(name: str, subject: Any) -> int:
    """Return a filter's cost in steps, counted in advance since it cannot be interrupted."""
    if name in _WORSE_THAN_LINEAR:
        return 100 * _size(subject)
    return 4 * len(subject) if isinstance(subject, str) and name not in _NATIVE else 1


def _checked_filter(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(original, "jinja_pass_arg"))

    @wraps(original)
    def checked(*args: Any, **kwargs: Any) -> Any:
        _step(_steps_of(name, args[first]))
        _check_growth(name, args[first], [*args[first + 1 :], *kwargs.values()])
        return _counted_result(original(*args, **kwargs))

    return checked
