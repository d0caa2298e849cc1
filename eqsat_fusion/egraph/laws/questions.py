"""What lets the two sides of a question meet, beyond each one's cheapest form."""

import functools
import itertools

import numpy as np

from eqsat_fusion.egraph.functions.views import view_of_operands
from eqsat_fusion.egraph.laws.linear.linearity import linear_inputs
from eqsat_fusion.egraph.laws.program import Program
from eqsat_fusion.egraph.store.terms import require, tolerance
from eqsat_fusion.ir.types import FLOATS


def reshaped_early(program: Program, y: int) -> int:
    """A view commutes too. With all views sunk, the sides of a question can meet."""
    (x,) = program.operands(y)
    require(not linear_inputs(program, x), "it belongs to a linear region")
    return view_of_operands(program.terms, "Reshape", x, program.terms.shape(y))


def join_equal_weights(one: Program, other: Program, rule: str) -> None:
    """The two sides of a question may have folded the same weights, in another order."""
    terms = one.terms
    stored = [
        [(y, c) for y in side.users if (c := terms[y].constant) and c.type.known_dtype in FLOATS]
        for side in (one, other)
    ]
    for (a, first), (b, second) in itertools.product(*stored):
        is_alike = first.type == second.type and first.type.size and (first.recipe or second.recipe)
        is_open = (
            is_alike and not (first.absence or second.absence) and terms.find(a) != terms.find(b)
        )
        if is_open and _are_close(first.value(), second.value(), tolerance(first.type.dtype)):
            terms.start(rule)
            terms.union(a, b)


def _are_close(x: np.ndarray, y: np.ndarray, tolerance: float) -> bool:
    """A user's fold hides its terms, so an element that cancels is judged by its row and column."""
    x, y = (np.atleast_1d(each.astype(np.float64).squeeze()) for each in (x, y))
    usual = [np.median(np.abs(y), axis, keepdims=True) for axis in range(y.ndim)]
    sizes = np.maximum(np.abs(y), functools.reduce(np.minimum, usual))
    return bool((np.abs(x - y) <= tolerance * sizes).all())
