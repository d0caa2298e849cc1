"""The primitives of the op table's bodies (see numpy_math.py), on Halide expressions."""

import math
from collections.abc import Sequence
from typing import Any

import halide as hl
import numpy as np

from eqsat_fusion.ir.types import BOOL, FLOAT64, INT64
from eqsat_fusion.targets.cpu.codegen.values import (
    ENCODED,
    Value,
    as_bits,
    halide_type,
    stored_dtype,
)
from eqsat_fusion.targets.cpu.rewrite.forms import held

# Powers up to this one are multiplied out.
SMALL_POWER = 8


class Arithmetic:
    """Exact operations, on values that are functions of `variables`.

    `zero` is an argument of the pipeline that is always 0, which the compiler cannot know. An
    accumulator's update reads itself, so it can name nothing, and has None for `variables`.
    """

    def __init__(self, variables: Sequence[Any] | None, zero: Any) -> None:
        self.variables = variables
        self.zero = zero

    def bind(self, x: Value, is_strict: bool = True) -> Value:
        """Name `x`, so that reading it twice does not copy it. This settles its strictness."""
        expr = hl.strict_float(x.expr) if is_strict else x.expr
        if self.variables is None:
            return Value(expr, x.dtype, x.number, x.wide)
        func, variables = hl.Func(), list(self.variables)
        func[variables] = expr
        return Value(func[variables], x.dtype, x.number, x.wide)

    def opaque(self, x: Value) -> Value:
        """Hide where `x` came from: LLVM takes a result of fast maths never to be NaN."""
        if not x.is_float:
            return x
        bits = as_bits(x.expr)
        return self.bind(x.with_bits(bits | hl.cast(bits.type(), self.zero)))

    def rounded(self, x: Value, dtype: np.dtype) -> Value:
        """To the precision of `dtype`, as if stored and loaded."""
        if dtype not in ENCODED:
            return x
        x = self.guarded(self.bind(x), dtype)
        stored = self.bind(Value(x.stored(dtype), stored_dtype(dtype)))
        return self.guarded(Value.loaded(stored.expr, dtype), dtype)

    def guarded(self, x: Value, dtype: np.dtype) -> Value:
        """Halide takes its float16 casts never to give NaN, and merges them with other casts."""
        return self.opaque(x) if dtype.name == "float16" else x

    def constant(self, number: Any, dtype: np.dtype) -> Value:
        """A reducer's count of terms is a Value where it is known only at run time."""
        return self.cast(number, dtype) if isinstance(number, Value) else Value.of(number, dtype)

    def where(self, condition: Value, x: Value, y: Any) -> Value:
        return Value(hl.select(condition.expr, x.expr, x.lift(y).expr), x.dtype)

    def logical_not(self, x: Value) -> Value:
        return x == 0

    def isnan(self, x: Value) -> Value:
        return self.logical_not(x == x)

    def _replaced(self, x: Value, y: Value, wins: Value) -> Value:
        result = self.where(wins, y, x)
        if y.is_float and (y.number is None or math.isnan(y.number)):
            # One choice on two joined masks would be slower: LLVM packs those into bytes.
            result = self.where(y == y, result, math.nan)
        return result

    def maximum(self, x: Value, y: Any) -> Value:
        return self._replaced(x, x.lift(y), x < y)

    def minimum(self, x: Value, y: Any) -> Value:
        return self._replaced(x, x.lift(y), x > y)

    def absolute(self, x: Value) -> Value:
        return self.copysign(x, x.lift(0)) if x.is_float else self.where(x < 0, -x, x)

    def copysign(self, x: Value, y: Value) -> Value:
        sign = as_bits(x.lift(-0.0).expr)
        return x.with_bits(as_bits(x.expr) & ~sign | as_bits(y.expr) & sign)

    def sign(self, x: Value) -> Value:
        return self.where(x > 0, x.lift(1), self.where(x < 0, x.lift(-1), x))

    def builtin(self, function: Any, *operands: Value) -> Value:
        return self.opaque(Value(function(*(x.expr for x in operands)), operands[0].dtype))

    def floor(self, x: Value) -> Value:
        return self.builtin(hl.floor, x)

    def ceil(self, x: Value) -> Value:
        return self.builtin(hl.ceil, x)

    def rint(self, x: Value) -> Value:
        return self.builtin(hl.round, x)

    def sqrt(self, x: Value) -> Value:
        return self.builtin(hl.sqrt, x)

    def cast(self, x: Value, dtype: Any) -> Value:
        target = held(np.dtype(dtype))
        if target == x.dtype:
            return x
        if target == BOOL:
            return self.logical_not(x == 0)
        if x.wide is not None and target.itemsize > x.dtype.itemsize:
            return self.cast(x.wide, target)
        expr = x.expr
        if x.is_float and target.kind != "f" and target.name != "uint64":
            expr = hl.i32(expr) if target.itemsize < 4 or target.name == "int32" else hl.i64(expr)
            # Halide would merge this cast with a later one to an unsigned type, and lose the sign.
            expr = expr | hl.cast(expr.type(), self.zero)
        if target.kind == "i" and not expr.type().is_float():
            # A cast that narrows to a signed type is taken never to wrap.
            wrapped = hl.cast(hl.UInt(8 * target.itemsize), expr)
            return Value(hl.reinterpret(halide_type(target), wrapped), target)
        return Value(hl.cast(halide_type(target), expr), target)

    def divide(self, x: Value, y: Value) -> Value:
        if x.dtype.kind != "i":
            return x / y
        # Signed values divide as unsigned ones here, which cannot trap.
        magnitude = self.bind(self.absolute(x) / self.absolute(y))
        return self.bind(self.where((x < 0) ^ (y < 0), -magnitude, magnitude))

    def fmod(self, x: Value, y: Value) -> Value:
        if not x.is_float:
            return self.where(y == 0, y, x - self.divide(x, y) * y)
        rest, divisor = (self.bind(self.cast(self.absolute(v), FLOAT64)) for v in (x, y))
        # Long division, 24 bits a step. With the divisor in two halves, each product is exact.
        high = self.bind(divisor.with_bits(as_bits(divisor.expr) >> 27 << 27))
        for bits in range(264, -1, -24):
            digit = self.floor(rest / (divisor * 2.0**bits))
            taken = digit * 2.0**bits
            less = rest - taken * high - taken * (divisor - high)
            rest = self.bind(self.where(digit == 0, rest, less))
        rest = self.where(rest < 0, rest + divisor, rest)
        return self.copysign(self.cast(rest, x.dtype), x)

    def mod(self, x: Value, y: Value) -> Value:
        rest = self.bind(self.fmod(x, y))
        return self.where((rest < 0) & (y > 0) | (rest > 0) & (y < 0), rest + y, rest)

    def power(self, base: Value, exponent: Value) -> Value:
        known = None if exponent.number is None else float(exponent.number)
        if known is not None and base.is_float and abs(known) == 0.5:
            root = self.where(base == -math.inf, base.lift(math.inf), self.sqrt(base + 0))
            return root if known > 0 else 1 / root
        if known is not None and known.is_integer() and -2 * base.is_float <= known <= SMALL_POWER:
            result = math.prod([base] * int(abs(known)), start=base.lift(1))
            return 1 / result if known < 0 else result
        real = self.builtin(hl.pow, self.cast(base, FLOAT64), self.cast(exponent, FLOAT64))
        result = self.cast(real, base.dtype)
        if base.is_float or exponent.is_float:
            return result
        # float64 does not hold every int64, so whole powers go by repeated squaring.
        count, exact = self.cast(exponent, INT64), base.lift(1)
        for bit in range(6):
            exact = self.bind(self.where(count & (1 << bit) > 0, exact * base, exact))
            base = self.bind(base * base)
        return self.where((count >= 0) & (count < 64), exact, result)
