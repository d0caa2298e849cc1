"""Dimensions: integers, or polynomials over named sizes such as batch·seq."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

NOMINAL_SIZE = 128


def _broadcast(a: int, b: int) -> int:
    return b if a == 1 else a


_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "floordiv": lambda a, b: a // b if b else 0,
    "min": min,
    "max": max,
    "broadcast": _broadcast,
}


@dataclass(frozen=True)
class Call:
    """A factor that no polynomial expresses: floordiv, min, max or broadcast of two dimensions."""

    function: str
    left: Dim
    right: Dim

    def __str__(self) -> str:
        return f"{self.function}({self.left}, {self.right})"


Factor: TypeAlias = str | Call
Monomial: TypeAlias = tuple[Factor, ...]


@dataclass(frozen=True)
class Symbolic:
    """A sum of (factors, coefficient) terms in one canonical order, so `==` means always equal.

    `!=` means only that two dimensions are not known to be equal.
    """

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        return _polynomial([*self.terms, *terms(other)])

    @functools.lru_cache(maxsize=4096)  # noqa: B019 (a model has few sizes, and many tensors)
    def __mul__(self, other: Dim) -> Dim:
        return _polynomial((a + b, c * d) for a, c in self.terms for b, d in terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floordiv(other, self)

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        return " + ".join(
            "*".join(map(str, factors if coefficient == 1 and factors else (coefficient, *factors)))
            for factors, coefficient in self.terms
        )

    @property
    def name(self) -> str | None:
        """The symbol's name, if this is one bare symbol."""
        match self.terms:
            case (((str(name),), 1),):
                return name
        return None


Dim: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str) -> Symbolic:
    return Symbolic((((name,), 1),))


def terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Symbolic) else (((), int(dim)),)


def _polynomial(summands: Iterable[tuple[Monomial, int]]) -> Dim:
    collected: dict[Monomial, int] = {}
    for factors, coefficient in summands:
        key = tuple(sorted(factors, key=repr))
        collected[key] = collected.get(key, 0) + coefficient
    kept = sorted(((key, value) for key, value in collected.items() if value), key=repr)
    if any(factors for factors, _ in kept):
        return Symbolic(tuple(kept))
    return sum(coefficient for _, coefficient in kept)


def call(function: str, left: Dim, right: Dim) -> Dim:
    """Apply "floordiv", "min", "max" or "broadcast", simplifying where the answer is known."""
    if not isinstance(left, Symbolic) and not isinstance(right, Symbolic):
        return _FUNCTIONS[function](left, right)
    if function == "floordiv":
        return _floordiv(left, right)
    if left == right:
        return left
    if function in ("min", "max"):
        for small, large in ((left, right), (right, left)):
            if is_nonnegative(large - small):
                return small if function == "min" else large
    for one, other in ((left, right), (right, left)):
        inner = as_call(other)
        if inner is None or one not in (inner.left, inner.right):
            continue
        # A table cut to length n broadcasts against n only where the cut gives n, or 1.
        if (function, inner.function) == ("broadcast", "min"):
            limit = inner.right if one == inner.left else inner.left
            if isinstance(limit, int) and limit > 0:
                return one
    # These are associative, commutative and idempotent, so each set of operands has one spelling.
    operands = sorted({*_operands(function, left), *_operands(function, right)}, key=repr)
    return functools.reduce(lambda a, b: Symbolic((((Call(function, a, b),), 1),)), operands)


def _operands(function: str, dim: Dim) -> list[Dim]:
    inner = as_call(dim)
    if inner is None or inner.function != function:
        return [dim]
    return [*_operands(function, inner.left), *_operands(function, inner.right)]


def as_call(dim: Dim) -> Call | None:
    match terms(dim):
        case (((Call() as only,), 1),):
            return only
    return None


def is_nonnegative(dim: Dim) -> bool:
    """Whether `dim` is at least zero at every size. False means unknown."""
    if all(c >= 0 and all(map(_factor_is_nonnegative, factors)) for factors, c in terms(dim)):
        return True
    # A quotient lies within 1 below the exact one. That bounds a remainder, as in SAME padding.
    for factors, c in terms(dim):
        match factors:
            case (Call("floordiv", numerator, int(divisor)),) if divisor > 0:
                rest = dim - Symbolic(((factors, c),))
                least = c * (numerator - (divisor - 1 if c > 0 else 0))
                return is_nonnegative(rest * divisor + least + divisor - 1)
    return False


def _factor_is_nonnegative(factor: Factor) -> bool:
    if isinstance(factor, str):
        return True
    sides = (is_nonnegative(factor.left), is_nonnegative(factor.right))
    return any(sides) if factor.function == "max" else all(sides)


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """dividend / divisor where it divides evenly at every size, else None."""
    if dividend == divisor:
        return 1
    if divisor == 0:
        return None
    if not isinstance(dividend, Symbolic) and not isinstance(divisor, Symbolic):
        return None if dividend % divisor else dividend // divisor
    divisor_factors, divisor_coefficient = _leading_term(divisor)
    quotient: Dim = 0
    while dividend != 0:
        factors, coefficient = _leading_term(dividend)
        if coefficient % divisor_coefficient or Counter(divisor_factors) - Counter(factors):
            return None
        remaining = tuple((Counter(factors) - Counter(divisor_factors)).elements())
        step = _polynomial([(remaining, coefficient // divisor_coefficient)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def _leading_term(dim: Dim) -> tuple[Monomial, int]:
    """In graded lexicographic order, under which long division ends."""
    return max(terms(dim), key=lambda term: (len(term[0]), list(map(repr, term[0][::-1]))))


def _floordiv(dividend: Dim, divisor: Dim) -> Dim:
    quotient = exact_quotient(dividend, divisor)
    if quotient is not None:
        return quotient
    whole: Dim = 0
    if isinstance(divisor, int) and divisor > 0:
        # One spelling for each value, so that the sizes on two paths of strided Convs are equal.
        offset = sum(c for factors, c in terms(dividend) if not factors)
        match as_call(dividend - offset):
            case Call("floordiv", numerator, int(first)) if first > 0:
                return (numerator + offset * first) // (first * divisor)
        whole = _polynomial(
            (factors, c // divisor)
            for factors, c in terms(dividend)
            if not factors or c % divisor == 0
        )
        dividend -= whole * divisor
        if not isinstance(dividend, Symbolic):
            return whole
    return Symbolic((((Call("floordiv", dividend, divisor),), 1),)) + whole


def symbols(value: Any) -> set[str]:
    """The names in a dimension, or in a tuple of them."""
    if isinstance(value, tuple):
        return set().union(*map(symbols, value))
    if not isinstance(value, Symbolic):
        return set()
    found: set[str] = set()
    for factors, _ in value.terms:
        for factor in factors:
            found |= {factor} if isinstance(factor, str) else symbols((factor.left, factor.right))
    return found


def substitute(value: Any, sizes: Mapping[str, Dim]) -> Any:
    """Put sizes into a dimension, or a tuple of them. Anything else is returned as it is."""
    if isinstance(value, tuple):
        return tuple(substitute(item, sizes) for item in value)
    if not isinstance(value, Symbolic):
        return value

    def factor_value(factor: Factor) -> Any:
        if isinstance(factor, str):
            return sizes.get(factor, symbol(factor))
        return call(factor.function, *substitute((factor.left, factor.right), sizes))

    return sum(math.prod(map(factor_value, factors), start=c) for factors, c in value.terms)


def nominal(dim: Dim, sizes: Mapping[str, int]) -> int:
    """The dimension at these sizes, with `NOMINAL_SIZE` for any other symbol."""
    if not isinstance(dim, Symbolic):
        return dim
    return substitute(dim, {name: sizes.get(name, NOMINAL_SIZE) for name in symbols(dim)})


def ceil_div(amount: Any, unit: Any) -> Any:
    return -(-amount // unit)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def conflict(a: Dim, b: Dim) -> bool:
    """Whether two dimensions are known to differ."""
    return not isinstance(a, Symbolic) and not isinstance(b, Symbolic) and a != b
