"""Whether two constant expressions are the same weights."""

import math
from typing import Any

import numpy as np

from eqsat_fusion.egraph.laws.linear.expressions import Expression, Operand
from eqsat_fusion.egraph.laws.linear.layouts import arranged
from eqsat_fusion.egraph.laws.linear.lowering import Lowering
from eqsat_fusion.egraph.laws.program import Program

FOLD_ULPS = 4  # of the sum of the sizes of an element's terms


class WeightComparison:
    """True for two constants that differ only by the rounding of the folds that made them."""

    def __init__(self, program: Program, root: int) -> None:
        self._program, self._dtype = program, program.terms[root].type.dtype
        self._norms: dict[Any, float] = {}

    def __call__(self, a: Expression, b: Expression) -> bool:
        stored = [self._program.terms[x.term].constant for x in (a, b) if isinstance(x, Operand)]
        if a.axes != b.axes or sum(bool(each and not each.recipe) for each in stored) == 2:
            return False  # the file's own weights are not read for this
        if not math.isclose(self._norm(a), self._norm(b), rel_tol=1e-4):
            return False
        sizes = self._array(a, absolute=True) + self._array(b, absolute=True)
        difference = np.abs(self._array(a) - self._array(b))
        return bool((difference <= FOLD_ULPS * np.finfo(self._dtype).eps * sizes).all())

    def _norm(self, x: Expression) -> float:
        """The search meets the same weights under many names of axes, and reads them once."""
        key = (x.size, *sorted(leaf.term for leaf in x.leaves))
        if key not in self._norms:
            self._norms[key] = float(np.linalg.norm(self._array(x)))
        return self._norms[key]

    def _array(self, x: Expression, absolute: bool = False) -> Any:
        terms = self._program.terms
        value = Lowering(self._program, self._dtype, {}, absolute).lower(x, ())
        constant = terms[arranged(terms, value, [tuple(sorted(x.axes))]).term].constant
        return constant.value() if constant else math.nan
