"""Sums of products of tensors, in one normal form whatever their order and bracketing."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

Monomial: TypeAlias = tuple[tuple[int, float], ...]  # (e-class, exponent), sorted
Polynomial: TypeAlias = dict[Monomial, float]

# The algebra's own operators. Its laws are about these very ops, so they are known by name.
SHIFTING, SCALING = ("Add", "Sub"), ("Mul", "Div", "Neg")
ARITHMETIC = (*SHIFTING, *SCALING, "Reciprocal", "Sqrt", "Pow")
MAX_TERMS = 16
MAX_FACTORS = 12


def atom(eclass: int) -> Polynomial:
    return {((eclass, 1),): 1.0}


def number(value: float) -> Polynomial:
    return {(): value} if value else {}


def mentions(polynomial: Polynomial, eclasses: Iterable[int]) -> bool:
    return any(eclass in eclasses for monomial in polynomial for eclass, _ in monomial)


def scale(polynomial: Polynomial, factor: float) -> Polynomial:
    return {monomial: c * factor for monomial, c in polynomial.items()}


def _times(a: Monomial, b: Monomial) -> Monomial:
    exponents = dict(a)
    for eclass, exponent in b:
        exponents[eclass] = exponents.get(eclass, 0) + exponent
    return tuple(sorted(item for item in exponents.items() if item[1]))


def _is_moderate(coefficient: float) -> bool:
    return 1e-30 < abs(coefficient) < 1e30


def _collected(terms: Iterable[tuple[Monomial, float]]) -> Polynomial | None:
    """None if it is too long, or if terms cancel: x − x is not 0 where x is infinite."""
    total: Polynomial = {}
    for monomial, c in terms:
        total[monomial] = total.get(monomial, 0.0) + c
    is_short = len(total) <= MAX_TERMS and all(len(each) <= MAX_FACTORS for each in total)
    return total if is_short and all(map(_is_moderate, total.values())) else None


def add(a: Polynomial, b: Polynomial) -> Polynomial | None:
    return _collected([*a.items(), *b.items()])


def multiply(a: Polynomial, b: Polynomial) -> Polynomial | None:
    if not a or not b:
        return None  # 0 · x may be NaN
    return _collected((_times(m, n), c * d) for m, c in a.items() for n, d in b.items())


def power(base: Polynomial, exponent: float) -> Polynomial | None:
    if len(base) != 1:
        return multiply(base, base) if exponent == 2 else None
    ((monomial, c),) = base.items()
    if not _is_moderate(c):  # its power could overflow
        return None
    # The root of x² is not x, and that of x·y is defined where theirs are not.
    is_root = abs(exponent) == 0.5 and c > 0 and [abs(e) for _, e in monomial] == [1]
    if not is_root and exponent not in (-4, -3, -2, -1, 1, 2, 3, 4):
        return None
    return _collected([(tuple((eclass, e * exponent) for eclass, e in monomial), c**exponent)])


def combined(
    op: str, operands: Sequence[Polynomial], whole: Callable[[], Polynomial]
) -> Polynomial | None:
    """The op on polynomials. `whole` gives the last operand as one factor."""
    a, b = operands[0], operands[-1]
    if op in SHIFTING:
        return add(a, b if op == "Add" else scale(b, -1))
    if op == "Neg":
        return scale(a, -1)
    if op == "Mul":
        return multiply(a, b)
    if op == "Sqrt":
        return power(a, 0.5)
    if op == "Pow":
        return power(a, b[()]) if list(b) == [()] else None
    inverse = power(b if len(b) == 1 else whole(), -1)
    return inverse if op == "Reciprocal" or inverse is None else multiply(a, inverse)


def _over(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    """The quotient, if the monomial holds the divisor: a new division could make a NaN."""
    held = dict(monomial)
    if any(held.get(eclass, 0) / exponent < 1 for eclass, exponent in divisor):
        return None
    return _times(monomial, tuple((eclass, -exponent) for eclass, exponent in divisor))


def divide(
    dividend: Polynomial, divisor: Polynomial, key: int, tolerance: float
) -> tuple[Polynomial, Polynomial] | None:
    """A quotient and a remainder that are both free of the class `key`, if there are any."""
    lead = next((monomial for monomial in divisor if key in dict(monomial)), None)
    if lead is None:
        return None
    quotient: Polynomial = {}
    for monomial, c in dividend.items():
        factor = _over(monomial, lead)
        if factor is not None and key not in dict(factor):
            quotient[factor] = c / divisor[lead]
    remainder = dict(dividend)
    for monomial, wanted in (multiply(quotient, divisor) or {}).items():
        if monomial not in remainder:
            return None
        left = remainder.pop(monomial) - wanted
        if abs(left) > tolerance * abs(wanted):
            # A residual adds a whole x to the x of the formula. Anything else is a near miss.
            if abs(abs(left) - 1) > tolerance or len(monomial) != 1:
                return None
            remainder[monomial] = round(left)
    return None if not quotient or mentions(remainder, [key]) else (quotient, remainder)
