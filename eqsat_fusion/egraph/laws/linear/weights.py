"""The weights of a form: how large they may be, and whether two are the same."""

import math
from typing import Any

import numpy as np

from eqsat_fusion.egraph.laws.linear.expressions import Expression, Operand
from eqsat_fusion.egraph.laws.linear.layouts import arranged
from eqsat_fusion.egraph.laws.linear.lowering import Lowering
from eqsat_fusion.egraph.laws.linear.region import Region
from eqsat_fusion.egraph.laws.program import Program
from eqsat_fusion.egraph.store.folding import SMALL_ELEMENTS
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.ops import OPS, Kind

MAX_GROWTH = 2
SPARE_SHARE = 0.02  # of the weights that stay, which new constants may always add
FOLD_ULPS = 4  # of the sum of the sizes of an element's terms


def fits_the_weights(region: Region, x: Expression, may_grow: bool) -> bool:
    """Whether its new constants fit in the room of those that they replace.

    Weights that are still read, here or elsewhere, are not replaced.
    """
    program, growth = region.program, MAX_GROWTH if may_grow else 1
    made = [each for each in x.weights if not isinstance(each, Operand)]
    kept = {each.term: each.size for each in x.weights if isinstance(each, Operand)}
    room = SMALL_ELEMENTS + SPARE_SHARE * sum(kept.values())
    for term in {leaf.term for each in made for leaf in each.leaves} - kept.keys() - program.tied:
        constant = program.terms[term].constant
        if constant and region.own_ops.issuperset(program.users.get(term, ())):
            has_grown = constant.type.size * any(x.is_merged for x in constant.leaves(True))
            room += max(has_grown, growth * _stored_size(constant))  # it grows only once
    return sum(each.size for each in made) <= room


def _stored_size(constant: Constant) -> float:
    """How many of the model's own weights it stands for."""
    if constant.recipe is None:
        return 0 if constant.is_merged else constant.type.size
    inputs = constant.recipe.inputs
    is_part = constant.recipe.op in OPS and OPS[constant.recipe.op].kind in (Kind.VIEW, Kind.GATHER)
    if is_part and inputs[0].type.size:
        return _stored_size(inputs[0]) * min(1, constant.type.size / inputs[0].type.size)
    # A file may hold them narrower, with a Cast.
    itemsize = constant.type.dtype.itemsize
    stored = sum(_stored_size(x) * min(1, x.type.dtype.itemsize / itemsize) for x in inputs)
    return stored if constant.is_merged else min(stored, constant.type.size)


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
        return constant.value() if constant and not constant.absence else math.nan
