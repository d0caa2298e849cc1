"""Symbolic sizes as a pipeline's parameters, and what its code takes for granted about them."""

import enum
from collections.abc import Iterable, Sequence
from typing import Any

import halide as hl

from eqsat_fusion.ir.dims import Call, Dim, Factor, Shape, Symbolic, as_call, is_nonnegative, terms
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.ir.types import INT64
from eqsat_fusion.targets.cpu.codegen.values import Value

# Vectors are widened for a row that holds so many, since the last may be computed almost twice.
FEWEST_WIDE_VECTORS = 3


class Grade(enum.Enum):
    """The versions of a pipeline, fastest first."""

    FEW_ROWS = enum.auto()  # for a product that reads its weights for only a row or two
    LONG = enum.auto()  # for long rows
    PLAIN = enum.auto()  # for rows that fill a vector
    CAREFUL = enum.auto()  # for any sizes


class Sizes:
    """`assumed` holds dimensions that must not be negative. Careful code assumes nothing.

    A pipeline runs only if its `result` has elements, but the tensors that it `reads` may be empty.
    """

    def __init__(self, result: Shape, reads: Iterable[Shape], grade: Grade) -> None:
        self.grade, self.is_careful = grade, grade is Grade.CAREFUL
        self.parameters: dict[Dim, Any] = {}
        self.long_parameters: dict[Dim, Any] = {}
        self.assumed: dict[Dim, None] = {}
        self._result = result
        self._nonzero = {f for dim in result if len(terms(dim)) == 1 for f in terms(dim)[0][0]}
        doubtful = [dim for shape in reads for dim in shape if not self._is_positive(dim)]
        # Halide's bounds of a loop with no steps are no empty range, so every access is clamped.
        self.clamps = self.is_careful and bool(doubtful)
        self.assumed |= dict.fromkeys(dim - 1 for dim in doubtful)

    def __call__(self, dim: Dim) -> Any:
        if not isinstance(dim, Symbolic):
            return dim
        if dim not in self.parameters:
            self.parameters[dim] = hl.Param(hl.Int(32))
            if self._is_positive(dim):  # which spares the simplifier its cases
                self.parameters[dim].set_min_value(1)
        return hl.Expr(self.parameters[dim])

    def as_number(self, dim: Dim) -> Value:
        """To compute with, and so in 64 bits."""
        if not isinstance(dim, Symbolic):
            return Value.of(dim, INT64)
        return Value(hl.Expr(self.long_parameters.setdefault(dim, hl.Param(hl.Int(64)))), INT64)

    def lanes(self, size: Dim, wanted: int, widening: int) -> int:
        """The width of vectors along an axis."""
        if not isinstance(size, Symbolic) or wanted == 1:
            return wanted
        if self.grade is Grade.LONG and widening > 1:
            self.assumed[size - FEWEST_WIDE_VECTORS * wanted * widening] = None
            return wanted * widening
        self.assumed[size - wanted] = None
        return 1 if self.is_careful else wanted

    def position(self, view: Strided, index: Sequence[Any]) -> Any:
        steps = zip(index, view.shape, map(self._stride, view.strides), strict=True)
        parts = [at if step == 1 else at * self(step) for at, n, step in steps if n != 1 and step]
        return parts[0] if len(parts) == 1 and not view.offset else sum(parts, self(view.offset))

    def _stride(self, stride: Dim) -> Dim:
        """That of an axis which may be broadcast is min(1, size − 1). Vectors need it to be 1."""
        inner = as_call(stride)
        if self.is_careful or not inner or inner.function != "min" or 1 not in vars(inner).values():
            return stride
        self.assumed[stride - 1] = None
        return 1

    def _is_positive(self, dim: Dim) -> bool:
        if dim in self._result:
            return True
        return is_nonnegative(dim) and any(
            count > 0 and all(map(self._is_nonzero, factors)) for factors, count in terms(dim)
        )

    def _is_nonzero(self, factor: Factor) -> bool:
        if isinstance(factor, Call) and factor.function != "floordiv":
            sides = self._is_positive(factor.left), self._is_positive(factor.right)
            return factor in self._nonzero or all(sides)
        return factor in self._nonzero
