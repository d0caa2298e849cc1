"""One row of a Mix, as a sum that has parts in common with those of the other rows."""

from collections.abc import Sequence
from typing import Any

import halide as hl
import numpy as np

from eqsat_fusion.targets.cpu.codegen.arithmetic import Arithmetic
from eqsat_fusion.targets.cpu.codegen.values import Value


def mix(m: Arithmetic, matrix: np.ndarray, index: Sequence[Any], parts: Sequence[Value]) -> Value:
    """`index` is of the row. A tile unrolls it, so that no choice is left for run time."""
    if matrix.ndim == 1:
        return _row(m, matrix.tolist(), parts)
    rows = [mix(m, each, index[1:], parts) for each in matrix]
    if len(rows) == 1:
        return rows[0]
    return Value(hl.mux(hl.i32(index[0]), [row.expr for row in rows]), rows[0].dtype)


def _row(m: Arithmetic, factors: Sequence[float], parts: Sequence[Value]) -> Value:
    """The rows for the points p and −p differ only in the sign of their odd terms."""
    halves = []
    for start in range(2):
        terms = [term for term in [*zip(factors, parts, strict=True)][start::2] if term[0]]
        if terms:
            sign = 1 if terms[-1][0] > 0 else -1
            halves.append((sign, _sum(m, [(sign * factor, part) for factor, part in terms])))
    return _sum(m, halves)


def _sum(m: Arithmetic, terms: Sequence[tuple[float, Value]]) -> Value:
    (factor, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, part in others:
        scaled = part if abs(factor) == 1 else part * abs(factor)
        total = total + scaled if factor > 0 else total - scaled
    return m.bind(total)
