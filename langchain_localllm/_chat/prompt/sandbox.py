"""Jinja's sandbox, with bounds on a template's work and on the size of what it builds."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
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

_steps: ContextVar[list[int]] = ContextVar("steps")


class RunawayTemplateError(ModelInvalidRequestError):
    """Unlike a template's refusal, it is no reason to try the messages in another shape."""


def _refuse() -> NoReturn:
    raise RunawayTemplateError(
        f"The chat template takes more than {_MOST_STEPS:,} steps, or builds more than "
        f"{_LARGEST:,} characters. Shorten the conversation, or pass another `chat_template`."
    )


def reset_steps() -> None:
    _steps.set([0])


def _step(count: int = 1) -> None:
    steps = _steps.get()
    steps[0] += count
    if steps[0] > _MOST_STEPS:
        _refuse()


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _step()
        yield item


def _size(value: Any) -> int:
    """As text, roughly. A list that holds itself twice over doubles it at no other cost."""
    if isinstance(value, str):
        return len(value)
    if not isinstance(value, list | tuple | dict):
        return 1
    _step(len(value))
    return sum(1 + _size(item) for item in (value.values() if isinstance(value, dict) else value))


def _bounded(value: Any) -> Any:
    return _refuse() if _size(value) > _LARGEST else value


def _check_growth(name: str, subject: Any, arguments: list[Any]) -> None:
    """Before the operations that can make far more than they are given."""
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
    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _through("_counted", node.iter)
        return node

    def _visit_builder(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        return node if getattr(node, "ctx", "load") != "load" else _through("_bounded", node)

    visit_Concat = visit_List = visit_Tuple = visit_Dict = _visit_builder


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        # The optimizer would run a template's constant expressions outside the bounds.
        super().__init__(optimized=False, **options)
        self.filters |= filters
        for name in self.filters.keys() & {*_PADDING, "replace", "join", "format"}:
            self.filters[name] = _checked_filter(name, self.filters[name])
        self.filters |= {"_counted": _counted, "_bounded": _bounded}
        del self.globals["lipsum"]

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
        result = super().call(context, function, *args, **kwargs)
        return _bounded(result) if function is dict else result

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        numbers = [side for side in (left, right) if isinstance(side, int)]
        if operator == "+":
            is_large = isinstance(left, str | list | tuple) and isinstance(right, Sized)
            is_large = is_large and len(left) + len(right) > _LARGEST
        elif len(numbers) == 2:
            bits = left.bit_length() * right if operator == "**" else left.bit_length()
            is_large = bits > _WIDEST_NUMBER
        elif operator == "%":
            _check_growth("format", left, [right])
            is_large = False
        else:
            is_large = bool(numbers) and _size(left) * _size(right) * numbers[0] > _LARGEST
        return _refuse() if is_large else super().call_binop(context, operator, left, right)


def _checked_filter(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(original, "jinja_pass_arg"))

    @wraps(original)
    def checked(*args: Any, **kwargs: Any) -> Any:
        _check_growth(name, args[first], [*args[first + 1 :], *kwargs.values()])
        return original(*args, **kwargs)

    return checked
