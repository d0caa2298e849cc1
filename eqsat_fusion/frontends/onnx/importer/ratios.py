"""Follows symbolic sizes through floating point, as in ceil(size / stride) or floor(size · 1.5).

Only steps that float32 takes without rounding are followed, for values below 2²⁴, and a last
division whose result is then made whole.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from eqsat_fusion.frontends.onnx.importer.folding import MAX_SIZES, is_unwieldy
from eqsat_fusion.ir.dims import Dim, Symbolic, call, is_nonnegative, terms
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.types import FLOATS, Attrs, TensorType
from eqsat_fusion.kernel.interpreter import Frame

_MAX_DENOMINATOR = 1 << 10
_MAX_FACTOR = 1 << 16


@dataclass(frozen=True)
class Ratio:
    above: Dim
    below: int = 1

    @property
    def is_exact(self) -> bool:
        """Whether floating point holds it as it is."""
        is_small = all(abs(factor) <= _MAX_FACTOR for _, factor in terms(self.above))
        return is_small and self.below.bit_count() == 1 and self.below <= _MAX_DENOMINATOR


def as_ratios(values: np.ndarray) -> np.ndarray | None:
    def ratio(value: Any) -> Ratio:
        return Ratio(value) if isinstance(value, Symbolic) else Ratio(*value.as_integer_ratio())

    if not all(isinstance(v, Symbolic | int | float) for v in values.flat) or any(
        isinstance(v, float) and not math.isfinite(v) for v in values.flat
    ):
        return None
    return np.array(np.frompyfunc(ratio, 1, 1)(values), object)


def scale_ratio(scale: float) -> Ratio | None:
    """The p / q for which size · p // q is floor(size · scale), as float32 computes that."""
    near = Fraction(scale).limit_denominator(_MAX_DENOMINATOR)
    # A product that should be whole must not be rounded to the float below it.
    is_close = np.float32(float(near)) == np.float32(scale) and scale > near * (1 - 2**-25)
    return Ratio(near.numerator, near.denominator) if near and is_close else None


def _divided(a: Ratio, b: Ratio) -> Ratio | None:
    is_positive = isinstance(b.above, int) and 0 < b.above <= _MAX_DENOMINATOR
    return Ratio(a.above * b.below, a.below * b.above) if is_positive else None  # type: ignore[arg-type]


def _truncated(a: Ratio) -> Dim:
    if a.below == 1 or is_nonnegative(a.above):
        return a.above // a.below
    return call("max", a.above, 0) // a.below - call("max", -a.above, 0) // a.below


def _aligned(combine: Callable[[Dim, Dim], Dim]) -> Callable[[Ratio, Ratio], Ratio]:
    def combined(a: Ratio, b: Ratio) -> Ratio:
        below = math.lcm(a.below, b.below)
        return Ratio(combine(a.above * (below // a.below), b.above * (below // b.below)), below)

    return combined


_EXACT: dict[str, Callable[..., Ratio | None]] = {
    "Add": _aligned(lambda a, b: a + b),
    "Sub": _aligned(lambda a, b: a - b),
    "Min": _aligned(lambda a, b: call("min", a, b)),
    "Max": _aligned(lambda a, b: call("max", a, b)),
    "Mul": lambda a, b: Ratio(a.above * b.above, a.below * b.below),
    "Div": _divided,
}
_ROUNDING: dict[str, Callable[..., Ratio]] = {
    "Neg": lambda a: Ratio(-a.above, a.below),
    "Cast": lambda a: a,
    "Floor": lambda a: Ratio(a.above // a.below),
    "Ceil": lambda a: Ratio((a.above + a.below - 1) // a.below),
}


def on_ratios(
    op: str, attrs: Attrs, arrays: Sequence[np.ndarray], result: TensorType
) -> np.ndarray | None:
    """A table op on object arrays of ratios. A Cast to integers gives dimensions."""
    if not result.is_static or result.size > MAX_SIZES:
        return None
    if result.dtype.name not in ("float32", "float64", "int32", "int64"):
        return None
    if result.dtype not in FLOATS:
        return np.array(np.frompyfunc(_truncated, 1, 1)(*arrays), object) if op == "Cast" else None
    is_exact = all(value.is_exact for array in arrays for value in array.flat)
    if function := _ROUNDING.get(op) or (is_exact and _EXACT.get(op)):
        values = np.array(np.frompyfunc(function, len(arrays), 1)(*arrays), object)
        return None if any(v is None or is_unwieldy(v.above) for v in values.flat) else values
    if op == "Gather" and all(isinstance(index.above, int) for index in arrays[1].flat):
        arrays = [arrays[0], np.array(np.frompyfunc(_truncated, 1, 1)(arrays[1]), np.int64)]
    elif OPS[op].kind is not Kind.VIEW and op != "Concat":
        return None
    frame = Frame.whole(result.sizes, *(array.shape for array in arrays))
    return OPS[op].run(attrs, frame, arrays, np.dtype(object))
