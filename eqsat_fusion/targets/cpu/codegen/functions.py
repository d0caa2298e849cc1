"""Elementary functions that vectorise, and are right at infinities and NaN, as Halide's are not.

In float32 each is within a few units in the last place. float64 calls the C library.
"""

import math
from collections.abc import Sequence
from typing import Any

import halide as hl

from eqsat_fusion.ir.types import FLOAT32, FLOAT64
from eqsat_fusion.targets.cpu.codegen.arithmetic import Arithmetic
from eqsat_fusion.targets.cpu.codegen.values import Value, as_bits

# Coefficients start at the constant term. exp(r), for |r| ≤ ln(2) / 2:
EXP = (1, 1, 0.5, 0.16666573, 0.041666456, 0.0083637815, 0.001393455)
# Minimax fits of f(x) / x as a ratio of polynomials in x², up to where f rounds to 1.
ERF = (
    (1.1283791, 0.18966733, 0.05266815, 0.0037383682, 0.0002850628, 2.0664706e-06),
    (1.0, 0.5014211, 0.11381917, 0.014914321, 0.0011573817, 3.8270024e-05),
    3.9,
)
TANH = (
    (1.0, 0.13381028, 0.0034955908, 2.0609124e-05, 1.3354714e-08),
    (1.0, 0.46714345, 0.025876993, 0.0003285639, 7.776581e-07),
    9.0,
)
# ln(2) in two parts. The first is so short that its multiples are exact.
LN2_HIGH = 355 / 512
LN2_LOW = math.log(2) - LN2_HIGH
# Adding this rounds to a whole number, which then stands in the low bits.
ROUNDER = 1.5 * 2**23
ERF_SERIES_TERMS = 100
# 1 / 2π in parts of 29 bits, whose products with a float32 are exact in float64, and the rest.
_TURNS, _TURNS_BITS = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F9458EAF7AEF158, 256
TURNS = [(_TURNS >> _TURNS_BITS - end & (1 << 29) - 1) / 2**end for end in range(29, 146, 29)]
TURNS_REST = _TURNS % 2 ** (_TURNS_BITS - 145) / 2**_TURNS_BITS
# (sin(r) / r − 1) / r², in r², for |r| ≤ π / 2.
SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 7)]


class Math(Arithmetic):
    """What the op table's bodies and reducers take as `m`."""

    def _in_float64(self, function: Any, x: Value) -> Value:
        return self.cast(self.builtin(function, self.cast(x, FLOAT64)), x.dtype)

    def _polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        x, result = self.bind(x), x.lift(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            result = result * x + coefficient
        return self.opaque(self.bind(result, is_strict=False))  # only then does it get FMAs

    def sin(self, x: Value) -> Value:
        if x.dtype != FLOAT32:
            return self._in_float64(hl.sin, x)
        x = self.bind(x)
        return self.bind(self.where(x == 0, x, self._sine(x, 0)))

    def cos(self, x: Value) -> Value:
        return self._sine(x, 0.25) if x.dtype == FLOAT32 else self._in_float64(hl.cos, x)

    def _sine(self, x: Value, phase: float) -> Value:
        """With `phase` in turns. Whole turns are taken out exactly, however large x is."""

        def fraction(turns: Value) -> Value:
            turns = self.bind(turns)
            return self.bind(turns - self.rint(turns))

        wide = self.bind(self.cast(x, FLOAT64))
        parts = [fraction(wide * part) for part in TURNS]
        turns = fraction(sum(parts[1:], parts[0] + phase) + wide * TURNS_REST)
        mirrored = self.copysign(turns.lift(0.5), turns) - turns
        turns = self.where(self.absolute(turns) > 0.25, mirrored, turns)
        angle = self.bind(self.cast(turns * math.tau, FLOAT32))
        square = self.bind(angle * angle)
        result = self.bind(angle + angle * square * self._polynomial(square, SINE))
        return self.bind(self.minimum(self.maximum(result, -1), 1))

    def exp(self, x: Value) -> Value:
        if x.dtype != FLOAT32:
            return self._in_float64(hl.exp, x)
        x = self.bind(x)
        # Masked scores must not underflow step by step, which some processors do very slowly.
        vanishes = x < -104
        x = self.bind(self.minimum(self.where(vanishes, x.lift(0), x), 89))
        rounded = self.bind(x * math.log2(math.e) + ROUNDER)
        whole = rounded - ROUNDER
        rest = x - whole * LN2_HIGH - whole * LN2_LOW
        result = self._polynomial(rest, EXP)
        # Two factors, since 2^128 and the subnormal powers have no exponent field of their own.
        both = as_bits(rounded.expr) + 2 * 127
        for half in (both >> 1, both - (both >> 1)):
            result = result * x.with_bits(half << 23)
        return self.bind(self.where(vanishes, x.lift(0), result))

    def log(self, x: Value) -> Value:
        if x.dtype != FLOAT32:
            return self._in_float64(hl.log, x)
        x = self.bind(x)
        tiny = x < 2.0**-126
        bits = hl.reinterpret(hl.Int(32), self.where(tiny, x * 2.0**23, x).expr)
        # x = m · 2^exponent with m between √½ and √2, and log m = 2 atanh((m − 1) / (m + 1)).
        exponent = hl.reinterpret(hl.Int(32), as_bits(bits) - 0x3F3504F3) >> 23
        m = self.bind(x.with_bits(as_bits(bits) - (as_bits(exponent) << 23)))
        s = self.bind((m - 1) / (m + 1))
        whole = Value(hl.f32(exponent), FLOAT32) - self.where(tiny, x.lift(23), 0)
        result = s * self._polynomial(s * s, [2 / n for n in (1, 3, 5, 7, 9)]) + whole * math.log(2)
        outside = self.where(x == 0, x.lift(-math.inf), math.nan)
        return self.bind(self.where(x > 0, self.where(x < math.inf, result, x), outside))

    def log1p(self, x: Value) -> Value:
        total = self.bind(x + 1)
        lost = self.where((total > 0) & (total < math.inf), (x - (total - 1)) / total, 0)
        return self.bind(self.log(total) + lost)

    def _sigmoidal(
        self, x: Value, above: Sequence[float], below: Sequence[float], limit: float
    ) -> Value:
        x = self.bind(x)
        square = self.bind(x * x)
        ratio = x * self._polynomial(square, above) / self._polynomial(square, below)
        # The fit strays a little past ±1 near its end.
        ratio = self.minimum(self.maximum(self.bind(ratio), -1), 1)
        return self.bind(self.where(square > limit**2, self.copysign(x.lift(1), x), ratio))

    def tanh(self, x: Value) -> Value:
        return self._sigmoidal(x, *TANH) if x.dtype == FLOAT32 else self._in_float64(hl.tanh, x)

    def erf(self, x: Value) -> Value:
        if x.dtype == FLOAT32:
            return self._sigmoidal(x, *ERF)
        # Halide cannot call the C library's. This series has only positive terms.
        x = self.bind(x)
        square, series = self.bind(x * x), x.lift(1)
        for n in range(ERF_SERIES_TERMS, 0, -1):
            series = series * square * (2 / (2 * n + 1)) + 1
        result = x * series * self.exp(-square) * (2 / math.sqrt(math.pi))
        return self.bind(self.where(square > 36, self.copysign(x.lift(1), x), result))
