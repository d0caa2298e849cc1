"""One element of a tensor as a Halide expression, with numpy's operators.

Halide's own arithmetic assumes that there are no NaNs and no signed overflow. Here floats are
strict and integers wrap. Small floats are held as float32, and 4-bit integers as bytes.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import halide as hl
import numpy as np

from eqsat_fusion.ir.types import BOOL, HALVES, NARROW
from eqsat_fusion.targets.cpu.codegen.formats import decoded, encoded
from eqsat_fusion.targets.cpu.rewrite.forms import held

ENCODED = (*HALVES, *NARROW)


@functools.cache
def stored_dtype(dtype: np.dtype) -> np.dtype:
    """The type that Halide sees in a buffer of `dtype`."""
    if dtype.name == "uint64":
        return np.dtype("Q")  # the one of its two spellings that the bindings know
    return np.dtype(f"u{dtype.itemsize}") if dtype in (BOOL, *ENCODED) else dtype


def halide_type(dtype: np.dtype) -> Any:
    if dtype == BOOL:
        return hl.Bool()
    return {"f": hl.Float, "i": hl.Int, "u": hl.UInt}[dtype.kind](8 * dtype.itemsize)


def as_bits(expr: Any) -> Any:
    return hl.reinterpret(hl.UInt(expr.type().bits()), expr)


def literal(number: Any, dtype: np.dtype) -> Any:
    """Built from its bits, since the bindings pass on only int32 and float32."""
    with np.errstate(all="ignore"):
        bits = int(np.array(number).astype(dtype).view(f"u{dtype.itemsize}"))
    word = hl.UInt(8 * dtype.itemsize)
    expr = hl.cast(word, bits & 0xFFFF)
    for shift in range(16, 8 * dtype.itemsize, 16):
        expr = expr | (hl.cast(word, bits >> shift & 0xFFFF) << hl.cast(word, shift))
    return expr != 0 if dtype == BOOL else hl.reinterpret(halide_type(dtype), expr)


def _arithmetic(apply: Callable[..., Any], reflected: bool = False) -> Callable[..., Value]:
    def method(self: Value, other: Any) -> Value:
        operands = [self.expr, self.lift(other).expr][:: -1 if reflected else 1]
        if self.dtype.kind != "i":
            return Value(apply(*operands), self.dtype)
        return self.with_bits(apply(*map(as_bits, operands)))

    return method


def _comparison(apply: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: Value(apply(self.expr, self.lift(other).expr), BOOL)


def _shift(apply: Callable[..., Any]) -> Callable[..., Value]:
    return _arithmetic(
        lambda x, n: hl.select(n < x.type().bits(), apply(x, n), hl.cast(x.type(), 0))
    )


class Value:
    """`number` is set where the element is known at compile time.

    `wide` is the same number as an int32, where it was narrowed from one.
    """

    def __init__(
        self, expr: Any, dtype: np.dtype, number: Any = None, wide: Value | None = None
    ) -> None:
        self.expr = hl.cast(halide_type(dtype), expr)
        self.dtype = dtype
        self.number = number
        self.wide = wide

    @classmethod
    def of(cls, number: Any, dtype: np.dtype) -> Value:
        return cls(literal(number, held(dtype)), held(dtype), number)

    @classmethod
    def loaded(cls, stored: Any, dtype: np.dtype) -> Value:
        if dtype in ENCODED:
            stored = decoded(stored, dtype)
        return cls(stored != 0 if dtype == BOOL else stored, held(dtype))

    def stored(self, dtype: np.dtype) -> Any:
        """What a buffer of `dtype` holds for this element."""
        if dtype in ENCODED:
            return encoded(self.expr, dtype)
        return hl.u8(self.expr) if dtype == BOOL else self.expr

    def lift(self, other: Any) -> Value:
        return other if isinstance(other, Value) else Value.of(other, self.dtype)

    def with_bits(self, bits: Any) -> Value:
        return Value(hl.reinterpret(self.expr.type(), bits), self.dtype)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __and__, __or__, __xor__ = map(_arithmetic, (operator.and_, operator.or_, operator.xor))
    __lshift__, __rshift__ = _shift(operator.lshift), _shift(operator.rshift)
    __lt__, __eq__ = _comparison(operator.lt), _comparison(operator.eq)
    __gt__ = _comparison(lambda x, y: y < x)
    # Halide's own ≤ is "not >", which holds for NaN.
    __le__ = _comparison(lambda x, y: (x < y) | (x == y))
    __ge__ = _comparison(lambda x, y: (y < x) | (x == y))

    def __neg__(self) -> Value:
        if self.is_float:
            return self.with_bits(as_bits(self.expr) ^ as_bits(self.lift(-0.0).expr))
        return 0 - self

    def __invert__(self) -> Value:
        return Value(~self.expr, self.dtype)
