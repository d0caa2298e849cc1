"""Proves which diagonals of a Softmax's scores a causal or a sliding-window mask removes.

It interprets the scores abstractly over a range of diagonals j − i, on which a constant mask is one
number. A product is taken to be smaller than MODERATE in size, and no term that is given at run
time to be above it. Adding the lowest finite number then leaves no trace of the product.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from eqsat_fusion.egraph.snapshot import ENode, Snapshot
from eqsat_fusion.fusion.forms import kind_of
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.types import FLOAT32, FLOAT64, FLOATS, Attrs
from eqsat_fusion.kernel.interpreter import Frame

MODERATE = 1e30
DEEPEST = 40  # ops between a Softmax and its mask
# Ops go by name in this file: a scalar body does not say what absorbs it, or that it is bounded.
ABSORBING = {"And": False, "Or": True, "Mul": 0, "Add": -math.inf}
MILD = frozenset({"Add", "Sub", "Mul", "Div", "Neg", "Tanh", "Clip", "Min", "Max", "Cast", "Where"})

Diagonals = tuple[int, int] | None  # the first and the last; None for every element


class Band(NamedTuple):
    """As the attributes of OnlineSoftmax."""

    diagonals: tuple[int, ...] = ()
    masks_rows: bool = False


class _Known(NamedTuple):
    """A value that all rows share, to which a logit may be added."""

    term: Hashable  # equal terms are equal values
    number: Any = None  # if it is the same in every column too
    has_logit: bool = False
    is_low: bool = False  # it is -inf or the lowest finite number

    @property
    def is_moderate(self) -> bool:
        return self is LOGIT or (self.number is not None and abs(float(self.number)) < MODERATE)


LOGIT = _Known(None, has_logit=True)  # any moderate number


def _number(value: Any) -> _Known:
    # Scores can make up for the lowest number of half precision.
    is_lowest = value.dtype in (FLOAT32, FLOAT64) and value == np.finfo(value.dtype).min
    return _Known(float(value), value, is_low=bool(is_lowest or float(value) == -math.inf))


class Masks:
    """For scores of so many rows and keys."""

    def __init__(self, snapshot: Snapshot, rows: int, keys: int) -> None:
        self.classes, self.rows, self.keys = snapshot.classes, rows, keys
        self._known: dict[tuple[int, Diagonals], _Known | None] = {}
        self._extremes = functools.cache(self._by_diagonal)

    def band(self, scores: int) -> Band:
        first, last = 1 - self.rows, self.keys - 1
        above, upper = self._removed(scores, range(last, first, -1))
        below, lower = self._removed(scores, range(first, last - above))
        low, high = first + below, last - above
        sides = [side for side in (upper, lower) if side]
        if not sides:
            return Band()
        if all(side.term == -math.inf for side in sides) or self._keeps_a_key(scores, low, high):
            return Band((low, high))
        return Band((low if sides[0].term == sides[-1].term else first, high), masks_rows=True)

    def _removed(self, scores: int, inward: range) -> tuple[int, _Known | None]:
        """How many diagonals are removed from a corner on, and what they hold."""

        def held(count: int) -> _Known | None:
            ends = inward[0], inward[count - 1]
            found = self._class(scores, (min(ends), max(ends)), 0)
            return found if found and found.is_low else None

        if not inward or not held(1):
            return 0, None
        count = bisect.bisect(range(1, len(inward) + 1), False, key=lambda n: not held(n))
        return count, held(count)

    def _keeps_a_key(self, scores: int, low: int, high: int) -> bool:
        """Whether every row has a moderate score on one diagonal of the band."""
        diagonal = min(high, self.keys - self.rows)
        found = diagonal >= max(low, 0) and self._class(scores, (diagonal, diagonal), 0)
        return bool(found and found.is_moderate)

    def _class(self, eclass: int, diagonals: Diagonals, depth: int) -> _Known | None:
        if (key := (eclass, diagonals)) not in self._known:
            self._known[key], held = None, self.classes[eclass]  # None ends a cycle
            if not held.type.is_regular or not held.type.is_static or depth > DEEPEST:
                return None
            if held.constant:
                found = self._constant(held.constant, diagonals)
            else:
                forms = filter(None, (self._node(node, diagonals, depth) for node in held.nodes))
                found = max(forms, key=_precision, default=None)
            if found is None and diagonals and _matrix(held.type.shape)[0] == 1:
                found = _Known(("tensor", eclass))
            self._known[key] = found
        return self._known[key]

    def _node(self, node: ENode, diagonals: Diagonals, depth: int) -> _Known | None:
        kind, result = kind_of(node), self.classes[node.eclass].type
        if kind is Kind.CONTRACTION:
            return LOGIT
        if kind is Kind.VIEW:
            operand = self.classes[node.children[0]].type
            is_kept = keeps_matrices(node.op, node.attrs, operand.shape, result.shape)
            found = self._class(node.children[0], diagonals if is_kept else None, depth + 1)
            if found is None or found is LOGIT or found.number is not None:
                return found
            return found._replace(term=(node.op, node.attrs, found.term)) if is_kept else None
        if kind is not Kind.ELEMENTWISE or OPS[node.op].internal or OPS[node.op].is_quantised:
            return None
        operands = [self._class(child, diagonals, depth + 1) for child in node.children]
        return _applied(node.op, node.attrs, result.dtype, operands)

    def _constant(self, constant: Constant, diagonals: Diagonals) -> _Known | None:
        is_real = constant.type.dtype in FLOATS
        if constant.absence:
            return LOGIT if is_real else None
        lows, highs = self._extremes(constant)
        if diagonals and len(lows) > 1:
            part = slice(diagonals[0] + self.rows - 1, diagonals[1] + self.rows)
            lows, highs = lows[part], highs[part]
        low, high = lows.min(), highs.max()
        if low == high:
            return _number(low)
        return LOGIT if is_real and float(low) > -MODERATE and float(high) < MODERATE else None

    def _by_diagonal(self, constant: Constant) -> tuple[np.ndarray, np.ndarray]:
        """Its least and its greatest on each diagonal; or over all, if it has another shape."""
        array = constant.value()
        if _matrix(array.shape) != (self.rows, self.keys):
            return array.min().reshape(1), array.max().reshape(1)
        array = array.reshape(-1, self.rows, self.keys)
        lows, highs = (array.min(0), array.max(0)) if len(array) > 1 else (array[0],) * 2
        least = _along_diagonals(np.minimum, lows, lows.max())
        return least, _along_diagonals(np.maximum, highs, highs.min())


def keeps_matrices(op: str, attrs: Attrs, before: Sequence[Any], after: Sequence[Any]) -> bool:
    """Whether a view leaves each element's last two indices as they are, or broadcasts it."""
    if op == "Transpose":
        return bool(attrs["perm"][-2:] == tuple(range(len(after)))[-2:])
    return op == "Expand" or (op == "Reshape" and _matrix(before) == _matrix(after))


def _matrix(shape: Sequence[Any]) -> tuple[Any, ...]:
    return (1, 1, *shape)[-2:]


def _along_diagonals(select: np.ufunc, matrix: np.ndarray, start: Any) -> np.ndarray:
    rows, keys = matrix.shape
    if rows > keys:
        return _along_diagonals(select, matrix.T, start)[::-1]
    result = np.full(rows + keys - 1, start)
    for offset, row in enumerate(matrix[::-1]):
        select(result[offset : offset + keys], row, out=result[offset : offset + keys])
    return result


def _precision(known: _Known) -> tuple[bool, ...]:
    return known.number is not None, known.is_low, known is LOGIT


def _applied(op: str, attrs: Attrs, dtype: np.dtype, given: list[_Known | None]) -> _Known | None:
    """What an element-wise op gives. None stands for a value of which nothing is known."""
    numbers: list[Any] = [each and each.number for each in given]
    if all(number is not None for number in numbers):
        frame = Frame.whole(*[()] * (1 + len(given)))
        return _number(OPS[op].run(attrs, frame, [*map(np.asarray, numbers)], dtype)[()])
    if op == "Sub" and numbers[1] is not None and dtype in FLOATS:
        return _applied("Add", attrs, dtype, [given[0], _number(-numbers[1])])
    if op == "Sub" and numbers[0] == -math.inf:
        return given[0]
    if op == "Where" and numbers[0] is not None:
        return given[1] if numbers[0] else given[2]
    if op == "Where" and numbers[1] is not None and numbers[1] == numbers[2]:
        return given[1]
    for number in numbers:
        if number is not None and op in ABSORBING and number == ABSORBING[op]:
            return _number(number)
    operands = list(filter(None, given))
    if len(operands) < len(given):
        return None
    term = (op, attrs, *(each.term for each in operands))
    if op in ("Add", "Sub"):
        for low, other in (operands, operands[::-1])[: 2 if op == "Add" else 1]:
            if low.is_low and other.is_moderate:
                return low
            if low.is_low and (other.number is None or other.is_low):
                return _Known(term, is_low=True)
    values = operands[1:] if op == "Where" else operands
    if not any(each.has_logit for each in operands):
        return _Known(term, is_low=op in ("Where", "Max") and all(each.is_low for each in values))
    if op not in MILD or dtype not in FLOATS or (op == "Div" and not numbers[1]):
        return None
    if all(each.is_moderate for each in values):
        return LOGIT
    return _Known(term, has_logit=True) if op in ("Add", "Sub", "Where") else None
