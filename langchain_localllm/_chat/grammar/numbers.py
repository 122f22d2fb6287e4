"""The grammar of numbers.

A number is two lexemes, its whole part and its fraction with the exponent, so that integers,
constants and other numbers can compete in a union.
"""

import math
from decimal import Decimal

from ..schema.shapes import Form
from .lark import either, optional, quoted

_WHOLE = "(0|[1-9][0-9]*)"
_EXPONENT = "[eE][-+]?[0-9]+"
_TAIL = rf"/\.[0-9]+({_EXPONENT})?|{_EXPONENT}/"
# Bounded, since a model that is held to a value could pad it for ever.
_PADDING = "0{0,20}"
_ZEROS = rf"/\.0{_PADDING}/"
_LARGEST_BOUND = 10**24


def number_grammar(form: Form) -> str:
    if form.constants:
        return _constants(form)
    low, high = form.bounds
    if form.type == "number":
        # Any digits can begin a number within the bounds, as 3 begins 3e-4.
        return f"/{'-?' if low < 0 else ''}{_WHOLE}/ {optional(_TAIL)}"
    forms = [f"/{_integers(low, high)}/ {optional(_ZEROS)}"]
    # An integer may also be written as 2.5e6. The exponent is optional, so that a model that meant
    # 2.5 is not forced to add one. Validation then refuses the fraction.
    least, most = (_tenth(low) if low < 0 else min(low, 1)), _tenth(high) if high > 0 else -1
    if least <= most and (low <= -10 or high >= 10):
        forms.append(f"/{_integers(least, most)}/ {_TAIL}")
    return either(forms)


def _tenth(bound: float) -> float:
    return bound if abs(bound) == math.inf else int(Decimal(bound) / 10)


def _constants(form: Form) -> str:
    """Match a form's constants in plain or scientific notation. Equal tails share a lexeme."""
    wholes: dict[str, list[str]] = {}
    for value in form.constants:
        number = Decimal(str(value))
        plain, (mantissa, exponent) = f"{number:f}", f"{number:e}".split("e")
        sign = "-" if int(exponent) < 0 else r"\+?"
        exponent_pattern = f"[eE]{sign}{_PADDING}{abs(int(exponent))}"
        scientific = [(mantissa, exponent_pattern)] if int(exponent) else []
        for digits, power in [(plain, ""), *scientific]:
            whole, _, fraction = digits.partition(".")
            decimals = fraction.rstrip("0")
            point = rf"\.{decimals}{_PADDING}" if decimals else rf"(\.0{_PADDING})?"
            tail = f"/{point}{power}/" if power or decimals else optional(_ZEROS)
            wholes.setdefault(tail, []).append(whole)
    return either(
        f"{quoted(digits[0]) if len(digits) == 1 else '/' + '|'.join(digits) + '/'} {tail}"
        for tail, digits in wholes.items()
    )


def _integers(low: float, high: float) -> str:
    """Return a pattern for the integers from `low` to `high`."""
    negative = [f"-({_naturals(max(1, -high), -low)})"] if low < 0 else []
    return "|".join(negative + ([_naturals(max(0, low), high)] if high >= 0 else []))


def _naturals(low: float, high: float) -> str:
    first = str(int(min(low, _LARGEST_BOUND)))
    last = str(int(high)) if high <= _LARGEST_BOUND else "9" * len(first)
    patterns = [
        _digits(
            first if length == len(first) else "1".ljust(length, "0"),
            last if length == len(last) else "9" * length,
        )
        for length in range(len(first), len(last) + 1)
    ]
    return "|".join(patterns + ([f"[1-9][0-9]{{{len(first)},}}"] if high > _LARGEST_BOUND else []))


def _digits(first: str, last: str) -> str:
    """Return a pattern for the digit strings from `first` to `last`, which are equally long."""
    if first == last:
        return first
    rest = len(first) - 1
    if first[1:] == "0" * rest and last[1:] == "9" * rest:
        return f"[{first[0]}-{last[0]}][0-9]{{{rest}}}"
    if first[0] == last[0]:
        return first[0] + _digits(first[1:], last[1:])
    low, high = int(first[0]), int(last[0])
    between = [f"[{low + 1}-{high - 1}][0-9]{{{rest}}}"] if high - low > 1 else []
    ends = [_digits(first, first[0] + "9" * rest), _digits(last[0] + "0" * rest, last)]
    return f"({'|'.join(ends + between)})"
